//! One direction of a link: its queues at the near end, and its accounts at the far one.

use super::buffer::{Account, Allowance, Pool, RESERVE};
use super::config::Config;
use super::facc::Detector;
use super::packet::{Fifo, PRIORITIES, PacketId, Slot};
use super::pint::Load;
use super::stats::PortStats;
use super::topology::{Cable, NodeId};
use rocecc_core::cc::Marking;
use rocecc_core::units::{Bytes, Rate, Span, Time};

/// Fraction bits of [`Port::byte_time`].
const FRACTION: u32 = 16;
/// Accounts count in 32 bits.
const MAX_MEMORY: u64 = 1 << 31;

/// What a port holds of one priority.
#[derive(Clone, Copy)]
pub(super) struct Lane {
    /// Its queue, and at a host a second one for ACKs.
    pub queues: [Fifo; 2],
    pub queued: u64,
    /// What the switch at the far end holds of its packets.
    pub account: Account,
}

/// The fields that every packet touches come first, so that they share cache lines.
#[repr(C, align(64))]
pub(super) struct Port {
    /// When the last bit of the latest packet leaves.
    pub free_at: Time,
    byte_time: u64,
    pub delay: Span,
    /// One bit for each queue that holds a packet, and for each that is paused: the priorities,
    /// and above them their queues of ACKs.
    waiting: u16,
    paused: u16,
    /// The queues that a pause of priority 0 holds.
    pausable: u16,
    /// Whether the agenda will come back to this port.
    pub armed: bool,
    pub to_switch: bool,
    pub allowance: Allowance,
    pub loss: f64,
    pub detector: Option<Box<Detector>>,
    pub ecn: Marking,
    pub stats: PortStats,
    pub load: Load,
    pub lanes: [Lane; PRIORITIES],
}

impl Port {
    pub fn new(config: &Config, [node, peer]: [NodeId; 2], cable: Cable) -> Self {
        let on_switch = !config.topology.is_host(node);
        let never = Marking { kmin: Bytes::MAX, kmax: Bytes::MAX, pmax: 0.0 };
        let ecn = config.ecn.iter().find(|(rate, _)| *rate == cable.rate);
        let journey_loss = if on_switch { 0.0 } else { config.loss };
        Self {
            free_at: Time::ZERO,
            byte_time: byte_time(cable.rate),
            delay: cable.delay,
            waiting: 0,
            paused: 0,
            pausable: 1 | u16::from(config.pfc.is_some_and(|pfc| pfc.pauses_acks)) << PRIORITIES,
            armed: false,
            to_switch: !config.topology.is_host(peer),
            allowance: Allowance { headroom: headroom(config, cable), shift: 3 },
            loss: 1.0 - (1.0 - cable.loss) * (1.0 - journey_loss),
            ecn: ecn.map_or(never, |(_, ecn)| *ecn),
            lanes: [Lane { queues: [Fifo::EMPTY; 2], queued: 0, account: Account::default() };
                PRIORITIES],
            load: Load::new(cable.rate, config.base_rtt),
            detector: (config.facc && on_switch)
                .then(|| Box::new(Detector::new(cable.rate, config.base_rtt))),
            stats: PortStats::new(node, peer, on_switch, cable.rate),
        }
    }

    pub fn set_rate(&mut self, rate: Rate) {
        self.byte_time = byte_time(rate);
    }

    #[inline]
    pub fn transmit_time(&self, size: u32) -> Span {
        Span::from_ticks(u64::from(size).saturating_mul(self.byte_time) >> FRACTION)
    }

    /// Whether a packet waits that no pause holds.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.waiting & !self.paused != 0
    }

    #[inline]
    pub fn is_paused(&self, queue: usize) -> bool {
        self.paused >> queue & 1 != 0
    }

    pub fn set_paused(&mut self, now: Time, class: usize, paused: bool) {
        let queues = self.pausable << class;
        self.paused = if paused { self.paused | queues } else { self.paused & !queues };
        self.stats.pauses += u64::from(paused);
        if let Some(detector) = &mut self.detector {
            detector.set_paused(now, self.paused != 0);
        }
    }

    #[inline]
    pub fn push<P>(&mut self, slots: &mut [Slot<P>], queue: usize, id: PacketId) {
        self.queue(queue).push(slots, id);
        self.waiting |= 1 << queue;
    }

    #[inline]
    fn queue(&mut self, queue: usize) -> &mut Fifo {
        &mut self.lanes[queue % PRIORITIES].queues[queue / PRIORITIES % 2]
    }

    /// The first packet of the highest queue that may send.
    #[inline]
    pub fn pop<P>(&mut self, slots: &[Slot<P>]) -> Option<PacketId> {
        let queue = (self.waiting & !self.paused).checked_ilog2()? as usize;
        let id = self.queue(queue).pop(slots);
        self.waiting &= !(u16::from(self.queue(queue).is_empty()) << queue);
        id
    }
}

fn byte_time(rate: Rate) -> u64 {
    (Bytes::new(1 << FRACTION) / rate).ticks()
}

/// After a switch decides to pause, there can still arrive: the packet that tipped it, what the
/// link carries while the pause waits for one packet and crosses, what was already on the link,
/// and the packet that the sender has begun.
fn headroom(config: &Config, cable: Cable) -> u32 {
    let Some(pfc) = config.pfc else { return 0 };
    let needed = cable.rate * (cable.delay + Span::nanos(2)) * 2 + config.max_packet * 4;
    let bytes = needed.max((cable.rate * cable.delay).scale(pfc.min_headroom_factor));
    bytes.get().min(MAX_MEMORY) as u32
}

/// Every port, in the order of [`PortId`](super::PortId).
pub(super) fn build(config: &Config) -> Vec<Port> {
    let host_rate = config.topology.host_rate();
    let mut ports = Vec::new();
    for link in &config.topology.links {
        let [a, b] = link.ends;
        for ends in [[a, b], [b, a]] {
            let mut port = Port::new(config, ends, link.cable);
            // An eighth of the free pool at a host's rate, doubled with each doubling of it.
            let doublings = (link.cable.rate / host_rate).log2().ceil() as u8;
            port.allowance.shift = port.allowance.shift.saturating_sub(doublings);
            ports.push(port);
        }
    }
    ports
}

/// Each node's shared pool: the buffer, less what its ports set aside. Where they would leave less
/// than a quarter, the switch is given more memory than was asked, and the warning says so.
pub(super) fn pools(config: &Config, ports: &[Port]) -> (Vec<Pool>, Option<String>) {
    let mut set_aside = vec![0; config.topology.nodes()];
    for port in ports.iter().filter(|port| port.to_switch && config.pfc.is_some()) {
        set_aside[port.stats.peer as usize] += u64::from(port.allowance.headroom) + RESERVE;
    }
    let buffer = config.buffer.get().min(MAX_MEMORY);
    let needed = set_aside.iter().max().unwrap_or(&0) + buffer / 4;
    let warning = (needed > buffer).then(|| {
        format!(
            "a buffer of {:.1} is too small for the PFC headroom of these links: using {:.1}",
            config.buffer,
            Bytes::new(needed)
        )
    });
    let pool = |aside| Pool::new(buffer.saturating_sub(aside).max(buffer / 4));
    (set_aside.into_iter().map(pool).collect(), warning)
}
