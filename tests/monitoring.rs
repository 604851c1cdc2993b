//! The alert rules under `promtool`, and the dashboard's queries for the counters that only hardware
//! has. `tests/lab/ops/dashboard.rs` runs every query on a real server.

use std::process::Command;

use serde_json::{Value, json};

const ALERTS: &str = include_str!("../monitoring/alerts.yml");
const DASHBOARD: &str = include_str!("../monitoring/dashboard.json");

fn promtool(arguments: &[&str]) {
    let output = Command::new("promtool")
        .args(arguments)
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/monitoring"))
        .output()
        .expect("promtool is missing: run scripts/setup.sh test");
    let said = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&said));
}

#[test]
fn every_alert_passes_its_tests() {
    promtool(&["check", "config", "prometheus.yml"]);
    promtool(&["test", "rules", "tests/alerts.yml"]);
    let tests = include_str!("../monitoring/tests/alerts.yml");
    for rest in ALERTS.split("- alert: ").skip(1) {
        let name = rest.lines().next().unwrap();
        assert!(tests.contains(&format!("alertname: {name}\n")), "{name} has no test");
    }
}

#[test]
fn rules_and_dashboard_use_only_documented_metrics() {
    let documented = include_str!("../docs/metrics.md");
    let words = [ALERTS, DASHBOARD]
        .map(|text| text.split(|c: char| !c.is_alphanumeric() && !"_:".contains(c)));
    for name in words.into_iter().flatten().filter_map(|word| word.strip_prefix("rocecc_")) {
        let name = name.trim_end_matches("_bucket");
        assert!(documented.contains(name), "docs/metrics.md lacks rocecc_{name}");
    }
}

#[test]
fn the_dashboard_shows_a_nics_own_counters() {
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let shows = |title: &str, target: usize, value: f64| {
        let mut panels = dashboard["panels"].as_array().unwrap().iter();
        let panel = panels.find(|panel| panel["title"] == title).unwrap();
        let query = panel["targets"][target]["expr"].as_str().unwrap();
        let query = (query.replace("$instance", ".*").replace("$device", ".*"))
            .replace("$__rate_interval", "2m");
        let labels = r#"{instance="a", device="nic0"}"#;
        json!({"expr": query, "eval_time": "5m", "exp_samples": [{"labels": labels, "value": value}]})
    };
    let rises = |name: &str, labels: &str, per_second: u32| {
        let series = format!(r#"rocecc_{name}_total{{instance="a",device="nic0",{labels}}}"#);
        json!({"series": series, "values": format!("0+{}x6", 60 * per_second)})
    };
    let tests = json!({"tests": [{
        "interval": "1m",
        "input_series": [
            rises("port_pause_frames_received", r#"port="1",priority="3""#, 30),
            rises("port_pause_frames_received", r#"port="1",priority="4""#, 10),
            rises("port_pause_frames_sent", r#"port="1",priority="3""#, 7),
            rises("port_paused_seconds", r#"port="1",priority="3""#, 1),
            rises("port_paused_seconds", r#"port="1",priority="4""#, 0),
            rises("port_marked_packets_received", r#"port="1""#, 500),
            rises("port_retransmissions", r#"port="1""#, 9),
            rises("port_sent_bytes", r#"port="1""#, 1_000),
            rises("marked_packets", "", 0),
            rises("port_cnps_received", r#"port="1""#, 200),
            rises("cnps_received", "", 0),
        ],
        "promql_expr_test": [
            shows("PFC pauses", 0, 40.0),
            shows("PFC pauses", 1, 7.0),
            shows("Time paused by PFC", 0, 1.0),
            shows("Marked packets arriving", 0, 500.0),
            shows("Retransmissions", 0, 9.0),
            shows("Sent outside paced flows", 0, 8_000.0),
            shows("CNPs received", 0, 200.0),
        ],
    }]});
    // JSON is YAML too.
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, tests.to_string()).unwrap();
    promtool(&["test", "rules", file.path().to_str().unwrap()]);
}
