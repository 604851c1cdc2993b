#!/bin/bash
# paths.sh CHECK [ARGUMENT...]: real programs between two racks of four hosts, with four spines.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/expect.sh"

export NCCL_SOCKET_IFNAME=lo NCCL_IB_GID_INDEX=1 NCCL_IB_TIMEOUT=22
paced='rocecc run --'
four=(rxe0:rxe4 rxe1:rxe5 rxe2:rxe6 rxe3:rxe7)

# send LAUNCHER MESSAGES CONNECTION...: prints how many links' worth they carry. NCCL's driver checks every byte.
send() {
    local result
    # shellcheck disable=SC2086 # the words of a command
    result=$(timeout 120 $1 nccl -s 524288 -n "${@:2}") || fail 'NCCL failed or hung'
    calculate "$(jq .mbps <<<"$result") / $link_mbps"
}

# collisions MESSAGES QPS SEED...: beside NCCL alone with each of QPS, a list such as 1,4, for a connection.
collisions() {
    local seed qps links alone first
    for seed in "${@:3}"; do
        alone='' first=''
        for qps in ${2//,/ }; do
            racks "$seed"
            # Its QPs keep their paths, so a shorter run gives the same rate.
            links=$(NCCL_IB_QPS_PER_CONNECTION=$qps send '' 4 "${four[@]}")
            alone+=", $(calculate "$links / 4") with $qps"
            first=${first:-$links}
        done
        racks "$seed"
        links=$(send "$paced" "$1" "${four[@]}")
        expect "seed $seed: $(calculate "$links / 4") of four links, a gain unless nothing collides (by QPs a connection, NCCL alone has ${alone#, })" "$links > 1.1 * $first || ($first > 3.6 && $links > 3.2)"
        expect 'nothing is sent twice' "$(counter .retransmits) == 0"
    done
}

# slow MESSAGES: each trunk in turn has a quarter of its rate, so one of them is under the program's QP.
slow() {
    local spine links
    for spine in 0 1 2 3; do
        racks 1 "$(trunk $spine 'rate = "5Mbps"')"
        links=$(send "$paced" "$1" rxe0:rxe4)
        expect "trunk $spine is slow: twice its rate, in links" "$links >= 0.5"
    done
}

# silent MESSAGES FROM SEED...: one trunk drops everything, from so long after the lab comes up.
silent() {
    local seed links
    export NCCL_IB_RETRY_CNT=6 NCCL_IB_TIMEOUT=20
    for seed in "${@:3}"; do
        racks "$seed" "$(trunk 1 'loss = 1' "at = \"$2\"")"
        links=$(send "$paced" "$1" "${four[@]}") || links=0
        expect "seed $seed: it finishes with right data, at this share of the other three trunks" "$links / 3 > 0"
        expect 'the trunk dropped packets' "$(counter .lost) > 0"
    done
}

await_lanes() {
    until (($(metric 0 lanes | grep . || echo 0) > 0)); do
        kill -0 "$1" || fail 'it ended with no lanes'
        sleep 0.05
    done
}

# upsets: a job with lanes keeps its data right while daemons die and return, and settings change.
upsets() {
    local job step
    racks 1 "$(trunk 0 'rate = "8Mbps"')"
    timeout 120 rocecc run -- nccl -n 100000 -d 4 -s 524288,300007 rxe0:rxe4 rxe5:rxe1 >/dev/null &
    job=$!
    await_lanes $job
    for step in 'rocecc-lab daemon '{0,4}' '{kill,start} 'rocecc set '{'--paths '{off,move},'--observe-only '{true,false}} \
        'rocecc-lab faults'{' --no-feedback',}; do
        $step >/dev/null
        sleep 0.4
    done
    await_lanes $job
    kill -USR1 "$(pgrep -P $job)"
    wait $job || fail 'NCCL failed or hung'
}

# write_bw LAUNCHER: prints how many links' worth four pairs of ib_write_bw carry, by the slowest.
write_bw() {
    local host began pids=() command="timeout 120 $1 ib_write_bw -x 1 -F -N -u 22 --report_gbits -s 1048576 -n 6"
    for host in 0 1 2 3; do
        $command -d "rxe$((host + 4))" -p $((18515 + host)) >/dev/null &
        pids+=($!)
        await_listener $((18515 + host))
    done
    began=$EPOCHREALTIME
    for host in 0 1 2 3; do
        $command -d "rxe$host" -p $((18515 + host)) 127.0.0.1 >/dev/null &
        pids+=($!)
    done
    for pid in "${pids[@]}"; do wait "$pid" || fail 'ib_write_bw failed'; done
    # Its own figures have too few digits for links this slow.
    calculate "4 * 6 * 1.048576 * 8 / ($EPOCHREALTIME - $began) / $link_mbps"
}

perftest() {
    local alone with
    racks "$1"
    alone=$(write_bw '')
    racks "$1"
    with=$(write_bw "$paced")
    expect 'ib_write_bw gains a fifth, in links' "$with >= 1.2 * $alone"
}

# mpi SEED: Open MPI's own allreduce of 2 MiB, with its ranks in the two racks in turn.
mpi() {
    local launcher host ranks seconds=()
    use_ucx
    for launcher in '' "$paced"; do
        racks "$1"
        ranks=''
        for host in 0 4 1 5 2 6 3 7; do
            ranks+=" : -n 1 env UCX_NET_DEVICES=rxe$host:1 $launcher allreduce 524288 2"
        done
        # shellcheck disable=SC2086 # the words of a command
        seconds+=("$(timeout 200 $mpirun ${ranks# :})") || fail 'Open MPI failed or hung'
        echo "${launcher:-alone}: $(counter .retransmits) packets were sent twice"
    done
    expect 'Open MPI gains a tenth, in seconds' "${seconds[1]} * 1.1 <= ${seconds[0]}"
}

"$@"
all_held
