#!/bin/bash
# Runs the benchmarks and prints every row beside its peer or limit. Native rows need a quiet machine.
# Usage: scripts/bench.sh [JSON-FILE] [GROUP]...
set -euo pipefail
cd "$(dirname "$0")/.."

all=(idle control_loop fleet reduction speed bandwidth overhead)
json=${1-}
groups=("${@:2}")
((${#groups[@]})) || groups=("${all[@]}")
for group in "${groups[@]}"; do
    [[ " ${all[*]} " == *" $group "* ]] || { echo "bench: no group '$group'; choose from: ${all[*]}" >&2; exit 2; }
done

rows=$(mktemp)
trap 'rm -f "$rows"' EXIT
# Build first, so that no compiler runs beside a measurement.
cargo bench --workspace --no-run --bench table "${groups[@]/#/--bench=}"
status=0
for group in "${groups[@]}"; do
    echo "bench: $group" >&2
    cargo bench --quiet --workspace --bench "$group" >>"$rows" || status=1
done
cargo bench --quiet --workspace --bench table -- "$rows" "$json"
exit "$status"
