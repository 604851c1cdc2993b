//! The packets between daemons: probes and their replies, CNPs, echoes and announcements.

use super::daemon::Daemon;
use super::sizes::SIZES;
use super::{Effect, Userspace};
use crate::endpoint::{Notification, Wakeup};
use crate::network::{Alarm, CONTROL_PRIORITY, Hosts, Packet, QpId};
use rocecc_core::cc::{Feedback, Signal};
use rocecc_core::control::{self, Probe, Receiver, Reply};
use rocecc_core::units::{Bytes, Span, Time};
use rocecc_core::wire::CONTROL_PORT;
use rocecc_model::fabric::{Header, NodeId, PINT_BASE, Telemetry, Tuple, pint_load};
use std::rc::Rc;

/// From a flow's receiver to its sender, in the control class.
pub(super) fn homeward(data: &Header, size: u32) -> Header {
    let (tuple, qp) = (data.tuple.reversed(), data.qp);
    Header { tuple, qp, size, priority: CONTROL_PRIORITY, ..Header::default() }
}

/// The marks of a flow whose sender has asked to hear of them.
pub struct Subscription {
    receiver: Receiver,
    due: Wakeup,
    /// The marked payload that the sender has heard of.
    echoed: Bytes,
}

impl Userspace {
    /// A probe takes its flow's own path and class. One for the base RTT is a full packet in the
    /// control class.
    pub(super) fn send_probe(&mut self, hosts: &Hosts, qp: QpId, probe: Probe) {
        let data = hosts.qps[qp].header;
        let header = match probe.wants {
            _ if probe.baseline => {
                Header { size: data.size + hosts.rules.mtu, priority: CONTROL_PRIORITY, ..data }
            }
            Signal::Int => {
                let route = hosts.fabric.routes().path(&data.tuple);
                let switches = route.map_or(0, |route| route.ports.len() as u32 - 1);
                let size = SIZES.probe + switches * SIZES.record;
                Header { size, telemetry: Telemetry::Int, ..data }
            }
            Signal::Pint => Header { size: SIZES.probe, telemetry: Telemetry::Pint, ..data },
            _ => Header { size: SIZES.probe, ..data },
        };
        self.delay(hosts, Effect::Send(header, Packet::carrying(Notification::Probe(probe))));
    }

    pub(super) fn subscribe(&mut self, qp: QpId, probe: Probe) {
        let subscription = &mut self.flows[qp].subscription;
        if subscription.is_none() && matches!(probe.wants, Signal::Cnp | Signal::Echo) {
            let (receiver, due) = (Receiver::default(), Wakeup::UNSET);
            *subscription = Some(Box::new(Subscription { receiver, due, echoed: Bytes::ZERO }));
        }
        if let Some(subscription) = subscription {
            subscription.receiver.subscribe(probe);
        }
    }

    pub(super) fn notify_when_due(&mut self, hosts: &mut Hosts, qp: QpId) {
        if self.flows[qp].subscription.as_mut().is_some_and(|it| it.due.rang(hosts.now())) {
            self.notify_sender(hosts, qp, Receiver::on_timer);
        }
    }

    /// Sends what the receiving daemon decides to, and wakes it for what it holds back.
    pub(super) fn notify_sender(
        &mut self,
        hosts: &mut Hosts,
        qp: QpId,
        decide: impl FnOnce(&mut Receiver, Time) -> Option<control::Notification>,
    ) {
        let Some(Subscription { receiver, due, .. }) = self.flows[qp].subscription.as_deref_mut()
        else {
            return;
        };
        let news = decide(receiver, hosts.now());
        due.request(hosts, receiver.deadline(), Alarm::Receiver, qp);
        let (size, news) = match news {
            Some(control::Notification::Cnp) => (SIZES.cnp, Notification::Cnp),
            Some(control::Notification::Echo(marked)) => (SIZES.echo, Notification::Echo(marked)),
            None => return,
        };
        let header = homeward(&hosts.qps[qp].header, size);
        self.delay(hosts, Effect::Send(header, Packet::carrying(news)));
        self.await_effects(hosts);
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
        let Daemon { controller, steering, .. } = &mut self.daemons[host];
        if let Notification::Announcement(bytes) = &*news {
            controller.on_announcement(bytes, now);
            return self.drain_outputs(hosts, host);
        }
        let Some(qp) = hosts.find(header.qp) else {
            return;
        };
        let flow = &mut self.flows[qp];
        let Some(id) = flow.paced.map(|(_, id)| id as usize) else { return };
        match *news {
            Notification::Probe(probe) => {
                self.subscribe(qp, probe);
                *news = Notification::Reply(probe);
                let size = if probe.baseline { SIZES.probe } else { header.size };
                return self.delay(hosts, Effect::Send(homeward(header, size), packet));
            }
            Notification::Reply(probe) => {
                // A baseline's reply says how long the peer's daemon took over it.
                let turnaround = if probe.baseline { self.loop_delay } else { Span::ZERO };
                controller.on_reply(id, &reply(probe, &mut packet, hosts.now() - turnaround), now);
            }
            Notification::Survey(label) => return self.answer_survey(hosts, header, label, packet),
            Notification::SurveyReply(label) => {
                let round_trip = hosts.now() - self.loop_delay - packet.sent_at;
                steering.iter_mut().for_each(|it| it.on_reply(id, label, round_trip, now));
            }
            Notification::Cnp => controller.on_feedback(id, Feedback::Cnp, now),
            Notification::Echo(marked) => {
                if let Some(subscription) = &mut flow.subscription {
                    let more = marked - std::mem::replace(&mut subscription.echoed, marked);
                    controller.on_feedback(id, Feedback::Marked(more), now);
                }
            }
            Notification::Notice { flows, port_rate } => {
                controller.on_feedback(id, Feedback::Notice { flows, port_rate }, now);
            }
            Notification::Announcement(_) | Notification::Filler => {}
        }
        self.drain_outputs(hosts, host);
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
    Reply { baseline: probe.baseline, round_trip, served: Some(probe.wants), marked, feedback }
}
