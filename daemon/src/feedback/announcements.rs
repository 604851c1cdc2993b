//! What daemons tell each other about their jobs, so that jobs can take turns on a link.

use std::net::IpAddr;

use rocecc_core::wire::Message;

use super::Sources;
use crate::engine::stats::{Dropped, Kind};

impl Sources<'_> {
    pub fn announce(&mut self, news: &[u8]) {
        let own = self.endpoint.address();
        for &peer in &self.config.peers {
            if peer != own && peer.is_ipv4() == own.is_ipv4() {
                let sent = self.endpoint.send_control(peer, &Message::Announcement(news));
                self.count_sent(Kind::Announcement, sent);
            }
        }
    }

    pub(super) fn on_announcement(&mut self, from: IpAddr, news: &[u8]) -> Result<Kind, Dropped> {
        if !self.config.peers.contains(&from) {
            return Err(Dropped::Stranger);
        }
        let understood = self.controller.on_announcement(news, self.clock.now());
        understood.then_some(Kind::Announcement).ok_or(Dropped::Malformed)
    }
}
