//! Connections as they open and close, and the time before a run, in which its jobs connect.

use super::packets::{address, arrival_of};
use super::{Flow, Userspace};
use crate::network::{Connection, Hosts, QpId};
use rocecc_core::control::FlowId;
use rocecc_core::host::{Arrival, HEARTBEAT_INTERVAL, Registration, Traits};
use rocecc_core::pacer::{self, Progress};
use rocecc_core::paths::Mode;
use rocecc_core::units::{Bytes, Span};
use rocecc_core::wire::{Message, TrafficClass, flow_label_for};
use rocecc_model::fabric::{NodeId, Tuple};
use rocecc_model::scenario::Program;
use std::net::IpAddr;

/// What the preloaded library allows for a program's loop.
const PRELOADED_WAKE_SLACK: Span = Span::micros(2);
/// Real jobs take seconds to connect. Daemons measure base RTTs and agree on classes meanwhile.
const SET_UP_HEARTBEATS: u32 = 30;

/// As NCCL sizes a send queue, and the communicator divides it among the connections to a peer.
pub fn send_queue_slots(hosts: &Hosts, connection: &Connection) -> u16 {
    match hosts.model.program {
        Program::Unmodified => 512,
        _ => (512 / connection.paths as u16).max(64),
    }
}

fn gid(node: NodeId) -> [u8; 16] {
    let IpAddr::V4(address) = address(node) else {
        unreachable!("simulated hosts have IPv4 addresses")
    };
    address.to_ipv6_mapped().octets()
}

impl Userspace {
    /// Both ends register, the receiver first.
    pub(super) fn register(&mut self, hosts: &mut Hosts, qp: QpId, connection: &Connection) {
        let Tuple { src, dst, .. } = connection.tuple;
        let sender = &self.daemons[src as usize];
        let limits =
            sender.host.process(sender.processes[&connection.job]).limits(sender.host.settings());
        let class = limits.class.unwrap_or(connection.priority << 5 | TrafficClass::DATA.0 & 0x1f);
        hosts.qps[qp].header.priority = TrafficClass(class).priority();

        let is_preloaded = hosts.model.program == Program::Unmodified;
        let wake_slack = if is_preloaded { PRELOADED_WAKE_SLACK } else { Span::ZERO };
        let (mtu, qpn) = (Bytes::new(hosts.rules.mtu.into()), hosts.qps[qp].header.qp);
        let config = pacer::Config { mtu, slots: self.flows[qp].slots.into(), wake_slack };
        let key = self.libraries[src as usize].scheduler.add(qp, config);

        let flow_label = flow_label_for(connection.tuple.src_port);
        let mut register = |(own, peer): (NodeId, NodeId)| {
            let (daemon, gid, peer_gid) = (&mut self.daemons[own as usize], gid(own), gid(peer));
            let qp = Registration {
                port: 1,
                gid,
                peer_gid,
                qpn,
                peer_qpn: qpn,
                mtu,
                traffic_class: class,
                flow_label,
            };
            let (owner, now) =
                ((daemon.processes[&connection.job], qpn), daemon.clock.read(hosts.now()));
            let id = daemon.host.register(owner, (qp, Traits::default()), Some(0), false, now);
            id.expect("a simulated host has no limit on flows") as u32
        };
        self.flows[qp].at_receiver = register((dst, src));
        let id = register((src, dst));
        let only_writes = connection.job >= self.send_sizes.len();
        self.flows[qp].may_have_lanes =
            is_preloaded && only_writes && !self.has_begun && limits.paths.mode == Mode::Move;
        self.flows[qp].paced = Some((key, id));
        self.hand_over(hosts, qp, limits.starting_grant);
        self.drain_outputs(hosts, dst as usize);
        self.drain_outputs(hosts, src as usize);
    }

    pub(super) fn deregister(&mut self, hosts: &mut Hosts, qp: QpId) {
        let Some((key, id)) = self.flows[qp].paced.take() else {
            return;
        };
        let Tuple { src, dst, .. } = hosts.qps[qp].header.tuple;
        let library = &mut self.libraries[src as usize];
        library.scheduler.remove(key);
        library.grants.retain(|&(to, ..)| to != qp);
        for (host, id) in [(src, id), (dst, self.flows[qp].at_receiver)] {
            self.daemons[host as usize].host.deregister(id as FlowId);
            self.drain_outputs(hosts, host as usize);
        }
    }

    /// Lets the daemons talk before time zero, across a fabric that has no other traffic. Only their
    /// own clocks advance. Under rules, the jobs count as having had work, as if long running.
    pub(super) fn set_up(&mut self, hosts: &mut Hosts) {
        let settings = self.daemons[0].host.settings();
        let (step, has_rules) =
            (settings.to_fabric(HEARTBEAT_INTERVAL), !settings.rules.0.is_empty());
        for beat in 1..=SET_UP_HEARTBEATS {
            if has_rules {
                self.report_backlog(hosts, Bytes::new((beat < SET_UP_HEARTBEATS).into()));
            }
            for host in 0..self.daemons.len() {
                let until = self.daemons[host].clock.origin + step;
                while let daemon = &mut self.daemons[host]
                    && daemon.clock.origin < until
                {
                    daemon.clock.origin = daemon.host.deadline().clamp(daemon.clock.origin, until);
                    self.run_timers(hosts, host);
                    self.deliver_early_packets(hosts);
                }
            }
        }
    }

    fn report_backlog(&mut self, hosts: &mut Hosts, backlog: Bytes) {
        for (Flow { paced, job, .. }, qp) in self.flows.iter().zip(&hosts.qps) {
            if let Some((_, id)) = paced.filter(|_| self.starts_at_once[*job as usize]) {
                let daemon = &mut self.daemons[qp.header.tuple.src as usize];
                daemon.host.on_report(
                    id as FlowId,
                    &Progress { backlog, ..Progress::default() },
                    daemon.clock.origin,
                );
                daemon.host.settle(daemon.clock.origin);
            }
        }
    }

    fn deliver_early_packets(&mut self, hosts: &mut Hosts) {
        while let Some((header, transmit)) = self.early_packets.pop_front() {
            let Tuple { src, dst, .. } = header.tuple;
            let daemon = &mut self.daemons[dst as usize];
            let Some(mut arrival) = arrival_of(transmit, None, daemon.clock.origin) else {
                continue;
            };
            if let Arrival::Datagram { at, message: Message::Reply(reply), .. } = &mut arrival {
                let route =
                    hosts.fabric.routes().path(&header.tuple).expect("the ends are connected");
                let probe =
                    if reply.baseline { header.size + hosts.rules.mtu } else { header.size };
                *at = reply.sent_at
                    + route.round_trip(Bytes::new(probe.into()), Bytes::new(header.size.into()));
                daemon.clock.origin = daemon.clock.origin.max(*at);
            }
            daemon.host.receive(0, address(src), arrival, daemon.clock.origin);
            self.drain_outputs(hosts, dst as usize);
        }
    }
}
