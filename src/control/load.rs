//! How busy the device's own link is.
//!
//! QPs that fill one NIC wait for each other in it, and their completions show that wait as RTT.
//! It is no congestion: the NIC shares itself fairly, and what waits in it is in nobody's way.

use super::Settings;
use crate::units::{Bytes, Rate, Time};

/// The rate is measured over so many chunks, which evens out the batches in which they complete.
const CHUNKS: u64 = 128;
/// The payload of a full link, less a margin for error.
const FULL: f64 = 0.93;
/// A flow with this much of an even share is one of those that wait in the NIC.
const EVEN_ENOUGH: f64 = 0.8;

#[derive(Debug, Default)]
pub(super) struct Load {
    /// How many flows have work.
    busy: usize,
    acked: Bytes,
    since: Time,
    counted_at: Time,
    /// The link counts as full until then.
    full_until: Time,
}

impl Load {
    #[inline]
    pub fn busy(&self) -> usize {
        self.busy
    }

    /// Time with no work does not count, so a job's next phase starts with its last one's verdict.
    #[inline]
    pub fn change_flow(&mut self, was_busy: bool, is_busy: bool, now: Time) {
        if self.busy == 0 && is_busy {
            let idle = now - self.counted_at;
            self.since += idle;
            if self.full_until > Time::ZERO {
                self.full_until += idle;
            }
        }
        self.busy = self.busy + usize::from(is_busy) - usize::from(was_busy);
        self.counted_at = now;
    }

    pub fn remove_flow(&mut self, was_busy: bool) {
        self.busy -= usize::from(was_busy);
    }

    #[inline]
    pub fn count(&mut self, acked: Bytes, settings: &Settings, now: Time) {
        self.acked += acked;
        if self.acked >= settings.chunk * CHUNKS {
            let at_most = std::mem::take(&mut self.acked) / (settings.link_rate * FULL);
            let is_full = now - std::mem::replace(&mut self.since, now) <= at_most;
            self.full_until = if is_full { now + at_most * 2 } else { Time::ZERO };
        }
    }

    /// The rate from which a flow is held back only by the device's other flows, if any is.
    #[inline]
    pub fn link_bound(&self, settings: &Settings, now: Time) -> Option<Rate> {
        (self.busy > 1 && now <= self.full_until)
            .then(|| settings.link_rate * (EVEN_ENOUGH / self.busy as f64))
    }
}
