//! The packets between daemons: probes and their replies, CNPs, echoes and announcements.

use super::sizes::SIZES;
use super::{Effect, Userspace};
use crate::endpoint::Notification;
use crate::network::{Alarm, CONTROL_PRIORITY, Hosts, Packet, QpId};
use rocecc::cc::{Feedback, Signal};
use rocecc::control::{self, Probe, Reply};
use rocecc::fabric::{Header, NodeId, PINT_BASE, Telemetry, Tuple, pint_load};
use rocecc::units::{Bytes, Time};
use rocecc::wire::CONTROL_PORT;
use std::rc::Rc;

/// From a flow's receiver to its sender, in the control class.
fn homeward(data: &Header, size: u32) -> Header {
    let (tuple, qp) = (data.tuple.reversed(), data.qp);
    Header { tuple, qp, size, priority: CONTROL_PRIORITY, ..Header::default() }
}

impl Userspace {
    /// A probe takes its flow's own path and class.
    pub(super) fn send_probe(&mut self, hosts: &Hosts, qp: QpId, probe: Probe) {
        let (telemetry, room) = match probe.wants {
            Signal::Int => (Telemetry::Int, self.flows[qp].switches * SIZES.record),
            Signal::Pint => (Telemetry::Pint, 0),
            _ => (Telemetry::None, 0),
        };
        let header = Header { size: SIZES.probe + room, telemetry, ..hosts.qps[qp].header };
        self.delay(hosts, Effect::Send(header, Packet::carrying(Notification::Probe(probe))));
    }

    /// Sends what the receiving daemon has decided to, and wakes it for what it holds back.
    pub(super) fn notify_sender(
        &mut self,
        hosts: &mut Hosts,
        qp: QpId,
        news: Option<control::Notification>,
    ) {
        let flow = &mut self.flows[qp];
        flow.receiving.request(hosts, flow.receiver.deadline(), Alarm::Receiver, qp);
        let (size, news) = match news {
            Some(control::Notification::Cnp) => (SIZES.cnp, Notification::Cnp),
            Some(control::Notification::Echo(marked)) => (SIZES.echo, Notification::Echo(marked)),
            None => return,
        };
        let header = homeward(&hosts.qps[qp].header, size);
        self.delay(hosts, Effect::Send(header, Packet::carrying(news)));
    }

    /// Every other host that runs a job hears it.
    pub(super) fn announce(&mut self, hosts: &Hosts, src: NodeId, bytes: Rc<[u8]>) {
        for dst in (0..self.daemons.len() as NodeId).filter(|&dst| dst != src) {
            if !self.daemons[dst as usize].jobs.is_empty() {
                let tuple = Tuple { src, dst, src_port: CONTROL_PORT, dst_port: CONTROL_PORT };
                let size = SIZES.announcement + bytes.len() as u32;
                let header =
                    Header { tuple, size, priority: CONTROL_PRIORITY, ..Header::default() };
                let packet = Packet::carrying(Notification::Announcement(bytes.clone()));
                self.delay(hosts, Effect::Send(header, packet));
            }
        }
    }

    pub(super) fn receive(&mut self, hosts: &mut Hosts, header: &Header, mut packet: Packet) {
        let Some(news) = packet.notification() else {
            return;
        };
        let host = header.tuple.dst as usize;
        let now = self.daemons[host].clock.read(hosts.now());
        let controller = &mut self.daemons[host].controller;
        if let Notification::Announcement(bytes) = &*news {
            controller.on_announcement(bytes, now);
            return self.obey(hosts, host);
        }
        let Some(qp) = hosts.find(header.qp) else {
            return;
        };
        let flow = &mut self.flows[qp];
        let Some(id) = flow.id else { return };
        match *news {
            Notification::Probe(probe) => {
                flow.receiver.subscribe(probe);
                *news = Notification::Reply(probe);
                return self.delay(hosts, Effect::Send(homeward(header, header.size), packet));
            }
            Notification::Reply(probe) => {
                controller.on_reply(id, &reply(probe, &mut packet, hosts.now()), now);
            }
            Notification::Cnp => controller.on_feedback(id, Feedback::Cnp, now),
            Notification::Echo(marked) => {
                let more: Bytes = marked - std::mem::replace(&mut flow.echoed, marked);
                controller.on_feedback(id, Feedback::Marked(more), now);
            }
            Notification::Notice { flows, port_rate } => {
                controller.on_feedback(id, Feedback::Notice { flows, port_rate }, now);
            }
            Notification::Announcement(_) => {}
        }
        self.obey(hosts, host);
    }
}

/// Simulated switches and receivers serve every signal that is asked of them.
fn reply(probe: Probe, packet: &mut Packet, now: Time) -> Reply<'_> {
    let (round_trip, marked) = (now - packet.sent_at, packet.marked);
    let feedback = match probe.wants {
        Signal::Int => Some(Feedback::Telemetry(packet.hops())),
        Signal::Pint => Some(Feedback::Utilisation(pint_load(packet.digest, PINT_BASE))),
        _ => None,
    };
    Reply { baseline: false, round_trip, served: Some(probe.wants), marked, feedback }
}
