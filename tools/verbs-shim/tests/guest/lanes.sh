#!/bin/bash
# lanes.sh {unequal,lossy}...: programs/lanes.c over lanes on such trunks, after a run without the
# library, which checks the checks and gives the statuses to expect.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

unequal() { trunk 0 'rate = "4Mbps"' && trunk 1 'rate = "8Mbps"' && trunk 2 'rate = "12Mbps"'; }
lossy() { trunk 0 'loss = 0.03' && trunk 1 'loss = 0.01' && trunk 2 'rate = "8Mbps"'; }

lanes_are_up="curl -s http://10.77.0.1:14791/metrics | grep -q '^rocecc_lanes.* [1-9]'"
racks 1
timeout 300 lanes >"$scratch/without" 2>"$scratch/said" || fail "without the library: $(<"$scratch/said")"
for trunks; do
    racks 1 "$($trunks)"
    timeout 600 rocecc run -- lanes "unset LD_PRELOAD; $lanes_are_up" >"$scratch/with" 2>"$scratch/said" || fail "$trunks: $(<"$scratch/said")"
    ! grep 'not paced: rxe' "$scratch/said" || fail 'it was said to be unpaced'
    diff "$scratch/without" "$scratch/with" || fail "$trunks: the statuses differ"
    [[ $trunks != lossy ]] || holds 'packets were lost' "$(counter .retransmits) > 0"
done
cat "$scratch/with"
