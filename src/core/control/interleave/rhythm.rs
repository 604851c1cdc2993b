//! Learns a job's period and communication phase from its traffic alone.

use super::Traffic;
use crate::units::{Bytes, Rate, Span, Time};
use std::collections::VecDeque;

/// A periodic job, as one device sees it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rhythm {
    /// From the start of one communication phase to the start of the next.
    pub period: Span,
    /// How long a phase lasts.
    pub communication: Span,
    /// What this device sends in a phase.
    pub bytes: Bytes,
}

/// One burst of traffic.
#[derive(Debug, Clone, Copy, Default)]
pub struct Phase {
    /// The silence before the job had work again.
    pub pause: Span,
    pub ready: Time,
    /// Later than `ready` if a gate held it.
    pub start: Time,
    pub end: Time,
    pub bytes: Bytes,
    /// Its RTTs showed a queue.
    pub queued: bool,
}

impl Phase {
    pub fn length(&self) -> Span {
        self.end - self.start
    }
}

const HISTORY: usize = 8;
/// A silence ends a phase if it lasts this many base RTTs, and a quarter of the recent pauses.
/// Shorter ones are a collective's waits for its neighbours.
pub const SILENT_RTTS: u64 = 6;
/// What may stay unacknowledged in a silence: the tail of a burst need not be signalled.
const UNSIGNALLED_TAIL: Bytes = Bytes::kib(4);
/// Phases are alike when their bytes, and the pauses before them, differ by less than this.
const BYTES_TOLERANCE: f64 = 1.1;
const PAUSE_TOLERANCE: f64 = 2.0;
/// A job leaves room for another while its bytes need less than this many of its pauses.
pub const ROOM_TOLERANCE: f64 = 1.25;
/// An RTT this many times the base shows a queue.
const QUEUED: f64 = 1.4;

#[derive(Debug, Default)]
pub struct Learner {
    outstanding: Bytes,
    current: Option<Phase>,
    /// Oldest first.
    history: VecDeque<Phase>,
    periodic: bool,
    base_rtt: Span,
    /// A quarter of the usual pause.
    pause_part: Span,
    /// The nearest to the job's compute time: longer pauses include waits for its other hosts.
    shortest_pause: Span,
}

impl Learner {
    /// True if a phase begins with this traffic. `gate` is when it may.
    #[inline]
    pub fn on_traffic(&mut self, traffic: &Traffic, gate: Time, now: Time) -> bool {
        if now >= self.phase_ends_at() {
            self.end_phase();
        }
        self.outstanding = self.outstanding + traffic.outstanding - traffic.outstanding_before;
        self.base_rtt = traffic.base_rtt;
        let began = self.current.is_none();
        let phase = self.current.get_or_insert_with(|| Phase {
            pause: self.history.back().map_or(Span::ZERO, |last| now - last.end),
            ready: now,
            start: now.max(gate),
            ..Phase::default()
        });
        phase.end = now;
        phase.bytes += traffic.acked;
        let shows_queue = |rtt| rtt > traffic.base_rtt.scale(QUEUED);
        phase.queued = phase.queued || traffic.rtt.is_some_and(shows_queue);
        began
    }

    /// A flow went away with so much unfinished.
    pub fn abandon(&mut self, outstanding: Bytes) {
        self.outstanding -= outstanding;
    }

    /// When the phase under way counts as over, if nothing more happens.
    #[inline]
    pub fn phase_ends_at(&self) -> Time {
        match &self.current {
            Some(phase) if self.outstanding < UNSIGNALLED_TAIL => {
                phase.end + self.pause_part.max(self.base_rtt * SILENT_RTTS)
            }
            _ => Time::NEVER,
        }
    }

    pub fn end_phase(&mut self) {
        let Some(phase) = self.current.take() else {
            return;
        };
        if self.history.len() == HISTORY {
            self.history.pop_front();
        }
        // The first pause follows set-up, not compute, so the second phase goes by its bytes.
        let first_pause = self.history.len() == 1;
        self.periodic = self.history.back().is_some_and(|last| {
            let near = |ratio: f64, tolerance: f64| ratio < tolerance && ratio * tolerance > 1.0;
            near(phase.bytes / last.bytes, BYTES_TOLERANCE)
                && (first_pause || near(phase.pause / last.pause, PAUSE_TOLERANCE))
        });
        self.history.push_back(phase);
        // The median, so that one long stop, as for a checkpoint, does not merge the next phases.
        self.pause_part = self.median(|phase| phase.pause) / 4;
        let pauses = self.history.iter().map(|phase| phase.pause).filter(|pause| !pause.is_zero());
        self.shortest_pause = pauses.min().unwrap_or_default();
    }

    fn median(&self, of: impl Fn(&Phase) -> Span) -> Span {
        let mut values = [Span::ZERO; HISTORY];
        let values = &mut values[..self.history.len()];
        values.iter_mut().zip(&self.history).for_each(|(value, phase)| *value = of(phase));
        values.sort_unstable();
        values.get(values.len() / 2).copied().unwrap_or_default()
    }

    /// The latest finished phase, if the job is periodic.
    pub fn last_phase(&self) -> Option<&Phase> {
        self.history.back().filter(|_| self.periodic)
    }

    pub fn current_phase(&self) -> Option<&Phase> {
        self.current.as_ref()
    }

    /// The usual silence between two phases.
    pub fn pause(&self) -> Span {
        self.median(|phase| phase.pause)
    }

    pub fn base_rtt(&self) -> Span {
        self.base_rtt
    }

    /// Whether a phase like the job's own would about fit into its pause.
    #[inline]
    pub fn leaves_room(&self, link_rate: Rate) -> bool {
        let room = self.shortest_pause.scale(ROOM_TOLERANCE);
        self.last_phase().is_some_and(|phase| phase.bytes / link_rate < room)
    }

    /// How far the phase under way has come, from 0 to 1. None once it outgrows the pattern.
    #[inline]
    pub fn phase_progress(&self) -> Option<f64> {
        let progress = self.current?.bytes / self.last_phase()?.bytes;
        (progress < BYTES_TOLERANCE).then(|| progress.min(1.0))
    }

    pub fn rhythm(&self) -> Option<Rhythm> {
        Some(Rhythm {
            bytes: self.last_phase()?.bytes,
            period: self.median(|phase| phase.pause + (phase.end - phase.ready)),
            communication: self.median(Phase::length),
        })
    }
}
