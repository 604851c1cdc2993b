//! `--hosts` and `rocecc why`, against stand-ins for daemons. The lab stages real congestion.

mod faults;
mod mock;

use mock::{Cluster, Flow, Hosts};
use rocecc_client::status::CapStatus;
use serde_json::Value;

/// Each finding as `PLACE AT: CULPRIT, ...`.
fn findings(hosts: &Hosts, report: &[u8]) -> Vec<String> {
    let report: Value = serde_json::from_str(&hosts.shorten(report)).unwrap();
    let list = |items: &Value, text: fn(&Value) -> String| {
        Vec::from_iter(items.as_array().unwrap().iter().map(text)).join(", ")
    };
    let describe = |finding: &Value| {
        let at = list(&finding["at"], Value::to_string);
        let culprits = list(&finding["culprits"], |it| format!("{} {}", it["job"], it["from"]));
        format!("{} {at}: {culprits}", finding["place"]).replace('"', "").replace("/nic0", "")
    };
    report["findings"].as_array().unwrap().iter().map(describe).collect()
}

fn why(cluster: Cluster) -> Vec<String> {
    let hosts = Cluster { hosts: 6, ..cluster }.start();
    let output = hosts.rocecc("why train --json -d 50ms --timeout 60");
    assert!(output.status.success(), "{output:?}");
    findings(&hosts, &output.stdout)
}

fn why_among(flows: &[Flow]) -> Vec<String> {
    why(Cluster { flows: flows.to_vec(), ..Cluster::default() })
}

fn train(from: usize, to: usize, gbps: f64) -> Flow {
    Flow::new("train", from, to, gbps)
}

#[test]
fn five_hundred_hosts_are_asked_at_once_and_the_silent_ones_are_named() {
    let hosts = Cluster::ring_with_ten_silent(500).start();
    let output = hosts.rocecc("why train --json --timeout 10");
    assert_eq!(findings(&hosts, &output.stdout), ["receiver-port h7: backup h20"]);
    let report: Value = serde_json::from_str(&hosts.shorten(&output.stdout)).unwrap();
    let mut silent: Vec<_> = report["unanswered"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["name"].as_str().unwrap())
        .collect();
    silent.sort();
    assert_eq!(silent, Vec::from_iter((100..110).map(|host| format!("h{host}"))));
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn a_job_that_fills_a_port_itself_or_meets_no_queue_has_no_culprit() {
    let elsewhere = Flow::new("backup", 4, 5, 390.0);
    assert_eq!(why_among(&[train(1, 0, 195.0), train(2, 0, 195.0), elsewhere]), [""; 0]);
    let light = Flow { busy: 0.1, throttled: 0.0, queue_us: 1.0, ..train(1, 0, 20.0) };
    assert_eq!(why_among(&[light, Flow::new("backup", 2, 0, 300.0)]), [""; 0]);
}

#[test]
fn bursts_fill_a_port_that_is_idle_on_average_only_if_they_meet() {
    let burst =
        |job, from, gbps| Flow { busy: 0.2, throttled: 0.18, ..Flow::new(job, from, 0, gbps) };
    assert_eq!(
        why_among(&[burst("train", 1, 39.0), burst("backup", 2, 39.0)]),
        ["receiver-port h0: backup h2"]
    );
    assert_eq!(why_among(&[burst("train", 1, 78.0), burst("backup", 2, 78.0)]), [""; 0]);
}

#[test]
fn reads_fill_the_port_of_the_host_that_serves_them() {
    let reader = Flow { reads: true, ..Flow::new("loader", 1, 3, 195.0) };
    assert_eq!(why_among(&[train(1, 0, 195.0), reader]), ["own-host h1: loader h1"]);
}

#[test]
fn an_unpaced_sender_is_told_from_one_that_sends_elsewhere_by_its_rate() {
    let flows = [train(1, 0, 190.0), Flow::unpaced(2, 0, 200.0), Flow::unpaced(4, 5, 390.0)];
    assert_eq!(why_among(&flows), ["receiver-port h0: null h2"]);
}

#[test]
fn in_the_fabric_only_flows_behind_a_like_queue_are_named() {
    let far = Flow { queue_us: 80.0, ..Flow::new("far", 4, 5, 100.0) };
    let flows = [train(0, 2, 195.0), Flow::new("backup", 1, 3, 195.0), far];
    assert_eq!(why_among(&flows), ["fabric h0 to h2: backup h1"]);
    assert_eq!(why_among(&[train(0, 2, 0.0)]), ["fabric h0 to h2: "]);
}

#[test]
fn a_gate_and_a_slow_link_are_named() {
    let gated = Flow { is_gated: true, queue_us: 0.0, ..train(0, 1, 200.0) };
    assert_eq!(why_among(&[gated]), ["gate h0: "]);
    let hop = |from| Flow { queue_us: 0.0, ..train(from, (from + 1) % 4, 97.0) };
    let ring =
        Cluster { flows: (0..4).map(hop).collect(), slow_link: Some(2), ..Cluster::default() };
    assert_eq!(why(ring), ["member h2: "]);
}

#[test]
fn a_cap_that_is_lifted_while_the_job_is_watched_is_named() {
    let edit = |host, seconds, device: &mut Value| {
        if host == 0 && seconds == 1.0 {
            device["health"]["0"]["cap"] = serde_json::json!(CapStatus::PortLoop);
        }
    };
    let flows = vec![train(0, 2, 50.0)];
    assert_eq!(why(Cluster { flows, edit: Some(edit), ..Cluster::default() }), ["cap h0: "]);
}

#[test]
fn top_status_and_why_print_each_host_and_no_control_character() {
    let flows = vec![train(1, 0, 195.0), Flow::new("it's \x1b[2J", 2, 0, 195.0)];
    let hosts = Cluster { hosts: 3, flows, ..Cluster::default() }.start();
    let prints = |command: &str, parts: &[&str]| {
        let text = hosts.shorten(&hosts.rocecc(&format!("{command} --timeout 60")).stdout);
        let text = Vec::from_iter(text.split_whitespace()).join(" ");
        assert!(parts.iter().all(|part| text.contains(part)) && !text.contains('\x1b'), "{text}");
    };
    prints("status", &["h0/nic0: 400Gbps", "h2/nic0: 400Gbps", "it's ?[2J 1000"]);
    prints("status --json", &["\"host\": \"h1\", \"device\": \"nic0\"", "\"unanswered\": []"]);
    prints("top -d 50ms", &["397.8Gbps 70 - 3 h1/nic0", "train 1 195.0Gbps 15.0us 5.0us"]);
    prints(
        "why train -d 50ms",
        &[
            "at the port of the receiver h0/nic0",
            "195.0Gbps from h2/nic0",
            r"--job 'it'\''s ?[2J' --max-rate",
        ],
    );
}

#[test]
fn each_host_that_gives_no_status_is_named_with_its_reason() {
    let answers = [(403, "set expose"), (404, ""), (200, "{}"), (302, "")];
    let hosts = Hosts(answers.map(|(code, body)| mock::serve(move |_| (code, body.into()))).into());
    let output = hosts.rocecc("why train --timeout 60");
    let text = hosts.shorten(&output.stderr);
    for part in [
        "h0: set expose",
        "h1: it has no status page",
        "h2: its answer is not",
        "h3: ",
        "no daemon answered",
    ] {
        assert!(text.contains(part), "{text}");
    }
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(Hosts(vec!["gpu[1-".into()]).rocecc("status").status.code(), Some(2));
}
