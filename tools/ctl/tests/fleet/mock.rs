//! Stand-ins for other hosts' daemons, on loopback. Each answer is a second later on their clocks.

use std::io::{BufRead, BufReader, Write};
use std::net::{IpAddr, TcpListener};
use std::process::{Command, Output};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rocecc_client::topic::Topic;
use rocecc_core::trial::{Results, Slot};
use serde_json::{Value, json};

const BASE_RTT_US: f64 = 10.0;

/// Traffic between two hosts.
#[derive(Clone)]
pub struct Flow {
    /// `None` is unpaced, and shows only in the ports' counters.
    pub job: Option<&'static str>,
    pub from: usize,
    pub to: usize,
    pub gbps: f64,
    pub busy: f64,
    pub throttled: f64,
    pub queue_us: f64,
    /// The receiver posts it.
    pub reads: bool,
    pub is_gated: bool,
}

impl Flow {
    /// It always has work, and congestion control holds it behind a short queue.
    pub fn new(job: &'static str, from: usize, to: usize, gbps: f64) -> Self {
        let (busy, throttled, queue_us) = (1.0, 0.9, 5.0);
        Self {
            job: Some(job),
            from,
            to,
            gbps,
            busy,
            throttled,
            queue_us,
            reads: false,
            is_gated: false,
        }
    }

    pub fn unpaced(from: usize, to: usize, gbps: f64) -> Self {
        Self { job: None, ..Self::new("", from, to, gbps) }
    }

    fn bytes(&self, seconds: f64) -> u64 {
        (self.gbps * 1e9 / 8.0 * seconds) as u64
    }
}

#[derive(Default)]
pub struct Cluster {
    pub hosts: usize,
    pub flows: Vec<Flow>,
    /// These accept a connection, and never answer.
    pub silent: Vec<usize>,
    /// This one's link has a quarter of the others' 400 Gb/s.
    pub slow_link: Option<usize>,
    /// Adds to a device's status, given its host and the seconds on its clock.
    pub edit: Option<fn(usize, f64, &mut Value)>,
}

pub fn address(host: usize) -> IpAddr {
    IpAddr::from([0x2001, 0xdb8, 0, 0, 0, 0, 0, host as u16])
}

impl Cluster {
    /// A ring of 8 hosts that never queues, to be edited.
    pub fn ring(edit: fn(usize, f64, &mut Value)) -> Self {
        let hop = |from| Flow {
            queue_us: 0.0,
            throttled: 0.0,
            ..Flow::new("train", from, (from + 1) % 8, 390.0)
        };
        Self { hosts: 8, flows: (0..8).map(hop).collect(), edit: Some(edit), ..Self::default() }
    }

    /// A ring at line rate, beside which host 7 is the target of a backup from host 20.
    pub fn ring_with_ten_silent(hosts: usize) -> Self {
        let hop = |from| {
            Flow::new("train", from, (from + 1) % hosts, if from == 6 { 195.0 } else { 190.0 })
        };
        let unqueued = |flow: Flow| Flow { queue_us: if flow.to == 7 { 6.0 } else { 0.0 }, ..flow };
        let flows = (0..hosts).map(hop).map(unqueued).chain([Flow::new("backup", 20, 7, 195.0)]);
        Self { hosts, flows: flows.collect(), silent: (100..110).collect(), ..Self::default() }
    }

