//! An estimate of the work that waits in a device's NIC, and the window that limits it.
//!
//! A NIC serves its QPs in turn. With much work on many lanes, messages would overtake each other,
//! and a chunk's lane would be chosen on old news. So flows with lanes keep that work short.

use crate::units::{Bytes, Span, Time};

const WINDOW: Span = Span::micros(10);
/// ACKs and marks share the link, and may take one part in so many.
const OVERHEAD: u64 = 32;
/// After a stall of the driver, the window also covers one as long, for so many times its length.
const STALL_MEMORY: u64 = 40;
const LONGEST_STALL: Span = Span::micros(500);
/// On a link that is faster than its stated rate, the estimate would grow without end.
pub const LONGEST_WAIT: Span = Span::millis(1);

#[derive(Debug, Clone, Default)]
pub struct NicQueue {
    /// How many flows with lanes await completions.
    pub spread_flows: u32,
    /// The payload of all flows for which completions are to come.
    pub awaited: Bytes,
    /// When the link will have sent all that was posted: without overhead, and with as much as
    /// completions leave possible.
    earliest_empty_at: Time,
    empty_at: Time,
    room_at: Time,
    /// How late the driver lately came for held work, and until when that is allowed for.
    stall: (Span, Time),
}

impl NicQueue {
    #[inline]
    pub fn empty_at(&self) -> Time {
        self.empty_at
    }

    /// When the window has room again.
    #[inline]
    pub fn room_at(&self) -> Time {
        self.room_at
    }

    #[inline]
    pub fn add(&mut self, work: Span, now: Time) {
        self.earliest_empty_at = self.earliest_empty_at.max(now) + work;
        self.empty_at = self.empty_at.max(now) + work + work / OVERHEAD;
    }

    /// Follows a post of a flow with lanes. The window is never under `least`.
    #[inline]
    pub fn fill_window(&mut self, least: Span, now: Time) {
        let cover = if now < self.stall.1 { self.stall.0 } else { Span::ZERO };
        self.room_at = self.earliest_empty_at - (WINDOW + cover).max(least);
    }

    /// The driver has come so late for work that waited for room.
    #[inline]
    pub fn note_lateness(&mut self, lateness: Span, now: Time) {
        let lateness = lateness.min(LONGEST_STALL);
        if lateness > WINDOW {
            self.stall = (lateness, now + lateness * STALL_MEMORY);
        }
    }

    /// No more than `work` can be unsent `at` that time, so the overhead has been less.
    #[inline]
    pub fn limit_overhead(&mut self, work: Span, at: Time) {
        let latest = at + work + work * 2 / OVERHEAD;
        self.empty_at = self.empty_at.min(latest).max(self.earliest_empty_at);
    }

    /// A completion has shown that the queue is empty by then.
    #[inline]
    pub fn limit(&mut self, empty_at: Time) {
        for time in [&mut self.earliest_empty_at, &mut self.empty_at, &mut self.room_at] {
            *time = empty_at.min(*time);
        }
    }
}
