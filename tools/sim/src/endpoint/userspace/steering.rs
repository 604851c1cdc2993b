//! Paths: what a daemon's [`Steering`] asks for, and a library's moves.

use super::feedback::homeward;
use super::registration::address;
use super::sizes::SIZES;
use super::{Effect, Userspace};
use crate::endpoint::Notification;
use crate::network::{Alarm, Hosts, Packet, QpId};
use rocecc_core::control::FlowId;
use rocecc_core::paths::{Action, Ends, Label, Steering};
use rocecc_core::units::{Bytes, Time};
use rocecc_model::fabric::{Header, NodeId, Tuple};

/// A connection that is to change its path.
pub struct Move {
    qp: QpId,
    label: Label,
    /// `None` until it has drained.
    done_at: Option<Time>,
}

/// A full packet in the class of the flow's data, along another path.
fn along(hosts: &Hosts, qp: QpId, label: Label) -> Header {
    let data = hosts.qps[qp].header;
    let tuple = Tuple { src_port: label.source_port(), ..data.tuple };
    Header { tuple, size: data.size + hosts.rules.mtu, ecn_capable: false, ..data }
}

/// Gives a connection its first path. Its traces take no simulated time, like the rest of its set-up.
pub fn place(steering: &mut Steering, hosts: &mut Hosts, (qp, id): (QpId, FlowId), now: Time) {
    let Tuple { src, dst, .. } = hosts.qps[qp].header.tuple;
    let ends =
        Ends { own: address(src), peer: address(dst), mtu: Bytes::new(hosts.rules.mtu.into()) };
    steering.watch(id, ends.mtu);
    steering.place(id, ends, now);
    loop {
        match steering.pop_action_of(id) {
            Some(Action::Trace(_, label)) => {
                let routes = hosts.fabric.routes();
                let path = routes.path(&along(hosts, qp, label).tuple).unwrap_or_default();
                if let [_, second, _, ..] = path.ports[..] {
                    steering.on_trace(ends.peer, label, address(routes.peer(second)), now);
                }
            }
            Some(Action::Take(_, label)) => {
                return hosts.qps[qp].header.tuple.src_port = label.source_port();
            }
            _ => steering.stop_waiting(id, now),
        }
    }
}

impl Userspace {
    /// Does all that a host's steering asks, and returns its deadline.
    pub(super) fn steer(&mut self, hosts: &Hosts, host: usize) -> Time {
        while let daemon = &mut self.daemons[host]
            && let Some(action) = daemon.steering.as_mut().and_then(|it| it.pop_action())
        {
            let qp = daemon.qps[action.flow()];
            let send = |label, news| Effect::Send(along(hosts, qp, label), Packet::carrying(news));
            match action {
                Action::Train(_, label, packets) => {
                    (0..packets).for_each(|_| self.delay(hosts, send(label, Notification::Filler)));
                }
                Action::Probe(_, label) => {
                    self.delay(hosts, send(label, Notification::Survey(label)))
                }
                Action::Take(_, label) => {
                    self.delay(hosts, Effect::Move(hosts.qps[qp].header.qp, label));
                }
                _ => {}
            }
        }
        self.daemons[host].steering.as_mut().map_or(Time::NEVER, |steering| steering.deadline())
    }

    pub(super) fn answer_survey(
        &mut self,
        hosts: &Hosts,
        header: &Header,
        label: Label,
        mut packet: Packet,
    ) {
        if let Some(news) = packet.notification() {
            *news = Notification::SurveyReply(label);
        }
        self.delay(hosts, Effect::Send(homeward(header, SIZES.probe), packet));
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
            let Some((key, id)) = self.flows[qp].paced else { continue };
            hosts.qps[qp].header.tuple.src_port = label.source_port();
            self.moves += 1;
            let daemon = &mut self.daemons[host as usize];
            if let Some(steering) = &mut daemon.steering {
                steering.on_moved(id as usize, daemon.clock.read(now));
            }
            self.outbox.may_have_room.extend(hosts.qps[qp].room_wanted.then_some(qp));
            self.schedule(hosts, host, |scheduler, verbs| scheduler.resume(key, now, verbs));
        }
    }

    pub(super) fn forget_path(&mut self, host: NodeId, qp: QpId, id: FlowId) {
        self.libraries[host as usize].moves.retain(|it| it.qp != qp);
        if let Some(steering) = &mut self.daemons[host as usize].steering {
            steering.remove(id);
        }
    }
}
