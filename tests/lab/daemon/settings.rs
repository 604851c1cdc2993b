//! `rocecc set` under load, and what a running job sees of a restart.

use rocecc_core::cc::Name;

use super::stream::Plan;
use super::{flow, lab, pass, shares, status};

#[track_caller]
fn assert_near(actual: f64, expected: f64, tolerance: f64) {
    assert!((actual / expected - 1.0).abs() < tolerance, "{actual:.4}, not {expected:.4}");
}

#[test]
fn every_algorithm_takes_over_a_running_flow() {
    let lab = lab("--cc swift");
    let streams = [Plan::new(1, 0).start()];
    pass(100);
    for &name in Name::ALL.iter().rev() {
        lab.ok(&format!("rocecc set --device rxe1 --cc {name}"));
        let share = shares(&streams, if name == Name::None { 300 } else { 120 })[0];
        assert_eq!(flow(1).cc, name);
        assert!(share > 0.6, "{name} uses {share} of the link");
    }
}

#[test]
fn a_cap_holds_across_processes_by_weight_and_over_a_restart() {
    let lab = lab("--cc swift");
    let streams =
        [("heavy", 0), ("light", 2)].map(|(job, to)| Plan { job, ..Plan::new(1, to) }.start());
    lab.ok("rocecc set --max-rate 7.5G && rocecc set --job heavy --weight 2");
    for _ in ["as set", "after a restart"] {
        pass(400);
        let shares = shares(&streams, 600);
        assert_near(shares[0] + shares[1], 0.3, 0.05);
        assert_near(shares[0] / shares[1], 2.0, 0.1);
        lab.daemon(1, "restart");
    }
    assert!(lab.ok("rocecc status --device rxe1").contains("7.5Gbps (set; the config has none)"));
    lab.ok("rocecc set --reset && rocecc set --user root --max-rate 2.5G");
    pass(400);
    assert_near(shares(&streams, 1000).iter().sum(), 0.1, 0.05);
}

#[test]
fn observing_reports_a_rate_and_delays_nothing() {
    let lab = lab("--cc swift");
    lab.ok("rocecc set --observe-only true --max-rate 5G");
    let streams = [Plan::new(1, 0).start()];
    pass(200);
    assert!(shares(&streams, 400)[0] > 0.75);
    assert_near(flow(1).rate_bps.unwrap(), 5e9, 0.05);
    assert_eq!(lab.metric(1, "rocecc_throttled_seconds_total", &[]), 0.0);
    assert!(lab.metric(1, "rocecc_rtt_seconds_count", &[]) > 0.0);
    assert!(status(1).settings.observe_only);
}

#[test]
fn limits_outlast_a_frozen_daemon_then_lapse_and_return() {
    let lab = lab("--cc swift");
    lab.ok("rocecc set --max-rate 2.5G");
    let streams = [Plan::new(1, 0).start()];
    pass(200);
    lab.daemon(1, "freeze");
    assert_near(shares(&streams, 700)[0], 0.1, 0.1);
    pass(1400);
    assert!(shares(&streams, 200)[0] > 0.75);
    lab.daemon(1, "thaw");
    pass(800);
    assert_near(shares(&streams, 700)[0], 0.1, 0.1);
}
