//! When a flow probes its path, and how it knows that its signal still arrives.

use super::Settings;
use crate::cc::{Feedback, Signal};
use crate::units::{Bytes, Span, Time};

/// A probe to send.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Probe {
    /// The feedback that the flow needs from the receiver or the switches.
    pub wants: Signal,
    /// The least time that the receiver should leave between two CNPs or echoes.
    pub gap: Span,
    /// It measures the base RTT: pad it to the flow's MTU, and send it in the control class.
    /// Any other probe takes the flow's own path and class.
    pub baseline: bool,
}

impl Probe {
    pub(super) const BASELINE: Self = Self { wants: Signal::Rtt, gap: Span::ZERO, baseline: true };
}

/// A probe's answer.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Reply<'a> {
    pub baseline: bool,
    /// From posting the probe to receiving this.
    pub round_trip: Span,
    /// The signal that will arrive, if any: the receiver took the subscription, or a switch stamped
    /// the probe or said that it sends notices.
    pub served: Option<Signal>,
    /// The probe arrived with a CE mark.
    pub marked: bool,
    /// The telemetry or digest that the probe gathered.
    pub feedback: Option<Feedback<'a>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Health {
    Unchanged,
    Recovered,
}

/// Payload between probes that carry the signal. With their replies they take under 2% of a link.
const TELEMETRY_SPACING: Bytes = Bytes::kib(24);
const SAMPLE_SPACING: Bytes = Bytes::kib(16);
/// Payload between probes that only check that the signal's source is there.
const CHECK_SPACING: Bytes = Bytes::kib(128);
/// A signal is lost after this many probes in a row, over this many RTTs, went unserved.
const UNSERVED_PROBES: u32 = 4;
const UNSERVED_RTTS: u64 = 8;

#[derive(Debug, Default)]
pub(super) struct Probing {
    /// What the flow had sent at its last probe; none before the first.
    probed_at: Option<Bytes>,
    /// What it had sent at the last reply.
    answered_at: Bytes,
    unserved: u32,
    unserved_since: Time,
    samples_marks: bool,
}

impl Probing {
    pub fn samples_marks(&self) -> bool {
        self.samples_marks
    }

    /// Whether to probe now. Going by bytes sent keeps all senders' probes to a share of any link.
    #[inline]
    pub fn is_due(&mut self, signal: Signal, fell_back: bool, sent: Bytes, now: Time) -> bool {
        let spacing = match signal {
            _ if fell_back => CHECK_SPACING,
            Signal::Int => TELEMETRY_SPACING,
            Signal::Pint => SAMPLE_SPACING,
            _ if self.samples_marks => SAMPLE_SPACING,
            _ => CHECK_SPACING,
        };
        if self.probed_at.is_some_and(|at| sent - at < spacing) {
            return false;
        }
        // Carry the remainder, so that the spacing does not round up to whole chunks.
        let remainder =
            self.probed_at.map_or(Bytes::ZERO, |at| (sent - at - spacing).min(spacing / 2));
        self.probed_at = Some(sent - remainder);
        if self.unserved == 0 || self.unserved == 1 {
            // The first probe goes at registration, perhaps long before any traffic.
            self.unserved_since = now;
        }
        self.unserved = self.unserved.saturating_add(1);
        true
    }

    #[inline]
    pub fn is_lost(&self, rtt: Span, settings: &Settings, now: Time) -> bool {
        self.unserved > UNSERVED_PROBES
            && now - self.unserved_since > rtt * UNSERVED_RTTS + settings.patience
    }

    /// Whether the reply shows the signal's source alive, and the mark that it stands for, if any.
    pub fn on_reply(
        &mut self,
        signal: Signal,
        reply: &Reply<'_>,
        sent: Bytes,
    ) -> (bool, Option<Feedback<'static>>) {
        let served = reply.served == Some(signal);
        let covered = sent - std::mem::replace(&mut self.answered_at, sent);
        self.samples_marks = !served && matches!(signal, Signal::Cnp | Signal::Echo);
        if served || self.samples_marks {
            self.unserved = 0;
        }
        let mark = match signal {
            Signal::Cnp => Feedback::Cnp,
            _ => Feedback::Marked(covered.max(SAMPLE_SPACING)),
        };
        (self.unserved == 0, (self.samples_marks && reply.marked).then_some(mark))
    }
}
