//! The config and saved settings of earlier releases, from `tests/stored`, in today's daemon.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use rocecc_client::protocol::{VERSION, socket_path};
use serde_json::{Value, json};

use crate::rig::{DEVICE, Rig, put};

fn stored(release: &str, name: &str) -> String {
    let path = format!("{}/../tests/stored/{release}/{name}", env!("CARGO_MANIFEST_DIR"));
    std::fs::read_to_string(path).unwrap()
}

/// The daemon's answer as it is on the socket.
fn status(rig: &Rig) -> Value {
    let mut stream = UnixStream::connect(socket_path(&rig.path("run"), DEVICE)).unwrap();
    let request = format!("{}\n", json!({ "version": VERSION, "request": "status" }));
    stream.write_all(request.as_bytes()).unwrap();
    let answer = BufReader::new(stream).lines().next().unwrap().unwrap();
    serde_json::from_str::<Value>(&answer).unwrap()["status"].take()
}

fn status_with_settings(release: &str) -> Value {
    let mut rig = Rig::start("observe_only = true");
    rig.daemon.kill().and_then(|()| rig.daemon.wait()).unwrap();
    put(&rig.path(&format!("run/{DEVICE}.json")), &stored(release, "settings.json"));
    rig.daemon = rig.command().spawn().unwrap();
    rig.await_daemon();
    assert!(!rig.log().contains("ignoring"), "{}", rig.log());
    status(&rig)
}

fn includes(found: &Value, wanted: &Value) -> bool {
    wanted.as_object().unwrap().iter().all(|(key, value)| found[key] == *value)
}

#[track_caller]
fn assert_includes(found: &Value, wanted: Value) {
    assert!(includes(found, &wanted), "no {wanted} in {found:#}");
}

#[track_caller]
fn assert_has_rule(status: &Value, wanted: Value) {
    let lists = [&status["settings"]["policy"], &status["job_rules"]];
    let mut rules = lists.into_iter().filter_map(Value::as_array).flatten();
    assert!(rules.any(|rule| includes(rule, &wanted)), "no {wanted} in {status:#}");
}

fn checkpoint_rule() -> Value {
    json!({ "job": "checkpoint*", "weight": 0.5, "max_rate": "20Gbps" })
}

#[test]
fn configs_apply() {
    let [first, second] =
        ["1cb6b48", "af1150e"].map(|release| status(&Rig::start(&stored(release, "roceccd.toml"))));
    for status in [&first, &second] {
        assert_includes(&status["settings"], json!({ "cc": "swift", "observe_only": true }));
        assert_has_rule(status, checkpoint_rule());
    }
    assert_includes(&second, json!({ "default_traffic_class": 106 }));
    assert_has_rule(&second, json!({ "job": "checkpoint*", "priority": "background" }));
}

#[test]
fn flat_saved_settings_apply() {
    let status = status_with_settings("1cb6b48");
    let settings = json!({ "cc": "timely", "max_rate": "40Gbps", "observe_only": false });
    assert_includes(&status["settings"], settings);
    assert_has_rule(&status, checkpoint_rule());
    assert_has_rule(&status, json!({ "traffic_class": 162, "weight": 3.0 }));
}

#[test]
fn layered_saved_settings_apply() {
    let status = status_with_settings("af1150e");
    // The temporary layer's cap hides the lasting one of 40Gbps.
    assert_includes(&status["settings"], json!({ "cc": "timely", "max_rate": "30Gbps" }));
    assert!(status["reverts_in_s"].as_u64() > Some(0), "{status:#}");
    assert!(status["overrides"].to_string().contains("40Gbps"), "{status:#}");
    assert_includes(&status, json!({ "default_traffic_class": 106, "paths": "move" }));
    assert_has_rule(&status, checkpoint_rule());
    assert_has_rule(&status, json!({ "traffic_class": 162, "weight": 3.0 }));
    assert_has_rule(&status, json!({ "job": "checkpoint*", "priority": "background" }));
    assert_has_rule(&status, json!({ "job": "train", "cc": "swift", "class": 138, "share": 2.0 }));
}
