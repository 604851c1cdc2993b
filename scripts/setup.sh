#!/bin/bash
# Installs what a make target needs, unattended, on Debian and Ubuntu. Elsewhere it lists what is missing.
set -euo pipefail

usage='usage: scripts/setup.sh build|demo|test|test-all|deb [--dry-run]'
PATH=$PATH:/usr/sbin:/sbin

# Each entry is a Debian package and, for other systems, a program or file that shows its presence.
build=(
    build-essential:cc cmake:cmake pkg-config:pkg-config 'libclang-dev:/usr/lib*/libclang.so*'
    libnl-3-dev:/usr/include/libnl3 libnl-route-3-dev:/usr/include/libnl3/netlink/route
    libibverbs-dev:/usr/include/infiniband/verbs.h
)
# The rxe provider is in ibverbs-providers, which libibverbs only recommends.
lab=(
    qemu-system-x86:qemu-system-x86_64 iproute2:rdma xz-utils:xz zstd:zstd util-linux:setsid
    'ibverbs-providers:/usr/lib*/libibverbs/librxe*' ibverbs-utils:ibv_rc_pingpong rdmacm-utils:rping
    perftest:ib_write_bw
)
checks=(tshark:tshark prometheus:promtool shellcheck:shellcheck curl:curl jq:jq procps:ps python3:python3)
packaging=(dpkg-dev:dpkg-shlibdeps)
slow_checks=(
    openmpi-bin:mpirun libopenmpi-dev:mpicc systemd:systemctl 'python3-pyverbs:/usr/lib*/python3*/site-packages/pyverbs'
    rdma-core:/usr/share/doc/rdma-core git:git man-db:man
)

say() { echo "setup: $*" >&2; }
die() { say "$2"; exit "$1"; }

check_rust() {
    local wanted found
    wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$(dirname "$0")/../Cargo.toml")
    local remedy="Rust $wanted or later is needed, and distributions ship an older one: install rustup"
    found=$(cargo --version 2>/dev/null | cut -d' ' -f2) || true
    [[ $found ]] || die 1 "cargo is missing. $remedy, then run 'rustup default stable'"
    printf '%s\n' "$wanted" "$found" | sort --version-sort --check=quiet ||
        die 1 "cargo $found is too old. $remedy, or run 'rustup update stable'"
    [[ $goal == test* ]] || return 0
    for component in clippy:clippy fmt:rustfmt; do
        cargo "${component%:*}" --version &>/dev/null && continue
        command -v rustup >/dev/null || die 1 "'cargo ${component%:*}' is missing: install ${component#*:}"
        say "will add the Rust component ${component#*:}"
        ((dry_run)) || rustup component add "${component#*:}"
    done
}

has_apt() { command -v apt-get >/dev/null && command -v dpkg-query >/dev/null; }

is_present() {
    if has_apt; then
        dpkg-query --show --showformat '${db:Status-Status}\n' "${1%%:*}" 2>/dev/null | grep -qx installed
    else
        command -v "${1#*:}" >/dev/null || compgen -G "${1#*:}" >/dev/null
    fi
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    else
        sudo --non-interactive true 2>/dev/null || { [[ -t 0 ]] && sudo true; } ||
            die 1 "this needs root; run as root: apt-get update && apt-get install --no-install-recommends ${missing[*]}"
        sudo "$@"
    fi
}

# The lab downloads its guest's kernel through apt, which needs the package lists.
knows_a_kernel() {
    [[ $(apt-cache depends linux-image-amd64 linux-image-generic 2>/dev/null) == *Depends:* ]]
}

# The packages that apt would install (Inst) or remove (Remv).
planned() { awk -v verb="$1" '$1 == verb { printf "%s ", $2 }' <<<"$plan"; }

install_missing() {
    local install=(apt-get install --yes --quiet --no-install-recommends "${missing[@]}") plan added
    plan=$("${install[@]}" --simulate) || die 1 "apt cannot install ${missing[*]}"
    read -ra added <<<"$(planned Inst)"
    say "will install ${missing[*]} (${#added[@]} packages with their dependencies)"
    [[ -z $(planned Remv) ]] || say "will REMOVE, as they conflict: $(planned Remv)"
    ((dry_run)) && return
    # Debian's prometheus package starts a server, but the tests need only its programs.
    local had_prometheus=1
    [[ " ${missing[*]} " != *' prometheus '* ]] || had_prometheus=0
    as_root env DEBIAN_FRONTEND=noninteractive "${install[@]}"
    if ((!had_prometheus)) && [[ -d /run/systemd/system ]]; then
        as_root systemctl disable --now prometheus
    fi
}

goal=${1-} dry_run=0
case $goal in
    build) needs=("${build[@]}") ;;
    deb) needs=("${build[@]}" "${packaging[@]}") ;;
    demo) needs=("${build[@]}" "${lab[@]}") ;;
    test) needs=("${build[@]}" "${lab[@]}" "${checks[@]}") ;;
    test-all) needs=("${build[@]}" "${lab[@]}" "${checks[@]}" "${packaging[@]}" "${slow_checks[@]}") ;;
    *) die 2 "$usage" ;;
esac
case ${*:2} in
    '') ;;
    --dry-run) dry_run=1 ;;
    *) die 2 "$usage" ;;
esac

check_rust
missing=()
for entry in "${needs[@]}"; do
    is_present "$entry" || missing+=("${entry%%:*}")
done
if ! has_apt; then
    [[ $goal != demo && $goal != test* || ${ROCECC_LAB_KERNEL-} ]] ||
        say "without apt the lab needs ROCECC_LAB_KERNEL: see docs/lab.md"
    ((${#missing[@]} == 0)) || die 1 "install this system's equivalents of these Debian packages: ${missing[*]}"
    exit 0
fi
if ((${#missing[@]})) || { [[ $goal == demo || $goal == test* ]] && ! knows_a_kernel; }; then
    say "missing: ${missing[*]:-the package lists}; updating apt's lists"
    ((dry_run)) || as_root apt-get update --quiet=2 || say "apt-get update failed; going on with the lists at hand"
fi
((${#missing[@]} == 0)) || install_missing
