//! `rocecc doctor` on what only a hardware NIC has, against a made-up sysfs and a stand-in for `dcb`.
//! The lab's tests stage the rest on Soft-RoCE.

use std::fs;
use std::process::{Command, Output};

use serde_json::Value;

const PORT: &str = "class/infiniband/nic0/ports/1";

/// One healthy port, whose GID table has holes and a RoCE v1 entry first, as in a container.
struct Host(tempfile::TempDir);

impl Host {
    fn new() -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        for (file, text) in [
            ("state", "4: ACTIVE"),
            ("link_layer", "Ethernet"),
            ("rate", "100 Gb/sec (4X EDR)"),
            ("gids/0", "0000:0000:0000:0000:0000:0000:0000:0000"),
            ("gids/6", "0000:0000:0000:0000:0000:ffff:c000:0201"),
            ("gid_attrs/types/6", "IB/RoCE v1"),
            ("gids/7", "0000:0000:0000:0000:0000:ffff:c000:0201"),
            ("gid_attrs/types/7", "RoCE v2"),
            ("gid_attrs/ndevs/7", "made-up0"),
            ("hw_counters/rp_cnp_handled", "12"),
            ("hw_counters/packet_seq_err", "3"),
        ] {
            host.write(&format!("{PORT}/{file}"), text);
        }
        host.write("pfc", r#"{"prio_pfc":[false,false,false,true,false,false,false,false]}"#);
        host.write("app", r#"{"dscp_prio":[[26,3],[40,5]]}"#);
        // A script written just now could be busy in another test's child, so `dcb` is a link.
        let dcb = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/dcb.sh");
        std::os::unix::fs::symlink(dcb, host.0.path().join("dcb")).unwrap();
        host
    }

    fn write(&self, file: &str, text: &str) {
        let path = self.0.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn run(&self, arguments: &str) -> Output {
        let root = self.0.path();
        Command::new(env!("CARGO_BIN_EXE_rocecc"))
            .args(["doctor", "--json"])
            .args(arguments.split_whitespace())
            .env_clear()
            .envs([("ROCECC_SYSFS", root), ("ROCECC_RUN_DIR", root)])
            .env("PATH", format!("{}:/usr/bin:/bin", root.display()))
            .output()
            .unwrap()
    }

    /// Asserts that a check's status, what it saw and its fix, run together, hold `words`.
    #[track_caller]
    fn finds(&self, arguments: &str, check: &str, words: &[&str]) {
        let report: Value = serde_json::from_slice(&self.run(arguments).stdout).unwrap();
        let mut findings = report["findings"].as_array().unwrap().iter();
        let found = findings.find(|it| it["check"] == check).expect(check);
        let text = format!("{} {} {}", found["status"], found["seen"], found["fix"]);
        assert!(words.iter().all(|word| text.contains(word)), "{text}");
    }
}

#[test]
fn a_table_with_holes_gives_its_v2_entry_and_v1_is_refused() {
    let host = Host::new();
    host.finds("", "gid", &["ok", "index 7 (192.0.2.1, RoCE v2"]);
    host.finds("-x 6", "gid", &["fail", "RoCE v1", "7 (192.0.2.1", "choose a v2"]);
}

#[test]
fn infiniband_fails_only_where_there_is_no_roce() {
    let host = Host::new();
    host.write("class/infiniband/ib0/ports/1/state", "4: ACTIVE");
    host.write("class/infiniband/ib0/ports/1/link_layer", "InfiniBand");
    host.finds("", "port", &["note", "InfiniBand"]);
    host.finds("--device ib0", "port", &["fail", "InfiniBand", "Ethernet"]);
}

#[test]
fn trust_priority_and_pfc_are_shown_together() {
    let host = Host::new();
    host.finds("", "pfc", &["ok", "DSCP 26 has priority 3, with PFC on"]);
    host.finds("--tclass 162", "pfc", &["warn", "PFC off", "prio-pfc 5:on"]);
    host.write("app", "{}");
    host.finds("", "pfc", &["warn", "trusts VLAN", "dscp-prio 26:3"]);
    host.write("pfc", "");
    host.finds("", "pfc", &["note", "unknown"]);
}

#[test]
fn a_class_whose_low_bits_say_congested_is_a_fault() {
    let host = Host::new();
    host.finds("--tclass 107", "class", &["warn", "congested", "to 106"]);
    host.finds("--tclass 163", "class", &["warn", "congested", "to 162"]);
    host.finds("--tclass 0", "class", &["warn", "default_traffic_class"]);
}

#[test]
fn a_class_that_the_driver_forces_is_the_one_checked() {
    let host = Host::new();
    host.write("class/infiniband/nic0/tc/1/traffic_class", "Global tclass=162\n");
    host.finds("", "class", &["warn", "162 (DSCP 40", "106 (DSCP 26"]);
    host.finds("", "pfc", &["warn", "DSCP 40"]);
}

#[test]
fn no_marks_are_told_apart_from_no_congestion_and_no_counter() {
    let host = Host::new();
    let count = |name: &str, text| host.write(&format!("{PORT}/hw_counters/{name}"), text);
    host.finds("", "ecn", &["ok", "12 CNPs"]);
    count("rp_cnp_handled", "0");
    host.finds("", "ecn", &["warn", "the signal is absent", "3 sequence errors"]);
    count("packet_seq_err", "0");
    host.finds("", "ecn", &["note", "no congestion"]);
    count("rp_cnp_handled", "N/A (no PMA)");
    host.finds("", "ecn", &["note", "unknown"]);
}

#[test]
fn a_device_on_a_far_numa_node_is_named() {
    let host = Host::new();
    host.write("class/infiniband/nic0/device/numa_node", "1");
    host.write("devices/system/node/node1/cpulist", "4000-4003,4008");
    host.finds("", "numa", &["warn", "--cpunodebind=1"]);
    host.write("devices/system/node/node1/cpulist", "4008,0-1023");
    host.finds("", "numa", &["ok"]);
}

#[test]
fn no_driver_no_device_and_no_provider_are_told_apart() {
    let host = Host::new();
    host.finds("", "verbs", &["fail", "ibverbs-providers"]);
    fs::remove_dir_all(host.0.path().join("class/infiniband/nic0")).unwrap();
    host.finds("", "device", &["fail", "/dev/infiniband"]);
    fs::remove_dir(host.0.path().join("class/infiniband")).unwrap();
    host.finds("", "device", &["fail", "RDMA core is not loaded"]);
    assert_eq!(host.run("").status.code(), Some(1));
}

#[test]
fn a_device_that_is_not_there_is_bad_input() {
    let output = Host::new().run("--device mlx5_9");
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("This host has: nic0:1"));
}
