//! Where a rank's time goes: to compute, or else to a transfer that compute does not hide.

use serde::{Deserialize, Serialize};

use crate::graph::Role;
use rocecc_core::units::{Span, Time};

const TRACKS: usize = 1 + Role::ALL.len();

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Track {
    Compute,
    Transfer(Role),
}

impl Track {
    fn index(self) -> usize {
        match self {
            Self::Compute => 0,
            Self::Transfer(role) => 1 + role as usize,
        }
    }
}

/// Times count from the start of the run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timed<T> {
    pub what: T,
    pub from: Span,
    pub to: Span,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepRecord {
    spent: [Span; TRACKS],
    /// For rank 0, when each track was busy in the last iteration.
    pub timeline: Vec<Timed<Track>>,
    /// In a sample, each transfer's group, when this rank was ready for it, and when it ended.
    pub transfers: Vec<Timed<usize>>,
}

impl StepRecord {
    /// Over all iterations. A moment counts for one track only, the first that was busy.
    pub fn spent(&self, track: Track) -> Span {
        self.spent[track.index()]
    }
}

pub struct Account {
    pub record: StepRecord,
    keeps_timeline: bool,
    /// By track: how many nodes are under way, and since when any has been.
    busy: [(u32, Time); TRACKS],
    counted_until: Time,
}

impl Account {
    pub fn new(keeps_timeline: bool) -> Self {
        let busy = [(0, Time::ZERO); TRACKS];
        Self { record: StepRecord::default(), keeps_timeline, busy, counted_until: Time::ZERO }
    }

    pub fn begin(&mut self, track: Track, now: Time) {
        self.count_until(now);
        let (nodes, since) = self.busy[track.index()];
        self.busy[track.index()] = (nodes + 1, if nodes == 0 { now } else { since });
    }

    pub fn end(&mut self, track: Track, now: Time) {
        self.count_until(now);
        let (nodes, since) = &mut self.busy[track.index()];
        *nodes -= 1;
        if *nodes == 0 && self.keeps_timeline {
            self.record.timeline.push(Timed {
                what: track,
                from: since.since_zero(),
                to: now.since_zero(),
            });
        }
    }

    fn count_until(&mut self, now: Time) {
        if let Some(first) = self.busy.iter().position(|&(nodes, _)| nodes > 0) {
            self.record.spent[first] += now - self.counted_until;
        }
        self.counted_until = now;
    }
}
