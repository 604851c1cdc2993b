//! What the daemon says of one device. `rocecc status` and the metrics both come from it.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::settings::{Cap, DefaultClass, Rule, Settings};
use rocecc_core::cc::{Name, Signal};
use rocecc_core::control::Condition;
use rocecc_core::links::Survey;
use rocecc_core::{paths, trial};

/// Quantities are plain numbers in the unit that ends their name. Times are fabric time. A field
/// with a default is one that another host's daemon may be too old to send.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceStatus {
    pub device: String,
    pub daemon_version: String,
    pub daemon_pid: u32,
    pub link_rate_bps: f64,
    /// What is in force.
    pub settings: Settings,
    /// What the config file and the daemon's flags ask for.
    pub configured: Settings,
    /// What the device can give, and from where.
    pub signals: BTreeMap<Signal, String>,
    /// Why it lacks the others.
    pub missing_signals: BTreeMap<Signal, String>,
    /// The algorithms that `signals` allow.
    pub algorithms: Vec<Name>,
    /// The state of the NIC's own congestion control, in words.
    pub firmware: String,
    pub jobs: Vec<JobStatus>,
    /// Other users' flows, whose details only an operator sees.
    pub hidden_flows: usize,
    #[serde(default)]
    pub default_traffic_class: DefaultClass,
    #[serde(default)]
    pub configured_default_traffic_class: DefaultClass,
    #[serde(default)]
    pub paths: paths::Mode,
    #[serde(default)]
    pub configured_paths: paths::Mode,
    /// Its driver has turned out unable to move a connected QP.
    #[serde(default)]
    pub only_places: bool,
    /// What `rocecc set` has changed for good, against the config, in words.
    #[serde(default)]
    pub overrides: Vec<String>,
    /// When the next change that was made with `--for` ends. This one is on the wall clock.
    pub reverts_in_s: Option<u64>,
    /// What is wrong with the settings, in words.
    #[serde(default)]
    pub warnings: Vec<String>,
    /// By QP number.
    #[serde(default)]
    pub health: BTreeMap<u32, FlowHealth>,
    /// Its RoCE v2 addresses, by which peers know it.
    #[serde(default)]
    pub addresses: Vec<IpAddr>,
    /// The daemon's own clock when the flows' totals were taken.
    pub clock_us: Option<f64>,
    #[serde(default)]
    pub port: PortTotals,
    #[serde(default)]
    pub nic: Nic,
    /// The RoCE MTU of its main address.
    pub mtu: Option<u16>,
    pub survey: Option<Survey>,
    /// The trials that decide a job's mode now. Other hosts see only those of jobs that run.
    #[serde(default)]
    pub trials: Vec<TrialStatus>,
    /// The results of the trial that was asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trial: Option<trial::Results>,
    /// These two answer the [`Topic`](crate::topic::Topic)s of the history.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeline: Option<Timeline>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub earlier: Option<Box<DeviceStatus>>,
}

/// One job on one device. Times are numbers of [ticks](crate::topic::TICK).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timeline {
    pub now: u64,
    /// Periods begin at its multiples, or when the job does.
    pub step: u64,
    pub periods: Vec<Period>,
    /// Unless it still has a process there.
    pub ended_s_ago: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Period {
    pub from: u64,
    pub to: u64,
    pub bytes: u64,
    /// The last tick at which a flow was harmed, or had a bad path.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub troubled_at: Option<u64>,
}

/// What sysfs says of the hardware.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Nic {
    pub driver: Option<String>,
    pub model: Option<String>,
    pub firmware_version: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrialStatus {
    pub job: String,
    /// `None` while it runs.
    pub verdict: Option<trial::Verdict>,
}

impl DeviceStatus {
    pub fn health_of(&self, flow: &FlowStatus) -> FlowHealth {
        self.health.get(&flow.qpn).cloned().unwrap_or_default()
    }
}

/// The page `/status`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostStatus {
    pub devices: Vec<DeviceStatus>,
    /// Why each other device has no status.
    pub failures: BTreeMap<String, String>,
}

/// Stands for a user on a page that does not expose users. No user can have this number.
pub const HIDDEN_UID: u32 = u32::MAX;

