#!/bin/busybox sh
# shellcheck shell=dash
# The virtual machine's first process. The snapshot is taken while it waits in `read`: after the
# slow part of a boot, and before any mount of the host's files, which QEMU could not save.
set -e
/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev
for module in /modules/*; do insmod "$module"; done
rm -r /modules

until [ -e /dev/vport0p1 ] || [ -e /dev/vport1p1 ] || [ -e /dev/vport2p1 ]; do sleep 0.1; done
exec 3<>"$(echo /dev/vport?p1)"
echo ready >&3
IFS= read -r lab <&3

mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,cache=loose,ro root /lower
mount -t tmpfs -o mode=755 rw /rw
mkdir /rw/upper /rw/work
mount -t overlay -o lowerdir=/lower,upperdir=/rw/upper,workdir=/rw/work root /new
exec switch_root /new "$lab" init <&3 3<&-
