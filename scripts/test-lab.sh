#!/bin/bash
# Runs the tests in tests/lab inside the lab, all in one virtual machine.
# Arguments go to the test program: a filter, --nocapture, --include-ignored for the slow ones.
set -euo pipefail
cd "$(dirname "$0")/.."

cargo build --release --workspace --lib --bins --test lab
lab=${CARGO_TARGET_DIR:-target}/release/rocecc-lab
runner="target.'cfg(all())'.runner = ['$(realpath "$lab")', 'exec', '--no-daemons', '--']"
exec cargo test --release --workspace --test lab --config "$runner" -- --test-threads 1 "$@"
