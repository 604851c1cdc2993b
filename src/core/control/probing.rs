//! When a flow probes its path, and how it knows that its signal still arrives.

use super::Settings;
use crate::cc::{Feedback, Signal};
use crate::units::{Bytes, Rate, Span, Time};
use crate::wire::Record;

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

/// Probes and replies together take at most this share of a link, even with data both ways.
const LINK_SHARE: f64 = 0.01;
/// Either one on the wire, over IPv6 and with a trailer, before any switch's record.
const PROBE_SIZE: Bytes = Bytes::new(142);
const RECORD_SIZE: Bytes = Bytes::new(size_of::<Record>() as u64);
/// Payload between probes that only check that the signal's source is there.
const CHECK_SPACING: Bytes = Bytes::kib(128);
/// A signal is lost after this many probes in a row, over this many RTTs, went unserved.
const UNSERVED_PROBES: u32 = 4;
const UNSERVED_RTTS: u64 = 8;

/// How many probes may go at once before [`Allowance::gap`] holds them to its mean.
const BURST: u64 = 512;

/// A device's allowance of the daemon's time for probes.
#[derive(Debug, Default)]
pub(super) struct Allowance {
    /// The least mean time between two probes.
    pub gap: Span,
    paid_at: Time,
}

impl Allowance {
    #[inline]
    pub fn next_allowed(&self) -> Time {
        self.paid_at - self.gap * BURST
    }

    pub fn charge(&mut self, now: Time) {
        self.paid_at = self.paid_at.max(now) + self.gap;
    }
}

/// What a flow's probe to one peer must wait for.
pub(super) struct Gate<'a> {
    pub allowance: &'a mut Allowance,
    pub peer_free_at: &'a mut Time,
}

#[derive(Debug, Default)]
pub(super) struct Probing {
    /// What the flow had sent at its last probe; none before the first.
    probed_at: Option<Bytes>,
    /// What it had sent at the last reply.
    answered_at: Bytes,
    unserved: u32,
    unserved_since: Time,
    samples_marks: bool,
    /// How many switches stamp its probes.
    hops: u8,
}

impl Probing {
    pub fn samples_marks(&self) -> bool {
        self.samples_marks
    }

    /// The least payload between two probes that carry the signal.
    fn dense_spacing(&self) -> Bytes {
        (PROBE_SIZE + RECORD_SIZE * u64::from(self.hops)).scale(2.0 / LINK_SHARE)
    }

    /// Whether to probe now. A flow at line rate probes once in a fixed time, and one at a tenth of
    /// that rate a tenth as often. So however many senders share a link or a receiver, their probes
    /// take the same small share of it.
    #[inline]
    pub fn is_due(
        &mut self,
        (signal, fell_back): (Signal, bool),
        (sent, link_rate): (Bytes, Rate),
        gate: Gate<'_>,
        now: Time,
    ) -> bool {
        if now < gate.allowance.next_allowed().max(*gate.peer_free_at) {
            return false;
        }
        let carries_signal = matches!(signal, Signal::Int | Signal::Pint) || self.samples_marks;
        let densest = self.dense_spacing().max(link_rate * gate.allowance.gap);
        let spacing =
            if carries_signal && !fell_back { densest } else { densest.max(CHECK_SPACING) };
        if self.probed_at.is_some_and(|at| sent - at < spacing) {
            return false;
        }
        gate.allowance.charge(now);
        // Half, since reports come in steps. It keeps a peer's flows from probing all at once.
        *gate.peer_free_at = now + densest / link_rate / 2;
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
        if let Some(Feedback::Telemetry(hops)) = reply.feedback {
            self.hops = hops.len() as u8;
        }
        let covered = sent - std::mem::replace(&mut self.answered_at, sent);
        self.samples_marks = !served && matches!(signal, Signal::Cnp | Signal::Echo);
        if served || self.samples_marks {
            self.unserved = 0;
        }
        let mark = match signal {
            Signal::Cnp => Feedback::Cnp,
            _ => Feedback::Marked(covered.max(self.dense_spacing())),
        };
        (self.unserved == 0, (self.samples_marks && reply.marked).then_some(mark))
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::Rig;
    use super::super::{Output, Policy};
    use super::*;
    use crate::cc::Name;

    const LINK: Rate = Rate::gbps(400.0);
    const CHUNK: Bytes = Bytes::kib(32);

    /// How many probes each flow sends while `flows` to one peer fill the link for `length`.
    fn probes(flows: usize, gap: Span, length: Span) -> Vec<u64> {
        let mut rig = Rig::new(Settings { cc: Name::HpccPint, ..Settings::new(LINK) });
        rig.controller.set_probe_gap(gap);
        let ids: Vec<_> = (0..flows).map(|_| rig.add("job", Policy::default())).collect();
        let (mut counts, mut last_at) = (vec![0; flows], None);
        for &id in ids.iter().cycle().take((length / (CHUNK / LINK)) as usize) {
            for output in std::mem::take(&mut rig.seen) {
                if let Output::Probe(id, Probe { baseline: false, wants, .. }) = output {
                    let last = last_at.replace(rig.now);
                    assert!(last.is_none_or(|last| rig.now - last > gap / 3), "a burst");
                    counts[id] += 1;
                    let (round_trip, served) = (Span::micros(5), Some(wants));
                    let reply = Reply {
                        baseline: false,
                        round_trip,
                        served,
                        marked: false,
                        feedback: None,
                    };
                    rig.controller.on_reply(id, &reply, rig.now);
                }
            }
            rig.wait(CHUNK / LINK);
            rig.deliver(id, CHUNK, Span::micros(5), CHUNK);
        }
        counts
    }

    #[test]
    fn probes_keep_to_their_share_of_the_link_and_of_the_daemon_and_reach_every_flow() {
        for flows in [1, 16] {
            let length = Span::millis(1);
            let count: u64 = probes(flows, Span::ZERO, length).iter().sum();
            let share = PROBE_SIZE * (2 * count) / length / LINK;
            assert!((0.008..=LINK_SHARE).contains(&share), "{flows} flows: {share}");

            let counts = probes(flows, Span::micros(100), Span::millis(20));
            let count: u64 = counts.iter().sum();
            assert!((180..=200 + flows as u64).contains(&count), "{flows} flows: {count}");
            assert!(counts.iter().all(|&each| each * flows as u64 * 2 > count), "{counts:?}");
        }
    }
}
