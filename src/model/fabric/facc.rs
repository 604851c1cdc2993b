//! FACC-style detection: which flows at an egress queue cause its congestion.
//!
//! The rules are our own, since the paper's description gives no equations. A flow is told when
//! the port is not itself held up by a pause, the queue is a sixteenth of the bandwidth-delay
//! product or more, and the flow holds at least half of an even share of it.

use rocecc_core::units::{Rate, Span, Time};
use std::collections::HashMap;
use std::hash::{BuildHasherDefault, DefaultHasher};

struct Share {
    queued: u64,
    seen: Time,
    next_notice: Time,
}

/// The flows of one egress port.
pub(super) struct Detector {
    flows: HashMap<u64, Share, BuildHasherDefault<DefaultHasher>>,
    memory: Span,
    threshold: u64,
    next_sweep: Time,
    /// Until then the queue may be the work of a pause from further on.
    victim_until: Time,
}

impl Detector {
    pub fn new(rate: Rate, base_rtt: Span) -> Self {
        Self {
            flows: HashMap::default(),
            memory: base_rtt,
            threshold: (rate * base_rtt).get() / 16,
            next_sweep: Time::ZERO,
            victim_until: Time::ZERO,
        }
    }

    /// A packet joins `queue` bytes. If its sender is due a notice, returns the number of flows.
    pub fn arrive(&mut self, now: Time, flow: u64, size: u32, queue: u64) -> Option<u32> {
        if now >= self.next_sweep {
            self.flows.retain(|_, share| share.queued > 0 || now - share.seen <= self.memory);
            self.next_sweep = now + self.memory / 4;
        }
        let mut count = self.flows.len() as u64;
        let share = self.flows.entry(flow).or_insert_with(|| {
            count += 1;
            Share { queued: 0, seen: now, next_notice: now }
        });
        share.queued += u64::from(size);
        share.seen = now;
        let culprit = now >= self.victim_until
            && queue > self.threshold
            && share.queued * 2 * count >= queue
            && now >= share.next_notice;
        culprit.then(|| {
            share.next_notice = now + self.memory;
            count as u32
        })
    }

    pub fn depart(&mut self, flow: u64, size: u32) {
        if let Some(share) = self.flows.get_mut(&flow) {
            share.queued -= u64::from(size);
        }
    }

    pub fn set_paused(&mut self, now: Time, paused: bool) {
        self.victim_until = if paused { Time::NEVER } else { now + self.memory };
    }
}
