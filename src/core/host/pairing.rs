//! Relays what the libraries at the two ends of a connection [offer](crate::paths::Offer) each other.

use std::net::IpAddr;

use super::{Host, Kind, LocalAddress, Output};
use crate::control::FlowId;
use crate::wire::{FlowKey, MAX_OFFER, Message, Pairing};

/// Of one process. Each takes the control loop some microseconds.
const OFFERS_PER_HEARTBEAT: u32 = 1024;

impl<T: Copy> Host<T> {
    pub fn send_offer(&mut self, id: FlowId, offer: Vec<u8>) {
        let flow = &self.flows[id];
        let (qp, process) = (flow.registration, &mut self.processes[flow.process]);
        if offer.len() <= MAX_OFFER && process.offers < OFFERS_PER_HEARTBEAT {
            process.offers += 1;
            let key = FlowKey { sender_qpn: qp.qpn, receiver_qpn: qp.peer_qpn };
            let message = Message::Pairing(Pairing { flow: key, uid: process.uid, offer });
            self.send_udp(flow.address, Kind::Pairing, qp.peer_address(), message);
        }
    }

    pub(super) fn on_pairing(
        &mut self,
        local: LocalAddress,
        from: IpAddr,
        pairing: Pairing,
    ) -> Kind {
        // The other end may have no library, so a message for no flow is not a fault.
        if let Ok(id) = self.flow_at(local, from, pairing.flow.receiver_qpn)
            && self.flows[id].registration.peer_qpn == pairing.flow.sender_qpn
            && self.processes[self.flows[id].process].uid == pairing.uid
        {
            self.outputs.push_back(Output::Offer(id, pairing.offer));
        }
        Kind::Pairing
    }
}
