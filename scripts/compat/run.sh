#!/bin/bash
# Checks that what works with the release still works: its API, its files, and a job across an upgrade.
# Usage: scripts/compat/run.sh [api|files|upgrade]...
set -euo pipefail
cd "$(dirname "$0")/../.."

commit=1cb6b48
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
release=$target/compat/$commit
libraries=(rocecc roceccd rocecc_sim)
checker=${XDG_CACHE_HOME:-$HOME/.cache}/rocecc-tools/bin/cargo-semver-checks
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
    {
        printf '[profile.checked]\ninherits = "release"\n'
        printf 'package.%s.opt-level = 1\n' rocecc{,d,-allreduce,-ctl,-lab,-manual,-sim,-verbs}
    } >>"$release/partial/Cargo.toml"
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
    cargo build --profile checked --workspace --lib --bins --test compat
}

# describe_api SOURCE OUTPUT
describe_api() {
    local rustdoc=$target/compat/rustdoc
    # Only rustdoc needs the unstable JSON format. Told so too, the compiler would build everything again.
    printf '#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec rustdoc "$@"\n' >"$rustdoc" && chmod +x "$rustdoc"
    for library in "${libraries[@]}"; do rm -f "$target/doc/$library.json"; done
    (cd "$1" && RUSTDOC=$rustdoc RUSTDOCFLAGS='-Z unstable-options --output-format json --document-private-items
        --document-hidden-items --cap-lints allow --cfg released_api' cargo doc --profile checked --workspace --lib --no-deps)
    mkdir -p "$2"
    for library in "${libraries[@]}"; do mv "$target/doc/$library.json" "$2"; done
}

check_api() {
    local today=$target/compat/today broken=0
    describe_api "$release/source" "$release/api"
    describe_api . "$today"
    for library in "${libraries[@]}"; do
        say "the API of $library"
        "$checker" semver-checks --release-type minor \
            --baseline-rustdoc "$release/api/$library.json" --current-rustdoc "$today/$library.json" || broken=1
    done
    return "$broken"
}

check_files() {
    build_both
    RELEASE=$release TODAY=$target/checked cargo test --profile checked --workspace --test compat
}

check_upgrade() {
    build_both
    "$release/bin/rocecc-lab" exec --set fabric.hosts=2 -- bash scripts/compat/upgrade.sh "$target/checked" </dev/null
}

(($#)) || set -- api files upgrade
for check; do
    [[ $(type -t "check_$check") ]] || { say "no check '$check'; choose from: api files upgrade"; exit 2; }
done
unpack_release
failed=()
for check; do
    # A subshell in a condition would lose `set -e`.
    set +e
    (set -e; "check_$check")
    status=$?
    set -e
    ((status == 0)) || failed+=("$check")
done
((${#failed[@]} == 0)) || { say "FAILED: ${failed[*]}"; exit 1; }
say "all that $commit offers still works: $*"
