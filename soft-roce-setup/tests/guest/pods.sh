#!/bin/bash
# Does by hand what a kubelet would do with the objects that packaging/tests/chart.sh has saved in the
# current folder. It runs in the guest, with the unpacked package, which the image holds, as its argument.
set -euo pipefail
mkdir -p /etc/rocecc /usr/lib/rocecc
mount --bind "$1/usr/lib/rocecc" /usr/lib/rocecc
PATH=$1/usr/sbin:/usr/sbin:/usr/bin:/sbin:/bin
declare -A fields=(
    [status.hostIP]=10.77.0.1 [metadata.namespace]=team ["metadata.labels['job-name']"]=train
)

# run_container FILE PATH [COMMAND...]: with its own command, unless one is given.
run_container() (
    container=$(jq ".spec.template.spec.$2" "$1")
    while IFS=$'\t' read -r name kind value; do
        [[ $kind == value ]] || value=${fields[$value]}
        while [[ $value =~ \$\(([A-Z_]+)\) ]]; do
            reference=${BASH_REMATCH[1]}
            value=${value/"\$($reference)"/"${!reference}"}
        done
        export "$name=$value"
    done < <(jq -r '.env[]? | [.name] + if .value then ["value", .value]
        else ["field", .valueFrom.fieldRef.fieldPath] end | @tsv' <<<"$container")
    (($# > 2)) && exec "${@:3}"
    eval "exec $(jq -r '.command | @sh' <<<"$container")"
)

jq -r '.spec.template.spec.volumes[].hostPath.path // empty' daemonset.json | xargs mkdir -p
jq -r '.data["roceccd.toml"]' config.json >/etc/rocecc/roceccd.toml
run_container daemonset.json 'initContainers[0]'
run_container daemonset.json 'containers[0]' &
probe=$(jq -r '.spec.template.spec.containers[0] |
    "\(.ports[0].containerPort)\(.readinessProbe.httpGet.path)"' daemonset.json)
curl --fail --silent --show-error --retry 30 --retry-connrefused --retry-delay 1 --noproxy '*' \
    "http://${fields[status.hostIP]}:$probe"

# The config caps the job team/train at 4 Mb/s.
run_container job.json 'containers[0]' "$(dirname "$0")/write.sh" 3.6 4.2
fields[metadata.namespace]=other
run_container job.json 'containers[0]' "$(dirname "$0")/write.sh" 12 20
