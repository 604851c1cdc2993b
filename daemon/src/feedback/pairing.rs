//! Confirms to a library that the other end of its connection can undo a changed immediate.
//!
//! Each end announces itself when it registers. The later announcement finds both flows, and its
//! answer confirms the second direction.

use std::net::IpAddr;

use rocecc_core::control::FlowId;
use rocecc_core::wire::{FlowKey, Message, Pairing};

use super::Sources;
use crate::engine::stats::Kind;

/// After this many announcements without an answer, the peer is taken to have no library.
const MAX_ANNOUNCEMENTS: u8 = 8;

#[derive(Debug, Default)]
pub(super) struct PairingState {
    announcements: u8,
    is_confirmed: bool,
}

impl Sources<'_> {
    /// Call it when the flow registers, and then now and then, since messages get lost.
    pub fn announce_pairing(&mut self, id: FlowId) {
        let flow = &mut self.flows[id];
        let state = &mut flow.sources.pairing;
        if flow.traits.decodes_offsets
            && !state.is_confirmed
            && state.announcements < MAX_ANNOUNCEMENTS
        {
            state.announcements += 1;
            self.send_pairing(id, true);
        }
    }

    fn send_pairing(&mut self, id: FlowId, wants_answer: bool) {
        let (qp, uid) = (&self.flows[id].registration, self.flows[id].uid);
        let flow = FlowKey { sender_qpn: qp.peer_qpn, receiver_qpn: qp.qpn };
        let message = Message::Pairing(Pairing { flow, uid, wants_answer });
        let sent = self.endpoint.send_control(qp.peer_address(), &message);
        self.count_sent(Kind::Pairing, sent);
    }

    pub(super) fn on_pairing(&mut self, from: IpAddr, pairing: Pairing) -> Kind {
        // One end always registers first, so a message for no flow is not a fault.
        if let Ok(id) = self.flow_with(from, pairing.flow.sender_qpn)
            && let flow = &mut self.flows[id]
            && flow.traits.decodes_offsets
            && (flow.registration.peer_qpn, flow.uid) == (pairing.flow.receiver_qpn, pairing.uid)
        {
            flow.sources.pairing.is_confirmed = true;
            let tally = self.flows.tallies[id];
            if let Some(client) = self.clients.get_mut(tally.client as usize) {
                client.memory.set_paired(tally.slot);
            }
            if pairing.wants_answer {
                self.send_pairing(id, false);
            }
        }
        Kind::Pairing
    }
}
