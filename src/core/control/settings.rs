//! What the controller is told about its device and its flows.

use super::interleave::{Interleave, JobId};
use crate::cc::{Name, Params};
use crate::pacer::default_chunk;
use crate::units::{Bytes, Rate, Span};
use std::net::IpAddr;

#[derive(Debug, Clone, PartialEq)]
pub struct Settings {
    pub cc: Name,
    pub params: Params,
    pub link_rate: Rate,
    /// The chunk at line rate.
    pub chunk: Bytes,
    /// Caps the payload of all flows together.
    pub max_rate: Rate,
    /// Measure as usual, but run no algorithm and delay nothing.
    pub observe_only: bool,
    /// Limit all flows together while the NIC keeps receiving CNPs.
    pub port_loop: bool,
    /// The driver sees RoCE packets, CNPs among them. Without that, marks come from probes.
    pub sees_packets: bool,
    /// How long another daemon may take to answer, beyond the network's delay.
    pub patience: Span,
    pub interleave: Interleave,
    /// The lossless traffic classes for `interleave = "priority"`.
    pub classes: Vec<u8>,
    /// Differs between daemons, so that they do not probe in step.
    pub seed: u64,
}

impl Settings {
    /// The defaults for a link.
    pub fn new(link_rate: Rate) -> Self {
        Self {
            cc: Name::default(),
            params: Params::default(),
            link_rate,
            chunk: default_chunk(link_rate),
            max_rate: Rate::UNLIMITED,
            observe_only: false,
            port_loop: false,
            sees_packets: true,
            patience: Span::micros(20),
            interleave: Interleave::Off,
            // Priorities 3, 4, 5 and 2, with ECT(0).
            classes: vec![106, 138, 170, 74],
            seed: 0,
        }
    }

    /// What stands in for a base RTT until the first sample: 10 us, or two packets' time.
    pub(super) fn assumed_rtt(&self, mtu: Bytes) -> Span {
        Span::micros(10).max(mtu * 2 / self.link_rate)
    }
}

/// A connected QP.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct FlowSpec {
    pub job: JobId,
    pub peer: IpAddr,
    pub mtu: Bytes,
    pub policy: Policy,
}

/// What the operator's rules say about a flow.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Policy {
    pub weight: f64,
    /// A cap on the payload of all flows with the same group number.
    pub cap: Option<(usize, Rate)>,
    /// A limit on its own payload, which it shares with no other flow.
    pub ceiling: Rate,
    /// These two replace the device's.
    pub cc: Option<Name>,
    pub observe_only: Option<bool>,
}

impl Default for Policy {
    fn default() -> Self {
        Self { weight: 1.0, cap: None, ceiling: Rate::UNLIMITED, cc: None, observe_only: None }
    }
}
