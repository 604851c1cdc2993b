//! `interleave = "schedule"`: each job's next phase is planned into a slot, and gated until then.
//!
//! When a phase ends, the daemon predicts when the job will be ready again, takes the first slot
//! from then on that no job with an earlier claim holds, and announces it. Every slot is planned
//! from the phase before it, so neither a drifting clock nor a drifting job adds up to an error.

use super::Turns;
use super::announcement::JobKey;
use super::rhythm::{Learner, Phase};
use crate::units::{Rate, Span, Time};
use std::collections::{BTreeMap, VecDeque};

/// A job's claim on the network.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Slot {
    /// When the job could begin.
    pub ready: Time,
    pub start: Time,
    /// How long it keeps a link busy when it has it alone.
    pub length: Span,
    pub begun: bool,
}

impl Slot {
    fn end(&self) -> Time {
        self.start + self.length
    }

    /// The job that is ready first goes first. Of two that are tied, the much shorter one does,
    /// or else the one with the lower key.
    fn goes_before(&self, other: &Self, has_lower_key: bool) -> bool {
        let margin = self.length.min(other.length) / TIE;
        if self.begun || self.ready + margin < other.ready {
            return true;
        }
        let shorter = |a: &Self, b: &Self| a.length * 5 < b.length * 3;
        let wins_tie = shorter(self, other) || (has_lower_key && !shorter(other, self));
        wins_tie && self.ready < other.ready + margin
    }

    fn overlap(&self, start: Time, end: Time) -> Span {
        self.end().min(end) - self.start.max(start)
    }
}

/// Further jobs are not heard.
const MAX_RIVALS: usize = 1024;
/// For this many phases after a job slowed ours, ours yields to it.
pub const RIVALRY: u32 = 32;
/// A phase was slowed if it took this many times what its bytes need, and met a queue.
pub const SLOWED: f64 = 1.3;
/// Two jobs that are ready within this share of the shorter slot are tied.
const TIE: u64 = 4;
/// Slots may overlap by this share of the shorter before one of them moves.
pub const SLACK: u64 = 16;
/// A job waits only while that costs it at most this many times what sharing would.
pub const PATIENCE: f64 = 1.3;
const LENGTHS: usize = 8;

/// The latest two slots of each job that has announced any.
#[derive(Default)]
pub struct Rivals(BTreeMap<JobKey, [Slot; 2]>);

impl Rivals {
    pub fn record(&mut self, job: JobKey, slot: Slot, now: Time) {
        if self.0.len() >= MAX_RIVALS {
            self.0.retain(|_, [_, latest]| latest.end() > now);
        }
        if let Some([earlier, latest]) = self.0.get_mut(&job) {
            if slot.ready > latest.end() {
                *earlier = *latest;
            } else if latest.begun && (!slot.begun || slot.start < latest.start) {
                // Another of the job's hosts is already further on.
                return;
            }
            *latest = slot;
        } else if self.0.len() < MAX_RIVALS {
            self.0.insert(job, [slot; 2]);
        }
    }

    /// The jobs other than `own` whose slots took a good part of a phase.
    fn met<'a>(
        &'a self,
        own: JobKey,
        phase: &'a Phase,
    ) -> impl Iterator<Item = (JobKey, Span)> + 'a {
        self.0.iter().filter(move |(job, _)| **job != own).filter_map(|(job, slots)| {
            let overlap = slots.iter().map(|slot| slot.overlap(phase.start, phase.end)).max()?;
            (overlap * 8 > phase.length()).then_some((*job, overlap))
        })
    }
}

/// One local job's plan.
#[derive(Default)]
pub struct Planner {
    slot: Option<Slot>,
    gate: Time,
    /// Recent estimates of a phase's length with nothing in its way.
    lengths: VecDeque<Span>,
    /// The jobs that have slowed this one, with the phases left until that is forgotten. Daemons do
    /// not know the topology, so only this shows that two jobs share a link.
    yields_to: BTreeMap<JobKey, u32>,
    /// The coming phase waits long for jobs that do not wait themselves.
    held_by_slower: bool,
    turns: Turns,
}

