#!/bin/bash
# faults.sh FAULT SEED...: what `rocecc doctor --hosts` and `rocecc why` say of a ring of real NCCL
# across three racks and three spines. The seed also picks the culprit.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/ring.sh"

link_mbps=8
message=131072
compute=200000

# begin SEED [TABLES [ARGUMENT...]]
DEBUG=1
begin() {
    clos "$1" 3 3 "${2-}"
    start_ring $message $compute "${@:3}"
}

# The seed's culprits, by the addresses that the lab gives them.
pick() {
    rack=$(($1 % 3)) spine=$((($1 / 2) % 3)) rank=$(($1 % 6))
    trunk="10.78.0.$((rack + 1)) 10.78.0.$((spine + 4))"
    host=$((rank < 3 ? 2 * rank : 2 * rank - 5))
    device="10.77.0.$((host + 1))/rxe$host"
}

fault() { printf '[[fault]]\nlink = ["%s", "%s"]\n%s\n' "$@"; }

same() {
    echo "$1: '$2'"
    [[ $2 == "$3" ]] || { echo "FAILED: $1 should be '$3'" >&2 && missed=1; }
}

# says LINKS FINDINGS [SECONDS]: all that the two commands name.
says() {
    [[ -z ${DEBUG-} ]] || across status --json >"status-$seed.json"
    across doctor --json >"$scratch/doctor" || true
    same "seed $seed: doctor" "$(jq -r '[.links[] | [.fault] + .hosts + .switches | join(" ")] | join(", ")' "$scratch/doctor")" "$1"
    across why train --json -d "${3-5}" >"$scratch/why" || true
    same "seed $seed: why" "$(jq -r '[.findings[] | [.place] + .at + [.culprits[].from] | join(" ")] | join(", ")' "$scratch/why")" "$2"
    jq -r '.summary, .findings[].seen' "$scratch/why"
    same 'traces over the limit' "$(counter .refused_traces)" 0
}

bad_trunk() {
    begin "$seed" "$(fault "tor$rack" "spine$spine" "$2")"
    sleep 15
    says "$1 $trunk" "link $trunk"
}

slow_trunk() { bad_trunk slow "rate = \"$((link_mbps / 4))Mbps\""; }
lossy_trunk() { bad_trunk lossy 'loss = 0.02'; }
silent_trunk() { bad_trunk silent $'loss = 1\nat = "3s"'; }

slow_host() {
    local switch=10.78.0.$((host / 2 + 1))
    begin "$seed" "$(fault "host$host" "tor$((host / 2))" "rate = \"$((link_mbps / 4))Mbps\"")"
    sleep 15
    says "slow $device $switch" "link $device $switch"
}

# upset SIGNAL PLACE
upset() {
    begin "$seed"
    sleep "2.$seed"
    kill "-$1" "${ranks[rank]}"
    sleep 6
    says '' "$2 $device"
}

killed_peer() { upset KILL peer; }
# In odd seeds its GPU hangs, and in even ones its host.
hung_rank() { upset "USR$((2 - seed % 2))" member; }

late_rank() {
    message=65536
    begin "$seed" '' "$rank" $((compute * 5 / 2))
    sleep 1
    says '' "member $device" 8
}

healthy() {
    begin "$seed"
    sleep 5
    says '' ''
}

for seed in "${@:2}"; do
    pick "$seed"
    "$1"
    stop_ring
done
all_held
