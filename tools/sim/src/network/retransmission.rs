//! A QP's retransmission timer.

use rocecc_core::units::{Span, Time};

/// The first wait under adaptive retransmission. An assumption: NVIDIA does not publish it.
pub const FIRST_ADAPTIVE_WAIT: Span = Span::millis(1);

/// The wait doubles with each expiry, from `first` up to the QP's own timeout, `last`.
#[derive(Clone, Copy)]
pub struct Waits {
    pub first: Span,
    pub last: Span,
}

#[derive(Default)]
pub struct Timer {
    /// When the wait for an acknowledgement began.
    since: Time,
    /// The one alarm that counts, if any is set.
    alarm: Option<Time>,
    doublings: u8,
    /// How often in a row the QP's own timeout has passed.
    pub retries: u8,
}

impl Timer {
    #[inline]
    fn wait(&self, waits: Waits) -> Span {
        (waits.first * (1 << self.doublings)).min(waits.last)
    }

    /// An answer has come, or a packet asks for one when none was due.
    #[inline]
    pub fn restart(&mut self, now: Time) {
        (self.since, self.doublings, self.retries) = (now, 0, 0);
    }

    /// When to set an alarm, unless one will ring in time.
    #[inline]
    pub fn arm(&mut self, waits: Waits) -> Option<Time> {
        let due = self.since + self.wait(waits);
        self.alarm.is_none_or(|at| due < at).then(|| *self.alarm.insert(due))
    }

    /// An alarm has rung. Returns whether the wait is over.
    pub fn ring(&mut self, now: Time, waits: Waits) -> bool {
        self.alarm.take_if(|at| *at <= now).is_some() && now >= self.since + self.wait(waits)
    }

    /// Begins the next wait. Only one after which the sender `went_back` counts.
    pub fn expire(&mut self, now: Time, waits: Waits, went_back: bool) {
        self.since = now;
        if self.wait(waits) < waits.last {
            self.doublings += u8::from(went_back);
        } else {
            self.retries = self.retries.saturating_add(went_back.into());
        }
    }
}
