#!/bin/bash
# Installs an RPM into a root that holds nothing else but the libraries that it requires, with glibc
# 2.28, and runs its programs there.
set -euo pipefail
[[ ${2-} == inside ]] || exec unshare --map-root-user --mount --pid --fork --kill-child "$0" "$(realpath "$1")" inside
package=$1
cd "$(dirname "$0")/../.."
source packaging/toolchain/env.sh
root=$(mktemp -d)
mount -t tmpfs root "$root"
trap 'umount --lazy "$root" && rmdir "$root"' EXIT

query() { rpm --root "$root" --query --package "$package" "$@"; }
newest() { query --requires | sed -n "s/.*($1_\([0-9.]*\)).*/\1/p" | sort --version-sort | tail -n 1; }
[[ $(newest GLIBC) == 2.28 ]]
# No later than what rdma-core 22 has, the oldest that the .deb accepts.
[[ $(newest IBVERBS) == 1.[0-5] ]]
[[ $(query --provides) != *IBVERBS* ]]

# Its scripts need a shell and systemd.
rpm --root "$root" --install --nodeps --noscripts "$package"
rpm --root "$root" --verify --nodeps --nouser --nogroup rocecc
mkdir "$root"/{lib64,proc,dev}
ln -s lib64 "$root/lib"
cp -a "$ROCECC_SYSROOT"/lib64/{ld-*,lib{c,m,dl,pthread,rt,util}[.-]*} "$root/lib64"
verbs=("$ROCECC_BUILT"/build/ibverbs-sys-*/out/build/lib/libibverbs.so.1)
cp "${verbs[0]}" "$sysroots/libgcc/lib/libgcc_s.so.1" "$root/lib64"
mount -t proc proc "$root/proc"
mount --rbind /dev "$root/dev"

inside() {
    env --ignore-environment PATH=/usr/bin:/usr/sbin LD_BIND_NOW=1 LD_DEBUG="${debug-}" /usr/sbin/chroot "$root" "$@"
}
inside /lib64/libc.so.6 | grep 'version 2.28'
for program in rocecc roceccd rocecc-allreduce rocecc-lab rocecc-sim; do inside $program --version; done
inside rocecc check-config
inside rocecc-sim run /usr/share/rocecc/scenarios/incast.toml --set job.0.size=64KiB | grep swift
# The loader only warns of a library that it cannot preload, so its log is searched.
said=$(debug=libs inside rocecc run -- rocecc-sim --version 2>&1)
grep 'calling init: /usr/lib/rocecc/librocecc_verbs.so' <<<"$said"
