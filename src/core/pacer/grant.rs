use crate::units::{Bytes, Rate, Time};

/// What the daemon allows one flow.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Grant {
    /// On the wire, headers included.
    pub rate: Rate,
    /// Posting stops while this much payload is unacknowledged. `Bytes::MAX` is no window.
    pub window: Bytes,
    /// The chunk at line rate. `Bytes::MAX` splits nothing.
    pub chunk: Bytes,
    /// Tells how long a chunk takes to leave, which is no part of its RTT.
    pub link_rate: Rate,
    /// Nothing goes before this time: it holds a job's phase to a planned offset.
    pub not_before: Time,
    /// It stays on one lane. The firmware limits each QP by itself, so a flow that competes with
    /// unpaced ones would otherwise count as many.
    pub keeps_lane: bool,
}

impl Grant {
    /// No daemon: nothing is split or delayed.
    pub const UNLIMITED: Self = Self::unlimited(Rate::UNLIMITED);

    /// Nothing is split or delayed, but RTTs are still measured.
    pub const fn unlimited(link_rate: Rate) -> Self {
        Self {
            rate: Rate::UNLIMITED,
            window: Bytes::MAX,
            chunk: Bytes::MAX,
            link_rate,
            not_before: Time::ZERO,
            keeps_lane: false,
        }
    }

    /// Whole packets, fewer as rate and window fall, so that slow flows do not burst.
    pub(super) fn chunk_in_force(&self, mtu: Bytes) -> Bytes {
        if self.chunk == Bytes::MAX {
            return self.chunk;
        }
        let by_rate = self.chunk.scale((self.rate / self.link_rate).min(1.0));
        let packets = (by_rate.min(self.window / 2) + mtu / 2).get() / mtu.get().max(1);
        mtu * packets.max(1)
    }
}
