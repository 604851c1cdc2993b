//! Claims on this device's port, and other ports' allotments.

use std::net::IpAddr;

use rocecc_core::wire::shares::{Entries, SharesMessage};

use super::Sources;
use crate::engine::stats::{Dropped, Kind};

fn kind_of(message: &SharesMessage) -> Kind {
    if matches!(message.entries, Entries::Claims(_)) { Kind::Claim } else { Kind::Allotment }
}

impl Sources<'_> {
    pub fn send_shares(&mut self, peer: IpAddr, message: &SharesMessage) {
        let sent = self.endpoint.send_to_daemon(peer, &message.to_bytes());
        self.count_sent(kind_of(message), sent);
    }

    pub(super) fn on_shares(
        &mut self,
        from: IpAddr,
        port: u16,
        message: SharesMessage,
    ) -> Result<Kind, Dropped> {
        if !self.endpoint.is_daemon_port(port) || self.flows.site_toward(from).is_none() {
            return Err(Dropped::Stranger);
        }
        let (kind, SharesMessage { lifetime, entries }) = (kind_of(&message), message);
        let until = self.clock.now() + self.clock.to_fabric(lifetime);
        match entries {
            Entries::Allotments(allotments) => {
                self.shares.allotments.replace(from, allotments, until)
            }
            Entries::Claims(claims) => {
                self.shares.claims.replace(from, claims, until);
                // Once no job asks for them, the answers stop, and with them the claims.
                if self.shares.claims.wants_allotments() {
                    let allotments = self.shares.claims.allotments(
                        from,
                        self.controller.settings().link_rate,
                        &self.shares.corrections,
                    );
                    self.send_shares(
                        from,
                        &SharesMessage { lifetime, entries: Entries::Allotments(allotments) },
                    );
                }
            }
        }
        Ok(kind)
    }
}
