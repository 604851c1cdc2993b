//! A library's moves of its connections to other paths.

use super::Userspace;
use crate::network::{Alarm, Hosts, QpId};
use rocecc_core::host::{PathState, Traits};
use rocecc_core::paths::Label;
use rocecc_core::units::Time;
use rocecc_model::fabric::NodeId;

/// A connection that is to change its path.
pub struct Move {
    pub qp: QpId,
    label: Label,
    /// `None` until it has drained.
    done_at: Option<Time>,
}

impl Userspace {
    pub(super) fn take_path(&mut self, hosts: &mut Hosts, qp: QpId, label: Label) {
        let tuple = &mut hosts.qps[qp].header.tuple;
        tuple.src_port = label.source_port();
        let (daemon, Some((_, id))) = (&mut self.daemons[tuple.src as usize], self.flows[qp].paced)
        else {
            return;
        };
        let traits = Traits { path: PathState::Movable, label: Some(label), ..Traits::default() };
        daemon.host.describe(id as usize, traits, daemon.clock.read(hosts.now()));
    }

    pub(super) fn begin_move(&mut self, hosts: &mut Hosts, qp: QpId, label: Label) {
        let host = hosts.qps[qp].header.tuple.src;
        let library = &mut self.libraries[host as usize];
        if let Some((key, _)) = self.flows[qp].paced
            && library.moves.iter().all(|other| other.qp != qp)
        {
            library.scheduler.drain(key);
            library.moves.push(Move { qp, label, done_at: None });
            self.start_drained_moves(hosts, host);
        }
    }

    pub(super) fn start_drained_moves(&mut self, hosts: &mut Hosts, host: NodeId) {
        let library = &mut self.libraries[host as usize];
        for waiting in library.moves.iter_mut().filter(|it| it.done_at.is_none()) {
            if self.flows[waiting.qp]
                .paced
                .is_some_and(|(key, _)| library.scheduler.is_drained(key))
            {
                let done_at = *waiting.done_at.insert(hosts.now() + hosts.model.move_delay);
                hosts.set_alarm(done_at, Alarm::Move, host as usize);
            }
        }
    }

    pub(super) fn end_moves(&mut self, hosts: &mut Hosts, host: NodeId) {
        let now = hosts.now();
        while let moves = &mut self.libraries[host as usize].moves
            && let Some(place) = moves.iter().position(|it| it.done_at.is_some_and(|at| at <= now))
        {
            let Move { qp, label, .. } = moves.swap_remove(place);
            let Some((key, _)) = self.flows[qp].paced else { continue };
            self.take_path(hosts, qp, label);
            self.outbox.may_have_room.extend(hosts.qps[qp].room_wanted.then_some(qp));
            self.schedule(hosts, host, |scheduler, verbs| scheduler.resume(key, now, verbs));
        }
    }
}
