//! Gives a QP another path while it leaves its connection's oldest post unanswered. Otherwise one
//! silent trunk would end the job: a sender knows nothing of small requests, or of those before it
//! had lanes, and its own moves soon become rarer than the QP's retries.
//!
//! The thread looks once a heartbeat, so that posts and polls pay nothing for this. A QP that only
//! waits for its peer to post a receive is moved too, which does no harm.

use super::Device;
use super::pairing::Task;
use super::qp::{Qp, Stage};
use rocecc_core::paths::{LaneId, MAX_PROBES, OWN, Verb};

/// In heartbeats without an answer. From the first of these it is moved and probed in turn.
const FIRST_MOVE: u16 = 3;
/// A QP has room for so many probes besides its sender's. Later moves are found by its own retries.
const LAST_PROBE: u16 = FIRST_MOVE + MAX_PROBES as u16;
const LATE_MOVES_EVERY: u16 = 10;
const LAST_MOVE: u16 = 600;

#[derive(Debug, Clone, Copy, Default)]
pub struct Stall {
    oldest: Option<(LaneId, u32)>,
    heartbeats: u16,
}

impl Qp {
    /// The QP and the number of the oldest post for which a completion is to come.
    pub(super) fn oldest_awaited(&mut self) -> Option<(LaneId, u32)> {
        let Stage::Paced(_, queue) = &self.stage else { return None };
        let direct = queue.oldest_awaited().map(|position| (OWN, position));
        direct.or_else(|| self.sending()?.sender.oldest().map(|post| (post.lane, post.id)))
    }
}

impl Device {
    /// Call it once a heartbeat.
    pub(super) fn rescue_stalled(&mut self) {
        let daemon = self.nic.daemon.as_ref();
        let mut suspects = Vec::new();
        for qp in self.nic.qps.values() {
            let oldest = qp.oldest_awaited();
            if let (Stage::Paced(_, queue), Some(connection)) = (&mut qp.stage, &mut qp.connection)
                && connection.may_have_lanes(daemon)
                && !(qp.is_paused || self.cannot_move)
            {
                queue.signal_next();
                if oldest.is_none() || oldest != connection.stall.oldest {
                    connection.stall = Stall { oldest, heartbeats: 0 };
                } else if connection.stall.heartbeats < LAST_MOVE {
                    suspects.push(qp.id.handle);
                }
            }
        }
        suspects.into_iter().for_each(|handle| _ = self.rescue(handle));
    }

    fn rescue(&mut self, handle: u32) -> Option<()> {
        // Its answer may have come, and the program not have polled.
        self.drain(self.nic.qps[handle].send_cq);
        let qp = &mut self.nic.qps[handle];
        let (oldest, has_written) = (qp.oldest_awaited(), qp.queue().has_written());
        let has_room = qp.queue().posts() + 2 * u32::from(MAX_PROBES) < qp.slots;
        let stall = &mut qp.connection.as_mut().filter(|it| it.stall.oldest == oldest)?.stall;
        let (lane, _) = oldest?;
        stall.heartbeats += 1;
        let (age, is_early) =
            (stall.heartbeats.checked_sub(FIRST_MOVE)?, stall.heartbeats <= LAST_PROBE);
        if age.is_multiple_of(if is_early { 2 } else { LATE_MOVES_EVERY }) {
            // The peer must move too, and only a handshake can ask it to.
            let tasks = [Task::Begin, Task::Move { lane, like: None, is_asked: false }];
            self.nic.tasks.extend(tasks.map(|task| (qp.id, task)));
        } else if is_early && has_written && has_room {
            self.nic.probe(handle, lane, Verb::Write);
        }
        Some(())
    }
}
