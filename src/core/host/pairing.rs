//! Confirms to a library that the other end of its connection can undo a changed immediate.
//!
//! Each end announces itself when it registers. The later announcement finds both flows, and its
//! answer confirms the second direction.

use std::net::IpAddr;

use super::{Host, Kind, LocalAddress, Output};
use crate::control::FlowId;
use crate::wire::{FlowKey, Message, Pairing};

/// After this many announcements without an answer, the peer is taken to have no library.
const MAX_ANNOUNCEMENTS: u8 = 8;
/// Each takes the control loop some microseconds.
const REPEATS_PER_HEARTBEAT: usize = 32;

#[derive(Debug, Default)]
pub(super) struct PairingState {
    announcements: u8,
    is_confirmed: bool,
}

impl<T: Copy> Host<T> {
    pub(super) fn announce_pairing(&mut self, id: FlowId) {
        let flow = &mut self.flows[id];
        let state = &mut flow.pairing;
        if flow.traits.decodes_offsets
            && !state.is_confirmed
            && state.announcements < MAX_ANNOUNCEMENTS
        {
            state.announcements += 1;
            self.unpaired.push_back(id);
            self.send_pairing(id, true);
        }
    }

    /// Messages get lost.
    pub(super) fn repeat_pairings(&mut self) {
        for _ in 0..self.unpaired.len().min(REPEATS_PER_HEARTBEAT) {
            if let Some(id) = self.unpaired.pop_front() {
                self.announce_pairing(id);
            }
        }
    }

    fn send_pairing(&mut self, id: FlowId, wants_answer: bool) {
        let flow = &self.flows[id];
        let (qp, uid) = (flow.registration, self.processes[flow.process].uid);
        let key = FlowKey { sender_qpn: qp.peer_qpn, receiver_qpn: qp.qpn };
        let message = Message::Pairing(Pairing { flow: key, uid, wants_answer });
        self.send_udp(flow.address, Kind::Pairing, qp.peer_address(), message);
    }

    pub(super) fn on_pairing(
        &mut self,
        local: LocalAddress,
        from: IpAddr,
        pairing: Pairing,
    ) -> Kind {
        // One end always registers first, so a message for no flow is not a fault.
        if let Ok(id) = self.flow_at(local, from, pairing.flow.sender_qpn)
            && let flow = &mut self.flows[id]
            && flow.traits.decodes_offsets
            && flow.registration.peer_qpn == pairing.flow.receiver_qpn
            && self.processes[flow.process].uid == pairing.uid
        {
            flow.pairing.is_confirmed = true;
            self.outputs.push_back(Output::Paired(id));
            if pairing.wants_answer {
                self.send_pairing(id, false);
            }
        }
        Kind::Pairing
    }
}
