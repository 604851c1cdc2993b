# promtool test rules monitoring/tests/alerts.yml
# In each test, the hosts other than `bad` come close to the alert and must not raise it.
rule_files:
  - ../alerts.yml

tests:
  - name: a storm of pauses, in either direction, but not a burst
    interval: 30s
    input_series:
      - series: rocecc_port_pause_frames_received_total{instance="bad",device="mlx5_0",port="1",priority="3"}
        values: 0+90000x20
      - series: rocecc_port_pause_frames_sent_total{instance="bad",device="mlx5_0",port="1",priority="3"}
        values: 0+60000x20
      - series: rocecc_port_pause_frames_received_total{instance="light",device="mlx5_0",port="1",priority="3"}
        values: 0+20000x20
      - series: rocecc_port_pause_frames_received_total{instance="burst",device="mlx5_0",port="1",priority="3"}
        values: 0x14 900000x6
    alert_rule_test:
      - alertname: RoceccPfcStorm
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, device: mlx5_0, port: "1", priority: "3", direction: receives}
            exp_annotations:
              summary: bad mlx5_0 receives 3k PFC pauses a second at priority 3
              action: &storm "A host that sends pauses is the source: check its PCIe link and memory. If none does, look for unpaced traffic with `rocecc top`."
          - exp_labels: {severity: critical, instance: bad, device: mlx5_0, port: "1", priority: "3", direction: sends}
            exp_annotations:
              summary: bad mlx5_0 sends 2k PFC pauses a second at priority 3
              action: *storm

  - name: a surge of CNPs, at a NIC or at the daemon, but not a steady load or a trickle
    interval: 1m
    input_series:
      - series: rocecc_port_cnps_received_total{instance="bad",device="mlx5_0",port="1"}
        values: 0+6000x60 660000+300000x20
      - series: rocecc_cnps_received_total{instance="bad",device="mlx5_0"}
        values: 0x81
      - series: rocecc_cnps_received_total{instance="bad",device="rxe0"}
        values: 0x60 120000+120000x20
      - series: rocecc_port_cnps_received_total{instance="steady",device="mlx5_0",port="1"}
        values: 0+300000x81
      - series: rocecc_cnps_received_total{instance="trickle",device="rxe0"}
        values: 0x60 6000+6000x20
    alert_rule_test:
      - alertname: RoceccCnpSurge
        eval_time: 60m
      - alertname: RoceccCnpSurge
        eval_time: 72m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, device: mlx5_0}
            exp_annotations:
              summary: bad mlx5_0 receives 5k CNPs a second, over four times its usual rate
              action: &surge "`rocecc top --sort signals` shows which jobs and peers meet the congestion."
          - exp_labels: {severity: warning, instance: bad, device: rxe0}
            exp_annotations:
              summary: bad rxe0 receives 2k CNPs a second, over four times its usual rate
              action: *surge

  - name: steady loss, but not a counter that starts again
    interval: 1m
    input_series:
      - series: rocecc_port_sequence_errors_total{instance="bad",device="rxe0",port="1"}
        values: 0+300x20
      - series: rocecc_port_sequence_errors_total{instance="restarted",device="rxe0",port="1"}
        values: 900000x10 0+1x10
    alert_rule_test:
      - alertname: RoceccPacketLoss
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, device: rxe0, port: "1"}
            exp_annotations:
              summary: bad rxe0 must resend 5 times a second
              action: "`rocecc doctor --hosts HOSTS` names a link that loses packets."

  - name: a port that went down, but not a spare one
    interval: 1m
    input_series:
      - series: rocecc_port_active{instance="bad",device="rxe0",port="1"}
        values: 1x5 0x5
      - series: rocecc_port_active{instance="spare",device="rxe0",port="1"}
        values: 0x11
    alert_rule_test:
      - alertname: RoceccPortDown
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, device: rxe0, port: "1"}
            exp_annotations:
              summary: bad rxe0 port 1 went down
              action: Check its cable and the switch's port.

  - name: a link that flaps, but not one that went down once
    interval: 1m
    input_series:
      - series: rocecc_port_link_downs_total{instance="bad",device="rxe0",port="1"}
        values: 4x5 5 6 7x5
      - series: rocecc_port_link_downs_total{instance="once",device="rxe0",port="1"}
        values: 4x5 5x7
    alert_rule_test:
      - alertname: RoceccLinkFlapping
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, device: rxe0, port: "1"}
            exp_annotations:
              summary: bad rxe0 port 1 keeps going down
              action: Reseat or replace its cable and transceivers.

  - name: harm that keeps coming back, by its kind, but not a passing one
    interval: 1m
    input_series:
      - series: rocecc_harmed_flows{instance="bad",device="rxe0",workload="job0",condition="starved"}
        values: 2x30 0 2 0 2 0 2
      - series: rocecc_harmed_flows{instance="passing",device="rxe0",workload="job0",condition="starved"}
        values: 0x33 8x2
      - series: rocecc_harmed_flows{instance="bad",device="rxe0",workload="job1",condition="competing"}
        values: 3x30 0 3 0 3 0 3
      - series: rocecc_harmed_flows{instance="passing",device="rxe0",workload="job1",condition="competing"}
        values: 0x10 8x25
      - series: rocecc_harmed_flows{instance="bad",device="rxe0",workload="job2",condition="host-limited"}
        values: 4x30 0 4 0 4 0 4
      - series: rocecc_harmed_flows{instance="passing",device="rxe0",workload="job2",condition="host-limited"}
        values: 0x28 8x7
    alert_rule_test:
      - alertname: RoceccFlowsStarved
        eval_time: 36m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, device: rxe0, workload: job0, condition: starved}
            exp_annotations:
              summary: 2 flows of job job0 on bad rxe0 get almost nothing, behind a queue that other traffic fills
              action: "`rocecc set --cc swift` competes for a share. `rocecc set --observe-only true` lifts every limit."
      - alertname: RoceccFlowsCompeting
        eval_time: 36m
        exp_alerts:
          - exp_labels: {severity: info, instance: bad, device: rxe0, workload: job1, condition: competing}
            exp_annotations:
              summary: 3 flows of job job1 on bad rxe0 share a queue with traffic that is not paced
              action: "`rocecc top` names the peers. Pace what else sends to them, or give it another class."
      - alertname: RoceccFlowsHostLimited
        eval_time: 36m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, device: rxe0, workload: job2, condition: host-limited}
            exp_annotations:
              summary: 4 flows of job job2 on bad rxe0 are slowed by their own host
              action: "Give the thread that polls for completions a CPU of its own, near the NIC."

  - name: a signal that keeps getting lost, but not one that is lost once
    interval: 1m
    input_series:
      - series: rocecc_fallback_flows{instance="bad",device="rxe0"}
        values: 3 0 3 0 3 0 3 0 3 0
      - series: rocecc_fallback_flows{instance="once",device="rxe0"}
        values: 0x6 3 0 0
    alert_rule_test:
      - alertname: RoceccSignalLost
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, device: rxe0}
            exp_annotations:
              summary: 3 flows of bad rxe0 have lost their algorithm's signal, and run swift
              action: "`rocecc doctor --peer HOST` checks the peer's daemon, and whether ECN survives the path."

  - name: a late loop, but not one that is seldom late or idle
    interval: 1m
    input_series:
      - {series: 'rocecc_loop_delay_seconds_bucket{instance="bad",device="rxe0",le="0.000512"}', values: 0+900x20}
      - {series: 'rocecc_loop_delay_seconds_bucket{instance="bad",device="rxe0",le="0.004096"}', values: 0+950x20}
      - {series: 'rocecc_loop_delay_seconds_bucket{instance="bad",device="rxe0",le="+Inf"}', values: 0+1000x20}
      - {series: 'rocecc_loop_delay_seconds_bucket{instance="seldom",device="rxe0",le="0.000512"}', values: 0+995x20}
      - {series: 'rocecc_loop_delay_seconds_bucket{instance="seldom",device="rxe0",le="0.004096"}', values: 0+995x20}
      - {series: 'rocecc_loop_delay_seconds_bucket{instance="seldom",device="rxe0",le="+Inf"}', values: 0+1000x20}
      - {series: 'rocecc_loop_delay_seconds_bucket{instance="idle",device="rxe0",le="0.004096"}', values: 0x20}
      - {series: 'rocecc_loop_delay_seconds_bucket{instance="idle",device="rxe0",le="+Inf"}', values: 50x20}
    alert_rule_test:
      - alertname: RoceccLoopLate
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, device: rxe0}
            exp_annotations:
              summary: The control loop of bad rxe0 is over 4.096ms late once in 100 times
              action: Give roceccd a CPU of its own, or set realtime_priority in its config.

  - name: a hung loop and a daemon that is down, but not a restart or another exporter
    interval: 1m
    input_series:
      - {series: 'rocecc_device_up{instance="bad",device="rxe0"}', values: 1 0x9}
      - {series: 'rocecc_device_up{instance="restarted",device="rxe0"}', values: 1x7 0 1}
      - {series: 'up{job="rocecc",instance="bad"}', values: 1 0x9}
      - {series: 'up{job="rocecc",instance="restarted"}', values: 1x6 0 0 1}
      - {series: 'up{job="node",instance="other"}', values: 0x10}
    alert_rule_test:
      - alertname: RoceccLoopHung
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, device: rxe0}
            exp_annotations:
              summary: The control loop of bad rxe0 does not answer
              action: Jobs run unpaced. Read `journalctl -u roceccd`, and restart it.
      - alertname: RoceccDaemonDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, job: rocecc, instance: bad}
            exp_annotations:
              summary: roceccd on bad cannot be scraped
              action: If it is down, jobs run unpaced. `rocecc doctor` on that host says why.

  - name: one alert for a job whose trial shows harm, however many hosts it has
    interval: 1m
    input_series:
      - series: rocecc_trial{instance="bad",device="rxe0",workload="job0",state="harm"}
        values: 1x2
      - series: rocecc_trial{instance="bad",device="rxe1",workload="job0",state="harm"}
        values: 1x2
      - series: rocecc_trial{instance="good",device="rxe0",workload="job1",state="gain"}
        values: 1x2
    alert_rule_test:
      - alertname: RoceccTrialHarm
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, workload: job0}
            exp_annotations:
              summary: Enforcing slowed job job0, so its trial has left it only observed
              action: "`rocecc trial JOB --hosts HOSTS` gives the figures. Look for a cap in `rocecc status`."

  - name: a flow that stalls, even if its job dies before the next scrape
    interval: 1m
    input_series:
      - series: rocecc_harmed_flows{instance="bad",device="rxe0",workload="job0",condition="stalled"}
        values: 0 0 3 0
      - series: rocecc_harmed_flows{instance="earlier",device="rxe0",workload="job0",condition="stalled"}
        values: 3 0 0 0
    alert_rule_test:
      - alertname: RoceccFlowsStalled
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, device: rxe0, workload: job0, condition: stalled}
            exp_annotations:
              summary: 3 flows of job job0 on bad rxe0 get no acknowledgement
              action: "`rocecc why JOB --hosts HOSTS --since 10m` tells a dead peer from a dead link."
