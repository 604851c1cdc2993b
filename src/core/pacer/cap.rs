use crate::units::{Bytes, Rate, Span, Time};

/// Flows with lanes keep this much work in their NIC, all together. A NIC serves its QPs in turn, so
/// with more, messages would overtake each other, and a chunk's lane would be chosen on old news.
const NIC_WINDOW: Span = Span::micros(10);
/// After a stall of the driver, the window also covers one as long, for so many times its length.
const STALL_MEMORY: u64 = 40;
const LONGEST_STALL: Span = Span::micros(500);

/// What the flows of a device share: a limit on their payload together, and the link.
#[derive(Debug, Clone)]
pub struct Cap {
    rate: Rate,
    /// When all that was posted is paid for.
    paid_at: Time,
    /// When the link will have sent it.
    pub(super) link_free_at: Time,
    /// When the NIC's window has room again.
    pub(super) link_room_at: Time,
    /// How late the driver lately came for held work, and until when that is allowed for.
    stall: (Span, Time),
}

impl Default for Cap {
    fn default() -> Self {
        Self::new(Rate::UNLIMITED)
    }
}

impl Cap {
    pub fn new(rate: Rate) -> Self {
        Self {
            rate,
            paid_at: Time::ZERO,
            link_free_at: Time::ZERO,
            link_room_at: Time::ZERO,
            stall: (Span::ZERO, Time::ZERO),
        }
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

    #[inline]
    pub(super) fn paid_at(&self) -> Time {
        self.paid_at.max(self.link_room_at)
    }

    /// Follows a post of a flow with lanes. The window is never under `least`.
    #[inline]
    pub(super) fn fill_nic_window(&mut self, least: Span, now: Time) {
        let cover = if now < self.stall.1 { self.stall.0 } else { Span::ZERO };
        self.link_room_at = self.link_free_at - (NIC_WINDOW + cover).max(least);
    }

    /// The driver has come for work that only this holds back.
    #[inline]
    pub(super) fn note_visit(&mut self, now: Time) {
        let lateness = (now - self.paid_at()).min(LONGEST_STALL);
        if lateness > NIC_WINDOW {
            self.stall = (lateness, now + lateness * STALL_MEMORY);
        }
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
