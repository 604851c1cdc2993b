//! Carries out what each connection's `Stall` decides. The thread looks once a heartbeat, so that
//! posts and polls pay nothing for this.

use super::Device;
use super::pairing::Task;
use super::qp::{Qp, Stage};
use rocecc_core::paths::{LaneId, MAX_PROBES, Move, OWN, Remedy, Verb};

/// Suspects take turns. Hundreds that only wait in the NIC would otherwise fill the link with offers.
const RESCUES_PER_HEARTBEAT: usize = 8;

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
                if connection.stall.is_suspected(oldest) {
                    suspects.push(qp.id.handle);
                }
            }
        }
        let first = self.heartbeats as usize * RESCUES_PER_HEARTBEAT % suspects.len().max(1);
        suspects.rotate_left(first);
        suspects.truncate(RESCUES_PER_HEARTBEAT);
        suspects.into_iter().for_each(|handle| _ = self.rescue(handle));
    }

    fn rescue(&mut self, handle: u32) -> Option<()> {
        // Its answer may have come, and the program not have polled.
        self.drain(self.nic.qps[handle].send_cq);
        let now = self.now();
        let qp = &mut self.nic.qps[handle];
        let (oldest, has_written) = (qp.oldest_awaited(), qp.queue().has_written());
        let has_room = qp.queue().posts() + 2 * u32::from(MAX_PROBES) < qp.slots;
        match qp.connection.as_mut()?.stall.remedy(oldest)? {
            Remedy::Survey(lane) => {
                qp.sending()?.sender.probe_idle_lanes(lane, now);
                self.nic.carry_out(handle);
            }
            Remedy::Move(lane) => {
                let like = qp.sending().and_then(|it| it.sender.working_lane(lane, now));
                // The peer must move too, and only a handshake can ask it to.
                let tasks =
                    [Task::Begin, Task::Move { order: Move { lane, like }, is_asked: false }];
                self.nic.tasks.extend(tasks.map(|task| (qp.id, task)));
            }
            Remedy::Probe(lane) if has_written && has_room => {
                self.nic.probe(handle, lane, Verb::Write);
            }
            Remedy::Probe(_) => {}
        }
        Some(())
    }
}
