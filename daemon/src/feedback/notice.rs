//! FACC's notices, which a congested switch sends straight to the sender.

use std::net::IpAddr;

use rocecc_core::cc::Feedback;
use rocecc_core::wire::Notice;

use super::Sources;
use crate::engine::stats::{Dropped, Kind};

impl Sources<'_> {
    pub(super) fn on_notice(&mut self, from: IpAddr, notice: Notice) -> Result<Kind, Dropped> {
        if !self.config.switches.contains(&from) {
            return Err(Dropped::Stranger);
        }
        let Notice { receiver, receiver_qpn, flows, port_rate } = notice;
        let id = self.flows.by_peer_qpn(self.endpoint.address(), receiver, receiver_qpn);
        // The switch is trusted, so the flow has ended, or is not paced.
        let id = id.ok_or(Dropped::Late)?;
        self.flows[id].sources.notices += 1;
        self.signal(id, Feedback::Notice { flows, port_rate });
        Ok(Kind::Notice)
    }
}
