//! A real Prometheus server scrapes every host during an incast, and answers the dashboard's queries.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use serde_json::Value;

use super::{FABRIC, LINK_BPS, start_incast};
use crate::harness::{Background, Lab, eventually};

const SERVER: &str = "127.0.0.1:9090";
const WINDOW_SECONDS: u64 = 4;

/// How many series each of a panel's queries gives, and what they add up to, while the switch
/// delivers `goodput` bits per second.
fn expected(title: &str, goodput: f64) -> (usize, RangeInclusive<f64>) {
    let near = |figure: f64, full: f64| 0.85 * figure..=full.min(1.15 * figure);
    match title {
        "Devices" => (1, 4.0..=4.0),
        "Only observing" | "Flows without their signal" => (1, 0.0..=0.0),
        "Flows" => (1, 6.0..=6.0),
        "Goodput by job" => (1, near(goodput, LINK_BPS)),
        "Granted rate by job" => (1, 0.5 * LINK_BPS..=3.0 * LINK_BPS),
        "Flows held back" => (1, 1.0..=3.3),
        "Active flows by job" => (1, 3.0..=6.0),
        "Link use" => (4, near(goodput / LINK_BPS, 1.0)),
        "Queueing delay by job" => (1, 0.001..=0.3),
        "Sent outside paced flows" => (4, 0.0..=0.3 * LINK_BPS),
        "Round trip" => (1, 0.004..=0.3),
        "Marked packets arriving" | "CNPs received" => (4, 0.1..=LINK_BPS / 8.0 / 1024.0),
        // Soft-RoCE counts none, and unknown is not zero. `tests/monitoring.rs` gives it data.
        "PFC pauses" | "Time paused by PFC" | "Retransmissions" => (0, 0.0..=0.0),
        "Harmed flows by job" => (4, 0.0..=0.0),
        "Time spinning" | "Settings that override the config" => (4, 0.0..=0.0),
        "Sequence errors" | "Packets with no receive buffer" => (4, 0.0..=0.0),
        "Control loop delay, p99" => (4, 1e-6..=0.1),
        "Feedback dropped" => (3, 0.0..=5.0),
        _ => panic!("say here what the panel {title:?} must show"),
    }
}

fn start_server(lab: &Lab) -> Background {
    let config = include_str!("../../../monitoring/prometheus.yml")
        .replace("alerts.yml", concat!(env!("CARGO_MANIFEST_DIR"), "/monitoring/alerts.yml"))
        .replace("15s", "1s")
        .replace(
            "\"localhost:14791\"",
            &[1, 2, 3, 4].map(|host| format!("'10.77.0.{host}:14791'")).join(", "),
        );
    std::fs::write(lab.file("prometheus.yml"), config).unwrap();
    let mut server = lab.spawn(&format!(
        "exec prometheus --config.file $SCRATCH/prometheus.yml \
         --storage.tsdb.path $SCRATCH/data --web.listen-address {SERVER}"
    ));
    eventually("every host is scraped", Duration::from_secs(120), || {
        assert!(server.is_running(), "{}", server.stderr());
        query("up == 1", SystemTime::now()).is_some_and(|series| series.len() == 4)
    });
    server
}

fn get(path: &str) -> Option<Value> {
    let mut stream = TcpStream::connect(SERVER).ok()?;
    write!(stream, "GET /api/v1/{path} HTTP/1.0\r\n\r\n").ok()?;
    let mut response = String::new();
    stream.read_to_string(&mut response).ok()?;
    let mut answer: Value = serde_json::from_str(response.split_once("\r\n\r\n")?.1).ok()?;
    assert_eq!(answer["status"], "success", "{answer}");
    Some(answer["data"].take())
}

/// Fills in Grafana's variables as "All" does.
fn query(expression: &str, at: SystemTime) -> Option<Vec<Value>> {
    let expression = ["$instance", "$device", "$workload"]
        .iter()
        .fold(expression.to_owned(), |text, name| text.replace(name, ".*"))
        .replace("$__rate_interval", &format!("{WINDOW_SECONDS}s"));
    let encoded = String::from_iter(expression.bytes().map(|byte| format!("%{byte:02x}")));
    let time = at.duration_since(UNIX_EPOCH).unwrap().as_secs_f64();
    let data = get(&format!("query?query={encoded}&time={time}"))?;
    data["result"].as_array().cloned()
}

fn value(series: &Value) -> f64 {
    series["value"][1].as_str().unwrap().parse().unwrap()
}

#[test]
#[ignore = "slow"]
fn every_query_returns_what_the_incast_did() {
    let lab = Lab::up(&format!("{FABRIC} --cc dcqcn"));
    let _server = start_server(&lab);
    let _incast = start_incast(&lab);
    std::thread::sleep(Duration::from_secs(2));
    let delivered = || (lab.counter("/hosts/3/received/payload_bytes"), Instant::now());
    let (before, start) = delivered();
    std::thread::sleep(Duration::from_secs(WINDOW_SECONDS));
    let (after, end) = delivered();
    // Answering takes the server seconds, so every query asks about this one moment.
    let at = SystemTime::now();
    let goodput = 8.0 * (after - before) / (end - start).as_secs_f64();
    assert_eq!(lab.counter("/retransmits"), 0.0);
    assert!(goodput > 0.85 * LINK_BPS, "the switch delivered only {goodput} b/s");

    let dashboard: Value =
        serde_json::from_str(include_str!("../../../monitoring/dashboard.json")).unwrap();
    let mut wrong = Vec::new();
    for panel in dashboard["panels"].as_array().unwrap() {
        for target in panel["targets"].as_array().into_iter().flatten() {
            let title = panel["title"].as_str().unwrap();
            let series = query(target["expr"].as_str().unwrap(), at).unwrap();
            let (count, total) = expected(title, goodput);
            let sum: f64 = series.iter().map(value).sum();
            println!("{title}: {} series, {sum}", series.len());
            let legend = target["legendFormat"].as_str().unwrap().split("{{").skip(1);
            let mut labels = legend.map(|rest| rest.split_once("}}").unwrap().0);
            let is_named =
                labels.all(|label| series.iter().all(|it| it["metric"][label].is_string()));
            if series.len() != count || !total.contains(&sum) || !is_named {
                wrong.push(format!("{title}: {}", Value::from(series)));
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));

    let variables = dashboard["templating"]["list"].as_array().unwrap();
    let choices = |variable: &Value| {
        let arguments = variable["query"].as_str()?.strip_prefix("label_values(")?;
        let (selector, label) = arguments.strip_suffix(')')?.rsplit_once(", ")?;
        Some(query(&format!("count by ({label}) ({selector})"), at)?.len())
    };
    assert_eq!(Vec::from_iter(variables.iter().filter_map(choices)), [4, 4, 1]);

    let rules = get("rules").unwrap().to_string();
    assert!(rules.contains("RoceccPfcStorm") && !rules.contains("\"health\":\"err\""), "{rules}");
}
