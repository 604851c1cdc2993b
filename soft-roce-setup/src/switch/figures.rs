//! What the switch reports.

use rocecc_model::report::Traces;
use serde::{Deserialize, Serialize};

/// Counted since the lab was last brought up or reset.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Counters {
    pub dilation: f64,
    /// Of the switch port that sent the most bytes, from its first data packet to its last.
    pub utilisation: f64,
    /// Of the same port, weighted by time.
    pub queue_p99_bytes: u64,
    pub pfc_pauses: u64,
    /// Packets that found no room in a switch.
    pub drops: u64,
    /// Packets lost at random, or to a staged fault.
    pub lost: u64,
    /// Data packets that a QP sent again.
    pub retransmits: u64,
    pub marks: u64,
    pub cnps: u64,
    pub notices: u64,
    /// Traces that a switch left unanswered for its limit on ICMP.
    pub refused_traces: u64,
    /// The largest share of any host's link, in either direction, that probes and feedback took
    /// between the first data packet and the last.
    pub feedback_share: f64,
    /// The same without CNPs.
    pub probe_share: f64,
    /// How late the switch handed frames over, in fabric time.
    pub late_p99_us: f64,
    pub hosts: Vec<Host>,
    /// The ports of switches.
    pub ports: Vec<Port>,
    /// Why the figures may not hold.
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Host {
    pub sent: Traffic,
    pub received: Traffic,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Traffic {
    /// Every unicast IP packet.
    pub packets: u64,
    /// RC sends, writes and read responses.
    pub data_packets: u64,
    /// What those carried.
    pub payload_bytes: u64,
    /// CNPs, UD packets and the daemons' UDP messages.
    pub feedback_packets: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Port {
    /// For example "tor0 to host3".
    pub name: String,
    pub sent_bytes: u64,
    pub utilisation: f64,
    pub queue_p99_bytes: u64,
    pub queue_max_bytes: u64,
    /// Pause frames that stopped this port.
    pub pauses: u64,
}

/// What the page plots.
#[derive(Debug, Serialize, Deserialize)]
pub struct History {
    pub traces: Traces,
    /// How many had been sent by each time, which is in ticks.
    pub pauses: Vec<(u64, u64)>,
}