    fn status(&self, host: usize, seconds: f64) -> Value {
        let (mut jobs, mut health, micros) = (Vec::new(), json!({}), seconds * 1e6);
        for (qpn, flow) in self.flows.iter().enumerate() {
            let (poster, peer) =
                if flow.reads { (flow.to, flow.from) } else { (flow.from, flow.to) };
            if let Some(job) = flow.job.filter(|_| poster == host) {
                jobs.push(json!({"job": job, "uid": 1000, "pid": qpn, "flows": [{
                    "qpn": qpn, "peer": address(peer), "peer_qpn": qpn, "traffic_class": 106,
                    "cc": "swift", "marks_from_probes": false, "weight": 1.0,
                    "rtt_us": BASE_RTT_US + flow.queue_us, "base_rtt_us": BASE_RTT_US,
                    "sent_bytes": flow.bytes(seconds) + 4096, "acked_bytes": flow.bytes(seconds),
                    "throttled_us": flow.throttled * micros, "congestion_signals": 0, "marks_received": 0,
                }]}));
                let samples = flow.bytes(seconds) >> 16;
                health[qpn.to_string()] = json!({
                    "condition": if flow.gbps == 0.0 { "stalled" } else { "normal" },
                    "reads": flow.reads, "busy_us": flow.busy * micros, "silent_s": 0.1,
                    "rtt_samples": samples, "queued_us": flow.queue_us * samples as f64,
                    "gate_us": if flow.is_gated { micros } else { 0.0 },
                });
            }
        }
        let on_wire = |end: fn(&Flow) -> usize| -> u64 {
            self.flows
                .iter()
                .filter(|flow| end(flow) == host)
                .map(|it| it.bytes(seconds * 1.02))
                .sum()
        };
        let settings =
            json!({"cc": "swift", "max_rate": "none", "observe_only": false, "policy": []});
        let mut device = json!({
            "device": "nic0", "daemon_version": "0", "daemon_pid": 1, "firmware": "unknown",
            "link_rate_bps": if self.slow_link == Some(host) { 100e9 } else { 400e9 },
            "settings": settings, "configured": settings, "signals": {}, "missing_signals": {},
            "algorithms": [], "jobs": jobs, "hidden_flows": 0, "health": health,
            "addresses": [address(host)], "clock_us": micros,
            "port": {
                "sent_bytes": on_wire(|flow| flow.from), "received_bytes": on_wire(|flow| flow.to),
                "pauses_received": 70 * seconds as u64, "retransmits": 3 * seconds as u64,
            },
        });
        self.edit.inspect(|edit| edit(host, seconds, &mut device));
        device
    }

    /// No host answers before all that answer have been asked, so they must be asked at once.
    pub fn start(self) -> Hosts {
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
        let all_asked = Arc::new(Barrier::new(self.hosts - self.silent.len()));
        let cluster = Arc::new(self);
        let start = |host| {
            let (cluster, all_asked, mut seconds) = (cluster.clone(), all_asked.clone(), 0.0);
            serve(move |query| {
                while cluster.silent.contains(&host) {
                    std::thread::park();
                }
                all_asked.wait();
                seconds += 1.0;
                let mut device = cluster.status(host, seconds);
                match Topic::from_query(query) {
                    None => {}
                    Some(Topic::Trial { .. }) => device["trial"] = json!(trial()),
                    Some(Topic::Timeline { .. }) => device["timeline"] = timeline(),
                    Some(Topic::Moment { from, to, .. }) => {
                        device = cluster.status(host, to as f64);
                        device["earlier"] = cluster.status(host, from as f64);
                    }
                }
                (200, json!({"failures": {}, "devices": [device]}).to_string())
            })
        };
        Hosts((0..cluster.hosts).map(start).collect())
    }
}

/// Twenty minutes, in which an iteration takes about 2 s when observed and 4% less when enforced.
fn trial() -> Results {
    let slot = |number: u64| {
        let is_enforced = number % 2 == number / 2 % 2;
        let seconds = if is_enforced { 1.92 } else { 2.0 } + (number % 7) as f64 / 500.0;
        Slot { number, is_enforced, bytes_per_s: 1e9 / seconds, iteration_bytes: Some(1e9) }
    };
    Results {
        lasts: Duration::from_secs(1_200),
        slots: (0..60).map(slot).collect(),
        nccl: Some(22_602),
        ..Results::default()
    }
}

/// Half an hour, whose eleventh minute was slow.
fn timeline() -> Value {
    let period = |minute: u64| json!({"from": 12 * minute, "to": 12 * minute + 12, "bytes": if minute == 10 { 1 } else { 9 }});
    json!({"now": 360, "step": 12, "periods": Vec::from_iter((0..30).map(period))})
}

/// Answers every request with an HTTP status and a body. Returns its address.
pub fn serve(mut answer: impl FnMut(&str) -> (u16, String) + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<_> = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|it| !it.is_empty())
                .collect();
            let query = head[0].strip_prefix("GET /status").unwrap().strip_suffix(" HTTP/1.1");
            let (code, body) = answer(query.unwrap().trim_start_matches('?'));
            let response =
                format!("HTTP/1.1 {code} -\r\nContent-Length: {}\r\n\r\n{body}", body.len());
            let _ = stream.write_all(response.as_bytes());
        }
    });
    address
}

/// Each host's address and port.
pub struct Hosts(pub Vec<String>);

impl Hosts {
    pub fn rocecc(&self, arguments: &str) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rocecc"));
        command.args(arguments.split_whitespace()).args(["--hosts", &self.0.join(",")]);
        command.env_clear().output().unwrap()
    }

    /// The text with `hN` in place of each host's address.
    pub fn shorten(&self, text: &[u8]) -> String {
        let text = String::from_utf8_lossy(text).into_owned();
        self.0
            .iter()
            .enumerate()
            .fold(text, |text, (host, address)| text.replace(address, &format!("h{host}")))
    }
}
