#!/bin/bash
# figures.sh FIGURE...: what pacing does to unmodified programs, by the switch's counters.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

# ib_write_bw spins, which costs by the second of the guest's time: faster links end sooner.
up() { rocecc-lab up --cc swift --set fabric.link_rate=60Mbps --set fabric.link_delay=333us &>/dev/null; }

# writers LAUNCHER OPTIONS HOST...: starts ib_write_bw from each host to host 0. Host N is job jobN.
writers() {
    # On these slow links, an unpaced queue would outlast perftest's own timeout.
    local launcher=$1 options="-x 1 -F -N -u 22 --report_gbits $2"
    shift 2
    pids=()
    # shellcheck disable=SC2086 # the words of a command
    for host; do
        $launcher ib_write_bw $options -d rxe0 -p $((18515 + host)) >/dev/null &
        await_listener $((18515 + host))
    done
    # shellcheck disable=SC2086
    for host; do
        ROCECC_JOB=job$host $launcher ib_write_bw $options -d "rxe$host" -p $((18515 + host)) 10.77.0.1 >"$scratch/$host" &
        pids+=($!)
    done
}

finish() { for pid in "${pids[@]}"; do wait "$pid"; done; wait; }

# perftest's own average, in Mb/s.
bandwidth() { awk '$1 ~ /^[0-9]+$/ { print $4 * 1000 }' "$scratch/$1"; }

cap() {
    for rate in 4 10 16; do
        rocecc-lab up &>/dev/null
        rocecc set --max-rate "${rate}Mbps" >/dev/null
        writers 'rocecc run --' "-n $((rate * 2))" 1
        finish
        holds "ib_write_bw within 5% of ${rate}Mbps" "($(bandwidth 1) / $rate - 1) ^ 2 <= 0.05 ^ 2"
    done
}

incast() {
    local launcher use=() queue=()
    for launcher in '' 'rocecc run --'; do
        up
        writers "$launcher" '-n 40' 1 2 3
        finish
        use+=("$(counter .utilisation)") queue+=("$(counter .queue_p99_bytes)")
        holds "${launcher:-unpaced}: nothing is sent twice" "$(counter .retransmits) == 0"
    done
    holds 'three writers keep 95% of their throughput' "${use[1]} >= 0.95 * ${use[0]}"
    holds 'and cut the p99 queue 4 times' "${queue[1]} * 4 <= ${queue[0]}"
}

# sent_by BYTES: what hosts 1 and 2 have sent, once the first has sent so much.
sent_by() {
    local sent=(0)
    while ((sent[0] < $1)); do
        sleep 0.1
        read -ra sent < <(rocecc-lab counters | jq -r '[.hosts[1, 2].sent.payload_bytes] | @tsv')
    done
    echo "${sent[@]}"
}

weights() {
    local from to
    up
    rocecc set --job job1 --weight 2 >/dev/null
    writers 'rocecc run --' '-n 1000' 1 2
    # Over a few megabytes, the ratio wanders from 1.4 to 2.2.
    read -ra from < <(sent_by 1500000)
    read -ra to < <(sent_by 30000000)
    kill "${pids[@]}"
    wait
    holds 'weights of 2:1 give 2:1 within 10%' "((${to[0]} - ${from[0]}) / (${to[1]} - ${from[1]}) / 2 - 1) ^ 2 <= 0.1 ^ 2"
}

immediate() {
    local launcher queue=()
    for launcher in '' 'rocecc run --' 'rocecc run --split-imm --'; do
        up
        echo "${launcher:-unpaced}: byte_len $($launcher loader libibverbs.so.1 1048576 3 rxe1 rxe2 rxe3)," \
            "utilisation $(counter .utilisation), p99 queue $(counter .queue_p99_bytes)"
        queue+=("$(counter .queue_p99_bytes)")
    done
    holds '--split-imm cuts the p99 queue of 1 MiB writes with immediate' "${queue[2]} * 4 <= ${queue[1]}"
}

for figure; do "$figure"; done
