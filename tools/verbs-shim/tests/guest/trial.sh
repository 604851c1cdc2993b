#!/bin/bash
# trial.sh CHECK [ARGUMENT...]: trials of a ring of real NCCL, between two racks.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/ring.sh"

is() { expect "$1" "$(jq "if $2 then 1 else 0 end" "$scratch/report")"; }

await_end() {
    until across trial train --json >"$scratch/report" && jq -e '.running | not' "$scratch/report" >/dev/null; do
        sleep 2
    done
    across trial train
    cat "$scratch/report"
    kill -0 "${ranks[@]}" || fail 'a rank has ended'
}

observed_flows() { across status --json | jq '[.devices[].health[] | select(.observe_only)] | length'; }

# gain SECONDS: in the first seed in which NCCL's own QPs collide, and so use fewer than 12 ports.
gain() {
    local seed
    link_mbps=8
    for seed in {1..20}; do
        clos "$seed" 2 3
        rocecc set --observe-only true >/dev/null
        start_ring 65536 100000
        sleep 0.5
        (($(counter '[.ports[] | select(.sent_bytes > 60000)] | length') == 12)) || break
        stop_ring
    done
    rocecc set --job train --trial "$1s" >/dev/null
    across trial train | grep 'not known yet'
    await_end
    is 'a gain' '.verdict == "gain" and .interval[0] > 0 and .gpu_hours_per_day > 0'
    is 'it has the versions' '(.nccl[0] | startswith("2.")) and .nics[0].driver == "rdma_rxe"'
    expect 'it names nothing' "$(grep -cE 'train|10\.77|rxe[0-9]' "$scratch/report" || true) == 0"
    expect 'the job stays enforced' "$(observed_flows) == 0"
    stop_ring
}

# harm SECONDS: a cap that slows the job is backed out of early, and stays so over a restart.
harm() {
    local began
    link_mbps=8
    clos 1 2 2
    start_ring 8192 30000
    began=$SECONDS
    rocecc set --job train --max-rate 1Mbps --trial "$1s" >/dev/null
    await_end
    is 'harm' '.verdict == "harm" and .interval[1] < 0'
    expect 'it ends early, in seconds' "$((SECONDS - began)) < 0.6 * $1"
    expect 'the metric of its alert' "$(metric 0 'trial.*harm') == 1"
    rocecc-lab daemon 0 kill
    rocecc-lab daemon 0 start
    sleep 1
    expect 'every flow is only observed' "$(observed_flows) == 8"
    stop_ring
}

"$@"
all_held
