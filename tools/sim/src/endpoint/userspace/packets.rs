//! What the daemons send, as packets of the simulated fabric.

use super::daemon::{DAEMON_QPN, SWITCHES};
use super::{Effect, Userspace};
use crate::endpoint::Notification;
use crate::network::{CONTROL_PRIORITY, Hosts, Packet};
use rocecc_core::cc::Signal;
use rocecc_core::host::{Arrival, Route, Transmit};
use rocecc_core::units::{Bytes, Time};
use rocecc_core::wire::{CONTROL_PORT, Message, Notice, PRIVILEGED_PORTS, ROCE_PORT, TrafficClass};
use rocecc_model::fabric::{Expiry, FRAMING, Header, Kind, NodeId, Telemetry, Tuple, hpcc_address};
use std::net::{IpAddr, Ipv4Addr};

/// Ethernet, IPv4 and UDP; then a BTH, a DETH and the ICRC; and a whole CNP after its UDP header.
const UDP_OVERHEAD: u32 = FRAMING + 14 + 20 + 8;
const DATAGRAM_OVERHEAD: u32 = UDP_OVERHEAD + 12 + 8 + 4;
const CNP_SIZE: u32 = UDP_OVERHEAD + 32;

pub fn address(node: NodeId) -> IpAddr {
    Ipv4Addr::from(hpcc_address(node)).into()
}

fn node_at(address: IpAddr) -> NodeId {
    let IpAddr::V4(address) = address else { unreachable!("simulated hosts have IPv4 addresses") };
    (address.to_bits() - hpcc_address(0)) >> 8
}

fn along(src: NodeId, route: Route, size: u32) -> Header {
    let tuple =
        Tuple { src, dst: node_at(route.peer), src_port: route.source_port, dst_port: ROCE_PORT };
    Header {
        tuple,
        size,
        priority: route.class.priority(),
        kind: Kind::Control,
        ..Header::default()
    }
}

pub fn header_of(src: NodeId, transmit: &Transmit) -> Header {
    let len = |message: &Message| message.to_bytes().len() as u32;
    let mut header = match transmit {
        Transmit::Udp { peer, message, .. } => {
            along(src, Route::control(*peer), UDP_OVERHEAD + len(message))
        }
        Transmit::Cnp { route, .. } => along(src, *route, CNP_SIZE),
        Transmit::Datagram { route, len: padded, message, .. } => {
            along(src, *route, DATAGRAM_OVERHEAD + len(message).max(padded.get() as u32))
        }
    };
    if let Transmit::Datagram { message, .. } = transmit
        && let Message::Probe(probe) = &**message
    {
        (header.qp, header.ecn_capable) =
            (probe.flow.sender_qpn, header.priority != CONTROL_PRIORITY);
        header.telemetry = match probe.wants {
            Signal::Int => Telemetry::Int,
            Signal::Pint => Telemetry::Pint,
            _ => Telemetry::None,
        };
    }
    header
}

/// What the receiving daemon sees, if anything. `packet` has what the switches wrote, if it crossed them.
pub fn arrival_of(
    transmit: Transmit,
    mut packet: Option<&mut Packet>,
    at: Time,
) -> Option<Arrival> {
    match transmit {
        Transmit::Udp { message, .. } => {
            Some(Arrival::Udp { port: PRIVILEGED_PORTS.start, message: *message })
        }
        Transmit::Cnp { qpn, .. } => Some(Arrival::Cnp { qpn }),
        Transmit::Datagram { route, qpn: DAEMON_QPN, mut message, .. } => {
            if let (Message::Probe(probe), Some(packet)) = (&mut *message, &mut packet) {
                packet.hops().iter().for_each(|&hop| probe.telemetry.push(hop));
                probe.telemetry.pint =
                    (probe.wants == Signal::Pint).then_some(packet.digest.min(255) as u8);
                probe.telemetry.notifies = probe.wants == Signal::Notice;
            }
            let class = TrafficClass(
                route.class.0 | if packet.is_some_and(|it| it.marked) { 0b11 } else { 0 },
            );
            Some(Arrival::Datagram { qpn: DAEMON_QPN, class, at, message: *message })
        }
        Transmit::Datagram { .. } => None,
    }
}

impl Userspace {
    pub(super) fn send(&mut self, hosts: &mut Hosts, src: NodeId, mut transmit: Transmit) {
        let header = header_of(src, &transmit);
        if !self.has_begun {
            return self.early_packets.push_back((header, transmit));
        }
        if let Transmit::Datagram { route: Route { peer, source_port, hop_limit, .. }, .. } =
            transmit
            && let (now, true) = (hosts.now(), hop_limit < Route::HOP_LIMIT)
            && let Some(expiry) = hosts.fabric.expire(&header.tuple, hop_limit, &mut self.icmp, now)
        {
            if let Expiry::Answered(switch) = expiry {
                self.deliver(hosts, (switch, src), Some(Arrival::Expiry { peer, source_port }));
            }
            return;
        }
        // A daemon reads its clock as it sends, which is one loop delay from now.
        if let Transmit::Datagram { message, .. } = &mut transmit {
            match &mut **message {
                Message::Probe(it) if it.baseline => it.sent_at += self.loop_delay,
                Message::Reply(it) if it.baseline => it.turnaround += self.loop_delay,
                _ => {}
            }
        }
        let packet = Packet::carrying(Notification::Daemon(transmit.into()));
        self.delay(hosts, Effect::Send(header, packet));
    }

    /// A daemon dates a packet by its arrival, and answers it one loop delay later.
    pub(super) fn receive(&mut self, hosts: &mut Hosts, header: &Header, mut packet: Packet) {
        let Tuple { src, dst, .. } = header.tuple;
        let now = self.daemons[dst as usize].clock.read(hosts.now());
        let (from, arrival) = match packet.extras.as_mut().and_then(|it| it.notification.take()) {
            Some(Notification::Daemon(transmit)) => {
                (src, arrival_of(*transmit, Some(&mut packet), now))
            }
            Some(Notification::Notice { flows, port_rate }) => {
                let Some(qp) = hosts.find(header.qp) else { return };
                let receiver = address(hosts.qps[qp].header.tuple.dst);
                let notice = Notice { receiver, receiver_qpn: header.qp, flows, port_rate };
                (
                    SWITCHES,
                    Some(Arrival::Udp { port: CONTROL_PORT, message: Message::Notice(notice) }),
                )
            }
            None => return,
        };
        self.deliver(hosts, (from, dst), arrival);
    }

    pub(super) fn receive_mark(&mut self, hosts: &mut Hosts, data: Header, payload: Bytes) {
        if self.daemons[data.tuple.dst as usize].host.settings().control.sees_packets {
            let arrival = Arrival::MarkedData { qpn: data.qp, payload, is_read_response: false };
            self.deliver(hosts, (data.tuple.src, data.tuple.dst), Some(arrival));
        }
    }

    fn deliver(
        &mut self,
        hosts: &mut Hosts,
        (from, to): (NodeId, NodeId),
        arrival: Option<Arrival>,
    ) {
        if let Some(arrival) = arrival {
            let daemon = &mut self.daemons[to as usize];
            daemon.host.receive(0, address(from), arrival, daemon.clock.read(hosts.now()));
            self.drain_outputs(hosts, to as usize);
        }
    }
}
