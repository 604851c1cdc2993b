//! The loop that every kind of job shares: wait, compute, communicate, and again.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;

use rand::Rng;
use rand_pcg::Pcg64;
use serde::{Deserialize, Serialize};

use super::{Action, Event, Message, StepRecord, Via};
use crate::scenario::Job;
use rocecc_core::units::{Bytes, Span, Time};

/// What one rank measured. Times count from the start of the run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankRecord {
    /// When each iteration was free to begin, and when it ended.
    pub iterations: Vec<(Span, Span)>,
    /// For a sender of an incast, how long its transfers took in all.
    pub sending: Option<Span>,
    pub flows: Vec<FlowRecord>,
    /// Elements or bytes that failed a check. The engine adds those that it finds.
    pub wrong: u64,
    /// Figures particular to the kind of job. A job's are the sums over its ranks.
    pub counters: BTreeMap<String, u64>,
    /// For a job that is a graph.
    pub step: Option<StepRecord>,
}

impl RankRecord {
    pub(super) fn count(&mut self, name: &str, amount: u64) {
        *self.counters.entry(name.into()).or_default() += amount;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FlowRecord {
    pub size: Bytes,
    /// From the flow's start to its last acknowledgement.
    pub completion: Span,
    /// The same on an idle fabric.
    pub ideal: Span,
}

/// The traffic of one member of one kind of job. Messages come whenever the peer sends them, which
/// may be before this member has begun the iteration that they belong to.
pub(super) trait Pattern: Send {
    /// The compute of `io.iteration` is over.
    fn begin(&mut self, io: &mut Io<'_>);
    /// Asked after every event, from `begin` until it is true.
    fn ended(&mut self, io: &mut Io<'_>) -> bool;

    fn on_sent(&mut self, _id: u64, _io: &mut Io<'_>) {}
    fn on_received(&mut self, _from: usize, _message: Message, _io: &mut Io<'_>) {}
    fn on_reduced(&mut self) {}
    fn on_transfer(&mut self, _group: usize, _has_ended: bool, _io: &mut Io<'_>) {}
    fn on_timer(&mut self, _io: &mut Io<'_>) {}

    /// False for a member that only serves the others, and so skips the job's `compute`.
    fn computes(&self) -> bool {
        true
    }

    /// True ends the job before its last iteration. All members must agree.
    fn converged(&self) -> bool {
        false
    }

    /// After the last iteration, whether no peer needs this member any more.
    fn drained(&mut self, _io: &mut Io<'_>) -> bool {
        true
    }

    /// Checks the values that the job computed. This comes after the timed part.
    fn audit(&self, _record: &mut RankRecord) {}
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Sleeper {
    Loop,
    Pattern,
}

/// What the engine still owes this rank.
#[derive(Default)]
struct Pending {
    timers: BinaryHeap<Reverse<(Time, Sleeper)>>,
    sends: usize,
}

/// A pattern's view of its engine.
pub(super) struct Io<'a> {
    pub now: Time,
    pub iteration: usize,
    pub record: &'a mut RankRecord,
    pending: &'a mut Pending,
    actions: &'a mut Vec<Action>,
}

impl Io<'_> {
    /// Sends `size` bytes of filler. The tag comes back as the id of [`Pattern::on_sent`].
    pub fn send(&mut self, to: usize, tag: u64, size: Bytes) {
        self.post(to, Message { tag, size, data: Vec::new() }, Via::Shared);
    }

    pub fn send_data(&mut self, to: usize, tag: u64, data: Vec<u8>) {
        let size = Bytes::new(data.len() as u64);
        self.post(to, Message { tag, size, data }, Via::Shared);
    }

    pub fn post(&mut self, to: usize, message: Message, via: Via) {
        self.pending.sends += 1;
        self.actions.push(Action::Send { to, id: message.tag, message, via });
    }

    pub fn act(&mut self, action: Action) {
        self.actions.push(action);
    }

    pub fn wake(&mut self, at: Time) {
        self.sleep(at, Sleeper::Pattern);
    }

    fn sleep(&mut self, at: Time, sleeper: Sleeper) {
        self.pending.timers.push(Reverse((at, sleeper)));
        self.actions.push(Action::Wake { at });
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// For the run to start, or for the job that this one follows.
    Waiting,
    Computing,
    Communicating,
    Draining,
    Done,
}

/// One member of a job.
pub struct Rank {
    job: Arc<Job>,
    pattern: Box<dyn Pattern>,
    random: Pcg64,
    phase: Phase,
    iteration: usize,
    /// How many iterations may have begun.
    released: usize,
    began: Time,
    pending: Pending,
    record: RankRecord,
}

impl Rank {
    pub(super) fn new(job: Arc<Job>, pattern: Box<dyn Pattern>, random: Pcg64) -> Self {
        Self {
            released: if job.after.is_some() { 0 } else { job.iterations },
            job,
            pattern,
            random,
            phase: Phase::Waiting,
            iteration: 0,
            began: Time::ZERO,
            pending: Pending::default(),
            record: RankRecord::default(),
        }
    }

    /// Appends to `actions` what the engine must do about `event`.
    pub fn handle(&mut self, now: Time, event: Event, actions: &mut Vec<Action>) {
        let (record, pending) = (&mut self.record, &mut self.pending);
        let mut io = Io { now, iteration: self.iteration, record, pending, actions };
        match event {
            Event::Start => {}
            Event::Released => self.released += 1,
            Event::Reduced => self.pattern.on_reduced(),
            Event::Transfer { group, has_ended } => {
                self.pattern.on_transfer(group, has_ended, &mut io)
            }
            Event::Received { from, message } => self.pattern.on_received(from, message, &mut io),
            Event::Sent { id } => {
                io.pending.sends -= 1;
                self.pattern.on_sent(id, &mut io);
            }
            Event::Timer => match io.pending.timers.pop() {
                Some(Reverse((_, Sleeper::Pattern))) => self.pattern.on_timer(&mut io),
                Some(Reverse((_, Sleeper::Loop))) => {
                    self.phase = Phase::Communicating;
                    self.pattern.begin(&mut io);
                }
                None => {}
            },
        }
        while let Some(phase) = self.next_phase(now, actions) {
            self.phase = phase;
        }
    }

    fn next_phase(&mut self, now: Time, actions: &mut Vec<Action>) -> Option<Phase> {
        let (record, pending) = (&mut self.record, &mut self.pending);
        let mut io = Io { now, iteration: self.iteration, record, pending, actions };
        match self.phase {
            Phase::Waiting if self.iteration < self.released => {
                self.began = now.max(Time::ZERO + self.job.start);
                let compute = self.job.compute + self.job.jitter.scale(self.random.random());
                let computed = self.began + compute * u64::from(self.pattern.computes());
                if computed > now {
                    io.sleep(computed, Sleeper::Loop);
                    return Some(Phase::Computing);
                }
                self.pattern.begin(&mut io);
                Some(Phase::Communicating)
            }
            Phase::Communicating if self.pattern.ended(&mut io) => {
                io.record.iterations.push((self.began.since_zero(), now.since_zero()));
                io.actions.push(Action::IterationEnded);
                self.iteration += 1;
                let last = self.iteration == self.job.iterations || self.pattern.converged();
                Some(if last { Phase::Draining } else { Phase::Waiting })
            }
            Phase::Draining if self.pattern.drained(&mut io) && io.pending.sends == 0 => {
                io.actions.push(Action::Done);
                Some(Phase::Done)
            }
            _ => None,
        }
    }

    pub fn is_done(&self) -> bool {
        self.phase == Phase::Done
    }

    /// Whether only [`Event::Released`] can move this rank on.
    pub fn awaits_release(&self) -> bool {
        self.phase == Phase::Waiting && self.pending.sends == 0
    }

    /// How many iterations this rank has ended.
    pub fn iteration(&self) -> usize {
        self.iteration
    }

    /// Checks the rank's results, which may take as long as computing them did.
    pub fn into_record(mut self) -> RankRecord {
        self.pattern.audit(&mut self.record);
        self.record
    }
}
