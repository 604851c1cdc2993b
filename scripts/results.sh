#!/bin/bash
# Regenerates the simulated part of docs/performance-results.md: all from its heading "Simulated" on.
#
#   SEEDS=1-3 CLUSTERS=1-70 LASTING=1-35 scripts/results.sh    a longer study than the default
#   STUDY=folder PAGE=file scripts/results.sh                  other scenarios, and another page
set -euo pipefail
cd "$(dirname "$0")/.."

seeds=${SEEDS:-1}
clusters=${CLUSTERS:-1-14}
scenarios=${STUDY:-scenarios/cluster}
page=${PAGE:-docs/performance-results.md}
profile=${PROFILE:-release}
programs=${CARGO_TARGET_DIR:-target}/$profile

cargo build --profile "$profile" -p rocecc-sim --bin rocecc-sim --example ns3

# Prints a study's command, and its tables.
study() {
    echo "rocecc-sim study $*" >&2
    echo '```'
    echo "\$ rocecc-sim study $*"
    "$programs/rocecc-sim" study "$@"
    printf '```\n\n'
}

draft=$(mktemp)
trap 'rm -f "$draft"' EXIT
{
    sed '/^## Simulated$/,$d' "$page"
    cat <<'TEXT'
## Simulated

Every figure from here on is simulated, and `make results` regenerates it. Less is better, so a ratio above 1 is
a loss for rocecc. One seed's hashes and stalls can move a figure by several percent.

| column | the cluster |
|---|---|
| firmware | stock NCCL, with two QPs to a peer, over the NICs' own DCQCN |
| tuned | the best for that row of stock and five tunings. All have eight QPs for collectives and a 1 ms timeout. Four also scale the ECN thresholds, or turn the firmware off |
| spraying | stock, on switches and NICs that route each packet by itself |
| with swift | stock, with rocecc's defaults |

The firmware `dcqcn` is well tuned for each path. `connectx` has ConnectX's documented defaults, which recover far
more slowly, and adaptive retransmission. The switches' ECN thresholds are the same under both.

### The cluster study

Each scenario is a file. A time is the mean of a job's iterations, six or more, with compute included. `rpc` is one
stream of short flows instead. The ideal is the job alone, with no link ever idle. Only `lasting` runs are sure to be long
enough for firmware to reach its steady state, and for `swift` to [answer CNPs](how-it-works.md#the-default-algorithm).

TEXT
    for firmware in dcqcn connectx; do
        study "$scenarios" --seed "$seeds" --set "host.firmware=$firmware"
    done
    study scenarios/cluster/alltoall-alone.toml --seed "$seeds" \
        --set fabric.hosts=64 --set job.alltoall.hosts=0-63 --set job.alltoall.size=16MiB
    cat <<'TEXT'
### Random clusters

A cluster's number draws its fabric, its hosts, a pattern of training and at most one other load. `training` is the
slowest group's time for communication, in the last three quarters of its iterations, which are eight by default.
`other load` is a bulk transfer's time, or the mean of short flows'. The means over all clusters follow their rows.

TEXT
    study --random "$clusters" --seed "$seeds"
    for firmware in dcqcn connectx; do
        study --random "${LASTING:-1-7}" --iterations 80 --seed "$seeds" --set "host.firmware=$firmware"
    done
    cat <<'TEXT'
### Training steps

One step of each [example](training.md), in the fast mode. The second study follows Khan et al.: each algorithm
controls every packet in the NIC, with no firmware beneath it and no lanes.

TEXT
    study scenarios/training --seed "$seeds"
    study scenarios/training --seed "$seeds" --set host.firmware=none --set control.endpoint=nic
    cat <<'TEXT'
### The match with ns-3

The cases in `tools/sim/reference/`, replayed. In brackets is the difference from the HPCC authors' ns-3 simulator.

TEXT
    "$programs/examples/ns3"
} >"$draft"
cat "$draft" >"$page"