/// What a device's ports have counted of all traffic, paced or not. `None` is unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortTotals {
    pub sent_bytes: Option<u64>,
    pub received_bytes: Option<u64>,
    pub pauses_sent: Option<u64>,
    pub pauses_received: Option<u64>,
    /// NAKs, timeouts and adaptive retransmissions.
    pub retransmits: Option<u64>,
}

/// A cap that holds a flow below what its algorithm allows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CapStatus {
    Device(Cap),
    Rule(Rule),
    PortLoop,
    /// Its receiver keeps room for a job with the priority `latency`.
    LatencyJob,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FlowHealth {
    pub condition: Condition,
    /// Those of its `congestion_signals` that were a switch's notices, and not ECN marks.
    pub notices: u64,
    /// Nothing of it is delayed, by its device's setting or its job's rule.
    pub observe_only: bool,
    /// Its bulk requests are READs, so its data comes from the peer.
    pub reads: bool,
    /// The UDP source port of its packets, which decides their path, and how often it has moved.
    pub source_port: Option<u16>,
    pub moves: u64,
    /// How many lanes it has, and those that it avoids, numbered from 1.
    pub lanes: u8,
    pub avoided_lanes: Vec<u8>,
    /// The time for which it has had data waiting or in flight.
    pub busy_us: f64,
    /// How often it has begun to send after a pause.
    pub bursts: u64,
    /// The sums of its idle gaps' squares and cubes.
    pub idle_squares_us2: f64,
    pub idle_cubes_us3: f64,
    /// The sum of those gaps.
    pub idle_us: f64,
    /// The time since its last report.
    pub quiet_us: f64,
    /// It has carried only small messages, such as NCCL's clear-to-sends.
    pub is_small: bool,
    /// What its RTT samples have taken beyond the base RTT, and their number.
    pub queued_us: f64,
    pub rtt_samples: u64,
    pub cap: Option<CapStatus>,
    /// When interleaving last let it start, or next will, on the daemon's clock.
    pub gate_us: f64,
    /// For how long its process has not answered the heartbeat, on the wall clock. `None` if it
    /// never has, as under an older library.
    pub silent_s: Option<f64>,
}

impl FlowHealth {
    /// `16`, or `16, not 3 9` with lanes that are avoided.
    pub fn lanes_in_words(&self) -> String {
        let avoided: Vec<_> = self.avoided_lanes.iter().map(u8::to_string).collect();
        match (self.lanes, avoided.is_empty()) {
            (0, _) => "-".into(),
            (lanes, true) => lanes.to_string(),
            (lanes, false) => format!("{lanes}, not {}", avoided.join(" ")),
        }
    }

    /// Every condition but the normal one, the worst first.
    pub const HARMS: &[Condition] =
        &[Condition::Stalled, Condition::Starved, Condition::HostLimited, Condition::Competing];
}

/// One process's connection.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobStatus {
    pub job: String,
    pub uid: u32,
    pub pid: Option<i32>,
    /// The length of its iterations, once interleaving has learnt it.
    pub period_us: Option<f64>,
    /// How much of an iteration it communicates for.
    pub phase_us: Option<f64>,
    pub flows: Vec<FlowStatus>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FlowStatus {
    pub qpn: u32,
    pub peer: IpAddr,
    pub peer_qpn: u32,
    pub traffic_class: u8,
    /// The algorithm that runs now.
    pub cc: Name,
    /// The algorithm that was asked for, while its signal is missing.
    pub fallback_from: Option<Name>,
    /// One of the two NICs hides its packets, so marks are sampled by probes.
    pub marks_from_probes: bool,
    pub weight: f64,
    /// In observe-only mode no algorithm runs, so there is at most a share of a cap, and no window.
    pub rate_bps: Option<f64>,
    pub window_bytes: Option<u64>,
    pub rtt_us: Option<f64>,
    pub base_rtt_us: Option<f64>,
    pub sent_bytes: u64,
    pub acked_bytes: u64,
    pub throttled_us: f64,
    /// CNPs, echoes of marks and notices that came for this flow.
    pub congestion_signals: u64,
    /// Packets from the peer that arrived here with a CE mark.
    pub marks_received: u64,
}
