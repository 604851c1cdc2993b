//! UD probes between daemons. They measure the base RTT, sample CE marks where the NIC hides
//! them, subscribe a flow to CNPs or echoes, and carry what switches stamp.

use std::net::IpAddr;
use std::time::Duration;

use rocecc::cc::Signal;
use rocecc::control::{self, FlowId, Reply};
use rocecc::units::{Span, Time};
use rocecc::wire::{FlowKey, Message, Probe};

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
    pub fn send_probe(&mut self, id: FlowId, probe: control::Probe) {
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
        let sent = self.endpoint.send_datagram(path, qpn, &message, padded_to);
        self.count_sent(Kind::Probe, sent);
    }

    /// Sends a probe back, with its wish cleared if that was for marks that cannot be seen here.
    pub(super) fn on_probe(&mut self, from: IpAddr, qpn: u32, marked: bool, probe: Probe) -> Kind {
        let flow = self.flow_with(from, probe.flow.receiver_qpn).ok().filter(|&id| {
            self.flows[id].registration.peer_qpn == probe.flow.sender_qpn
                && self.endpoint.sees_packets().is_ok()
        });
        let Probe { mut wants, gap, baseline, .. } = probe;
        match flow {
            Some(id) => {
                self.flows[id].sources.marks.subscribe_peer(control::Probe { wants, gap, baseline })
            }
            None if matches!(wants, Signal::Cnp | Signal::Echo) => wants = Signal::Rtt,
            None => {}
        }

        let reply = Message::Reply(Probe { wants, marked, ..probe });
        let sent = self.endpoint.send_datagram(Path::control(from), qpn, &reply, 0);
        self.count_sent(Kind::Reply, sent);
        Kind::Probe
    }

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
