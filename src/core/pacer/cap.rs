use super::nic_queue::NicQueue;
use crate::units::{Bytes, Rate, Span, Time};

/// What the flows of a device share: a limit on their payload together, and the NIC.
#[derive(Debug, Clone)]
pub struct Cap {
    rate: Rate,
    /// When all that was posted is paid for.
    pub(super) paid_at: Time,
    pub(super) nic: NicQueue,
}

impl Default for Cap {
    fn default() -> Self {
        Self::new(Rate::UNLIMITED)
    }
}

impl Cap {
    pub fn new(rate: Rate) -> Self {
        Self { rate, paid_at: Time::ZERO, nic: NicQueue::default() }
    }

    pub fn rate(&self) -> Rate {
        self.rate
    }

    /// What is still owed is paid at the new rate, so lifting a low cap takes effect at once.
    #[inline]
    pub fn set_rate(&mut self, rate: Rate, now: Time) {
        if rate != self.rate {
            let owed = self.rate * (self.paid_at - now);
            (self.rate, self.paid_at) = (rate, now + owed / rate);
        }
    }

    /// When both the limit and the NIC's window allow a post.
    #[inline]
    pub(super) fn room_at(&self) -> Time {
        self.paid_at.max(self.nic.room_at())
    }

    /// A driver that comes up to `forgiven` late loses none of its rate.
    #[inline]
    pub(super) fn charge(&mut self, payload: Bytes, now: Time, forgiven: Span) {
        if self.rate < Rate::UNLIMITED {
            let cost = payload / self.rate;
            self.paid_at = self.paid_at.max(now - forgiven.max(cost)) + cost;
        }
    }
}
