//! Congestion notification packets, as a hardware NIC would send and react to them.

use rocecc_core::cc::Feedback;
use rocecc_core::control::FlowId;
use rocecc_core::wire::{Bth, Frame};

use super::Sources;
use crate::engine::stats::{Dropped, Kind};

impl Sources<'_> {
    pub(super) fn send_cnp(&mut self, id: FlowId) {
        let flow = &self.flows[id];
        let sent = self.endpoint.send_cnp(flow.control_path(), flow.registration.peer_qpn);
        self.count_sent(Kind::Cnp, sent);
    }

    pub(super) fn on_cnp(&mut self, frame: &Frame<&[u8]>, bth: Bth) -> Result<(), Dropped> {
        if !frame.icrc_is_valid() {
            return Err(Dropped::Malformed);
        }
        let id = self.flow_with(frame.source(), bth.destination_qpn)?;
        self.stats.received[Kind::Cnp as usize] += 1;
        self.signal(id, Feedback::Cnp);
        Ok(())
    }
}
