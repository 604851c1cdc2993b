//! Finding the UD queue pair of a peer's daemon, which has no well-known number. A hello also carries
//! the rate at which a receiver lets its peers' flows start.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use super::{AddressId, Host, Kind, Transmit};
use crate::control::{FlowId, Probe};
use crate::links::Count;
use crate::units::Time;
use crate::wire::{Hello, Message, PathProbe};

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
    next_hello: Time,
    unanswered: u32,
    waiting: Vec<(FlowId, Probe)>,
    path_probes: Count,
}

/// The daemons known at one local address.
#[derive(Debug, Default)]
pub(super) struct Peers(HashMap<IpAddr, Peer>);

impl Peers {
    fn entry(&mut self, address: IpAddr) -> &mut Peer {
        if self.0.len() >= MAX_PEERS && !self.0.contains_key(&address) {
            self.0.clear();
        }
        self.0.entry(address).or_default()
    }
}

impl<T: Copy> Host<T> {
    fn peer(&mut self, at: AddressId, peer: IpAddr) -> Option<&mut Peer> {
        Some(self.addresses.get_mut(at)?.as_mut()?.1.entry(peer))
    }

    fn known_peer(&self, at: AddressId, peer: IpAddr) -> Option<&Peer> {
        self.addresses.get(at)?.as_ref()?.1.0.get(&peer)
    }

    pub(super) fn has_spoken(&self, at: AddressId, peer: IpAddr) -> bool {
        self.known_peer(at, peer).is_some_and(|peer| peer.has_spoken)
    }

    pub(super) fn note_answer(&mut self, at: AddressId, peer: IpAddr) {
        if let Some(peer) = self.peer(at, peer) {
            peer.unanswered = 0;
        }
    }

    /// Where to send a flow's probe. If that is not known yet, the probe is sent when it is.
    pub(super) fn destination(
        &mut self,
        at: AddressId,
        id: FlowId,
        probe: Probe,
        now: Time,
    ) -> Option<u32> {
        let address = self.flows[id].ends().1;
        let peer = self.peer(at, address)?;
        if peer.qpn.is_none()
            && peer.waiting.len() < MAX_WAITING
            && !peer.waiting.contains(&(id, probe))
        {
            peer.waiting.push((id, probe));
        }
        self.daemon_at(at, address, now)
    }

    pub(super) fn count_path_probe(
        &mut self,
        at: AddressId,
        from: IpAddr,
        probe: PathProbe,
    ) -> Option<PathProbe> {
        self.peer(at, from)?.path_probes.take(probe)
    }

    /// The UD queue pair for one more probe. It is asked for if it is unknown, or may have changed.
    pub(super) fn daemon_at(&mut self, at: AddressId, address: IpAddr, now: Time) -> Option<u32> {
        let peer = self.peer(at, address)?;
        peer.unanswered = peer.unanswered.saturating_add(1);
        let qpn = peer.qpn;
        if qpn.is_none() || peer.unanswered > UNANSWERED_PROBES {
            self.greet(at, address, now);
        }
        qpn
    }

    pub(super) fn greet(&mut self, at: AddressId, address: IpAddr, now: Time) {
        let gap = self.settings.to_fabric(HELLO_GAP);
        if let Some(peer) = self.peer(at, address).filter(|peer| now >= peer.next_hello) {
            peer.next_hello = now + gap;
            self.send_hello(at, (address, None), Hello { wants_answer: true, ..Hello::default() });
        }
    }

    /// Tells peers how fast they may start, where flows that came or went have changed that.
    pub(super) fn send_budgets(&mut self) {
        while let Some((peer, budget)) = self.controller.pop_budget() {
            if let Some(at) = self.flows.address_toward(peer) {
                self.send_hello(
                    at,
                    (peer, None),
                    Hello { budget: Some(budget), ..Hello::default() },
                );
            }
        }
    }

    fn send_hello(&mut self, at: AddressId, (peer, port): (IpAddr, Option<u16>), hello: Hello) {
        if let Some(local) = self.address(at) {
            let message = Message::Hello(Hello { qpn: local.qpn, ..hello }).into();
            self.send(Some(at), kind_of(&hello), Transmit::Udp { peer, port, message });
        }
    }

    /// A diagnostic tool may probe this daemon, but does not stand for its own host's.
    pub(super) fn on_hello_of_tool(
        &mut self,
        at: AddressId,
        (from, port): (IpAddr, u16),
        hello: Hello,
    ) -> Kind {
        if hello.wants_answer {
            self.send_hello(at, (from, Some(port)), Hello::default());
        }
        if let Some(peer) = self.peer(at, from) {
            peer.has_spoken = true;
        }
        Kind::Hello
    }

    pub(super) fn on_hello(
        &mut self,
        at: AddressId,
        from: IpAddr,
        hello: Hello,
        now: Time,
    ) -> Kind {
        if let Some(budget) = hello.budget {
            self.controller.on_budget(from, budget, now);
        }
        if hello.wants_answer {
            self.send_hello(at, (from, None), Hello::default());
        }
        let waiting = self.peer(at, from).map(|peer| {
            (peer.has_spoken, peer.qpn, peer.unanswered) = (true, Some(hello.qpn), 0);
            std::mem::take(&mut peer.waiting)
        });
        for (id, probe) in waiting.into_iter().flatten() {
            // The number may have passed to another flow meanwhile.
            if self
                .flows
                .get(id)
                .is_some_and(|flow| (flow.address, flow.ends().1) == (Some(at), from))
            {
                self.send_probe(id, probe, now);
            }
        }
        kind_of(&hello)
    }
}

fn kind_of(hello: &Hello) -> Kind {
    if hello.budget.is_some() { Kind::Budget } else { Kind::Hello }
}
