#!/bin/bash
# ROCECC_CC, with the headers and libraries of ROCECC_SYSROOT ahead of this host's. gcc's --sysroot
# alone is not enough: it still searches the folders beside the compiler first.
root=$ROCECC_SYSROOT
# ibverbs-sys builds a libibverbs for its bindings. Linking to it needs none for this architecture.
verbs=("$ROCECC_BUILT"/build/ibverbs-sys-*/out/build/lib)
# The compiler's own libgcc_s names newer symbols, which the one on the user's host does not.
exec "$ROCECC_CC" --sysroot="$root" -isystem "$root/usr/include" -B"$root/usr/lib64" \
    -L"$root/usr/lib64" -L"$root/lib64" "${verbs[@]/#/-L}" "$@" -Wl,--allow-shlib-undefined
