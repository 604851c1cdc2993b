//! Echoes of marked bytes, from which DCTCP takes the marked fraction.

use std::net::IpAddr;

use rocecc_core::cc::Feedback;
use rocecc_core::control::FlowId;
use rocecc_core::units::Bytes;
use rocecc_core::wire::{Echo, FlowKey, Message};

use super::Sources;
use crate::engine::stats::{Dropped, Kind};

/// The last count that the flow heard.
#[derive(Debug, Default)]
pub(super) struct Echoes(Option<Bytes>);

impl Sources<'_> {
    pub(super) fn send_echo(&mut self, id: FlowId, marked: Bytes) {
        let qp = &self.flows[id].registration;
        let flow = FlowKey { sender_qpn: qp.peer_qpn, receiver_qpn: qp.qpn };
        let sent =
            self.endpoint.send_control(qp.peer_address(), &Message::Echo(Echo { flow, marked }));
        self.count_sent(Kind::Echo, sent);
    }

    pub(super) fn on_echo(&mut self, from: IpAddr, echo: Echo) -> Result<Kind, Dropped> {
        self.take_echo(self.flow_with(from, echo.flow.sender_qpn)?, echo.marked)?;
        Ok(Kind::Echo)
    }

    pub(super) fn take_echo(&mut self, id: FlowId, marked: Bytes) -> Result<(), Dropped> {
        let flow = &mut self.flows[id];
        // A lower count is taken on too, because the receiver's daemon may have started anew.
        let news = match flow.sources.echoes.0.replace(marked) {
            Some(before) if marked < before => return Err(Dropped::Late),
            Some(before) => marked - before,
            // The first echo is of one packet. Any more is from before this daemon started.
            None => marked.min(flow.registration.mtu),
        };
        self.signal(id, Feedback::Marked(news));
        Ok(())
    }
}
