# shellcheck shell=bash
# shellcheck disable=SC2034  # The scripts that source it use the variables.
# What the packages share. Source it from the top of the repository.

umask 022
source packaging/toolchain/env.sh
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
export SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/root
docs=$root/usr/share/doc/rocecc

add_file() { install -D --mode "${3:-644}" "$1" "$root/$2"; }

add_compiled() {
    install -D --mode "$1" --strip --strip-program "${cross}strip" "$ROCECC_BUILT/$2" "$root/$3/$2"
}

add_program() {
    add_compiled 755 "$1" "$2"
    run_built "$ROCECC_BUILT/$1" --write-manual "$root/usr/share"
}

# Builds everything, and lays it out under $root as it is installed.
stage() {
    cargo build --release --workspace --target "$triple"
    local program man=$root/usr/share/man
    for program in rocecc rocecc-allreduce rocecc-lab rocecc-sim; do add_program "$program" usr/bin; done
    add_program roceccd usr/sbin
    mkdir "$man/man8"
    sed 's/^\.TH roceccd 1/.TH roceccd 8/' "$man/man1/roceccd.1" >"$man/man8/roceccd.8"
    rm "$man/man1/roceccd.1"
    gzip -9n "$man"/man?/*
    add_compiled 644 librocecc_verbs.so usr/lib/rocecc
    add_compiled 644 librocecc_slurm.so usr/lib/rocecc
    add_file packaging/slurm/enroot.fstab usr/share/rocecc/enroot.fstab
    add_file packaging/slurm/task-prolog.sh usr/lib/rocecc/slurm-task-prolog 755
    add_file daemon/roceccd.service usr/lib/systemd/system/roceccd.service
    add_file daemon/roceccd.toml etc/rocecc/roceccd.toml
    mkdir "$root/etc/rocecc/roceccd.toml.d"
    add_file packaging/roceccd.default etc/default/roceccd
    add_file packaging/sysusers.conf usr/lib/sysusers.d/rocecc.conf
    add_file LICENSE usr/share/doc/rocecc/copyright
    mkdir -p "$root/usr/share/rocecc"
    cp -r --no-preserve=mode scenarios monitoring "$root/usr/share/rocecc"
    rm -r "$root/usr/share/rocecc/monitoring/tests"
    cp -r --no-preserve=mode README.md CHANGELOG.md docs "$docs"
}

# The newest symbol version that anything under $root takes from glibc.
glibc_needed() {
    readelf --version-info --wide "$root"/usr/{bin,sbin}/* "$root"/usr/lib/rocecc/*.so |
        sed -n 's/.*Name: GLIBC_\([0-9.]*\) .*/\1/p' | sort --version-sort | tail -n 1
}
