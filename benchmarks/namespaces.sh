# What the network's benchmarks share: namespaces that are deleted at the end, and a scratch folder.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-.venv/bin/python}
prefix=fastkl$$
scratch=$(mktemp -d)
made=()

delete_namespaces() {
    for name in "${made[@]}"; do
        ip netns pids "$name" | xargs -r kill
        ip netns delete "$name"
    done
    made=()
}
trap 'delete_namespaces; rm -r "$scratch"' EXIT

namespace() {
    ip netns add "$1"
    made+=("$1")
    ip -n "$1" link set lo up
}

# host N: a namespace with the address 192.0.2.(N + 1), wired to port N of the namespace $prefix.
host() {
    namespace "$prefix-$1"
    ip -n "$prefix" link add name "port$1" type veth peer name eth0 netns "$prefix-$1"
    ip -n "$prefix" link set dev "port$1" up
    ip -n "$prefix-$1" address add "192.0.2.$(($1 + 1))/24" dev eth0
    ip -n "$prefix-$1" link set dev eth0 up
}

on() { ip netns exec "$prefix-$1" timeout 900 "${@:2}"; }
