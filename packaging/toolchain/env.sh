# shellcheck shell=bash
# Source this from the top of the repository. `cargo --target "$triple"` then builds for ARCH and
# glibc 2.28, into $ROCECC_BUILT.
#   ARCH     x86_64 or aarch64 [default: this host's]
#   SYSROOT  a tree with that glibc under lib64, usr/lib64 and usr/include; / for this host's own
#            [default: the one that scripts/setup.sh has fetched]

arch=${ARCH:-$(uname -m)}
case $arch in
    x86_64 | amd64) arch=x86_64 ;;
    aarch64 | arm64) arch=aarch64 ;;
    *) echo "ARCH is $arch; allowed: x86_64, aarch64" >&2; exit 2 ;;
esac
triple=$arch-unknown-linux-gnu
target=$(realpath --canonicalize-missing "${CARGO_TARGET_DIR:-target}")
sysroots=${XDG_CACHE_HOME:-$HOME/.cache}/rocecc-conda
export ROCECC_SYSROOT=${SYSROOT:-$sysroots/sysroot-$arch/$arch-conda-linux-gnu/sysroot}
export ROCECC_BUILT=$target/$triple/release
if [[ ! -d $ROCECC_SYSROOT/usr/include ]]; then
    echo "$ROCECC_SYSROOT holds no glibc: run 'ARCH=$arch scripts/setup.sh deb', or set SYSROOT" >&2
    exit 2
fi

# What comes before the names of gcc and binutils, and what runs their programs.
cross='' runner=()
if [[ $arch != "$(uname -m)" ]]; then
    cross=$arch-linux-gnu-
    runner=("qemu-$arch" -L "/usr/$arch-linux-gnu")
fi
export ROCECC_CC=${cross}gcc
variable=${triple//-/_}
export "CMAKE_TOOLCHAIN_FILE_$variable=$PWD/packaging/toolchain/rdma-core.cmake"
# The bindings read this host's verbs headers, as in any build, over the target's C headers.
export "BINDGEN_EXTRA_CLANG_ARGS_$variable=-isystem /usr/$arch-linux-gnu/include"
# The preloaded library needs lld, and rustup brings one.
lld=$(rustc --print target-libdir)/../bin/gcc-ld
# Not the variable for the linker, which would apply to build scripts too. RUSTFLAGS would win.
export "CARGO_TARGET_${variable^^}_RUSTFLAGS=${RUSTFLAGS-} -Clinker=$PWD/packaging/toolchain/cc.sh -Clink-arg=-B$lld"
unset RUSTFLAGS

# run_built PROGRAM ARGUMENTS...
run_built() {
    local verbs=("$ROCECC_BUILT"/build/ibverbs-sys-*/out/build/lib)
    LD_LIBRARY_PATH=${verbs[0]} "${runner[@]}" "$@"
}
