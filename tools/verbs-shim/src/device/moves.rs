//! Moving QPs to the paths that the daemon orders. A move takes long, so the thread makes it with
//! the device unlocked, once the scheduler has drained the QP.

use super::qp::Stage;
use super::{Device, QpId};
use crate::provider::RawQp;
use rocecc_client::protocol::PathState;
use rocecc_client::verbs::repath::Outcome;
use rocecc_core::paths::Label;

pub struct Move {
    id: QpId,
    raw: RawQp,
    label: Label,
    is_software: bool,
}

impl Move {
    /// Nobody may change or destroy the QP meanwhile.
    pub(super) fn make(&self) -> Outcome {
        self.raw.move_to(self.label, self.is_software)
    }
}

impl Device {
    /// Begins to drain the QPs that the daemon wants moved.
    pub(super) fn take_orders(&mut self) {
        let key_of = |id: &QpId| self.nic.qps[id.handle].key();
        self.draining.retain(|id| key_of(id).is_some_and(|key| self.scheduler.is_draining(key)));
        let Some(daemon) = self.nic.daemon.as_mut().filter(|_| !self.cannot_move) else { return };
        if !daemon.has_new_orders() {
            return;
        }
        for qp in self.nic.qps.values() {
            if let (Some(key), Some(connection)) = (qp.key(), qp.connection)
                && daemon.pending_move(connection.flow, connection.traits).is_some()
                && !self.draining.contains(&qp.id)
            {
                self.scheduler.drain(key);
                self.draining.push(qp.id);
            }
        }
    }

    /// The CQs whose completions a move waits for.
    pub(super) fn draining_cqs(&self) -> impl Iterator<Item = u32> {
        self.draining.iter().map(|id| self.nic.qps[id.handle].send_cq)
    }

    pub(super) fn next_drained(&self) -> Option<QpId> {
        let is_drained = |id: &QpId| {
            self.nic.qps[id.handle].key().is_some_and(|key| self.scheduler.is_drained(key))
        };
        self.draining.iter().copied().find(is_drained)
    }

    /// [`Device::end_move`] must follow.
    pub(super) fn begin_move(&mut self) -> Option<Move> {
        loop {
            let id = self.next_drained()?;
            let (qp, is_software) = (&self.nic.qps[id.handle], self.traits.is_software);
            let order = qp.connection.zip(self.nic.daemon.as_ref());
            match order.and_then(|(it, daemon)| daemon.pending_move(it.flow, it.traits)) {
                Some(label) => return Some(Move { id, raw: qp.raw.clone(), label, is_software }),
                None => self.resume(id),
            }
        }
    }

    pub(super) fn end_move(&mut self, Move { id, label, .. }: &Move, outcome: Outcome) {
        self.cannot_move |= outcome == Outcome::Unsupported;
        for qp in self.nic.qps.values() {
            let (Some(connection), Some(daemon)) = (&mut qp.connection, &mut self.nic.daemon)
            else {
                continue;
            };
            if qp.id == *id && outcome == Outcome::Moved {
                connection.traits.label = Some(*label);
            } else if self.cannot_move && connection.traits.path == PathState::Movable {
                connection.traits.path = PathState::Immovable;
            } else {
                continue;
            }
            daemon.describe(connection.flow, connection.traits);
        }
        self.resume(*id);
    }

    fn resume(&mut self, id: QpId) {
        self.draining.retain(|&other| other != id);
        let now = self.now();
        if let Some(Stage::Paced(key, _)) = self.nic.qps.identify(id).map(|qp| &qp.stage) {
            self.scheduler.resume(*key, now, &mut self.nic);
            self.settle(now);
        }
    }
}
