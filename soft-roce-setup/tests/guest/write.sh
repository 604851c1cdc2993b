#!/bin/bash
# An unmodified job: ib_write_bw from host 1 to host 0. It fails unless its rate in Mb/s is between
# the two arguments.
set -euo pipefail
PATH=/usr/bin:/bin
flags=(--gid-index 1 --qp-timeout 19 --iters 8 --CPU-freq --report_gbits)
ib_write_bw --ib-dev rxe0 "${flags[@]}" >/dev/null &
until grep -q ':4853 0*:0000 0A' /proc/net/tcp /proc/net/tcp6; do
    kill -0 $!
    sleep 0.05
done
ib_write_bw --ib-dev rxe1 "${flags[@]}" 127.0.0.1 | awk -v least="$1" -v most="$2" '
    $1 ~ /^[0-9]+$/ { rate = $4 * 1000 }
    END { print rate " Mb/s"; exit !(least <= rate && rate <= most) }'
wait $!
