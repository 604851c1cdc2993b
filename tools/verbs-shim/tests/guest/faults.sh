#!/bin/bash
# faults.sh FAULT,... SEED...: what `rocecc doctor --hosts` and `rocecc why` say of a ring of real NCCL
# across three racks and three spines. The seed also picks the culprit.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/ring.sh"

link_mbps=8
compute=200000

# begin SEED [TABLES [ARGUMENT...]]
begin() {
    clos "$1" 3 3 "${2-}"
    start_ring "$message" $compute "${@:3}"
}

# The seed's culprits, by the addresses that the lab gives them.
pick() {
    message=131072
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

# found FINDINGS: all that the last `why` has named.
found() {
    same "seed $seed: why" "$(jq -r '[.findings[] | [.place] + .at + [.culprits[].from] | join(" ")] | join(", ")' "$scratch/why")" "$1"
    jq -r '.summary, .findings[].seen' "$scratch/why"
}

# links LINKS: all that the doctor names.
links() {
    across doctor --json >"$scratch/doctor" || true
    same "seed $seed: doctor" "$(jq -r '[.links[] | [.fault] + .hosts + .switches | join(" ")] | join(", ")' "$scratch/doctor")" "$1"
    same 'traces over the limit' "$(counter .refused_traces)" 0
}

# says LINKS FINDINGS [SECONDS]: all that the two commands name.
says() {
    across why train --json -d "${3-3}" >"$scratch/why" || true
    found "$2"
    links "$1"
}

bad_trunk() {
    begin "$seed" "$(fault "tor$rack" "spine$spine" "$2")"
    # Each daemon examines about one path a second.
    sleep 8
    says "$1 $trunk" "link $trunk"
}

slow_trunk() { bad_trunk slow "rate = \"$((link_mbps / 4))Mbps\""; }
lossy_trunk() { bad_trunk lossy 'loss = 0.02'; }
silent_trunk() { bad_trunk silent $'loss = 1\nat = "2s"'; }

slow_host() {
    local switch=10.78.0.$((host / 2 + 1))
    begin "$seed" "$(fault "host$host" "tor$((host / 2))" "rate = \"$((link_mbps / 4))Mbps\"")"
    sleep 4
    says "slow $device $switch" "link $device $switch"
}

healthy_so_far() {
    sleep 1
    says '' ''
}

# upset SIGNAL PLACE: it begins as a healthy run.
upset() {
    begin "$seed"
    healthy_so_far
    kill "-$1" "${ranks[rank]}"
    sleep 3
    says '' "$2 $device" 1
}

killed_peer() { upset KILL peer; }
# In odd seeds its GPU hangs, and in even ones its host.
hung_rank() { upset "USR$((2 - seed % 2))" member; }

late_rank() {
    message=65536
    begin "$seed" '' "$rank" $((compute * 2))
    sleep 1
    says '' "member $device" 6
}

healthy() {
    begin "$seed"
    healthy_so_far
}

late_rank_beside_a_slow_trunk() {
    message=65536
    begin "$seed" "$(fault "tor$rack" "spine$spine" "rate = \"$((link_mbps / 4))Mbps\"")" "$rank" $((compute * 6))
    sleep 10
    says "slow $trunk" "link $trunk, member $device" 12
}

# The manual's acceptance test of a fabric, which needs no NCCL.
acceptance() {
    # Each message takes one path, and paths are compared within a heartbeat. As in the recipe, that holds several iterations.
    local link_mbps=40
    clos "$seed" 3 3 "$(fault "tor$rack" "spine$spine" "rate = \"$((link_mbps / 4))Mbps\"")"
    printf '%s\n' "fabric = { hosts = 6, link_rate = '${link_mbps}Mbps' }" \
        "job = [{ name = 'accept', kind = 'alltoall', size = '60KiB', qps = 16, iterations = 160 }]" >"$scratch/accept.toml"
    rocecc-allreduce --qp-timeout 20 --scenario "$scratch/accept.toml" --devices rxe0,rxe1,rxe2,rxe3,rxe4,rxe5 >/dev/null
    sleep 20
    links "slow $trunk"
}

# A job recovers from a cap and later loses a rank. Both are asked about after all daemons have restarted.
history() {
    local host
    message=16384
    begin "$seed"
    sleep 8
    rocecc set --device "${device#*/}" --job train --max-rate 1Mbps --for 12s >/dev/null
    sleep 22
    says '' ''
    across why train --json --since 5m >"$scratch/why"
    found "cap $device"
    kill -KILL "${ranks[rank]}"
    sleep 12
    stop_ring
    sleep 6
    for host in {0..5}; do
        rocecc-lab daemon "$host" kill
        rocecc-lab daemon "$host" start
    done
    across why train --since 20s
    across why train --json --since 20s >"$scratch/why"
    found "peer $device"
    same 'names on the pages' "$(across status --json | grep -c train)" 0
}

for seed in "${@:2}"; do
    for check in ${1//,/ }; do
        echo "== $check"
        pick "$seed"
        "$check"
        stop_ring
    done
done
all_held
