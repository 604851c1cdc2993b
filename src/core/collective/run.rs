//! One rank's progress through a plan.

use super::{Plan, Schedule, Source};
use std::{collections::VecDeque, ops::Range};

/// What a rank must do next. Actions are carried out in order; ranges are bytes of the vector.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Action {
    Send(Piece),
    Combine(Combine),
    /// A lone rank's input is the result.
    Copy(Range<usize>),
}

/// One write to a peer, who gives `label` to its [`Run::arrived`] once all of it is there.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Piece {
    pub peer: usize,
    pub label: u32,
    pub bytes: Range<usize>,
    pub from: Source,
    /// The bytes are about to change, so send a copy, made at this offset of the own scratch.
    pub staged_at: Option<usize>,
    pub to: Target,
}

/// Where a piece lands at the peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Target {
    /// At this offset.
    Scratch(usize),
    /// At the piece's own range.
    Output,
}

/// `output[bytes]` becomes `own[bytes]` combined with what landed in scratch.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Combine {
    pub bytes: Range<usize>,
    pub own: Source,
    pub landed_at: usize,
    /// Every rank's contribution is then in it, so an average is divided now.
    pub completes: bool,
}

#[derive(Debug, Clone)]
struct Lane {
    block: usize,
    step: usize,
    has_sent: bool,
}

/// One rank's part in one allreduce. Pieces may arrive in any order.
#[derive(Debug, Clone)]
pub struct Run {
    plan: Plan,
    rank: usize,
    lanes: Vec<Lane>,
    /// A bit for each label that has arrived and is not yet used.
    arrived: Vec<u64>,
    actions: VecDeque<Action>,
    unfinished: usize,
}

impl Run {
    pub fn new(plan: Plan, rank: usize) -> Self {
        let (lanes, arrived, actions) = Default::default();
        let mut run = Self { plan: plan.clone(), rank, lanes, arrived, actions, unfinished: 0 };
        run.restart(plan);
        run
    }

    /// Begins another allreduce in the same memory.
    pub fn restart(&mut self, plan: Plan) {
        self.actions.clear();
        self.arrived.clear();
        self.arrived.resize((plan.lanes * plan.steps).div_ceil(64), 0);
        self.lanes.clear();
        self.lanes.extend((0..plan.lanes).map(|block| Lane { block, step: 0, has_sent: false }));
        self.unfinished = plan.blocks;
        self.plan = plan;
        (0..self.lanes.len()).for_each(|lane| self.advance(lane));
    }

    /// Is false for a label that is not of this plan.
    pub fn arrived(&mut self, label: u32) -> bool {
        let label = label as usize;
        let is_known = label < self.lanes.len() * self.plan.steps;
        if is_known {
            self.arrived[label / 64] |= 1 << (label % 64);
            self.advance(label / self.plan.steps);
        }
        is_known
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// The output is complete and every send has been handed out. Sends may still be in flight.
    pub fn is_done(&self) -> bool {
        self.unfinished == 0 && self.actions.is_empty()
    }

    /// The peer whose piece is the most overdue.
    pub fn waiting_for(&self) -> Option<usize> {
        let open = self.lanes.iter().filter(|lane| lane.block < self.plan.blocks);
        let lane = open.min_by_key(|lane| (lane.block / self.lanes.len(), lane.step))?;
        Some(self.plan.schedule.step(self.rank, self.plan.ranks, lane.step).receive?.peer)
    }

    fn advance(&mut self, index: usize) {
        while self.lanes[index].block < self.plan.blocks {
            let block = self.lanes[index].block;
            if self.lanes[index].step == self.plan.steps {
                if self.plan.ranks == 1 {
                    self.actions.push_back(Action::Copy(self.plan.block_bytes(block)));
                }
                self.lanes[index] =
                    Lane { block: block + self.lanes.len(), step: 0, has_sent: false };
                self.unfinished -= 1;
            } else if self.take_step(index) {
                self.lanes[index].step += 1;
                self.lanes[index].has_sent = false;
            } else {
                return;
            }
        }
    }

    /// Is false while the step's piece has not arrived.
    fn take_step(&mut self, index: usize) -> bool {
        let (plan, lane) = (&self.plan, &mut self.lanes[index]);
        let step = plan.schedule.step(self.rank, plan.ranks, lane.step);
        let label = index * plan.steps + lane.step;
        let sized =
            |part| Some((part, plan.bytes(lane.block, &part))).filter(|it| !it.1.is_empty());
        if let Some((part, bytes)) = step.send.filter(|_| !lane.has_sent).and_then(sized) {
            let landing = step.area.map(|area| plan.landing(area, index, bytes.start));
            let staged_area = step.area.filter(|_| plan.schedule == Schedule::Doubling);
            self.actions.push_back(Action::Send(Piece {
                peer: part.peer,
                label: label as u32,
                from: part.own,
                staged_at: staged_area.map(|area| plan.staging(area, index, bytes.start)),
                to: landing.map_or(Target::Output, Target::Scratch),
                bytes,
            }));
        }
        let Some((part, bytes)) = step.receive.and_then(sized) else {
            return true;
        };
        lane.has_sent = true;
        let (word, bit) = (&mut self.arrived[label / 64], 1 << (label % 64));
        if *word & bit == 0 {
            return false;
        }
        *word &= !bit;
        if let Some(area) = step.area {
            let landed_at = plan.landing(area, index, bytes.start);
            let combine = Combine { bytes, own: part.own, landed_at, completes: step.completes };
            self.actions.push_back(Action::Combine(combine));
        }
        true
    }
}
