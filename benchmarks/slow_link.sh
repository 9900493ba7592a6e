#!/usr/bin/env bash
# Runs slow_link.py with each rank in a network namespace of its own, behind a slow uplink.
# It needs root and iproute2. Usage: [ROUND_TRIP=ms] benchmarks/slow_link.sh [ranks ...]
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-.venv/bin/python}
rate=${RATE:-200mbit}
export ROUND_TRIP=${ROUND_TRIP:-0}
prefix=fastkl$$
made=()

clean_up() {
    for name in "${made[@]}"; do
        ip netns pids "$name" | xargs -r kill
        ip netns delete "$name"
    done
    made=()
}
trap clean_up EXIT

namespace() {
    ip netns add "$1"
    made+=("$1")
    ip -n "$1" link set lo up
}

echo "| Ranks | Round trip | Method | ms, no computing | ms, computing | Hidden | Vectors sent |"
echo "| --- | --- | --- | --- | --- | --- | --- |"
for ranks in ${@:-2 4 8}; do
    namespace "$prefix"
    ip -n "$prefix" link add name switch type bridge
    ip -n "$prefix" link set dev switch up
    workers=()
    for ((rank = 0; rank < ranks; rank++)); do
        host=$prefix-$rank
        namespace "$host"
        ip -n "$prefix" link add name "port$rank" type veth peer name eth0 netns "$host"
        ip -n "$prefix" link set dev "port$rank" up
        ((ROUND_TRIP)) || ip -n "$prefix" link set dev "port$rank" master switch
        if ((ROUND_TRIP)); then # Large frames, or the switch in Python would be the slowest part.
            ip -n "$prefix" link set dev "port$rank" mtu 32000
            ip -n "$host" link set dev eth0 mtu 32000
        fi
        ip -n "$host" address add "192.0.2.$((rank + 1))/24" dev eth0
        ip -n "$host" link set dev eth0 up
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
    clean_up
done
