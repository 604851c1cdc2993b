# shellcheck shell=bash
# A ring of real NCCL as the job `train`, with a process for each rank. Every hop leaves its rack.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/expect.sh"

export NCCL_SOCKET_IFNAME=lo NCCL_IB_GID_INDEX=1
ranks=()

# clos SEED RACKS SPINES [TABLES]: two hosts in each rack.
clos() {
    hosts="10.77.0.[1-$(($2 * 2))]"
    mapfile -t devices < <(seq -f rxe%g 0 2 $(($2 * 2 - 1)); seq -f rxe%g 1 2 $(($2 * 2 - 1)))
    printf '[fabric]\ntopology = "clos"\nhosts = %s\ntors = %s\nspines = %s\nlink_rate = "%sMbps"\nlink_delay = "500us"\n%s\n' \
        $(($2 * 2)) "$2" "$3" "$link_mbps" "${4-}" >"$scratch/clos.toml"
    rocecc-lab up --scenario "$scratch/clos.toml" --dilation 1 --cc swift --seed "$1" >"$scratch/up" 2>&1 || fail "$(<"$scratch/up")"
}

# start_ring BYTES COMPUTE_US [LATE_RANK ITS_COMPUTE_US]: returns once every rank has sent.
start_ring() {
    local rank folder compute
    folder=$(mktemp -d -p "$scratch")
    for rank in "${!devices[@]}"; do
        compute=$2
        [[ $rank != "${3-}" ]] || compute=$4
        ROCECC_JOB=train rocecc run -- nccl -r "$rank" -w "$folder" -n 1000000 -d 4 -p 4000 -s "$1" -c "$compute" "${devices[@]}" &
        ranks[rank]=$!
    done
    until [[ $(counter "[.hosts[].sent.payload_bytes] | min >= $1") == true ]]; do
        kill -0 "${ranks[@]}" || fail 'a rank has ended'
        sleep 0.5
    done
}

stop_ring() {
    ((${#ranks[@]})) || return 0
    kill "${ranks[@]}" 2>/dev/null || true
    wait "${ranks[@]}" 2>/dev/null || true
    ranks=()
}

# across COMMAND...: a `rocecc` command that reads all hosts.
across() { rocecc "$@" --hosts "$hosts" --timeout 20; }