impl Planner {
    #[inline]
    pub fn gate(&self) -> Time {
        self.gate
    }

    /// A low estimate: slots that overlap a little cost less than gaps between them.
    fn length(&self) -> Option<Span> {
        let mut lengths: Vec<Span> = self.lengths.iter().copied().collect();
        lengths.sort_unstable();
        lengths.get(lengths.len() / 4).copied()
    }

    /// The job has work. Returns its slot as it now stands.
    pub fn begin(&mut self, learner: &Learner, now: Time) -> Option<Slot> {
        let length = self.length()?;
        let start = learner.current_phase()?.start;
        self.slot = Some(Slot { ready: now, start, length, begun: true });
        self.slot
    }

    /// A phase has ended. Returns the next one's slot, if the job is periodic.
    pub fn reserve(
        &mut self,
        own: JobKey,
        learner: &Learner,
        rivals: &Rivals,
        link_rate: Rate,
    ) -> Option<Slot> {
        (self.slot, self.gate) = (None, Time::ZERO);
        self.turns.count_phase(std::mem::take(&mut self.held_by_slower));
        if !learner.leaves_room(link_rate) {
            // Such jobs cannot all get a turn, and each handover would only leave the link idle.
            self.turns.sit_out_next();
        }
        let phase = learner.last_phase()?;
        let needed = phase.bytes / link_rate;
        self.yields_to.retain(|_, phases| {
            *phases -= 1;
            *phases > 0
        });
        // The link is free again while the last acknowledgement is still on its way.
        let mut length = phase.length() - learner.base_rtt();
        if phase.queued && length > needed.scale(SLOWED) {
            for (job, overlap) in rivals.met(own, phase) {
                self.yields_to.insert(job, RIVALRY);
                length -= overlap / 2;
            }
        }
        if self.lengths.len() == LENGTHS {
            self.lengths.pop_front();
        }
        self.lengths.push_back(length.max(needed));
        let (ready, length) = (phase.end + learner.pause(), self.length()?);
        self.place(own, Slot { ready, start: ready, length, begun: false }, rivals);
        self.slot
    }

    /// Another job's slot changed. Returns ours if it had to move.
    pub fn revise(&mut self, own: JobKey, rivals: &Rivals, now: Time) -> Option<Slot> {
        let before = self.slot.filter(|slot| !slot.begun && slot.start > now)?;
        self.place(own, before, rivals);
        let distance = |slot: &Slot| (slot.start - before.start).max(before.start - slot.start);
        let moved = self.slot.filter(|slot| distance(slot) > before.length / SLACK);
        // Small moves are not announced, so they must not add up unseen.
        self.slot = moved.or(Some(before));
        moved
    }

    fn place(&mut self, own: JobKey, wish: Slot, rivals: &Rivals) {
        let mut taken: Vec<Slot> = (self.yields_to.keys())
            .filter_map(|job| Some((*job, rivals.0.get(job)?)))
            .flat_map(|(job, slots)| {
                slots.iter().filter(move |slot| slot.goes_before(&wish, job < own))
            })
            .copied()
            .collect();
        taken.sort_by_key(|slot| slot.start);
        // Sharing the link with a job would cost as much as the shorter of the two phases.
        let (mut start, mut cost_of_sharing) = (wish.ready, Span::ZERO);
        let mut others_wait = false;
        for slot in taken {
            if !slot.overlap(start, start + wish.length).is_zero() {
                start = slot.end();
                others_wait |= Turns::is_a_wait(slot.start - slot.ready, slot.length);
                cost_of_sharing += slot.length.min(wish.length);
            }
        }
        let wait = start - wish.ready;
        let waits =
            self.turns.may_wait() && !wait.is_zero() && wait <= cost_of_sharing.scale(PATIENCE);
        self.held_by_slower = waits && Turns::is_held(wait, wish.length, others_wait);
        self.gate = if waits { start } else { Time::ZERO };
        self.slot = Some(Slot { start: self.gate.max(wish.ready), ..wish });
    }
}
