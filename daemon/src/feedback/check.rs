//! Answers to `rocecc doctor --peer`, which asks what became of a packet on its way here.

use std::net::IpAddr;

use rocecc_core::wire::{Check, Message, TrafficClass, Trailer};

use super::Sources;
use crate::engine::stats::Kind;
use crate::net::Path;

impl Sources<'_> {
    pub(super) fn on_check(
        &mut self,
        from: IpAddr,
        qpn: u32,
        class: TrafficClass,
        check: Check,
    ) -> Kind {
        let answer = Message::Checked(Check { class, mtu: self.endpoint.mtu() as u16, ..check });
        let sent =
            self.endpoint.send_datagram(Path::control(from), qpn, (answer, Trailer::default()), 0);
        self.count_sent(Kind::Reply, sent);
        Kind::Probe
    }
}
