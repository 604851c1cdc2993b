//! Devices and addresses that come and go.

use std::time::Duration;

use rocecc_client::verbs::GidPreference;
use rocecc_client::{admin, run_dir};
use rocecc_core::cc::Name;

use super::stream::Plan;
use super::{flow, lab, pass};
use crate::harness::{Lab, eventually};

const RESCANS: Duration = Duration::from_secs(6);

/// Hosts 1 and 2 crowd host 0, and CNPs must reach them.
fn cnps_arrive(lab: &Lab, gid: GidPreference) {
    // Neighbour discovery has the lowest priority, and would wait for ever on a full link.
    lab.ok("rocecc set --max-rate 10G");
    let _streams = [1, 2].map(|from| Plan { gid, ..Plan::new(from, 0) }.start());
    lab.ok("rocecc set --reset");
    eventually("a CNP arrives", Duration::from_secs(2), || {
        pass(100);
        lab.metric(1, "rocecc_cnps_received_total", &[]) > 0.0
    });
    assert_eq!(flow(1).peer.is_ipv6(), gid.index == Some(0));
    assert_eq!((flow(1).cc, flow(1).marks_from_probes), (Name::Dcqcn, false));
}

#[test]
fn a_device_that_is_removed_is_let_go_and_served_again_when_it_returns() {
    let lab = lab("--cc dcqcn");
    let is_served = || admin::status(&run_dir(), "rxe0").is_ok();
    // The removal returns only when the daemon has closed the device.
    lab.spawn("rdma link delete rxe0").wait_for(RESCANS).ok();
    eventually("the socket goes", RESCANS, || !is_served());
    assert!(!lab.metrics(0).contains("rxe0"));
    lab.ok("rdma link add rxe0 type rxe netdev h0");
    eventually("the socket returns", RESCANS, is_served);
    cnps_arrive(&lab, GidPreference::default());
}

#[test]
fn a_device_that_is_renamed_answers_probes_again() {
    let lab = lab("--cc dcqcn");
    lab.ok("rdma dev set rxe0 name rocep1s0 && rocecc-lab daemon 0 stop");
    let _daemon =
        lab.spawn("exec roceccd --config /run/rocecc-lab/roceccd.toml --device rocep1s0,rxe0");
    let is_served = |device| admin::status(&run_dir(), device).is_ok();
    eventually("it is served", RESCANS, || is_served("rocep1s0"));
    lab.ok("rdma dev set rocep1s0 name rxe0");
    eventually("it is served under its new name", RESCANS, || is_served("rxe0"));
    cnps_arrive(&lab, GidPreference::default());
}

#[test]
fn feedback_works_over_ipv6() {
    let lab = lab("--cc dcqcn");
    cnps_arrive(&lab, GidPreference { index: Some(0), ..GidPreference::default() });
}

#[test]
#[ignore = "slow"]
fn feedback_works_on_a_vlan_that_is_added_later() {
    let lab = lab("--cc dcqcn");
    let for_each_host = |commands: &str| {
        format!(
            "for n in 0 1 2; do a=10.78.0.$((n + 1)) t=$((2000 + n)) v=h$n.7; echo \"{commands}\"; done | ip -batch -"
        )
    };
    let rules = |verb: &str| {
        format!("rule {verb} pref 100 iif $v lookup local\nrule {verb} pref 200 from $a lookup $t")
    };
    lab.ok(&for_each_host(&format!(
        "link add link h$n name $v up type vlan id 7\naddress add $a/24 dev $v\nroute add 10.78.0.0/24 dev $v table $t\n{}",
        rules("add"))));
    pass(1100);
    let range = Some("10.78.0.0/24".parse().unwrap());
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        cnps_arrive(&lab, GidPreference { range, ..GidPreference::default() });
    }));
    lab.ok(&for_each_host(&format!("link delete $v\n{}", rules("delete"))));
    assert!(outcome.is_ok());
}
