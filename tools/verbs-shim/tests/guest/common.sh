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

# moves HOST: how many QPs its daemon has moved.
moves() { metric "$1" path_moves_total; }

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
