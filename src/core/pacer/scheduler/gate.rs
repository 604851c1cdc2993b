//! A grant's `not_before`, bounded so that no daemon can stall a flow for good.

use crate::units::{Span, Time};

/// The longest that gates hold a flow without a break. Interleaving waits for another job's
/// communication, which takes far less.
pub const MAX_GATE: Span = Span::secs(5);

#[derive(Debug, Default)]
pub(super) struct Gate {
    asked: Time,
    shut_since: Time,
}

impl Gate {
    #[inline(always)]
    pub fn asked(&self) -> Time {
        self.asked
    }

    /// Returns when the gate really opens. Putting it off again and again gains nothing.
    #[inline]
    pub fn set(&mut self, asked: Time, now: Time) -> Time {
        if std::mem::replace(&mut self.asked, asked) <= now {
            self.shut_since = now;
        }
        asked.min(self.shut_since + MAX_GATE)
    }
}
