//! What arrives from other hosts and from switches, and what is sent to them.

use std::net::IpAddr;

use super::hello::Peers;
use super::{AddressId, Dropped, Host, Kind, Output};
use crate::cc::Feedback;
use crate::control::FlowId;
use crate::units::{Bytes, Time};
use crate::wire::{
    CONTROL_PORT, Check, Leg, Message, Notice, PRIVILEGED_PORTS, Probe, TrafficClass,
};

/// One of the device's addresses, and what the driver can do there.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct LocalAddress {
    pub ip: IpAddr,
    /// The UD queue pair at which it receives datagrams, and the most that one holds.
    pub qpn: u32,
    pub mtu: u16,
    /// It sees the marks on data packets, and can send CNPs.
    pub sees_packets: bool,
    /// It sends from one of the [`PRIVILEGED_PORTS`].
    pub is_privileged: bool,
}

impl LocalAddress {
    /// Where daemons run without the privilege, they have only the control port to send from.
    pub(super) fn is_daemon_port(&self, port: u16) -> bool {
        PRIVILEGED_PORTS.contains(&port) || (port == CONTROL_PORT && !self.is_privileged)
    }
}

/// What decides a packet's queue and its way through the fabric.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Route {
    pub peer: IpAddr,
    pub class: TrafficClass,
    pub service_level: u8,
    pub source_port: u16,
    pub hop_limit: u8,
}

impl Route {
    /// That of every packet but a trace.
    pub const HOP_LIMIT: u8 = 64;

    /// Any way to `peer`, in the control class.
    pub fn control(peer: IpAddr) -> Self {
        // Where a fabric goes by VLAN priority, the service level picks the queue.
        let class = TrafficClass::CONTROL;
        Self {
            peer,
            class,
            service_level: class.priority(),
            source_port: 0xc000,
            hop_limit: Self::HOP_LIMIT,
        }
    }
}

/// A packet to send.
#[derive(Debug, Clone, PartialEq)]
pub enum Transmit {
    /// Plain UDP in the control class: to the peer's daemon, or else to this port of its host.
    Udp {
        peer: IpAddr,
        port: Option<u16>,
        message: Box<Message>,
    },
    /// To a UD queue pair, padded to at least `len`.
    Datagram {
        route: Route,
        qpn: u32,
        len: Bytes,
        message: Box<Message>,
    },
    Cnp {
        route: Route,
        qpn: u32,
    },
}

/// A packet as it came in, not yet trusted.
#[derive(Debug)]
pub enum Arrival {
    Udp {
        port: u16,
        message: Message,
    },
    /// `at` is by the NIC's timestamp where it gives one.
    Datagram {
        qpn: u32,
        class: TrafficClass,
        at: Time,
        message: Message,
    },
    /// These two are for the local QP `qpn`.
    Cnp {
        qpn: u32,
    },
    MarkedData {
        qpn: u32,
        payload: Bytes,
        is_read_response: bool,
    },
    /// From a switch: a packet on this path has run out of hops there.
    Expiry {
        peer: IpAddr,
        source_port: u16,
    },
    Malformed,
}

impl<T: Copy> Host<T> {
    /// `None` closes it. A changed one must meet its peers again.
    pub fn set_address(&mut self, id: AddressId, address: Option<LocalAddress>) {
        self.addresses.resize_with(self.addresses.len().max(id + 1), || None);
        if self.address(id) != address {
            self.addresses[id] = address.map(|address| (address, Peers::default()));
        }
    }

    pub(super) fn address(&self, id: AddressId) -> Option<LocalAddress> {
        Some(self.addresses.get(id)?.as_ref()?.0)
    }

    /// Acts on a packet, or counts why it was dropped.
    pub fn receive(&mut self, at: AddressId, from: IpAddr, arrival: Arrival, now: Time) {
        let Some(local) = self.address(at) else { return };
        let outcome = match arrival {
            Arrival::Udp { port, message } => self.on_udp((at, local), (from, port), message, now),
            // Making an address handle for a host that never spoke would block until ARP gives up.
            Arrival::Datagram { .. } if !self.has_spoken(at, from) => {
                self.greet(at, from, now);
                Err(Dropped::Stranger)
            }
            Arrival::Datagram { qpn, class, at: arrived_at, message } => match message {
                Message::Probe(probe @ Probe { leg: Leg::Return, .. }) => {
                    let probe = Probe { marked: class.is_marked(), ..probe };
                    self.on_reply((at, local), from, probe, arrived_at, now)
                }
                Message::Probe(probe) => {
                    let probe = Probe { marked: class.is_marked(), ..probe };
                    Ok(self.on_probe((at, local), (from, qpn), probe, now - arrived_at))
                }
                Message::Reply(reply) => {
                    self.on_reply((at, local), from, reply, arrived_at - reply.turnaround, now)
                }
                Message::PathProbe(probe) => Ok(self.on_path_probe(at, (from, qpn), probe)),
                Message::PathAnswer(answer) => Ok(self.on_path_answer(at, from, answer, now)),
                // `rocecc doctor --peer` asks what became of its packet on the way here.
                Message::Check(check) => {
                    let answer = Message::Checked(Check { class, mtu: local.mtu, ..check });
                    self.send_datagram(
                        at,
                        Kind::Reply,
                        (Route::control(from), qpn),
                        Bytes::ZERO,
                        answer,
                    );
                    Ok(Kind::Probe)
                }
                _ => Err(Dropped::Malformed),
            },
            Arrival::Cnp { qpn } => self.flow_at(local, from, qpn).map(|id| {
                self.signal(id, Feedback::Cnp, now);
                Kind::Cnp
            }),
            Arrival::MarkedData { qpn, payload, is_read_response } => {
                self.counters.marked_packets += 1;
                // Marks on traffic that nobody registered are no fault.
                if let Ok(id) = self.flow_at(local, from, qpn) {
                    self.on_mark(id, payload, is_read_response, now);
                }
                return;
            }
            Arrival::Expiry { peer, source_port } => {
                return self.on_expiry(from, (peer, source_port), now);
            }
            Arrival::Malformed => Err(Dropped::Malformed),
        };
        match outcome {
            Ok(kind) => self.counters.received[kind as usize] += 1,
            Err(reason) => self.counters.dropped[reason as usize] += 1,
        }
    }

