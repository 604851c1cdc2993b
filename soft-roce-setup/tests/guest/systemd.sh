#!/bin/bash
# The package's life under systemd. It runs in the guest, with the package as its argument.
set -euo pipefail
package=$1
PATH=/usr/sbin:/usr/bin:/sbin:/bin
config=/etc/rocecc/roceccd.toml
trap 'echo "line $LINENO failed: $BASH_COMMAND"; journalctl --no-pager -u roceccd -n 40' ERR

property() { systemctl show --value --property "$1" roceccd; }
status_has() { rocecc status --json | grep -E "$1" >/dev/null; }
has_flows() { status_has '"qpn"'; }
was_restarted() { [[ $(property NRestarts) == 1 && $(property ActiveState) == active ]]; }
within() {
    local end=$((SECONDS + $1))
    until "${@:2}" 2>/dev/null; do
        ((SECONDS < end)) || return 1
        sleep 1
    done
}

echo "== install"
# A container's policy would forbid starting services.
rm -f /usr/sbin/policy-rc.d
# Or man-db's trigger would read every page of the host's, for minutes.
rm -f /var/lib/man-db/auto-update
dpkg --install "$package"
systemctl is-enabled roceccd
systemctl is-active roceccd
[[ $(ps -o user= "$(property MainPID)") == rocecc ]]
within 30 status_has '"rxe3"'
status_has '"observe_only": true'

echo "== exposure"
systemd-analyze security --no-pager --threshold 25 roceccd | tail -n 1

echo "== reload"
pid=$(property MainPID)
printf 'cc = "dcqcn"\nlink_rate = "20Mbps"\nobserve_only = false\n' >$config
systemctl reload roceccd
within 30 status_has '"cc": "dcqcn"'
cp $config /run/good.toml
echo 'cc = = "swift"' >$config
systemctl reload roceccd || true
sleep 2
status_has '"cc": "dcqcn"'
[[ $(property MainPID) == "$pid" ]]
cp /run/good.toml $config

echo "== restart under an allreduce, by an unprivileged user"
setpriv --reuid nobody --regid nogroup --clear-groups \
    rocecc-allreduce -b 1M -e 1M -n 40 -c 10 --devices rxe0,rxe1 >/run/allreduce.log 2>&1 &
allreduce=$!
within 60 has_flows
systemctl restart roceccd
[[ $(property MainPID) != "$pid" ]]
within 30 has_flows
wait $allreduce
grep 'Out of bounds values : 0 OK' /run/allreduce.log

echo "== watchdog"
kill -STOP "$(property MainPID)"
within 120 was_restarted
journalctl --no-pager -u roceccd | grep -i 'watchdog timeout'
within 30 status_has '"rxe0"'

echo "== purge"
rocecc set --cc swift
dpkg --listfiles rocecc | while read -r file; do [[ -d $file ]] || echo "$file"; done >/run/files
dpkg --purge rocecc
mapfile -t files </run/files
for file in "${files[@]}" /etc/rocecc /var/lib/rocecc /run/rocecc; do [[ ! -e $file ]]; done
[[ -z $(find /etc/systemd/system -name 'roceccd*') && -z $(ps -o pid= -C roceccd) ]]
[[ $(property LoadState) == not-found ]]
