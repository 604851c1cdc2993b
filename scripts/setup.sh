#!/bin/bash
# Installs what a make target needs, unattended, on Debian and Ubuntu. Elsewhere it lists what is missing.
set -euo pipefail

usage='usage: scripts/setup.sh build|demo|test|test-all|compat|deb|rpm [--dry-run]'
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
checks=(
    tshark:tshark prometheus:promtool shellcheck:shellcheck curl:curl jq:jq procps:ps python3:python3
    python3-pip:pip3 flake8:flake8 mypy:mypy
)
deb=(dpkg:dpkg-deb binutils:readelf)
rpm=(rpm:rpmbuild binutils:readelf)
slow_checks=(
    openmpi-bin:mpirun libopenmpi-dev:mpicc systemd:systemctl 'python3-pyverbs:/usr/lib*/python3*/site-packages/pyverbs'
    openssl:openssl rdma-core:/usr/share/doc/rdma-core git:git man-db:man ucx-utils:ucx_perftest libfabric-bin:fi_pingpong
)
# Real programs that Debian lacks, as their makers' wheels. Each is unpacked into a folder of its
# name and any suffix after a colon, where the tests look for it. Nothing is installed for Python.
wheels_folder=${XDG_CACHE_HOME:-$HOME/.cache}/rocecc-wheels
nccl=(nvidia-nccl-cu12==2.32.7 nvidia-nccl-cu12==2.28.9:2.28 nvidia-nccl-cu12==2.26.2:2.26)
mooncake='mooncake-transfer-engine-non-cuda==0.3.13.post1'
# What Debian lacks and conda-forge has, each set in a folder of its own.
conda_folder=${XDG_CACHE_HOME:-$HOME/.cache}/rocecc-conda
declare -A conda_sets=(
    [sysroot-x86_64]='sysroot_linux-64=2.28' [sysroot-aarch64]='sysroot_linux-aarch64=2.28'
    [libgcc]='libgcc' [kubernetes]='kubernetes-server kubernetes-client kubernetes-helm etcd'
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

# unpack_wheel NAME==VERSION [SUFFIX]
unpack_wheel() {
    local folder=$wheels_folder/${1%==*}${2:+-$2}
    ! compgen -G "$folder/*-${1#*==}.dist-info" >/dev/null || return 0
    say "will unpack the wheel $1 into $folder"
    ((dry_run)) && return
    rm -rf "$folder" "$folder.partial"
    PIP_ROOT_USER_ACTION=ignore /usr/bin/python3 -m pip install --quiet --no-deps --no-compile --no-cache-dir --only-binary :all: \
        --target "$folder.partial" "$1" || die 1 "pip cannot get $1, which the tests run"
    mv "$folder.partial" "$folder"
}

fetch_conda_set() {
    local folder=$conda_folder/$1 packages
    read -ra packages <<<"${conda_sets[$1]}"
    [[ ! -e $folder/complete ]] || return 0
    say "will fetch ${packages[*]} from conda-forge into $folder"
    ((dry_run)) && return
    command -v micromamba >/dev/null ||
        die 1 "install micromamba. A package can do without: with SYSROOT=/ it needs this host's glibc"
    rm -rf "$folder"
    # A sysroot is only linked against, so this host's own glibc does not matter.
    CONDA_OVERRIDE_GLIBC=2.28 micromamba create --yes --quiet --prefix "$folder" \
        --override-channels --channel conda-forge "${packages[@]}" || die 1 "micromamba cannot get ${packages[*]}"
    touch "$folder/complete"
}

# Adds what packaging/toolchain/env.sh needs to build for an architecture.
add_toolchain() {
    local arch=${1/arm64/aarch64}
    arch=${arch/amd64/x86_64}
    [[ ${conda_sets[sysroot-$arch]-} ]] || die 2 "ARCH is $1; allowed: x86_64, aarch64"
    [[ ${SYSROOT-} ]] || conda+=("sysroot-$arch")
    [[ $arch != "$(uname -m)" ]] || return 0
    local -A debian_names=([x86_64]=amd64 [aarch64]=arm64)
    needs+=("crossbuild-essential-${debian_names[$arch]}:$arch-linux-gnu-gcc" "qemu-user:qemu-$arch")
    [[ ! -d $(rustc --print target-libdir --target "$arch-unknown-linux-gnu") ]] || return 0
    say "will add Rust's library for $arch"
    ((dry_run)) || rustup target add "$arch-unknown-linux-gnu"
}

goal=${1-} dry_run=0 wheels=() conda=()
case $goal in
    build) needs=("${build[@]}") ;;
    deb) needs=("${build[@]}" "${deb[@]}") ;;
    rpm) needs=("${build[@]}" "${rpm[@]}") ;;
    demo) needs=("${build[@]}" "${lab[@]}") ;;
    test) needs=("${build[@]}" "${lab[@]}" "${checks[@]}") wheels=("${nccl[@]}") ;;
    test-all)
        needs=("${build[@]}" "${lab[@]}" "${checks[@]}" "${deb[@]}" "${rpm[@]}" "${slow_checks[@]}")
        wheels=("${nccl[@]}" "$mooncake") conda=(libgcc kubernetes) ;;
    compat) needs=("${build[@]}" "${lab[@]}" git:git curl:curl jq:jq) ;;
    *) die 2 "$usage" ;;
esac
case ${*:2} in
    '') ;;
    --dry-run) dry_run=1 ;;
    *) die 2 "$usage" ;;
esac

check_rust
[[ $goal != deb && $goal != rpm && $goal != test-all ]] || add_toolchain "${ARCH:-$(uname -m)}"
missing=()
for entry in "${needs[@]}"; do
    is_present "$entry" || missing+=("${entry%%:*}")
done
if has_apt; then
    if ((${#missing[@]})) || { [[ $goal != build && $goal != deb ]] && ! knows_a_kernel; }; then
        say "missing: ${missing[*]:-the package lists}; updating apt's lists"
        ((dry_run)) || as_root apt-get update --quiet=2 || say "apt-get update failed; going on with the lists at hand"
    fi
    ((${#missing[@]} == 0)) || install_missing
else
    [[ $goal == build || $goal == deb || ${ROCECC_LAB_KERNEL-} ]] ||
        say "without apt the lab needs ROCECC_LAB_KERNEL: see docs/lab.md"
    ((${#missing[@]} == 0)) || die 1 "install this system's equivalents of these Debian packages: ${missing[*]}"
fi
for wheel in "${wheels[@]}"; do
    IFS=: read -r requirement suffix <<<"$wheel"
    unpack_wheel "$requirement" "$suffix"
done
for name in "${conda[@]}"; do fetch_conda_set "$name"; done
