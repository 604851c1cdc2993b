//! Tells the daemon what each connection's paths have shown, and whether it has stalled. The thread
//! does this at its heartbeats, so that posts and polls pay nothing for it.

use super::Device;
use super::pairing::{Outcome, Task};
use super::qp::{Qp, QpId};
use crate::provider::Moved;
use rocecc_client::HEARTBEAT_INTERVAL;
use rocecc_core::control::STALL;
use rocecc_core::paths::{Label, LaneId, MAX_LANES, PathReport, Tally};

/// Each connection has its turn once in so many heartbeats.
const TURNS: u32 = 5;
const STALL_TURNS: u32 = (STALL.as_millis() / HEARTBEAT_INTERVAL.as_millis()) as u32 / TURNS;

#[derive(Debug, Clone, Copy, Default)]
pub struct Watch {
    /// The source port of each of its QPs. Zero is the one that the program's connected with.
    pub ports: [u16; MAX_LANES + 1],
    oldest: Option<(LaneId, u32)>,
    /// For how many turns that post has been the oldest.
    turns: u32,
}

impl Qp {
    fn take_tally(&mut self, lane: LaneId) -> Option<(u16, Tally)> {
        let port = *self.connection.as_ref()?.watch.ports.get(lane)?;
        Some((port, self.sending().map(|it| it.sender.take_tally(lane)).unwrap_or_default()))
    }
}

impl Device {
    /// Call it once a heartbeat.
    pub(super) fn report_paths(&mut self) {
        self.heartbeats = self.heartbeats.wrapping_add(1);
        let due = self
            .nic
            .qps
            .values()
            .filter(|qp| qp.key().is_some() && !qp.is_paused)
            .map(|qp| qp.id.handle);
        let due = Vec::from_iter(due.filter(|handle| handle % TURNS == self.heartbeats % TURNS));
        due.into_iter().for_each(|handle| _ = self.report_connection(handle));
    }

    fn report_connection(&mut self, handle: u32) -> Option<()> {
        let qp = &mut self.nic.qps[handle];
        let (oldest, send_cq) = (qp.oldest_awaited(), qp.send_cq);
        if oldest.is_some() && oldest == qp.connection.as_ref()?.watch.oldest {
            // Its answer may have come, and the program not have polled.
            self.drain(send_cq);
        }
        let qp = &mut self.nic.qps[handle];
        let (oldest, has_sender) = (qp.oldest_awaited(), qp.sending().is_some());
        let lanes = (0..=MAX_LANES).filter(|_| has_sender).filter_map(|lane| qp.take_tally(lane));
        let tallies = Vec::from_iter(lanes.filter(|(_, tally)| !tally.is_empty()));
        let connection = qp.connection.as_mut()?;
        let (was_stalled, watch) = (connection.watch.turns >= STALL_TURNS, &mut connection.watch);
        let is_same = oldest.is_some() && oldest == watch.oldest;
        (watch.oldest, watch.turns) =
            (oldest, if is_same { watch.turns.saturating_add(1) } else { 0 });
        let is_stalled = watch.turns >= STALL_TURNS;
        if is_stalled || was_stalled || !tallies.is_empty() {
            self.nic
                .daemon
                .as_mut()?
                .report_paths(connection.flow, PathReport { tallies, is_stalled });
        }
        Some(())
    }

    /// A task has ended that may have given QPs their source ports.
    pub(super) fn note_labels(
        &mut self,
        id: QpId,
        task: Task,
        labels: &[Label],
        outcome: &Outcome,
    ) -> Option<()> {
        let ports = &mut self.nic.qps.identify(id)?.connection.as_mut()?.watch.ports;
        match (task, outcome) {
            (Task::Move { order, .. }, Outcome::Moved(Moved::Yes)) => {
                self.report_move(id.handle, order.lane, *labels.first()?)?
            }
            (Task::Hear(_), _) => {
                ports[1..].iter_mut().zip(labels).for_each(|(port, it)| *port = it.source_port())
            }
            _ => {}
        }
        Some(())
    }

    /// One of the connection's QPs has left its path, because one of the two ends found it silent.
    fn report_move(&mut self, handle: u32, lane: LaneId, label: Label) -> Option<()> {
        let qp = &mut self.nic.qps[handle];
        let (port, tally) = qp.take_tally(lane)?;
        let connection = qp.connection.as_mut()?;
        connection.watch.ports[lane] = label.source_port();
        let tallies = vec![(port, Tally { is_silent: true, ..tally })];
        let is_stalled = connection.watch.turns >= STALL_TURNS;
        self.nic.daemon.as_mut()?.report_paths(connection.flow, PathReport { tallies, is_stalled });
        Some(())
    }
}
