#!/bin/bash
# Runs the tests in tests/lab inside the lab, dealt out to one guest per core. GUESTS=N sets their number.
# Arguments go to the test program: a filter, --nocapture, --include-ignored for the slow ones.
set -euo pipefail
cd "$(dirname "$0")/.."

cargo build --profile checked --workspace --lib --bins --test lab
lab=${CARGO_TARGET_DIR:-target}/checked/rocecc-lab
program=$(cargo build --quiet --profile checked --workspace --test lab --message-format json |
    jq -r 'select(.target.name == "lab" and .executable) | .executable')

list() { "$program" --list "$@" | sed -n 's/: test$//p'; }

flags=(--test-threads 1 --include-ignored --exact)
[[ " $* " != *' --nocapture '* ]] || flags+=(--nocapture)
[[ " $* " != *' --show-output '* ]] || flags+=(--show-output)
# A listing has the slow tests too, whether or not they would run.
slow=''
[[ " $* " == *' --include-ignored '* || " $* " == *' --ignored '* ]] || slow=$(list --ignored)
mapfile -t tests < <(list "$@" | grep -vxF "$slow")
((${#tests[@]})) || { echo "test-lab: no test matches; a slow one needs --include-ignored" >&2; exit 2; }

# Each guest may take 3 GiB.
guests=${GUESTS:-$(($(nproc) < 4 ? $(nproc) : 4))}
trap 'jobs -p | xargs -r kill' EXIT
pids=()
for ((guest = 0; guest < guests && guest < ${#tests[@]}; guest++)); do
    share=()
    for ((index = guest; index < ${#tests[@]}; index += guests)); do share+=("${tests[index]}"); done
    # Whole lines only, since the guests share the terminal.
    "$lab" exec --no-daemons -- "$program" "${flags[@]}" "${share[@]}" > >(grep --line-buffered '') &
    pids+=($!)
done
failed=0
for pid in "${pids[@]}"; do wait "$pid" || failed=$((failed + 1)); done
# For the last of their output.
wait
((failed == 0)) || { echo "test-lab: FAILED in $failed of ${#pids[@]} guests" >&2; exit 1; }
echo "test-lab: all ${#tests[@]} tests passed"
