#!/bin/bash
# Runs the tests of the library's pure modules on aarch64: under qemu-user, unless this host is one.
# The build is optimised, which is what turns the reduction's loops into NEON. Arguments go to cargo.
set -euo pipefail
cd "$(dirname "$0")/../.."
export ARCH=aarch64
source packaging/toolchain/env.sh
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="env ${runner[*]}"
cargo test --release --package rocecc --lib --target "$triple" "$@"
