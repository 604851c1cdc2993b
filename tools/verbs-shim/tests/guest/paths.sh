#!/bin/bash
# paths.sh CHECK [ARGUMENT...]: real NCCL between two racks of four hosts, with four spines.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/expect.sh"

export NCCL_SOCKET_IFNAME=lo NCCL_IB_GID_INDEX=1 NCCL_IB_TIMEOUT=22
link_mbps=20

# racks SEED MODE [TABLE]
racks() {
    printf '[fabric]\ntopology = "clos"\nhosts = 8\ntors = 2\nspines = 4\nlink_rate = "%sMbps"\nlink_delay = "500us"\n%b' \
        "$link_mbps" "${3-}" >"$scratch/racks.toml"
    rocecc-lab up --scenario "$scratch/racks.toml" --dilation 1 --cc swift --seed "$1" --set "paths.mode=$2" &>/dev/null
}

# send MESSAGES CONNECTION...: prints the share of their links that they reach.
send() {
    local result
    result=$(timeout 60 rocecc run -- nccl -s 524288 -n "$@") || fail 'NCCL failed or hung'
    holds 'nothing is sent twice' "$(counter .retransmits) == 0" >&2
    calculate "$(jq .mbps <<<"$result") / ($# - 1) / $link_mbps"
}

# collisions MESSAGES SEED...
collisions() {
    local messages=$1 seed share shares
    shift
    for seed; do
        shares=()
        for mode in off move; do
            racks "$seed" $mode
            share=$(send "$messages" rxe0:rxe4 rxe1:rxe5 rxe2:rxe6 rxe3:rxe7)
            shares+=("$share")
        done
        expect "seed $seed: 85% of four links, against ${shares[0]} with paths off" "${shares[1]} >= 0.85"
    done
}

# Host 0 is placed on spine 1, whose trunk then slows to a quarter.
fault() {
    local placed moved slow='[[fault]]\nlink = ["tor0", "spine1"]\nrate = "5Mbps"\n'
    racks 1 place "$slow"
    placed=$(send 2 rxe0:rxe4)
    racks 1 move "$slow"
    moved=$(send "$1" rxe0:rxe4)
    expect 'a placed flow stays on the slow trunk' "$placed < 0.3"
    expect 'a moved one leaves it' "$moved > 0.5 && $(moves 0) >= 1"
}

"$@"
all_held
