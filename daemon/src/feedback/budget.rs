//! The rate at which a receiver lets its peers' flows start. It follows a hello, so that an older
//! daemon takes no harm from it.

use std::net::IpAddr;

use rocecc_core::units::Rate;
use rocecc_core::wire::{Hello, Message, Trailer};

use super::Sources;
use crate::engine::stats::Kind;

impl Sources<'_> {
    pub fn send_budget(&mut self, peer: IpAddr, budget: Rate) {
        let hello = Message::Hello(Hello { qpn: self.endpoint.qpn(), wants_answer: false });
        let bytes = hello.to_bytes_with(Trailer { budget: Some(budget), ..Trailer::default() });
        let sent = self.endpoint.send_to_daemon(peer, &bytes);
        self.count_sent(Kind::Budget, sent);
    }

    pub(super) fn on_budget(
        &mut self,
        from: IpAddr,
        port: u16,
        hello: Hello,
        budget: Rate,
    ) -> Kind {
        self.controller.on_budget(from, budget, self.clock.now());
        self.on_hello(from, port, hello);
        Kind::Budget
    }
}
