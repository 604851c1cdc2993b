# shellcheck shell=bash
# What the scripts here share. They run in the lab, in a folder that holds the test programs.
set -euo pipefail
PATH=$PWD:$PATH
# shellcheck disable=SC2034 # for those scripts
scratch=$(mktemp -d -p /run)

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

# calculate EXPRESSION: prints its value.
calculate() { awk "BEGIN { print ($1) }"; }

# holds WHAT CONDITION
holds() {
    echo "$1: $2"
    [[ $(calculate "$2") == 1 ]] || fail "$1"
}

# counter PATH: one of the switch's counters.
counter() { rocecc-lab counters | jq "$1"; }

# metric HOST NAME: the value of a metric that has one series.
metric() { curl -s "http://10.77.0.$(($1 + 1)):14791/metrics" | awk "/^rocecc_$2/ { print \$2 }"; }

# racks SEED [TABLES [FLAG...]]: two racks of four hosts, joined by four spines. Host 4 begins the second.
link_mbps=20
racks() {
    printf '[fabric]\ntopology = "clos"\nhosts = 8\ntors = 2\nspines = 4\nlink_rate = "%sMbps"\nlink_delay = "500us"\n%s\n' \
        "$link_mbps" "${2-}" >"$scratch/racks.toml"
    rocecc-lab up --scenario "$scratch/racks.toml" --dilation 1 --cc swift --seed "$1" "${@:3}" >"$scratch/up" 2>&1 || fail "$(<"$scratch/up")"
}

# trunk SPINE LINE...: a fault of the first rack's trunk to that spine, as a table for `racks`.
trunk() { printf '%s\n' '[[fault]]' "link = [\"tor0\", \"spine$1\"]" "${@:2}"; }

# Open MPI on UCX's RC transport. Each rank needs UCX_NET_DEVICES.
# shellcheck disable=SC2034 # for those scripts
mpirun='mpirun --allow-run-as-root --oversubscribe --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any
    --mca btl self --mca osc ^ucx --mca mpi_yield_when_idle 1 --mca oob_tcp_if_include lo'
use_ucx() { export UCX_TLS=rc_v,ud_v UCX_IB_GID_INDEX=1 UCX_UD_VERBS_ETH_DGID_CHECK=n; }

# await_listener PORT: perftest's and the ping-pongs' servers listen on TCP.
await_listener() {
    local port
    printf -v port %04X "$1"
    for _ in {1..2000}; do
        grep -qE ":$port 0+:0000 0A" /proc/net/tcp /proc/net/tcp6 && return
        sleep 0.01
    done
    fail "nothing listens on port $1"
}
