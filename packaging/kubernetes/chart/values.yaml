image:
  # Required: where you have pushed the image that ../Containerfile builds.
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The text of roceccd.toml. A change restarts the daemons; running jobs keep their limits meanwhile.
config: |
  # Measure and report, but delay nothing. This also holds if the key is left out.
  observe_only = true

# The pods use the node's network, so this is a port of the node's address.
metricsPort: 14791

# Folders on each node. Jobs mount the first two.
hostPaths:
  run: /run/rocecc
  library: /opt/rocecc/lib
  state: /var/lib/rocecc

# A resource of a device plugin that shares all RoCE devices, such as rdma/hca_shared. Without one
# the daemon runs privileged, which is the only other way to /dev/infiniband.
rdmaResource: ""

# A CPU limit would stall the control loop for milliseconds at a time.
resources:
  requests:
    cpu: 500m
    memory: 128Mi

nodeSelector: {}
affinity: {}
# GPU nodes are often tainted.
tolerations:
  - operator: Exists
priorityClassName: ""
maxUnavailable: 10%

# These two need the Prometheus operator. `labels` are those by which it selects objects.
podMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
