//! Carries out what steering decides, and tells it what became of that.

use super::{Host, Kind, Output, PathState, Route, Traits, Transmit};
use crate::control::FlowId;
use crate::paths::{Action, Ends, Label};
use crate::units::{Span, Time};
use crate::wire::{FlowKey, Message, Probe};

/// No NIC has so many QPs, so the peer's drops what is sent there and its daemon is spared.
const NOBODY: u32 = 0xff_fffe;

/// A survey's probe is a baseline one, whose gap has no other use and comes back in the reply.
pub(super) fn surveyed(probe: &Probe) -> Option<Label> {
    Label::new(probe.gap.as_nanos().try_into().ok()?).filter(|_| probe.baseline)
}

impl<T: Copy> Host<T> {
    /// For a flow that has just registered.
    pub(super) fn place(&mut self, id: FlowId, now: Time) {
        let flow = &self.flows[id];
        if flow.traits.path == PathState::Placing {
            let ((own, peer), mtu) = (flow.ends(), flow.registration.mtu);
            self.steering.place(id, Ends { own, peer, mtu }, now);
        }
        self.watch_path(id);
    }

    /// Takes up what the flow's process says of it now. True if its path has changed.
    pub fn describe(&mut self, id: FlowId, traits: Traits, now: Time) -> bool {
        let flow = &mut self.flows[id];
        let before = std::mem::replace(&mut flow.traits, traits);
        if before.path == PathState::Movable && before.label != traits.label {
            flow.moves += 1;
            self.counters.moves += 1;
            self.steering.on_moved(id, now);
        }
        self.counters.only_places |= traits.path == PathState::Immovable;
        self.watch_path(id);
        (before.path, before.label) != (traits.path, traits.label)
    }

    pub(super) fn watch_path(&mut self, id: FlowId) {
        let flow = &self.flows[id];
        // A flow that reads gets its data along the path that its peer chose.
        let is_movable = flow.traits.path == PathState::Movable && !flow.traits.reads;
        match is_movable && !self.processes[flow.process].is_observed(&self.settings) {
            true => self.steering.watch(id, flow.registration.mtu),
            false => self.steering.unwatch(id),
        }
    }

    #[cold]
    pub(super) fn steer(&mut self, action: Action, now: Time) {
        let flow = &self.flows[action.flow()];
        let (at, peer) = (flow.address, flow.ends().1);
        match action {
            Action::Take(id, label) => self.outputs.push_back(Output::Move(id, label)),
            Action::Trace(id, label) => {
                match at.filter(|&at| self.address(at).is_some_and(|it| it.can_trace)) {
                    Some(at) => {
                        let trace = Transmit::Trace { route: self.along(id, label), qpn: NOBODY };
                        self.outputs.push_back(Output::Transmit(at, trace));
                    }
                    None => self.steering.stop_waiting(id, now),
                }
            }
            Action::Train(id, label, packets) => {
                (0..packets).for_each(|_| self.send_survey(id, label, (Kind::Train, NOBODY), now));
            }
            Action::Probe(id, label) => {
                if let Some(qpn) = at.and_then(|at| self.qpn_of(at, peer)) {
                    self.send_survey(id, label, (Kind::Probe, qpn), now);
                }
            }
        }
    }

    fn along(&self, id: FlowId, label: Label) -> Route {
        Route { source_port: label.source_port(), ..self.flows[id].data_route() }
    }

    fn send_survey(&mut self, id: FlowId, label: Label, (kind, qpn): (Kind, u32), now: Time) {
        let (Some(at), qp) = (self.flows[id].address, self.flows[id].registration) else { return };
        let message = Message::Probe(Probe {
            flow: FlowKey { sender_qpn: qp.qpn, receiver_qpn: qp.peer_qpn },
            gap: Span::nanos(label.get().into()),
            sent_at: now,
            baseline: true,
            ..Probe::default()
        });
        self.send_datagram(at, kind, (self.along(id, label), qpn), qp.mtu, message);
    }
}
