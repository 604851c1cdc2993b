//! What an algorithm knows of its flow, and what it decides.

use crate::units::{Bytes, Rate, Span, Time};

/// The facts from which every default follows.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Path {
    pub link_rate: Rate,
    /// The round trip of a full packet through empty queues.
    pub base_rtt: Span,
    /// The least that the sender can send at a time.
    pub mtu: Bytes,
    /// What the pacer posts at a time at line rate. Zero for a NIC that paces each packet.
    pub chunk: Bytes,
}

impl Path {
    /// The bandwidth-delay product.
    #[inline]
    pub fn bdp(&self) -> Bytes {
        self.link_rate * self.base_rtt
    }

    /// Whether a pacer posts chunks, rather than a NIC pacing each packet.
    #[inline]
    pub fn is_chunked(&self) -> bool {
        !self.chunk.is_zero()
    }

    /// The window that just fills the link: a chunk is acknowledged only when all of it arrived.
    #[inline]
    pub fn full_window(&self) -> Bytes {
        self.bdp() + self.chunk
    }

    /// [`Path::full_window`] in proportion to `rate`.
    #[inline]
    pub fn window_at(&self, rate: Rate) -> Bytes {
        self.full_window().scale(rate / self.link_rate).max(Bytes::new(1))
    }

    /// Keeps `rate` between `floor` and the link's. The default floor lets 1,000 flows share a link.
    #[inline]
    pub fn bound(&self, rate: Rate, floor: Option<super::Positive<Rate>>) -> Rate {
        rate.clamp(floor.map_or(self.link_rate * 0.001, |floor| *floor), self.link_rate)
    }
}

/// A flow at the moment of an event.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Context {
    pub now: Time,
    pub path: Path,
    /// All payload posted so far.
    pub sent: Bytes,
    /// All payload acknowledged so far.
    pub acked: Bytes,
    /// The flow's claim against others at its bottleneck; 1 is an equal share.
    pub weight: f64,
}

impl Context {
    /// A flow of weight 1 that has sent nothing.
    pub fn new(now: Time, path: Path) -> Self {
        Self { now, path, sent: Bytes::ZERO, acked: Bytes::ZERO, weight: 1.0 }
    }

    #[inline]
    pub fn in_flight(&self) -> Bytes {
        self.sent - self.acked
    }
}

/// What the daemon knows of a flow's two ends, beyond its path.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Surroundings {
    /// How long a decision takes to come into force, beyond the round trip.
    pub loop_delay: Span,
    /// How long its latest sample may have waited in its own NIC. That is no part of the sample.
    pub nic_wait: Span,
    /// How many of the device's flows have lately had work at once.
    pub own_flows: u32,
    /// About how many flows share the receiver's link. Zero if it has not said how many hosts it has.
    pub receiver_flows: u32,
    /// The part of its usual queue that a flow should keep. It is under 1 where switches mark that queue.
    pub queue_scale: f64,
}

impl Default for Surroundings {
    fn default() -> Self {
        let (loop_delay, nic_wait) = (Span::ZERO, Span::ZERO);
        Self { loop_delay, nic_wait, own_flows: 0, receiver_flows: 0, queue_scale: 1.0 }
    }
}

/// An algorithm's decision.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Limits {
    /// On the wire, headers included.
    pub rate: Rate,
    /// Sending stops while this much payload is unacknowledged. `Bytes::MAX` is no window.
    pub window: Bytes,
}

impl Limits {
    /// A rate and no window.
    pub fn paced(rate: Rate) -> Self {
        Self { rate, window: Bytes::MAX }
    }

    /// A rate, with a window in proportion.
    pub fn windowed(rate: Rate, path: &Path) -> Self {
        Self { rate, window: path.window_at(rate) }
    }
}

/// RED thresholds: the marking probability rises from 0 at `kmin` to `pmax` at `kmax`, then is 1.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Marking {
    pub kmin: Bytes,
    pub kmax: Bytes,
    pub pmax: f64,
}

impl Marking {
    /// A gentle ramp. It starts above one chunk, so that a lone sender's bursts go unmarked.
    pub fn ramp(path: &Path) -> Self {
        let kmin = (path.bdp() / 2).max(path.chunk).max(path.mtu * 4);
        Self { kmin, kmax: kmin * 10, pmax: 0.1 }
    }

    /// Marks all above `threshold`.
    pub fn step(threshold: Bytes) -> Self {
        Self { kmin: threshold, kmax: threshold, pmax: 1.0 }
    }
}

/// "Once per RTT", by sequence: a round ends when a byte sent after it began is acknowledged.
#[derive(Debug, Clone, Copy, Default)]
pub struct Round {
    began_at: Bytes,
}

impl Round {
    pub fn begin(flow: &Context) -> Self {
        Self { began_at: flow.sent }
    }

    #[inline]
    pub fn is_over(self, flow: &Context) -> bool {
        flow.acked > self.began_at
    }

    /// Whether the round is over, in which case the next begins.
    #[inline]
    pub fn advance(&mut self, flow: &Context) -> bool {
        let over = self.is_over(flow);
        if over {
            *self = Self::begin(flow);
        }
        over
    }
}
