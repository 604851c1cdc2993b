# Prometheus alert rules for rocecc. docs/diagnose.md says how to install them.
groups:
  - name: rocecc-fabric
    rules:
      - alert: RoceccPfcStorm
        expr: |
          label_replace(rate(rocecc_port_pause_frames_received_total[2m]), "direction", "receives", "", "") > 1000
          or
          label_replace(rate(rocecc_port_pause_frames_sent_total[2m]), "direction", "sends", "", "") > 1000
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $labels.instance }} {{ $labels.device }} {{ $labels.direction }}
            {{ $value | humanize }} PFC pauses a second at priority {{ $labels.priority }}
          action: >-
            A host that sends pauses is the source: check its PCIe link and memory. If none does,
            look for unpaced traffic with `rocecc top`.

      # A NIC's count includes the CNPs that the daemon saw, so it goes first.
      - record: instance_device:rocecc_cnps_received:rate5m
        expr: |
          sum without (port) (rate(rocecc_port_cnps_received_total[5m]))
          or
          rate(rocecc_cnps_received_total[5m])

      - alert: RoceccCnpSurge
        expr: |
          instance_device:rocecc_cnps_received:rate5m > 1000
          and
          instance_device:rocecc_cnps_received:rate5m
            > 4 * avg_over_time(instance_device:rocecc_cnps_received:rate5m[3h] offset 15m)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.instance }} {{ $labels.device }} receives {{ $value | humanize }} CNPs a second,
            over four times its usual rate
          action: "`rocecc top --sort signals` shows which jobs and peers meet the congestion."

      - alert: RoceccPacketLoss
        expr: rate(rocecc_port_sequence_errors_total[5m]) > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.instance }} {{ $labels.device }} must resend {{ $value | humanize }} times a second
          action: "`rocecc doctor --hosts HOSTS` names a link that loses packets."

      # Only a port that has been up, so that spare ones stay quiet.
      - alert: RoceccPortDown
        expr: rocecc_port_active == 0 and max_over_time(rocecc_port_active[1d]) == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }} port {{ $labels.port }} went down"
          action: Check its cable and the switch's port.

      - alert: RoceccLinkFlapping
        expr: increase(rocecc_port_link_downs_total[1h]) > 2.5
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.device }} port {{ $labels.port }} keeps going down"
          action: Reseat or replace its cable and transceivers.

  # A job sends in bursts, so a scrape may find its flows idle.
  - name: rocecc-jobs
    rules:
      # NCCL gives up after about 30 s, so this one cannot wait.
      - alert: RoceccFlowsStalled
        expr: max_over_time(rocecc_harmed_flows{condition="stalled"}[2m]) > 0
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $value }} flows of job {{ $labels.workload }} on {{ $labels.instance }} {{ $labels.device }}
            get no acknowledgement
          action: "`rocecc why JOB --hosts HOSTS --since 10m` tells a dead peer from a dead link."

      - alert: RoceccFlowsStarved
        expr: max_over_time(rocecc_harmed_flows{condition="starved"}[2m]) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $value }} flows of job {{ $labels.workload }} on {{ $labels.instance }} {{ $labels.device }}
            get almost nothing, behind a queue that other traffic fills
          action: "`rocecc set --cc swift` competes for a share. `rocecc set --observe-only true` lifts every limit."

      - alert: RoceccFlowsCompeting
        expr: max_over_time(rocecc_harmed_flows{condition="competing"}[2m]) > 0
        for: 30m
        labels:
          severity: info
        annotations:
          summary: >-
            {{ $value }} flows of job {{ $labels.workload }} on {{ $labels.instance }} {{ $labels.device }}
            share a queue with traffic that is not paced
          action: "`rocecc top` names the peers. Pace what else sends to them, or give it another class."

      - alert: RoceccFlowsHostLimited
        expr: max_over_time(rocecc_harmed_flows{condition="host-limited"}[2m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $value }} flows of job {{ $labels.workload }} on {{ $labels.instance }} {{ $labels.device }}
            are slowed by their own host
          action: "Give the thread that polls for completions a CPU of its own, near the NIC."

      - alert: RoceccTrialHarm
        expr: count by (workload) (rocecc_trial{state="harm"}) > 0
        labels:
          severity: warning
        annotations:
          summary: "Enforcing slowed job {{ $labels.workload }}, so its trial has left it only observed"
          action: "`rocecc trial JOB --hosts HOSTS` gives the figures. Look for a cap in `rocecc status`."

  - name: rocecc-daemon
    rules:
      # Flows fall back and recover as their traffic comes and goes.
      - alert: RoceccSignalLost
        expr: max_over_time(rocecc_fallback_flows[2m]) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $value }} flows of {{ $labels.instance }} {{ $labels.device }} have lost their
            algorithm's signal, and run swift
          action: "`rocecc doctor --peer HOST` checks the peer's daemon, and whether ECN survives the path."

      - alert: RoceccLoopLate
        expr: histogram_quantile(0.99, rate(rocecc_loop_delay_seconds_bucket[5m])) > 0.001
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            The control loop of {{ $labels.instance }} {{ $labels.device }} is over
            {{ $value | humanizeDuration }} late once in 100 times
          action: Give roceccd a CPU of its own, or set realtime_priority in its config.

      - alert: RoceccLoopHung
        expr: rocecc_device_up == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The control loop of {{ $labels.instance }} {{ $labels.device }} does not answer"
          action: Jobs run unpaced. Read `journalctl -u roceccd`, and restart it.

      - alert: RoceccDaemonDown
        expr: up{job="rocecc"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "roceccd on {{ $labels.instance }} cannot be scraped"
          action: If it is down, jobs run unpaced. `rocecc doctor` on that host says why.
