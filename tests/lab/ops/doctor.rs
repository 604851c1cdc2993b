//! Each fault is staged for real, and must get its message and its fix.

use std::time::Duration;

use serde_json::Value;

use super::{FABRIC, start_incast};
use crate::harness::{Lab, eventually};

const DOCTOR: &str = "rocecc doctor --json --device rxe0";
const TO_PEER: &str = "rocecc doctor --json --device rxe0 --peer 10.77.0.2";
const AS_NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";

/// A report's warnings and failures, each as `STATUS CHECK: SEEN; FIX`, and the exit status.
fn complaints(lab: &Lab, script: &str) -> (Vec<String>, i32) {
    let output = lab.sh(script);
    let report: Value = serde_json::from_str(&output.stdout).expect(&output.stderr);
    let complaint = |finding: &Value| {
        let [status, check, seen, fix] =
            ["status", "check", "seen", "fix"].map(|key| finding[key].as_str());
        let is_fault = matches!(status?, "warn" | "fail");
        assert_eq!(is_fault, fix.is_some_and(|fix| !fix.is_empty()), "{finding}");
        Some(format!("{} {}: {}; {}", status?, check?, seen?, fix?))
    };
    let findings = report["findings"].as_array().unwrap().iter();
    (findings.filter_map(complaint).collect(), output.status)
}

/// Asserts that there is one complaint, which holds all of `words`.
#[track_caller]
fn finds(lab: &Lab, script: &str, words: &[&str]) {
    let (complaints, status) = complaints(lab, script);
    let [complaint] = &complaints[..] else {
        panic!("expected only {words:?}, and got {complaints:#?}");
    };
    assert!(words.iter().all(|word| complaint.contains(word)), "{complaint}");
    assert_eq!(status, i32::from(complaint.starts_with("fail")));
}

#[test]
fn a_healthy_host_and_path_pass_without_root() {
    let lab = Lab::up("");
    let text = lab
        .ok(&format!("ulimit -l unlimited; {AS_NOBODY} rocecc doctor --strict --peer 10.77.0.2"));
    for words in [
        "rxe0:1 to 10.77.0.2",
        "16 of 16 RoCE probes",
        "packets of 4096 bytes pass",
        "DSCP 26 arrives unchanged",
        "0 warned, 0 failed",
    ] {
        assert!(text.contains(words), "no {words:?} in:\n{text}");
    }
}

#[test]
#[ignore = "slow"]
fn faults_of_the_host_get_their_fixes() {
    let lab = Lab::up("");
    let finds = |script: &str, words: &[&str]| finds(&lab, script, words);
    finds(
        &format!("NCCL_IB_GID_INDEX=0 {DOCTOR}"),
        &["warn gid", "link-local", "Use index 1 (10.77.0.1"],
    );
    finds(&format!("{DOCTOR} -x 9"), &["fail gid", "9 is empty", "1 (10.77.0.1"]);
    finds(&format!("NCCL_IB_TC=0 {DOCTOR}"), &["warn class", "DSCP 0", "106"]);
    finds(&format!("{DOCTOR} --tclass 104"), &["warn class", "not ECN-capable", "106"]);
    finds(
        &format!("ulimit -l 64; {AS_NOBODY} {DOCTOR}"),
        &["fail memlock", "64.0KiB", "ulimit -l", "LimitMEMLOCK", "slurmd", "Docker"],
    );
    finds(
        &format!(
            "ulimit -l unlimited; chmod 600 /dev/infiniband/uverbs*; {AS_NOBODY} {DOCTOR}; \
             status=$?; chmod 666 /dev/infiniband/uverbs*; exit $status"
        ),
        &["fail verbs", "Permission denied", "/dev/infiniband/uverbs"],
    );
    // As in a container that was not given the devices.
    finds(
        &format!("unshare -m sh -c 'mount -t tmpfs none /dev/infiniband; {DOCTOR}'"),
        &["fail verbs", "pass /dev/infiniband in"],
    );
    lab.daemon(0, "freeze");
    finds(DOCTOR, &["warn daemon", "not paced", "restart roceccd"]);
    lab.daemon(0, "kill");
    finds(DOCTOR, &["warn daemon", "not paced", "start roceccd"]);
    assert_eq!(lab.sh(&format!("{DOCTOR} --strict")).status, 1);
    lab.ok("ip link set h0 down");
    finds(DOCTOR, &["fail port", "DOWN", "ip link set"]);
    finds("rocecc doctor --json", &["warn port", "DOWN"]);
}

