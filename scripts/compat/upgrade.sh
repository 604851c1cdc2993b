#!/bin/bash
# upgrade.sh TODAY: runs in the release's lab. While a job runs under the release's library, the
# daemons are replaced by those in the folder TODAY, with the release's config and saved settings.
# shellcheck source=tools/verbs-shim/tests/guest/expect.sh source-path=tools/verbs-shim/tests/guest
source "$(dirname "$0")/../../tools/verbs-shim/tests/guest/expect.sh"
today=$1

sent() { rocecc status --json | jq '[.. | objects | .sent_bytes? // empty] | max // 0'; }

await_job() {
    until (($(sent) > 200000)); do
        kill -0 "$job" || fail "$1 never showed the job"
        sleep 0.2
    done
}

# record NAME PROGRAM: what scripts and dashboards rely on, a line for each.
record() {
    "$2" status --json >"$scratch/status"
    {
        jq -r 'paths | map(strings) | "status key " + join(".")' "$scratch/status"
        jq -r '.. | objects | .settings? // empty | paths(scalars) as $at | "setting \($at) is \(getpath($at))"' "$scratch/status"
        curl -s http://10.77.0.2:14791/metrics | sed -n 's/^# TYPE/metric/p'
    } | sort -u >"$scratch/$1"
}

rocecc set --cc dcqcn --max-rate 12Mbps >/dev/null
rocecc set --job upgraded --weight 2 --max-rate 2Mbps >/dev/null
pingpong=(ibv_rc_pingpong -g 1 -e -c -s 16384 -n 150)
ROCECC_JOB=upgraded rocecc run -- "${pingpong[@]}" -d rxe0 >"$scratch/server" &
server=$!
await_listener 18515
ROCECC_JOB=upgraded rocecc run -- "${pingpong[@]}" -d rxe1 10.77.0.1 >"$scratch/client" &
job=$!
await_job 'the released daemon'
record before rocecc
holds 'the settings are recorded' "$(grep -c '^setting' "$scratch/before") >= 4"

for host in 0 1; do
    rocecc-lab daemon $host stop
    "$today/roceccd" --config /run/rocecc-lab/roceccd.toml --device rxe$host --metrics 10.77.0.$((host + 1)):14791 2>/dev/null &
    until [[ -S /run/rocecc/rxe$host.sock ]]; do sleep 0.02; done
done
await_job "today's daemon"
record after "$today/rocecc"
comm -23 "$scratch"/{before,after} | tee "$scratch/lost"
expect 'no setting, key of the status or metric is lost' "$(wc -l <"$scratch/lost") == 0"

wait "$job"
wait "$server"
! grep -i 'invalid data' "$scratch"/{server,client} || fail 'wrong data'
# It adds up both directions.
expect 'the job keeps to its cap of 2Mbps' "($(awk '/Mbit/ { print $(NF - 1) }' "$scratch/client") / 2 / 2 - 1) ^ 2 <= 0.1 ^ 2"
all_held
