//! What the daemon says of one device. `rocecc status` and the metrics both come from it.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::settings::Settings;
use crate::cc::{Name, Signal};

/// Quantities are plain numbers in the unit that ends their name. Times are fabric time.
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
    /// In observe-only mode, the rate and window that would have been set.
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
