//! The receiving side: when a CE mark becomes a CNP or an echo.

use super::Probe;
use crate::cc::Signal;
use crate::units::{Bytes, Span, Time};

/// What to send to a flow's sender.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Notification {
    Cnp,
    /// All the marked payload of the flow so far. The sender feeds its growth to the controller.
    Echo(Bytes),
}

/// One incoming flow. It sends nothing until the sender's probe has said what it wants.
#[derive(Debug, Clone, Copy, Default)]
pub struct Receiver {
    wants: Option<Signal>,
    gap: Span,
    marked: Bytes,
    quiet_until: Time,
    /// A mark came while it had to keep quiet.
    owing: bool,
}

/// Bounds what a peer can ask for: a flood of notifications, or a silence that outlasts it.
const GAPS: (Span, Span) = (Span::nanos(500), Span::secs(1));

impl Receiver {
    pub fn subscribe(&mut self, probe: Probe) {
        if !probe.baseline {
            self.wants =
                Some(probe.wants).filter(|wants| matches!(wants, Signal::Cnp | Signal::Echo));
            self.gap = probe.gap.clamp(GAPS.0, GAPS.1);
        }
    }

    /// A packet with so much payload arrived marked.
    pub fn on_mark(&mut self, payload: Bytes, now: Time) -> Option<Notification> {
        if self.wants == Some(Signal::Echo) {
            self.marked += payload;
        }
        self.owing = self.wants.is_some();
        self.on_timer(now)
    }

    /// When a held notification is due, or [`Time::NEVER`].
    pub fn deadline(&self) -> Time {
        if self.owing { self.quiet_until } else { Time::NEVER }
    }

    pub fn on_timer(&mut self, now: Time) -> Option<Notification> {
        if now < self.deadline() {
            return None;
        }
        (self.owing, self.quiet_until) = (false, now + self.gap);
        match self.wants? {
            Signal::Cnp => Some(Notification::Cnp),
            _ => Some(Notification::Echo(self.marked)),
        }
    }
}
