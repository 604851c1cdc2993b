#!/bin/bash
# programs.sh {paced,capped,absent,killed}... -- PROGRAM...: verbs programs, from rxe1 to rxe0,
# with a daemon, under a low cap (one program only), with no daemon, and with one that is killed in mid-run.
# shellcheck source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"

# Each sets `server` and `client`, and the least payload that must cross the switch.
describe() {
    local options="-x 1 -F -s 32768 -n 8 -t 2" pingpong="-g 1 -s 16384 -n 8 -e -c" ping="-V -S 16384 -C 8"
    preload='' port=18515 bytes=262144
    case $1 in
        ib_*)
            # perftest's events fail when it connects through rdma_cm, and writes have none.
            [[ $1 == ib_write* || $1 == *-R* ]] || options+=' -e'
            [[ $1 != *connectx ]] || preload=$PWD/connectx.so
            [[ $1 != *-R* ]] || port=''
            server="${1% connectx} $options -d rxe0" client="${1% connectx} $options -d rxe1 10.77.0.1" ;;
        ibv_*) server="$1 $pingpong -d rxe0" client="$1 $pingpong -d rxe1 10.77.0.1" ;;
        rping) port='' server="rping -s $ping" client="rping -c $ping -a 10.77.0.1 -I 10.77.0.2" ;;
        ucx_perftest)
            local ucx='ucx_perftest -t tag_bw -s 65536 -n 8 -w 1 -p 18515' rc='env UCX_TLS=rc_v UCX_IB_GID_INDEX=1 UCX_UD_VERBS_ETH_DGID_CHECK=n'
            server="$rc UCX_NET_DEVICES=rxe0:1 $ucx" client="$rc UCX_NET_DEVICES=rxe1:1 $ucx 127.0.0.1" ;;
        fi_pingpong)
            local fabric='fi_pingpong -p verbs -e msg -S 65536 -I 4 -c'
            server="$fabric -d rxe0 -B 18515" client="$fabric -d rxe1 -P 18515 10.77.0.1" ;;
        mooncake)
            export PYTHONPATH=$WHEELS/mooncake-transfer-engine-non-cuda MC_GID_INDEX=1
            server='' client="/usr/bin/python3 $(dirname "$0")/../programs/mooncake_transfer.py rxe1 rxe0 524288" ;;
        loader*) server='' client="$1 65536 4 rxe1" ;;
        mpi)
            local rank="rocecc run -- allreduce 16384 4"
            use_ucx
            server='' client="$mpirun -n 1 env UCX_NET_DEVICES=rxe0:1 $rank : -n 1 env UCX_NET_DEVICES=rxe1:1 $rank" ;;
    esac
}

# start NAME COMMAND: in the background.
start() {
    local launcher='rocecc run --'
    [[ $2 != mpirun* ]] || launcher=''
    # shellcheck disable=SC2086 # the words of a command
    LD_PRELOAD=$preload ROCECC_JOB=job timeout 120 $launcher $2 >"$scratch/$1" 2>&1 &
}

is_shown() { [[ $(rocecc status --json) =~ \"sent_bytes\":\ [1-9] ]]; }
crossed() { counter '.hosts[0].sent.payload_bytes + .hosts[1].sent.payload_bytes'; }

await_status() {
    until is_shown; do
        kill -0 "$1" 2>/dev/null || fail "it never appeared in rocecc status: $(<"$scratch/client")"
        sleep 0.02
    done
}

check() {
    local mode=$1 before pids=()
    describe "$2"
    before=$(crossed)
    : >"$scratch/server"
    if [[ $server ]]; then
        start server "$server"
        pids+=($!)
        if [[ $port ]]; then await_listener "$port"; else await_rdma_listener; fi
    fi
    start client "$client"
    pids+=($!)
    [[ $mode == absent ]] || await_status $!
    if [[ $mode == killed ]]; then
        for host in 0 1; do rocecc-lab daemon $host kill; done
        kill -0 $! || fail "it ended before the daemons did"
    fi
    for pid in "${pids[@]}"; do wait "$pid" || fail "$2: $(cat "$scratch"/{server,client})"; done
    holds "$mode: $2: bytes through the switch" "$(crossed) - $before >= $bytes"
    ! grep -iE 'invalid data|mismatch' "$scratch"/{server,client} || fail 'wrong data'
    [[ -z $preload ]] || grep -qE 'ibv_wr\* API *: ON' "$scratch/client" || fail 'perftest kept to ibv_post_send'
    if [[ $mode == absent ]]; then
        grep -q 'not paced: rxe1: no daemon' "$scratch/client" || fail 'it was not said to be unpaced'
    elif [[ $mode == paced || $mode == capped ]]; then
        # The cap is 0.2 of the link, and the first of as few as four messages is free. Unpaced, a ping-pong takes 0.45.
        [[ $mode == paced ]] || holds 'the cap holds' "$(counter .utilisation) <= 0.3"
        ! grep 'not paced' "$scratch"/{server,client} || fail 'it was said to be unpaced'
    else
        for host in 0 1; do rocecc-lab daemon $host start; done
    fi
}

await_rdma_listener() {
    until [[ $(rdma resource show cm_id) == *LISTEN* ]]; do sleep 0.01; done
}

modes=()
while [[ $1 != -- ]]; do
    modes+=("$1")
    shift
done
shift
# Otherwise rdma_cm puts both ends on rxe0, and nothing crosses the switch.
ip route add 10.77.0.1 dev h1 src 10.77.0.2 table 900
ip rule add pref 300 to 10.77.0.1 lookup 900
# Slow enough to be seen at work, and to have work held when the daemon dies.
rocecc set --max-rate 10Mbps >/dev/null
for mode in "${modes[@]}"; do
    [[ $mode != capped ]] || rocecc set --max-rate 4Mbps >/dev/null
    [[ $mode != absent ]] || for host in 0 1; do rocecc-lab daemon $host stop; done
    for program in "$@"; do check "$mode" "$program"; done
    [[ $mode != absent ]] || for host in 0 1; do rocecc-lab daemon $host start; done
done