#[test]
fn a_pod_that_may_open_one_of_four_devices_uses_that_one() {
    let lab = Lab::up("");
    let pod = |host: usize, command: &str| {
        format!(
            "unshare -m sh -ec 'file=$(basename $(dirname $(grep -lx rxe{host} /sys/class/infiniband_verbs/*/ibdev)))
            kept=$(mktemp -d -p /run); cp -a /dev/infiniband/$file $kept
            mount -t tmpfs none /dev/infiniband; cp -a $kept/* /dev/infiniband; exec {command}'"
        )
    };
    assert_eq!(complaints(&lab, &pod(2, "rocecc doctor --json")), (vec![], 0));
    let rank = |rank| {
        format!(
            "rocecc-allreduce -b 1K -e 1K -n 1 -w 0 --rank {rank} --nranks 2 --master 127.0.0.1"
        )
    };
    let mut other = lab.spawn(&pod(3, &rank(1)));
    lab.ok(&pod(2, &rank(0)));
    other.wait().ok();
}

#[test]
fn faults_of_a_site_get_their_fixes() {
    let lab = Lab::up("");
    let finds = |script: &str, words: &[&str]| finds(&lab, script, words);
    finds(
        "NCCL_IB_ADDR_RANGE=10.77.0.0/16,10.78.0.0/16 NCCL_IB_HCA='^=rxe0,^=rxe1' rocecc doctor --json",
        &["warn setting", "match no port: ^=rxe1"],
    );
    finds(
        &format!(
            "sysctl -qw net.ipv4.conf.h2.arp_ignore=0; {DOCTOR}; sysctl -qw net.ipv4.conf.h2.arp_ignore=1"
        ),
        &["warn arp", "4 rails share the subnet 10.77.0.0/24", "others: h2;", "arp_ignore=1"],
    );
    lab.ok("for _ in 1 2 3; do ip link set h3 down; sleep 0.7; ip link set h3 up; sleep 1.5; done");
    finds("rocecc doctor --json --device rxe3", &["warn link", "flaps", "cable"]);
    assert!(lab.metric(3, "rocecc_port_link_downs_total", &[]) >= 3.0);
    // The count lasts as long as the device.
    lab.ok("rdma link delete rxe3 && rdma link add rxe3 type rxe netdev h3");
}

#[test]
fn faults_of_the_path_get_their_fixes() {
    let lab = Lab::up("");
    let staged = |fault: &str, words: &[&str]| {
        finds(&lab, &format!("rocecc-lab faults {fault}; {TO_PEER}"), words);
    };
    staged("--max-frame 1518", &["fail path-mtu", "4096 bytes are lost", "1024 pass", "4192"]);
    staged("--clear-dscp", &["warn dscp", "26 arrives as 0", "trust DSCP"]);
    staged("--clear-ecn", &["warn ect", "cleared", "--cc swift"]);
    staged("--loss 0.2", &["warn reach", "of 16 RoCE probes", "CRC"]);
    // A greeting fits in this, and no RoCE packet does: as if port 4791 were filtered.
    staged("--max-frame 64", &["fail reach", "plain UDP from 10.77.0.1", "4791"]);
    lab.ok("rocecc-lab faults");
    let unrouted = format!("{DOCTOR} --peer 10.77.0.99");
    finds(&lab, &unrouted, &["fail reach", "ping -I 10.77.0.1 10.77.0.99"]);

    lab.ok("ip link set h1 mtu 1500");
    eventually("the peer's daemon sees its new MTU", Duration::from_secs(20), || {
        lab.sh(TO_PEER).stdout.contains("4096 here, but 1024 there")
    });
    lab.daemon(1, "stop");
    finds(&lab, TO_PEER, &["fail reach", "--listen"]);
    let listener = lab.spawn("exec rocecc doctor --listen --device rxe1");
    eventually("it listens", Duration::from_secs(20), || listener.stderr().contains("answering"));
    finds(&lab, TO_PEER, &["warn peer-mtu", "4096 here, but 1024 there", "4192"]);
}

#[test]
#[ignore = "slow"]
fn a_switch_that_never_marks_is_named_and_probing_disturbs_no_flow() {
    let lab = Lab::up(&format!("{FABRIC} --cc dcqcn"));
    let _incast = start_incast(&lab);
    let to_receiver = "rocecc doctor --json --device rxe3 --peer 10.77.0.1";
    assert_eq!(complaints(&lab, to_receiver), (vec![], 0));
    std::thread::sleep(Duration::from_secs(2));
    assert_eq!(lab.metric(0, "rocecc_fallbacks_total", &[]), 0.0);

    assert_eq!(complaints(&lab, DOCTOR), (vec![], 0));

    // The switch's notices go on, and must not pass for marks.
    lab.ok("rocecc-lab faults --no-marks");
    std::thread::sleep(Duration::from_secs(3));
    finds(&lab, DOCTOR, &["warn signals", "the cnp signal is absent", "switches mark"]);
}
