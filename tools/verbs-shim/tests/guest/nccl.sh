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

# incast MESSAGES TIMES_SHORTER [VARIABLE=VALUE...]: three senders to one, without the library and with it.
incast() {
    local messages=$1 times=$2 launcher result mbps=() queue=()
    shift 2
    (($# == 0)) || export "${@?}"
    for launcher in nccl paced; do
        rocecc-lab up &>/dev/null
        result=$($launcher -n "$messages" rxe1:rxe0 rxe2:rxe0 rxe3:rxe0)
        mbps+=("$(jq .mbps <<<"$result")") queue+=("$(counter .queue_p99_bytes)")
        holds "$launcher: all of it crosses the switch" "$(counter '.hosts[0].received.payload_bytes') >= $(jq .bytes <<<"$result")"
        holds "$launcher: nothing is sent twice" "$(counter .retransmits) == 0"
    done
    # In so short a run, the lanes' marks, the first probes and the set-up take about 3%.
    expect 'it keeps its throughput, in Mb/s' "${mbps[1]} >= 0.95 * ${mbps[0]}"
    expect "a p99 queue $times times shorter, in bytes" "${queue[1]} * $times <= ${queue[0]}"
}

# apart SENDERS_LAUNCHER RECEIVERS_LAUNCHER ARGUMENT...: each end in a process of its own.
apart() {
    local receiver
    rm -f "$scratch/handle"
    $2 "${@:3}" -R "$scratch/handle" &
    receiver=$!
    $1 "${@:3}" -S "$scratch/handle" >/dev/null || fail 'the sender failed'
    wait $receiver || fail 'the receiver failed'
}

# sizes VERSION [VARIABLE=VALUE...]: every size is reported exactly, wherever the library is.
sizes() {
    local version=$1 reports all=(-n 12 -d 4 -s '1,3,128,4095,4096,4224,65536,262144,300000,1048576,1048577,4194304' rxe1:rxe0)
    shift
    (($# == 0)) || export "${@?}"
    echo 'enforcing'
    holds 'the version' "int($(paced "${all[@]}" | jq .version) / 100) >= $version"
    # With lanes there are too few reports to tell by. The second round comes after the handshake.
    rocecc set --paths off >/dev/null
    reports=$(metric 1 reports_total)
    paced "${all[@]:0:1}" 24 "${all[@]:2}" >/dev/null
    holds 'messages were split' "$(metric 1 reports_total) - $reports > 72"
    rocecc set --reset >/dev/null
    echo 'the sender alone' && apart paced nccl "${all[@]}"
    echo 'the receiver alone' && apart nccl paced "${all[@]}"
    echo 'no daemon' && ROCECC_RUN_DIR=$scratch rocecc run -- nccl "${all[@]}"
    rocecc set --observe-only true >/dev/null
    echo 'observing' && paced "${all[@]}"
}

# switches COUNT: random changes of mode, algorithm and cap never stop a flow of an incast for long.
switches() {
    local job step modes=(true false false) caps=(none none 1Mbps 4Mbps) algorithms=("${@:2}") stall
    RANDOM=1
    rocecc set --observe-only true >/dev/null
    rocecc run -- nccl -n 100000 -d 4 -s 1048576,300007 rxe1:rxe0 rxe2:rxe0 rxe3:rxe0 >"$scratch/result" &
    job=$!
    sleep 3
    for ((step = 0; step < $1; step++)); do
        case $((step ? RANDOM % 3 : 3)) in
            0) rocecc set --observe-only "${modes[RANDOM % 3]}" ;;
            1) rocecc set --cc "${algorithms[RANDOM % ${#algorithms[@]}]}" ;;
            2) rocecc set --max-rate "${caps[RANDOM % 4]}" ;;
            3) rocecc set --observe-only false ;;
        esac >/dev/null
        sleep "0.$((RANDOM % 8 + 1))"
    done
    rocecc set --reset >/dev/null
    kill -USR1 $job
    wait $job
    # At the lowest cap a packet takes 33 ms, and it may wait behind the full queue of unpaced ones.
    stall=$(jq '[.connections[].longest_stall] | max' "$scratch/result")
    expect 'the longest stall, in seconds' "$stall < 0.5"
}

# share LAUNCHER BYTES: a paced job with messages of 128 KiB shares a port with another job.
share() {
    local jobs=() ours theirs
    ROCECC_JOB=ours rocecc run -- nccl -n 100000 -s 131072 rxe1:rxe0 >"$scratch/ours" &
    jobs+=($!)
    # shellcheck disable=SC2086 # the words of a command
    ROCECC_JOB=theirs $1 nccl -n 100000 -s "$2" rxe2:rxe0 >"$scratch/theirs" &
    jobs+=($!)
    sleep 3
    ours=-$(counter '.hosts[1].sent.payload_bytes') theirs=-$(counter '.hosts[2].sent.payload_bytes')
    sleep 8
    ours+=+$(counter '.hosts[1].sent.payload_bytes') theirs+=+$(counter '.hosts[2].sent.payload_bytes')
    kill -USR1 "${jobs[@]}"
    wait "${jobs[0]}" && wait "${jobs[1]}"
    expect "beside ${1:+paced }messages of $2 bytes it gets 40 to 60%" \
        "($(calculate "($ours) / ($ours + $theirs)") - 0.5) ^ 2 <= 0.1 ^ 2"
}

shares() {
    share '' 131072
    share 'rocecc run --' 1048576
}

# healthy: `rocecc why` blames nothing on a job that has the fabric to itself.
healthy() {
    local job
    ROCECC_JOB=train rocecc run -- nccl -n 100000 -d 4 -s 16384 rxe1:rxe0 >/dev/null &
    job=$!
    sleep 5
    rocecc why train --hosts '10.77.0.[1-2]' | tee "$scratch/why"
    kill -USR1 $job
    wait $job
    ! grep -iE 'link that is down' "$scratch/why" || fail 'it blames a healthy job'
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
