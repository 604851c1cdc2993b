//! `doctor --hosts`, `trial`, and the findings of `why` that need no congestion.

use serde_json::{Value, json};

use crate::findings;
use crate::mock::{Cluster, Hosts, address};

fn report(hosts: &Hosts, command: &str) -> Value {
    let output = hosts.rocecc(&format!("{command} --json --timeout 60"));
    serde_json::from_str(&hosts.shorten(&output.stdout).replace("/nic0", "")).unwrap()
}

fn why(cluster: Cluster) -> Vec<String> {
    let hosts = cluster.start();
    findings(&hosts, &hosts.rocecc("why train --json -d 50ms --timeout 60").stdout)
}

/// Hosts 0 and 1 lose probes on paths that have only the trunk from switch 1 to switch 9 in common.
fn with_lossy_trunk(host: usize, _: f64, device: &mut Value) {
    let path = |switches: [u8; 3], gaps: u16| {
        json!({
            "peer": address(host + 1), "source_port": 50_000 + gaps, "posts": 9, "has_stalled": false,
            "switches": switches.map(|it| format!("192.0.2.{it}")), "is_complete": true, "probes": 256, "gaps": gaps,
        })
    };
    let paths = match host {
        0 => vec![path([1, 9, 2], 5), path([1, 8, 2], 0)],
        1 => vec![path([3, 9, 1], 4)],
        _ => Vec::new(),
    };
    device["survey"] = json!({ "paths": paths });
}

#[test]
fn doctor_and_why_name_a_trunk_by_its_switches() {
    let hosts = Cluster::ring(with_lossy_trunk).start();
    let doctor = report(&hosts, "doctor");
    assert_eq!(doctor["links"][0]["switches"], json!(["192.0.2.1", "192.0.2.9"]));
    assert_eq!(
        doctor["links"][0]["paths"][0],
        json!({"from": "h0", "to": "h1", "source_port": 50_005})
    );
    assert_eq!((&doctor["links"][1], &doctor["status"]), (&Value::Null, &json!("warn")));
    assert_eq!(why(Cluster::ring(with_lossy_trunk)), ["link 192.0.2.1, 192.0.2.9: "]);
}

#[test]
fn doctor_lists_the_hosts_that_differ() {
    let hosts = Cluster::ring(|host, _, device| {
        device["mtu"] = json!(if host == 2 { 1024 } else { 4096 });
        match host {
            3 => device["jobs"][0]["flows"][0]["traffic_class"] = json!(2),
            4 => device["jobs"][0]["flows"][0]["traffic_class"] = json!(104),
            5 => device["daemon_version"] = json!("9"),
            _ => {}
        }
    });
    let doctor = report(&hosts.start(), "doctor");
    let odd = |it: &Value| format!("{} {}", it["check"], it["devices"]).replace('"', "");
    assert_eq!(
        Vec::from_iter(doctor["differences"].as_array().unwrap().iter().map(odd)),
        [
            "mtu {RoCE MTU 1024:[h2]}",
            "class {job train has DSCP 0:[h3]}",
            "ecn {job train has ECN bits 0:[h4]}",
            "version {roceccd 9:[h5]}"
        ]
    );
    assert_eq!(doctor["links"], json!([]));
}

#[test]
fn packets_that_are_sent_again_are_loss_and_not_unpaced_traffic() {
    let mut ring = Cluster::ring(|host, seconds, device| {
        if host == 3 {
            device["port"]["sent_bytes"] = json!((seconds * 48e9) as u64);
            device["port"]["retransmits"] = json!((seconds * 1e5) as u64);
        }
    });
    (ring.flows[3].gbps, ring.flows[3].queue_us) = (200.0, 12.0);
    assert_eq!(why(ring), ["loss h3: "]);
}

#[test]
fn a_peer_whose_host_is_down_is_named_and_no_neighbour_is() {
    let mut ring = Cluster { silent: vec![5], ..Cluster::ring(|_, _, _| {}) };
    ring.flows[4].gbps = 0.0;
    let hosts = ring.start();
    let output = hosts.rocecc("why train --json -d 50ms --timeout 3");
    assert_eq!(findings(&hosts, &output.stdout), [format!("peer {}: ", address(5))]);
}

#[test]
fn a_healthy_job_is_told_plainly_that_the_network_is_not_at_fault() {
    let report = report(&Cluster::ring(|_, _, _| {}).start(), "why train -d 50ms");
    assert!(
        report["summary"].as_str().unwrap().contains("The network is not at fault"),
        "{report}"
    );
    assert_eq!((&report["network_at_fault"], &report["findings"]), (&json!(false), &json!([])));
}

#[test]
fn since_looks_at_the_slowest_period() {
    let was_capped = |host, seconds: f64, device: &mut Value| {
        if host == 6 && seconds == 132.0 {
            device["health"]["6"]["cap"] = json!({"device": "1Gbps"});
            device["jobs"][0]["flows"][0]["throttled_us"] = json!(11e6);
        }
    };
    let found = &report(&Cluster::ring(was_capped).start(), "why train --since 30m")["findings"];
    assert_eq!(
        [&found[0]["place"], &found[0]["at"], &found[0]["ago_s"]],
        [&json!("cap"), &json!(["h6"]), &json!(1_140)]
    );
}

#[test]
fn a_trials_report_has_the_iteration_and_the_versions_but_no_name() {
    let hosts = Cluster::ring(|_, _, device| {
        device["nic"] = json!({"model": "MT4129", "firmware_version": "28.1"})
    })
    .start();
    let report = report(&hosts, "trial train --gpus 64");
    let figure = |pointer| report.pointer(pointer).unwrap().as_f64().unwrap();
    assert_eq!(
        [&report["verdict"], &report["nccl"][0], &report["nics"][0]["firmware"]],
        ["gain", "2.26.2", "28.1"]
    );
    assert!((figure("/enforcing/iteration_s") - 1.926).abs() < 0.003);
    assert!((figure("/gpu_hours_per_day") / (64.0 * 24.0 * 0.04) - 1.0).abs() < 0.03);
    assert!(["train", "h0", "nic0", "2001:"].iter().all(|name| !report.to_string().contains(name)));
}
