//! A fabric's settings.

use super::topology::Topology;
use rocecc_core::cc::Marking;
use rocecc_core::units::{Bytes, PACKET_OVERHEAD, Rate, Span};

/// Priority flow control.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Pfc {
    /// One bit for each priority that is paused instead of dropped.
    pub lossless: u8,
    /// Headroom is what can still arrive once a pause is decided, so that nothing is ever dropped,
    /// and at least this many times the link's rate times its delay.
    pub min_headroom_factor: f64,
    /// False lets a paused host go on sending ACKs, for which switches always find room.
    pub pauses_acks: bool,
}

impl Default for Pfc {
    /// Feedback, in priority 6, must not wait behind a pause.
    fn default() -> Self {
        Self { lossless: 0b0011_1111, min_headroom_factor: 0.0, pauses_acks: true }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Config {
    pub topology: Topology,
    /// The largest packet on the wire.
    pub max_packet: Bytes,
    /// Each switch's shared buffer.
    pub buffer: Bytes,
    pub pfc: Option<Pfc>,
    /// Marking for the switch ports of each rate. Those of other rates do not mark. A packet is
    /// judged as it leaves, by what is left in its queue.
    pub ecn: Vec<(Rate, Marking)>,
    /// The round trip over which PINT averages and FACC remembers.
    pub base_rtt: Span,
    /// The step between PINT's codes, if switches compute them.
    pub pint_base: Option<f64>,
    /// Whether switches look for the flows that cause congestion.
    pub facc: bool,
    /// The chance that a packet is lost, once per journey.
    pub loss: f64,
    /// For marking, loss and PINT's rounding.
    pub seed: u64,
    /// For ECMP. 0 gives the paths of the HPCC simulator.
    pub path_seed: u64,
    /// Whether to report every packet and pause that leaves a switch, for a capture.
    pub tap: bool,
    /// Rounds each packet's time on a link down to a whole nanosecond, as ns-3 does.
    pub whole_nanoseconds: bool,
}

impl Config {
    /// A lossless fabric with 12 MiB switches that neither mark nor notify.
    pub fn new(topology: Topology, mtu: Bytes) -> Self {
        // The first packet of a write, and one with immediate data, have 20 B more of headers.
        let max_packet = mtu + PACKET_OVERHEAD + Bytes::new(20);
        Self {
            topology,
            max_packet,
            buffer: Bytes::mib(12),
            pfc: Some(Pfc::default()),
            ecn: Vec::new(),
            base_rtt: Span::micros(8),
            pint_base: None,
            facc: false,
            loss: 0.0,
            seed: 1,
            path_seed: 0,
            tap: false,
            whole_nanoseconds: false,
        }
    }

    /// Sets the marking of every port from its rate.
    pub fn mark_by_rate(&mut self, marking: impl Fn(Rate) -> Option<Marking>) {
        self.ecn.clear();
        for rate in self.topology.links.iter().map(|link| link.cable.rate) {
            if self.ecn.iter().all(|(known, _)| *known != rate) {
                self.ecn.extend(marking(rate).map(|ecn| (rate, ecn)));
            }
        }
    }
}
