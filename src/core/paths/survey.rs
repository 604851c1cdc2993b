//! The search for a path with room, for one flow at a time.
//!
//! A link that one flow fills has no queue, so a lone probe takes it for free. A train of packets
//! tells them apart: it leaves a queue that lasts only where the link has no room to drain it.
//! Jobs pause at different times, so a path counts as free only if it is so in every one of several
//! rounds, which together last an iteration. A congested receiver delays the probes of every path,
//! and then none is found.

use super::{Action, Label};
use crate::control::FlowId;
use crate::units::{Bytes, Rate, Span, Time};
use std::collections::VecDeque;

pub(super) const MOST_CANDIDATES: usize = 16;
const ROUNDS: u64 = 7;
/// A train lasts a third of the base RTT, within these counts of packets.
const SHORTEST_TRAIN: u64 = 8;
const LONGEST_TRAIN: u64 = 48;
/// The share of the link that trains may take, and how many may be unpaid when a survey begins.
const LINK_SHARE: f64 = 0.005;
const BURST: u64 = 64;
/// Trains also cross the receiver's port. A device that gets one Nth of its link may be one of N that
/// crowd that port and all search. So between surveys it must deliver this many first rounds of
/// trains for each of the N, up to the second figure in all.
const ROUNDS_PER_RIVAL: f64 = 4.0;
const MOST_ROUNDS_OWED: f64 = 256.0;
/// In base RTTs: a probe that takes longer is lost, or as good as lost.
const REPLY_WAIT: u64 = 4;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// A lone probe is out, which spares a queued path the train.
    Scouting,
    /// The train is leaving, perhaps at half speed beside the flow's own packets.
    Loading,
    Measuring,
    BetweenRounds,
}

pub(super) struct Survey {
    flow: FlowId,
    /// Those that have always been free. This round has come to the one at `next`.
    candidates: Vec<Label>,
    next: usize,
    /// The round trip of a full probe through empty queues.
    empty: Span,
    packets: u32,
    train: Span,
    rounds_left: u64,
    round_began_at: Time,
    round_gap: Span,
    stage: Stage,
    due: Time,
}

/// A survey's flow, and the free paths that it has found.
pub(super) type Findings = (FlowId, Vec<Label>);

#[derive(Default)]
pub(super) struct Surveyor {
    current: Option<Survey>,
    /// When the trains so far are paid for.
    paid_at: Time,
    /// What the device had delivered when the latest survey began.
    delivered_before: Span,
}

impl Survey {
    /// The flow's job iterates once in `period`.
    pub fn new(
        flow: FlowId,
        candidates: Vec<Label>,
        (mtu, link_rate): (Bytes, Rate),
        base_rtt: Span,
        period: Span,
    ) -> Self {
        let packet = mtu / link_rate;
        let packets = ((base_rtt / 3 / packet) as u64).clamp(SHORTEST_TRAIN, LONGEST_TRAIN);
        Self {
            flow,
            candidates,
            next: 0,
            empty: base_rtt + packet,
            packets: packets as u32,
            train: packet * packets,
            rounds_left: ROUNDS,
            round_began_at: Time::ZERO,
            round_gap: period / (ROUNDS - 1),
            stage: Stage::BetweenRounds,
            due: Time::ZERO,
        }
    }

    fn cost(&self) -> Span {
        self.train.scale(1.0 / LINK_SHARE)
    }

    fn probe(&mut self, stage: Stage, now: Time, actions: &mut VecDeque<Action>) {
        actions.push_back(Action::Probe(self.flow, self.candidates[self.next]));
        (self.stage, self.due) = (stage, now + self.empty * REPLY_WAIT);
    }
}

impl Surveyor {
    pub fn is_free(&self) -> bool {
        self.current.is_none()
    }

    /// Does nothing while too many trains are unpaid. The device now gets `share` of its link, and
    /// all that it has ever `delivered` would take so long at the link's rate.
    pub fn begin(&mut self, survey: Survey, (share, delivered): (f64, Span), now: Time) {
        let first_round = survey.train * survey.candidates.len() as u64;
        let owed = first_round.scale((ROUNDS_PER_RIVAL / share).min(MOST_ROUNDS_OWED));
        let is_earned = delivered >= self.delivered_before.min(delivered) + owed;
        if !owed.is_zero() && is_earned && self.paid_at < now + survey.cost() * BURST {
            self.delivered_before = delivered;
            self.current = Some(Survey { due: now, ..survey });
        }
    }

    pub fn cancel(&mut self, flow: FlowId) {
        self.current.take_if(|survey| survey.flow == flow);
    }

    pub fn on_reply(
        &mut self,
        (flow, label): (FlowId, Label),
        round_trip: Span,
        now: Time,
        actions: &mut VecDeque<Action>,
    ) -> Option<Findings> {
        let survey = self.current.as_mut().filter(|survey| survey.flow == flow)?;
        let is_clear = round_trip <= survey.empty + survey.train / 2;
        match survey.stage {
            _ if survey.candidates[survey.next] != label => None,
            Stage::Loading | Stage::BetweenRounds => None,
            Stage::Scouting if is_clear => {
                actions.push_back(Action::Train(flow, label, survey.packets));
                self.paid_at = self.paid_at.max(now) + survey.cost();
                (survey.stage, survey.due) = (Stage::Loading, now + survey.train * 2);
                None
            }
            Stage::Scouting | Stage::Measuring => self.advance(is_clear, now, actions),
        }
    }

    /// Goes on from a candidate that `is_free` or not.
    fn advance(
        &mut self,
        is_free: bool,
        now: Time,
        actions: &mut VecDeque<Action>,
    ) -> Option<Findings> {
        let survey = self.current.as_mut()?;
        match is_free {
            true => survey.next += 1,
            false => _ = survey.candidates.remove(survey.next),
        }
        if survey.next < survey.candidates.len() {
            survey.probe(Stage::Scouting, now, actions);
            return None;
        }
        (survey.next, survey.rounds_left) = (0, survey.rounds_left - 1);
        (survey.stage, survey.due) =
            (Stage::BetweenRounds, now.max(survey.round_began_at + survey.round_gap));
        let is_over = |survey: &mut Survey| survey.rounds_left == 0 || survey.candidates.is_empty();
        self.current.take_if(is_over).map(|survey| (survey.flow, survey.candidates))
    }

    pub fn deadline(&self) -> Time {
        self.current.as_ref().map_or(Time::NEVER, |survey| survey.due)
    }

    pub fn on_timer(&mut self, now: Time, actions: &mut VecDeque<Action>) -> Option<Findings> {
        let survey = self.current.as_mut().filter(|survey| survey.due <= now)?;
        match survey.stage {
            Stage::BetweenRounds => {
                survey.round_began_at = now;
                survey.probe(Stage::Scouting, now, actions);
            }
            Stage::Loading => survey.probe(Stage::Measuring, now, actions),
            Stage::Scouting | Stage::Measuring => return self.advance(false, now, actions),
        }
        None
    }
}
