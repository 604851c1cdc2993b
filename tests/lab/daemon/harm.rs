//! A paced flow beside traffic that nothing paces shows its plight wherever an operator looks.

use std::time::Duration;

use super::lab;
use super::stream::Plan;
use crate::harness::eventually;

fn shows(cc: &str, condition: &str) {
    let lab = lab(&format!("--cc {cc}"));
    lab.ok("rocecc set --device rxe2 --cc none");
    let harmed = || lab.metric(1, "rocecc_harmed_flows", &[&format!("\"{condition}\"")]);
    let doctor = || lab.sh("rocecc doctor --device rxe1").stdout;
    let _paced = Plan::new(1, 0).start();
    super::pass(300);
    assert!(harmed() == 0.0 && doctor().contains("ok    flows"));

    let _unpaced = Plan::new(2, 0).start();
    let limit = Duration::from_secs(30);
    eventually("the metrics show it", limit, || harmed() == 1.0);
    let warning = format!("WARN  flows      1 of 1 flows {condition}");
    eventually("the doctor warns", limit, || doctor().contains(&warning));
    for command in ["status", "status --json", "top -d 50ms"] {
        let command = format!("rocecc {command} --device rxe1");
        eventually(&command, limit, || lab.ok(&command).contains(condition));
    }
}

#[test]
fn a_flow_that_gives_way_shows_as_starved() {
    shows("timely", "starved");
}

#[test]
fn a_flow_that_does_not_shows_as_competing() {
    shows("swift", "competing");
}
