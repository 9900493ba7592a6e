#!/usr/bin/env bash
# Runs slow_link.py with each rank in a network namespace of its own, behind a slow uplink.
# It needs root and iproute2. Usage: [ROUND_TRIP=ms] benchmarks/slow_link.sh [ranks ...]
source "$(dirname "$0")/namespaces.sh"
rate=${RATE:-200mbit}
export ROUND_TRIP=${ROUND_TRIP:-0}

echo "| Ranks | Round trip | Method | ms, no computing | ms, computing | Hidden | Vectors sent |"
echo "| --- | --- | --- | --- | --- | --- | --- |"
for ranks in ${@:-2 4 8}; do
    namespace "$prefix"
    ip -n "$prefix" link add name switch type bridge
    ip -n "$prefix" link set dev switch up
    workers=()
    for ((rank = 0; rank < ranks; rank++)); do
        host=$prefix-$rank
        host "$rank"
        ((ROUND_TRIP)) || ip -n "$prefix" link set dev "port$rank" master switch
        if ((ROUND_TRIP)); then # Large frames, or the switch in Python would be the slowest part.
            ip -n "$prefix" link set dev "port$rank" mtu 32000
            ip -n "$host" link set dev eth0 mtu 32000
        fi
        tc -n "$host" qdisc add dev eth0 root tbf rate "$rate" burst 128kb latency 20ms
    done
    if ((ROUND_TRIP)); then
        ip netns exec "$prefix" "$python" -m benchmarks.slow_switch "$ranks" "$ROUND_TRIP" &
    fi
    for ((rank = 0; rank < ranks; rank++)); do
        RANK=$rank WORLD_SIZE=$ranks MASTER_ADDR=192.0.2.1 MASTER_PORT=29500 GLOO_SOCKET_IFNAME=eth0 \
            ip netns exec "$prefix-$rank" timeout 600 "$python" -m benchmarks.slow_link &
        workers+=($!)
    done
    for worker in "${workers[@]}"; do wait "$worker"; done
    delete_namespaces
done
