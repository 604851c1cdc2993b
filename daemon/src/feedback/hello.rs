//! Finding the UD queue pair of a peer's daemon, which has no well-known number.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use rocecc_client::clock::monotonic;
use rocecc_core::control::{FlowId, Probe};
use rocecc_core::wire::{Hello, Message};

use super::Sources;
use crate::engine::stats::Kind;

/// The least time between two hellos to one peer.
const HELLO_GAP: Duration = Duration::from_millis(100);
/// After this many probes in a row without a reply, the peer's daemon may be a new one.
const UNANSWERED_PROBES: u32 = 8;
/// Probes that wait for one peer's answer. A flow whose probe does not fit soon sends another.
const MAX_WAITING: usize = 32;
/// The table starts afresh beyond this, which costs each peer in use one more hello.
const MAX_PEERS: usize = 32_768;

#[derive(Debug, Default)]
struct Peer {
    has_spoken: bool,
    qpn: Option<u32>,
    next_hello: Duration,
    unanswered: u32,
    waiting: Vec<(FlowId, Probe)>,
}

/// The daemons known at one local address.
#[derive(Debug, Default)]
pub struct Peers(HashMap<IpAddr, Peer>);

impl Peers {
    fn entry(&mut self, address: IpAddr) -> &mut Peer {
        if self.0.len() >= MAX_PEERS && !self.0.contains_key(&address) {
            self.0.clear();
        }
        self.0.entry(address).or_default()
    }

    pub(super) fn is_known(&self, address: IpAddr) -> bool {
        self.0.get(&address).is_some_and(|peer| peer.has_spoken)
    }

    pub(super) fn qpn_of(&self, address: IpAddr) -> Option<u32> {
        self.0.get(&address)?.qpn
    }

    pub(super) fn answered(&mut self, address: IpAddr) {
        self.entry(address).unanswered = 0;
    }
}

impl Sources<'_> {
    /// Where to send a probe. If that is not known yet, the probe is sent when it is.
    pub(super) fn destination(&mut self, address: IpAddr, id: FlowId, probe: Probe) -> Option<u32> {
        let peer = self.peers.entry(address);
        peer.unanswered = peer.unanswered.saturating_add(1);
        let qpn = peer.qpn;
        if qpn.is_none() && peer.waiting.len() < MAX_WAITING && !peer.waiting.contains(&(id, probe))
        {
            peer.waiting.push((id, probe));
        }
        if qpn.is_none() || peer.unanswered > UNANSWERED_PROBES {
            self.greet(address);
        }
        qpn
    }

    pub(super) fn greet(&mut self, address: IpAddr) {
        let (peer, now) = (self.peers.entry(address), monotonic());
        if now >= peer.next_hello {
            peer.next_hello = now + HELLO_GAP;
            self.send_hello(address, None, true);
        }
    }

    /// With no `port`, it goes to the host's daemon.
    fn send_hello(&mut self, to: IpAddr, port: Option<u16>, wants_answer: bool) {
        let hello = Message::Hello(Hello { qpn: self.endpoint.qpn(), wants_answer });
        let sent = match port {
            Some(port) => self.endpoint.answer(to, port, &hello),
            None => self.endpoint.send_control(to, &hello),
        };
        self.count_sent(Kind::Hello, sent);
    }

    pub(super) fn on_hello(&mut self, from: IpAddr, port: u16, hello: Hello) -> Kind {
        let is_from_daemon = self.endpoint.is_daemon_port(port);
        if hello.wants_answer {
            self.send_hello(from, Some(port).filter(|_| !is_from_daemon), false);
        }
        let peer = self.peers.entry(from);
        peer.has_spoken = true;
        // A diagnostic tool may probe this daemon, but does not stand for its host's.
        if !is_from_daemon {
            return Kind::Hello;
        }
        (peer.qpn, peer.unanswered) = (Some(hello.qpn), 0);
        let waiting = std::mem::take(&mut peer.waiting);

        let ends = (self.endpoint.address(), from);
        for (id, probe) in waiting {
            // The number may have passed to another flow meanwhile.
            if self.flows.get(id).is_some_and(|flow| flow.ends() == ends) {
                self.send_probe(id, probe);
            }
        }
        Kind::Hello
    }
}
