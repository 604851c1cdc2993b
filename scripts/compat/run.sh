#!/bin/bash
# Builds the last release, and checks that its running job survives an upgrade to today's daemons.
set -euo pipefail
cd "$(dirname "$0")/../.."

commit=af1150e
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
release=$target/compat/$commit
# The release is built in today's folder too, which spares building the dependencies again.
export CARGO_TARGET_DIR=$target

say() { echo "compat: $*" >&2; }

unpack_release() {
    [[ ! -d $release/source ]] || return 0
    git cat-file -e "$commit^{commit}" || { say "this clone lacks $commit: run git fetch --unshallow"; return 1; }
    rm -rf "$release/partial" && mkdir -p "$release/partial"
    git archive "$commit" | tar -x -C "$release/partial"
    # With the same version, cargo would take its products for today's.
    sed -i '0,/^version = ".*"/s//version = "0.0.1"/' "$release/partial/Cargo.toml"
    # It shares today's dependencies. Optimising its own crates fully would take longer than their runs.
    printf '[profile.checked.package.%s]\nopt-level = 1\n' rocecc{,d,-allreduce,-ctl,-lab,-manual,-sim,-verbs} \
        >>"$release/partial/Cargo.toml"
    mv "$release/partial" "$release/source"
}

build_both() {
    if [[ ! -d $release/bin ]]; then
        say "building $commit (once)"
        (cd "$release/source" && cargo build --profile checked --workspace --lib --bins)
        mkdir -p "$release/partial"
        cp "$target"/checked/{rocecc{,d,-allreduce,-lab,-sim},librocecc_verbs.so} "$release/partial"
        mv "$release/partial" "$release/bin"
        # A cdylib's file name has no hash, so cargo would take the release's for today's.
        rm "$target/checked/deps/librocecc_verbs.so"
    fi
    cargo build --profile checked --workspace --lib --bins
}

unpack_release
build_both
"$release/bin/rocecc-lab" exec --set fabric.hosts=2 -- bash scripts/compat/upgrade.sh "$target/checked" </dev/null
say "a job of $commit survives the upgrade"
