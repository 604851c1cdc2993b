# How ibverbs-sys builds its copy of rdma-core, which is linked against and never shipped.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_C_COMPILER "${CMAKE_CURRENT_LIST_DIR}/cc.sh")
# The sysroot holds glibc alone.
set(ENV{PKG_CONFIG_LIBDIR} "$ENV{ROCECC_SYSROOT}/usr/lib64/pkgconfig")
set(ENABLE_RESOLVE_NEIGH 0)
set(NO_PYVERBS 1)
