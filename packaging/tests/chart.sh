#!/bin/bash
# Installs the chart and the examples on a real API server, and saves what it made of them in the
# current folder. No node runs them.
set -euo pipefail
# A network of its own holds nothing but this test's servers, and a PID namespace ends them with it.
[[ ${1-} == inside ]] || exec unshare --map-root-user --net --pid --fork --kill-child "$0" inside
ip link set lo up
PATH=${XDG_CACHE_HOME:-$HOME/.cache}/rocecc-conda/kubernetes/bin:$PATH
kubernetes=$(dirname "$0")/../kubernetes
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export HOME=$work KUBECONFIG=$work/kubeconfig

openssl genrsa -out "$work/accounts.key" 2048 2>/dev/null
echo 'test,admin,1,system:masters' >"$work/tokens.csv"
etcd --data-dir "$work/etcd" &>"$work/etcd.log" &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 --advertise-address 127.0.0.1 \
    --endpoint-reconciler-type none --cert-dir "$work" --token-auth-file "$work/tokens.csv" \
    --service-account-issuer test --service-account-key-file "$work/accounts.key" \
    --service-account-signing-key-file "$work/accounts.key" --service-cluster-ip-range 10.0.0.0/24 \
    --allow-privileged &>"$work/server.log" &
server=$!
cat >"$KUBECONFIG" <<CONFIG
clusters: [{name: test, cluster: {server: "https://127.0.0.1:6443", certificate-authority: $work/apiserver.crt}}]
users: [{name: test, user: {token: test}}]
contexts: [{name: test, context: {cluster: test, user: test}}]
current-context: test
CONFIG
chmod 600 "$KUBECONFIG"
until kubectl get --raw /readyz &>/dev/null; do
    if ((SECONDS > 600)) || ! kill -0 $server; then
        tail "$work"/*.log
        exit 1
    fi
    sleep 1
done

# PROMETHEUS_CRDS may name a file with the operator's own definitions. These take any content.
for kind in PodMonitor PrometheusRule; do
    cat <<DEFINITION
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: ${kind,,}s.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: $kind, plural: ${kind,,}s}
  versions:
    - {name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
DEFINITION
done >"$work/definitions.yaml"
kubectl create --filename "${PROMETHEUS_CRDS:-$work/definitions.yaml}"
kubectl wait --for condition=established --all customresourcedefinitions

cat >"$work/values.yaml" <<'VALUES'
image: {repository: example.invalid/rocecc}
config: |
  link_rate = "20Mbps"
  observe_only = false
  [[policy]]
  job = "team/train"
  max_rate = "4Mbps"
VALUES
chart=(rocecc "$kubernetes/chart" --values "$work/values.yaml")
everything=(--set 'rdmaResource=rdma/hca_shared,podMonitor.enabled=true,prometheusRule.enabled=true,dashboard.enabled=true')

# The server makes no pod of a DaemonSet by itself, and checks a pod more closely than a template.
check_pod() {
    kubectl get daemonset rocecc --output json | tee daemonset.json |
        jq '{apiVersion: "v1", kind: "Pod", metadata: {name: "pod"}, spec: .spec.template.spec}' |
        kubectl create --dry-run=server --validate=strict --filename -
}

# refused HINT FLAGS...
refused() {
    local said
    ! said=$(helm upgrade "${chart[@]}" "${@:2}" 2>&1) && grep -F "$1" <<<"$said"
}

kubectl create serviceaccount default
helm lint --strict "${chart[@]:1}" "${everything[@]}"
helm template "${chart[@]}" "${everything[@]}" | kubectl create --dry-run=server --validate=strict --filename -
helm install "${chart[@]}"
check_pod
helm upgrade "${chart[@]}" "${everything[@]}"
check_pod
jq -e '.spec.template.spec.containers[0] | .resources.limits["rdma/hca_shared"] == "1" and (.securityContext.privileged | not)' daemonset.json
kubectl get configmap rocecc --output json >config.json
kubectl get prometheusrule rocecc --output json | jq .spec >"$work/rules.json"
promtool check rules "$work/rules.json" | grep 'SUCCESS: [1-9]'
kubectl create --validate=strict --filename "$kubernetes/examples"
kubectl get job train --output json >job.json

echo "== a config that leaves observe_only to a job's rule does not enforce for the others"
printf '[[policy]]\njob = "a"\nobserve_only = false\n' >"$work/one-job.toml"
helm template "${chart[@]}" --set-file config="$work/one-job.toml" |
    grep -F 'roceccd.toml: "observe_only = true\n[[policy]]'

refused podmonitor --set podmonitor.enabled=true
refused image.repository --set image.repository=
refused maxUnavailable --set maxUnavailable=most