    fn on_udp(
        &mut self,
        (at, local): (AddressId, LocalAddress),
        (from, port): (IpAddr, u16),
        message: Message,
        now: Time,
    ) -> Result<Kind, Dropped> {
        let is_from_daemon = local.is_daemon_port(port);
        match message {
            Message::Hello(hello) if is_from_daemon => Ok(self.on_hello(at, from, hello, now)),
            Message::Hello(hello) if hello.budget.is_none() => {
                Ok(self.on_hello_of_tool(at, (from, port), hello))
            }
            Message::Notice(notice) if port == CONTROL_PORT => {
                self.on_notice(local, from, notice, now)
            }
            _ if !is_from_daemon => Err(Dropped::Stranger),
            Message::Echo(echo) => {
                let id = self.flow_at(local, from, echo.flow.sender_qpn)?;
                self.on_echo(id, echo.marked, now).map(|()| Kind::Echo)
            }
            Message::Shares(shares) => self.on_shares(from, shares, now),
            Message::Pairing(pairing) => Ok(self.on_pairing(local, from, pairing)),
            Message::Trial(news) => self.on_trial_news(from, news, now),
            Message::Announcement(_) if !self.settings.peers.contains(&from) => {
                Err(Dropped::Stranger)
            }
            Message::Announcement(news) if self.controller.on_announcement(&news, now) => {
                Ok(Kind::Announcement)
            }
            _ => Err(Dropped::Malformed),
        }
    }

    fn on_notice(
        &mut self,
        local: LocalAddress,
        from: IpAddr,
        notice: Notice,
        now: Time,
    ) -> Result<Kind, Dropped> {
        if !self.settings.switches.contains(&from) {
            return Err(Dropped::Stranger);
        }
        let Notice { receiver, receiver_qpn, flows, port_rate } = notice;
        // The switch is trusted, so a flow that is not found has ended, or is not paced.
        let id = self.flows.by_peer_qpn(local.ip, receiver, receiver_qpn).ok_or(Dropped::Late)?;
        self.flows[id].notices += 1;
        self.signal(id, Feedback::Notice { flows, port_rate }, now);
        Ok(Kind::Notice)
    }

    /// The flow of the local QP `qpn`, provided that `peer` is its other end.
    pub(super) fn flow_at(
        &self,
        local: LocalAddress,
        peer: IpAddr,
        qpn: u32,
    ) -> Result<FlowId, Dropped> {
        self.flows.by_own_qpn(local.ip, peer, qpn).ok_or(Dropped::Stranger)
    }

    /// Tells the flow's algorithm of congestion.
    pub(super) fn signal(&mut self, id: FlowId, feedback: Feedback<'_>, now: Time) {
        self.flows[id].congestion_signals += 1;
        self.controller.on_feedback(id, feedback, now);
    }

    /// Tells the configured peers about a job, so that jobs can take turns on a link.
    pub(super) fn announce(&mut self, news: &[u8]) {
        for &peer in self.settings.peers.clone().iter() {
            let is_fit = |at: &AddressId| {
                self.address(*at)
                    .is_some_and(|it| it.ip != peer && it.ip.is_ipv4() == peer.is_ipv4())
            };
            let is_own = self.addresses.iter().flatten().any(|(local, _)| local.ip == peer);
            let at = (0..self.addresses.len()).find(is_fit).filter(|_| !is_own);
            self.send_udp(at, Kind::Announcement, peer, Message::Announcement(news.into()));
        }
    }

    pub(super) fn send_udp(
        &mut self,
        at: Option<AddressId>,
        kind: Kind,
        peer: IpAddr,
        message: Message,
    ) {
        self.send(at, kind, Transmit::Udp { peer, port: None, message: message.into() });
    }

    pub(super) fn send_datagram(
        &mut self,
        at: AddressId,
        kind: Kind,
        (route, qpn): (Route, u32),
        len: Bytes,
        message: Message,
    ) {
        self.send(Some(at), kind, Transmit::Datagram { route, qpn, len, message: message.into() });
    }

    /// Nothing is sent from an address that is closed.
    pub(super) fn send(&mut self, at: Option<AddressId>, kind: Kind, transmit: Transmit) {
        if let Some(at) = at.filter(|&at| self.address(at).is_some()) {
            self.counters.sent[kind as usize] += 1;
            self.outputs.push_back(Output::Transmit(at, transmit));
        }
    }
}
