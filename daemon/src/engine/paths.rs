//! Carries out what steering decides, and tells it what became of that.

use std::time::Duration;

use rocecc_client::protocol::PathState;
use rocecc_core::control::FlowId;
use rocecc_core::paths::{Action, Ends};

use super::Engine;

/// Switches answer traces from their slow processors. It is on the wall clock.
pub(super) const TRACE_WAIT: Duration = Duration::from_millis(20);
/// What becomes of older orders is seen at a heartbeat.
const MOST_ORDERED: usize = 8;

impl Engine {
    /// For a flow that has just registered.
    pub(super) fn adopt_path(&mut self, id: FlowId) {
        let flow = &self.flows[id];
        if flow.traits.path == PathState::Placing {
            let ((own, peer), mtu) = (flow.ends(), flow.registration.mtu);
            self.steering.place(id, Ends { own, peer, mtu }, self.clock.now());
        }
        self.read_traits(id);
    }

    /// Takes up what the flow's client says of it now.
    pub(super) fn read_traits(&mut self, id: FlowId) {
        let tally = self.flows.tallies[id];
        let Some(client) = self.clients.get_mut(tally.client as usize) else { return };
        let (flow, traits) = (&mut self.flows[id], client.memory.traits(tally.slot));
        let before = std::mem::replace(&mut flow.traits, traits);
        if (before.path, before.label) != (traits.path, traits.label) {
            self.ordered.retain(|&other| other != id);
            if before.path == PathState::Movable && before.label != traits.label {
                flow.moves += 1;
                self.stats.moves += 1;
                self.steering.on_moved(id, self.clock.now());
            }
        }
        self.stats.only_places |= traits.path == PathState::Immovable;
        // A flow that reads gets its data along the path that its peer chose.
        let is_movable = traits.path == PathState::Movable && !traits.reads;
        match is_movable && !client.is_observed(&self.setup) {
            true => self.steering.watch(id, flow.registration.mtu),
            false => self.steering.unwatch(id),
        }
    }

    #[inline]
    pub(super) fn steer(&mut self) {
        for index in (0..self.ordered.len()).rev() {
            self.read_traits(self.ordered[index]);
        }
        while let Some(action) = self.steering.pop_action() {
            self.act(action);
        }
    }

    #[cold]
    fn act(&mut self, action: Action) {
        let (id, now) = (action.flow(), self.clock.now());
        match (action, self.sources(self.flows[id].site)) {
            (Action::Take(_, label), _) => {
                let tally = self.flows.tallies[id];
                self.clients.order(tally.client as usize, tally.slot, label);
                self.ordered.retain(|&other| other != id);
                // An order may never be carried out, and each costs a read at every pass.
                self.ordered.truncate(MOST_ORDERED - 1);
                self.ordered.insert(0, id);
            }
            (Action::Trace(_, label), sources) => {
                let is_sent = sources.is_some_and(|mut sources| sources.send_trace(id, label));
                if !is_sent {
                    self.steering.stop_waiting(id, now);
                }
            }
            (Action::Train(_, label, packets), Some(mut sources)) => {
                sources.send_train(id, label, packets)
            }
            (Action::Probe(_, label), Some(mut sources)) => sources.send_survey(id, label),
            _ => {}
        }
    }
}
