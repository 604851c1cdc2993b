#!/bin/bash
# differential.sh SEEDS: the same random requests with the library and without.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

# compare WHAT [ARGUMENT...]
compare() {
    echo "$1"
    timeout 600 rocecc run -- differential 1 "$seeds" "${@:2}" >"$scratch/with" 2>"$scratch/notes" || fail "$(<"$scratch/notes")"
    diff -U4 "$scratch/without" "$scratch/with" || fail "the outcomes differ"
}

seeds=$1
timeout 600 differential 1 "$seeds" >"$scratch/without"
for kind in 'error 12' 'error 22' 'error 1 ' 'status 10' 'status 5' 'opcode 2 ' 'opcode 129'; do
    grep -q "$kind" "$scratch/without" || fail "no seed gives '$kind'"
done
echo "$(grep -c status "$scratch/without") completions"

# So low that most requests are held, and split into single packets.
rocecc set --max-rate 5Mbps >/dev/null
compare 'held and split'
[[ ! -s $scratch/notes ]] || fail "$(<"$scratch/notes")"
timeout 600 rocecc run --split-imm -- differential 1 "$seeds" >"$scratch/split"
cmp -s "$scratch/without" "$scratch/split" && fail "nothing was split"
ignore_length() { sed -E 's/(opcode 129) bytes [0-9]+/\1/' "$1"; }
diff -U4 <(ignore_length "$scratch/without") <(ignore_length "$scratch/split") || fail "--split-imm changes more than byte_len"

rocecc set --reset >/dev/null
compare 'under swift'
ROCECC_RUN_DIR=$scratch compare 'with no daemon'

# On a slowed clock the posts come close enough together to go on credit.
rocecc-lab up --dilation 1000 --set fabric.link_rate=25Gbps --set fabric.link_delay=1us &>/dev/null
ROCECC_DILATION=1000 compare 'on credit'

# on_lanes WHAT TABLES ARGUMENT...: hosts 0 and 1 are in different racks.
on_lanes() {
    racks 1 '' --set fabric.hosts=2
    timeout 600 differential 1 "$seeds" "${@:3}" >"$scratch/without"
    racks 1 "$2" --set fabric.hosts=2
    compare "on lanes, with $1" "${@:3}" &
    until (($(metric 1 lanes | grep . || echo 0) > 0)); do
        kill -0 $! || fail 'no lanes were seen'
        sleep 0.2
    done
    wait $!
}

on_lanes 'a slow trunk' "$(trunk 0 'rate = "8Mbps"')" large
# Under loss, Soft-RoCE stalls on bad keys and on mixed READs and atomics, also without the library.
# lanes.sh has READs under loss.
on_lanes 'a lossy trunk and a slow one' "$(trunk 0 'rate = "8Mbps"' && trunk 1 'loss = 0.02')" large plain
holds 'packets were lost' "$(counter .lost) > 0"
