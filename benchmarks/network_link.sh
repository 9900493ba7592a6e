#!/usr/bin/env bash
# Runs network_link.py over a slow, long link between two network namespaces.
# It needs root and iproute2. Usage: [MBITS=200] [ROUND_TRIP=40] benchmarks/network_link.sh
source "$(dirname "$0")/namespaces.sh"
mbits=${MBITS:-200}

namespace "$prefix"
for end in 0 1; do
    host $end
    tc -n "$prefix-$end" qdisc add dev eth0 root tbf rate "${mbits}mbit" burst 128kb latency 40ms
done
ip netns exec "$prefix" "$python" -m benchmarks.slow_switch 2 "${ROUND_TRIP:-40}" &
"$python" -c "from fastkl.network import *; create_network('$scratch', ['site'], '192.0.2.1:7443')"
on 1 "$python" -m benchmarks.network_link "$scratch/site" &
site=$!
on 0 "$python" -m benchmarks.network_link "$scratch/coordinator" "${mbits}e6"
wait $site
