//! The exam of one path. It goes in the control class, where no queue drops anything.
//!
//! The peer counts numbered probes, so a loss on the way back is not taken for one on the way there.
//! Beside them go traces: probes whose hop limit ends at a switch, which then names itself by ICMP.

use std::net::IpAddr;

use super::Examined;
use crate::host::Route;
use crate::units::{Span, Time};
use crate::wire::PathProbe;

/// A loss of 2% shows twice or more in 19 of 20 exams.
const PROBES: u16 = 256;
/// So many with no answer are a silent path.
const SILENT_AFTER: u16 = 64;
/// One in so many asks for an answer, and so do the last.
const ASKS: u16 = 8;
/// More switches than a path across three tiers has.
const MAX_HOPS: usize = 7;
const TRIES: u8 = 2;
/// Linux answers a host six times at once, and then once a second. One is left for other tools.
const BURST: u64 = 5;

/// The traces that a device may send. A switch has one distance from it, so each hop limit has its own.
#[derive(Debug, Default)]
pub struct TraceBudget {
    paid_at: [Time; MAX_HOPS + 1],
}

/// An exam's times on the host's clock.
#[derive(Debug, Clone, Copy)]
pub struct Pace {
    pub probe_gap: Span,
    pub patience: Span,
    pub trace_gap: Span,
}

#[derive(Debug)]
pub struct Exam {
    id: u32,
    pace: Pace,
    found: Examined,
    sent: u16,
    /// When the next probe goes, or after the last, when its answer is overdue.
    probe_at: Time,
    /// The tries at the next switch, and when the next may go.
    tries: u8,
    trace_at: Time,
}

impl Exam {
    pub fn new(id: u32, pace: Pace, now: Time) -> Self {
        Self {
            id,
            pace,
            found: Examined::default(),
            sent: 0,
            probe_at: now,
            tries: 0,
            trace_at: now,
        }
    }

    /// [`Time::NEVER`] once it has ended.
    pub fn deadline(&self) -> Time {
        self.probe_at.min(self.trace_at)
    }

    pub fn pace(&self) -> Pace {
        self.pace
    }

    pub fn finish(self) -> Examined {
        self.found
    }

    /// The next probe that is due, and its hop limit.
    pub fn pop_probe(&mut self, budget: &mut TraceBudget, now: Time) -> Option<(PathProbe, u8)> {
        let probe = PathProbe { exam: self.id, ..PathProbe::default() };
        let last = if self.found.probes == 0 { SILENT_AFTER } else { PROBES };
        if now >= self.probe_at && self.sent < last {
            self.sent += 1;
            self.probe_at =
                now + if self.sent == last { self.pace.patience } else { self.pace.probe_gap };
            let wants_answer = self.sent.is_multiple_of(ASKS) || last - self.sent < ASKS / 2;
            return Some((
                PathProbe { number: self.sent, wants_answer, ..probe },
                Route::HOP_LIMIT,
            ));
        }
        if now >= self.probe_at {
            self.probe_at = Time::NEVER;
        }
        if now >= self.trace_at && self.tries == TRIES {
            self.pass(None, now);
        }
        if now < self.trace_at {
            return None;
        }
        let hops = self.found.switches.len();
        let paid_at = &mut budget.paid_at[hops];
        self.trace_at = *paid_at - self.pace.trace_gap * (BURST - 1);
        (now >= self.trace_at).then(|| {
            *paid_at = (*paid_at).max(now) + self.pace.trace_gap;
            (self.tries, self.trace_at) = (self.tries + 1, now + self.pace.patience);
            let hop = hops as u8 + 1;
            (PathProbe { hop, wants_answer: true, ..probe }, hop)
        })
    }

    /// The trace goes on past a switch that does not answer only if the path carries packets.
    fn pass(&mut self, switch: Option<IpAddr>, now: Time) {
        let goes_on =
            self.found.switches.len() < MAX_HOPS && (switch.is_some() || self.found.probes > 0);
        self.found.switches.extend(goes_on.then_some(switch));
        (self.tries, self.trace_at) = (0, if goes_on { now } else { Time::NEVER });
    }

    /// An error quotes too little to tell which trace it is for, so a late one is told by its sender.
    pub fn on_expiry(&mut self, switch: IpAddr, now: Time) {
        if self.tries > 0 && !self.found.switches.contains(&Some(switch)) {
            self.pass(Some(switch), now);
        }
    }

    pub fn on_answer(&mut self, answer: PathProbe, now: Time) {
        if answer.exam != self.id {
            return;
        }
        if usize::from(answer.hop) == self.found.switches.len() + 1 {
            (self.found.is_complete, self.tries, self.trace_at) = (true, 0, Time::NEVER);
        } else if answer.hop == 0 && (self.found.probes..=self.sent).contains(&answer.number) {
            (self.found.probes, self.found.gaps) = (answer.number, answer.gaps);
            if answer.number == PROBES {
                self.probe_at = now;
            }
        }
    }
}

/// The peer's side. It counts gaps and not probes, so that its own stall is at most one.
#[derive(Debug, Default)]
pub struct Count(PathProbe);

impl Count {
    /// Returns the answer, if one is wanted.
    pub fn take(&mut self, probe: PathProbe) -> Option<PathProbe> {
        let last = self.0;
        if probe.hop == 0 && (probe.exam != last.exam || probe.number > last.number) {
            let is_gap = probe.number.wrapping_sub(last.number) > 1;
            let gaps =
                if probe.exam == last.exam { last.gaps.saturating_add(is_gap.into()) } else { 0 };
            self.0 = PathProbe { gaps, ..probe };
        }
        probe.wants_answer.then_some(PathProbe { gaps: self.0.gaps, ..probe })
    }
}
