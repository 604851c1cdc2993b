//! UD probes between daemons. They measure the base RTT, sample CE marks where the NIC hides
//! them, subscribe a flow to CNPs or echoes, and carry what switches stamp.

use std::net::IpAddr;
use std::time::Duration;

use rocecc_core::cc::Signal;
use rocecc_core::control::{self, FlowId, Reply};
use rocecc_core::units::{Span, Time};
use rocecc_core::wire::{FlowKey, Leg, Message, Probe, Telemetry, Trailer};

use super::Sources;
use crate::engine::stats::{Dropped, Kind};
use crate::net::Path;

/// A reply that took longer describes queues that are long gone. It is on the wall clock, and
/// a slowed fabric gets at least [`LATEST_IN_FABRIC_TIME`].
const LATEST: Duration = Duration::from_secs(1);
const LATEST_IN_FABRIC_TIME: Span = Span::millis(10);

#[derive(Debug, Default)]
pub(super) struct Probes {
    /// When the newest probe that was answered had left.
    newest_answered: Time,
}

impl Sources<'_> {
    /// Probes on behalf of a flow, unless another user claimed its QP first.
    pub fn send_probe(&mut self, id: FlowId, mut probe: control::Probe) {
        // With no subscription, the flow samples marks with its probes.
        if self.flows[id].is_born_marked() && matches!(probe.wants, Signal::Cnp | Signal::Echo) {
            probe.wants = Signal::Rtt;
        }
        let (own, peer) = self.flows[id].ends();
        if !probe.baseline
            && self.flows.by_own_qpn(own, peer, self.flows[id].registration.qpn) != Some(id)
        {
            return;
        }
        self.flows[id].sources.marks.subscribe_self(probe);
        let Some(qpn) = self.destination(peer, id, probe) else {
            return;
        };
        let flow = &self.flows[id];
        let qp = &flow.registration;
        let (path, padded_to) = match probe.baseline {
            true => (flow.control_path(), qp.mtu.get() as usize),
            false => (flow.data_path(), 0),
        };
        let message = Message::Probe(Probe {
            flow: FlowKey { sender_qpn: qp.qpn, receiver_qpn: qp.peer_qpn },
            wants: probe.wants,
            gap: probe.gap,
            sent_at: self.clock.now(),
            baseline: probe.baseline,
            marked: false,
            telemetry: flow.sources.telemetry.blank(probe.wants),
        });
        let leg = if flow.traits.reads && !probe.baseline { Leg::Outward } else { Leg::OneWay };
        let trailer = Trailer { leg, ..Trailer::default() };
        let sent = self.endpoint.send_datagram(path, qpn, (message, trailer), padded_to);
        self.count_sent(Kind::Probe, sent);
    }

    /// Sends a probe back, with its wish cleared if that was for marks that cannot be seen here.
    pub(super) fn on_probe(
        &mut self,
        (from, qpn): (IpAddr, u32),
        mut probe: Probe,
        leg: Leg,
        arrived_at: Time,
    ) -> Kind {
        let Probe { flow: key, wants, gap, baseline, .. } = probe;
        let flow = (self.flow_with(from, key.receiver_qpn).ok())
            .filter(|&id| self.flows[id].registration.peer_qpn == key.sender_qpn);
        match flow.filter(|_| self.endpoint.sees_packets().is_ok()) {
            Some(id) => {
                self.flows[id].sources.marks.subscribe_peer(control::Probe { wants, gap, baseline })
            }
            None if matches!(wants, Signal::Cnp | Signal::Echo) => probe.wants = Signal::Rtt,
            None => {}
        }

        let (mut path, mut trailer) = (Path::control(from), Trailer::default());
        let answer = match flow {
            Some(id) if leg == Leg::Outward => {
                (path, trailer.leg) = (self.flows[id].data_path(), Leg::Return);
                let telemetry = Telemetry::with_room(probe.telemetry.room.into());
                Message::Probe(Probe { marked: false, telemetry, ..probe })
            }
            _ => Message::Reply(probe),
        };
        if baseline {
            trailer.turnaround = self.clock.now() - arrived_at;
        }
        let sent = self.endpoint.send_datagram(path, qpn, (answer, trailer), 0);
        self.count_sent(Kind::Reply, sent);
        Kind::Probe
    }

    /// `at` is when it would have arrived, had the peer's daemon answered at once.
    pub(super) fn on_reply(
        &mut self,
        from: IpAddr,
        probe: Probe,
        at: Time,
    ) -> Result<Kind, Dropped> {
        let id = self.flow_with(from, probe.flow.sender_qpn)?;
        self.peers.answered(from);
        let (flow, round_trip) = (&mut self.flows[id], at - probe.sent_at);
        let overtaken = !probe.baseline && probe.sent_at <= flow.sources.probes.newest_answered;
        let latest = self.clock.to_fabric(LATEST).max(LATEST_IN_FABRIC_TIME);
        if overtaken
            || probe.sent_at < flow.registered_at
            || round_trip.is_zero()
            || round_trip > latest
        {
            return Err(Dropped::Late);
        }
        if let Some(label) = super::surveys::surveyed(&probe) {
            self.steering.on_reply(id, label, round_trip, self.clock.now());
            return Ok(Kind::Reply);
        }
        if !probe.baseline {
            flow.sources.probes.newest_answered = probe.sent_at;
            flow.sources.congestion_signals += u64::from(probe.marked);
            self.stats.marked_probes += u64::from(probe.marked);
        }
        let (served, feedback) = flow.sources.telemetry.read(probe.wants, &probe.telemetry);
        let Probe { baseline, marked, .. } = probe;
        let served = served.then_some(probe.wants);
        let reply = Reply { baseline, round_trip, served, marked, feedback };
        self.controller.on_reply(id, &reply, self.clock.now());
        Ok(Kind::Reply)
    }
}
