//! The delay that a device's flows meet whichever peer they send to.
//!
//! It arises on the host's own link: ACKs wait behind the data that others send to it, or the link
//! is slower than it says. Sending less would not shorten it, and would leave the link idle.

use super::peers::PeerId;
use crate::units::Span;

/// With fewer peers, the delay may as well be theirs.
const LEAST_PEERS: u32 = 4;
/// Chunks that meet at every receiver of an all-to-all make up to this much, which is a real queue.
const ORDINARY: Span = Span::micros(10);
/// Full trunks delay all peers in other racks alike, so no more than this is excused for each peer.
const MOST_FOR_A_PEER: Span = Span::micros(5);

#[derive(Debug, Default)]
pub(super) struct CommonDelay {
    /// What the latest round showed. A round has a sample for each busy flow.
    delay: Span,
    samples: usize,
    least: Span,
    /// A bit for each peer of this round. Several peers may share one.
    peers: u64,
}

impl CommonDelay {
    /// Takes the `queue` that a sample shows, and returns how much of it is common.
    #[inline]
    pub fn observe(&mut self, peer: PeerId, queue: Span, busy_flows: usize) -> Span {
        self.least = if self.samples == 0 { queue } else { self.least.min(queue) };
        self.peers |= 1 << (peer % 64);
        self.samples += 1;
        if self.samples >= busy_flows {
            let peers = self.peers.count_ones();
            let most = MOST_FOR_A_PEER * u64::from(if peers < LEAST_PEERS { 0 } else { peers });
            let delay = if self.least > ORDINARY { self.least.min(most) } else { Span::ZERO };
            *self = Self { delay, ..Self::default() };
        }
        self.delay.min(queue)
    }
}
