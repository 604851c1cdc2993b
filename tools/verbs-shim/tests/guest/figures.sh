#!/bin/bash
# figures.sh FIGURE [ARGUMENT...]: what pacing does to Debian's perftest, by the switch's counters.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/expect.sh"

paced='rocecc run --'
pids=()

# ib_write_bw spins, which costs by the second of the guest's time: faster links end sooner.
fast_links() { rocecc-lab up --cc swift --set fabric.link_rate=60Mbps --set fabric.link_delay=333us &>/dev/null; }

# start COMMAND...: runs the Nth perftest command from host N to host 0, as the job jobN.
start() {
    # On these slow links, an unpaced queue would outlast perftest's own timeout.
    local options='-x 1 -F -N -u 22 --report_gbits' host
    pids=()
    # shellcheck disable=SC2086 # the words of a command
    for ((host = 1; host <= $#; host++)); do
        ${!host} $options -d rxe0 -p $((18515 + host)) >/dev/null &
        pids+=($!)
        await_listener $((18515 + host))
    done
    # shellcheck disable=SC2086
    for ((host = 1; host <= $#; host++)); do
        ROCECC_JOB=job$host ${!host} $options -d "rxe$host" -p $((18515 + host)) 10.77.0.1 >"$scratch/$host" &
        pids+=($!)
    done
}

finish() { for pid in "${pids[@]}"; do wait "$pid"; done; }

# perftest's own average, in Mb/s.
bandwidth() { awk '$1 ~ /^[0-9]+$/ { print $4 * 1000 }' "$scratch/$1"; }

cap() {
    rocecc-lab up &>/dev/null
    rocecc set --max-rate 10Mbps >/dev/null
    start "$paced ib_write_bw -n 20"
    finish
    expect 'ib_write_bw within 5% of 10Mbps' "($(bandwidth 1) / 10 - 1) ^ 2 <= 0.05 ^ 2"
}

# lone PROGRAM CAP...: on the real-time clock the host is late by milliseconds, which is no congestion.
lone() {
    local program=$1 cap cc
    local -A sum
    for cap in "${@:2}"; do
        sum=([none]=0 [swift]=0)
        # In alternation, so that other work on the machine falls on both alike.
        for cc in none swift swift none; do
            rocecc-lab up --cc $cc &>/dev/null
            rocecc set --max-rate "$cap" >/dev/null
            start "$paced $program -n 60"
            finish
            sum[$cc]+=" + $(bandwidth 1)"
        done
        expect "$program with the cap $cap gets 90% of what it gets under none" "${sum[swift]} >= 0.9 * (${sum[none]})"
    done
}

# QPs that only wait for their turn in the NIC look stalled.
many_qps() {
    rocecc-lab up &>/dev/null
    start "$paced ib_write_bw -q 200 -s 8192 -n 5 -t 2"
    finish
    expect "their rescue takes at most 3% of the link" "$(counter .feedback_share) <= 0.03"
}

immediate() {
    local launcher queue=()
    for launcher in '' "$paced" 'rocecc run --split-imm --'; do
        fast_links
        echo "${launcher:-unpaced}: byte_len $($launcher loader libibverbs.so.1 1048576 3 rxe1 rxe2 rxe3)," \
            "utilisation $(counter .utilisation), p99 queue $(counter .queue_p99_bytes)"
        queue+=("$(counter .queue_p99_bytes)")
    done
    expect '--split-imm cuts the p99 queue of 1 MiB writes with immediate' "${queue[2]} * 4 <= ${queue[0]}"
}

"$@"
all_held
