#!/bin/bash
# figures.sh FIGURE [ARGUMENT...]: what pacing does to Debian's perftest, by the switch's counters.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/expect.sh"

paced='rocecc run --'
pids=()

# ib_write_bw spins, which costs by the second of the guest's time: faster links end sooner.
fast_links() { rocecc-lab up --cc "${1:-swift}" --set fabric.link_rate=60Mbps --set fabric.link_delay=333us &>/dev/null; }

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
    for rate; do
        rocecc-lab up &>/dev/null
        rocecc set --max-rate "${rate}Mbps" >/dev/null
        start "$paced ib_write_bw -n $((rate * 2))"
        finish
        expect "ib_write_bw within 5% of ${rate}Mbps" "($(bandwidth 1) / $rate - 1) ^ 2 <= 0.05 ^ 2"
    done
}

incast() {
    local launcher use=() queue=()
    for launcher in '' "$paced"; do
        fast_links
        start "$launcher ib_write_bw -n 40"{,,}
        finish
        use+=("$(counter .utilisation)") queue+=("$(counter .queue_p99_bytes)")
        expect "${launcher:-unpaced}: nothing is sent twice" "$(counter .retransmits) == 0"
    done
    expect 'three writers keep 95% of their throughput' "${use[1]} >= 0.95 * ${use[0]}"
    expect 'and cut the p99 queue 4 times' "${queue[1]} * 4 <= ${queue[0]}"
}

# sent_once CONDITION: waits until it holds of what hosts 1 and 2 have sent, and prints those two.
sent_once() {
    local first=0 second=0
    until (($1)); do
        sleep 0.2
        kill -0 "${pids[@]}" || fail "perftest has ended: $(cat "$scratch"/[12])"
        read -r first second < <(rocecc-lab counters | jq -r '[.hosts[1, 2].sent.payload_bytes] | @tsv')
    done
    echo "$first $second"
}

# share FROM UNTIL: sets `first` and `second` to what two endless senders send between two conditions.
share() {
    local from to
    read -ra from < <(sent_once "$1")
    read -ra to < <(sent_once "$2")
    first=$((to[0] - from[0])) second=$((to[1] - from[1])) utilisation=$(counter .utilisation)
    kill "${pids[@]}"
    wait
}

# Its send queue goes many times round its ring.
moved() {
    rocecc-lab up --set paths.mode=move --set paths.shuffle_every=20ms &>/dev/null
    start "timeout 20 $paced ib_write_bw -s 1024 -t 16 -n 1000"
    finish
    expect 'it is moved throughout, and sends nothing twice' "$(moves 1) >= 10 && $(counter .retransmits) == 0"
}

# weights ALGORITHM...
weights() {
    for cc; do
        fast_links "$cc"
        rocecc set --job job1 --weight 2 >/dev/null
        start "$paced ib_write_bw -n 5000"{,}
        share 'first >= 1500000' 'first >= 30000000'
        expect "$cc: weights of 2:1 give 2:1 within 10%" "($first / $second / 2 - 1) ^ 2 <= 0.1 ^ 2"
    done
}

# fair COMMAND COMMAND: the two share the default link for 20 MB, from when both have begun.
fair() {
    start "$1 -n 5000" "$2 -n 5000"
    share 'first > 0 && second > 0' 'first + second >= 20000000'
    expect "'$1' gets 35%" "$first / ($first + $second) >= 0.35"
    expect "'$2' gets 35%" "$second / ($first + $second) >= 0.35"
    expect 'the link stays 95% full' "$utilisation >= 0.95"
}

beside_unpaced() { fair "$paced ib_write_bw" ib_write_bw; }

# sizes SMALL LARGE: a SEND cannot be split.
sizes() { fair "$paced ib_send_bw -e -s $1" "$paced ib_send_bw -e -s $2"; }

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

immediate() {
    local launcher queue=()
    for launcher in '' "$paced" 'rocecc run --split-imm --'; do
        fast_links
        echo "${launcher:-unpaced}: byte_len $($launcher loader libibverbs.so.1 1048576 3 rxe1 rxe2 rxe3)," \
            "utilisation $(counter .utilisation), p99 queue $(counter .queue_p99_bytes)"
        queue+=("$(counter .queue_p99_bytes)")
    done
    expect '--split-imm cuts the p99 queue of 1 MiB writes with immediate' "${queue[2]} * 4 <= ${queue[1]}"
}

"$@"
all_held
