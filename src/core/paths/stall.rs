//! When a QP gets another path because it leaves its connection's oldest post unanswered. Otherwise
//! one silent trunk would end the job: a [`Sender`](super::Sender) knows nothing of small requests,
//! or of those before it had lanes, and its own moves soon become rarer than the QP's retries.
//!
//! A QP that only waits for its peer to post a receive is moved too, which does no harm.

use super::{LaneId, MAX_PROBES};

/// In heartbeats without an answer. From the first of these it is moved and probed in turn.
const FIRST_MOVE: u16 = 3;
/// A QP has room for so many probes besides its sender's. Later moves are found by its own retries.
const LAST_PROBE: u16 = FIRST_MOVE + MAX_PROBES as u16;
const LATE_MOVES_EVERY: u16 = 10;
const LAST_MOVE: u16 = 600;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Remedy {
    /// Probe the other lanes, so that the move can take the path of one that works.
    Survey(LaneId),
    Move(LaneId),
    Probe(LaneId),
}

/// `oldest` is always the QP and the number of the oldest post for which a completion is to come.
#[derive(Debug, Clone, Copy, Default)]
pub struct Stall {
    oldest: Option<(LaneId, u32)>,
    heartbeats: u16,
}

impl Stall {
    /// Call it once a heartbeat. If it is true, poll the CQ and then call [`Stall::remedy`].
    pub fn is_suspected(&mut self, oldest: Option<(LaneId, u32)>) -> bool {
        let is_same = oldest.is_some() && oldest == self.oldest;
        if !is_same {
            *self = Self { oldest, heartbeats: 0 };
        }
        is_same && self.heartbeats < LAST_MOVE
    }

    pub fn remedy(&mut self, oldest: Option<(LaneId, u32)>) -> Option<Remedy> {
        let (lane, _) = oldest.filter(|_| oldest == self.oldest)?;
        self.heartbeats += 1;
        let Some(age) = self.heartbeats.checked_sub(FIRST_MOVE) else {
            return (self.heartbeats + 1 == FIRST_MOVE).then_some(Remedy::Survey(lane));
        };
        let is_early = self.heartbeats <= LAST_PROBE;
        match age.is_multiple_of(if is_early { 2 } else { LATE_MOVES_EVERY }) {
            true => Some(Remedy::Move(lane)),
            false => is_early.then_some(Remedy::Probe(lane)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn remedies(posts: impl Iterator<Item = u32>) -> Vec<Remedy> {
        let mut stall = Stall::default();
        let oldest = posts.map(|post| Some((2, post)));
        oldest.filter_map(|it| stall.is_suspected(it).then(|| stall.remedy(it))?).collect()
    }

    #[test]
    fn a_qp_that_answers_now_and_then_is_left_alone() {
        assert_eq!(remedies((0..1_000).map(|heartbeat| heartbeat / 2)), []);
    }

    #[test]
    fn a_silent_qp_is_moved_and_probed_in_turn_within_its_room_for_probes() {
        let all = remedies(std::iter::repeat_n(7, 10_000));
        let first = [Remedy::Survey(2), Remedy::Move(2), Remedy::Probe(2), Remedy::Move(2)];
        assert_eq!(all[..4], first);
        assert!(all.iter().filter(|it| **it == Remedy::Probe(2)).count() <= MAX_PROBES.into());
        assert_eq!(all, remedies(std::iter::repeat_n(7, 1_000)));
    }
}
