#!/bin/bash
# nccl.sh CHECK [ARGUMENT...]: NCCL's own RDMA transport under plain `rocecc run`.
# The driver, programs/nccl.c, fails on a wrong byte or a wrong size.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/expect.sh"

# An unpaced queue on these slow links must not outlast NCCL's own timeout.
export NCCL_SOCKET_IFNAME=lo NCCL_IB_GID_INDEX=1 NCCL_IB_TIMEOUT=22

paced() {
    rocecc run -- nccl "$@" 2>"$scratch/said" || fail "$(<"$scratch/said")"
    ! grep 'not paced' "$scratch/said" >&2 || fail 'it was said to be unpaced'
}

# incast MESSAGES [VARIABLE=VALUE...]: three senders to one, without the library and with it.
incast() {
    local messages=$1 launcher result mbps=() queue=()
    shift
    (($# == 0)) || export "${@?}"
    for launcher in nccl paced; do
        rocecc-lab up &>/dev/null
        result=$($launcher -n "$messages" rxe1:rxe0 rxe2:rxe0 rxe3:rxe0)
        mbps+=("$(jq .mbps <<<"$result")") queue+=("$(counter .queue_p99_bytes)")
        holds "$launcher: all of it crosses the switch" "$(counter '.hosts[0].received.payload_bytes') >= $(jq .bytes <<<"$result")"
        holds "$launcher: nothing is sent twice" "$(counter .retransmits) == 0"
    done
    expect '97% of the throughput, in Mb/s' "${mbps[1]} >= 0.97 * ${mbps[0]}"
    expect 'a p99 queue 15 times shorter, in bytes' "${queue[1]} * 15 <= ${queue[0]}"
}

# cap ALGORITHM...: a job's cap holds, also if the user has turned on adaptive routing.
cap() {
    local cc routing result rate=8
    for cc; do
        for routing in '' NCCL_IB_ADAPTIVE_ROUTING=1; do
            rocecc-lab up --cc "$cc" &>/dev/null
            rocecc set --job capped --max-rate "${rate}Mbps" >/dev/null
            result=$(export ROCECC_JOB=capped ${routing:+"$routing"} && paced -n 4 rxe1:rxe0)
            expect "$cc${routing:+ with $routing}: within 5% of ${rate}Mbps" "($(jq .mbps <<<"$result") / $rate - 1) ^ 2 <= 0.05 ^ 2"
        done
    done
}

"$@"
all_held
