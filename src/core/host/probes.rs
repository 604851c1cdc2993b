//! UD probes between daemons. They measure the base RTT, sample CE marks where the NIC hides
//! them, subscribe a flow to CNPs or echoes, and carry what switches stamp.

use std::net::IpAddr;
use std::time::Duration;

use super::{AddressId, Dropped, Host, Kind, LocalAddress, Route};
use crate::cc::{Feedback, Hop, Signal};
use crate::control::{self, FlowId, Reply};
use crate::units::{Bytes, Span, Time};
use crate::wire::{FlowKey, Leg, Message, PINT_BASE, Probe, Telemetry, pint_load};

/// A reply that took longer describes queues that are long gone. It is on the wall clock, and
/// a slowed fabric gets at least [`LATEST_IN_FABRIC_TIME`].
const LATEST: Duration = Duration::from_secs(1);
const LATEST_IN_FABRIC_TIME: Span = Span::millis(10);
/// The switches of a path across a three-level Clos: room enough until the path is known.
const USUAL_HOPS: usize = 5;

#[derive(Debug, Default)]
pub(super) struct ProbeState {
    /// When the newest probe that was answered had left.
    newest_answered: Time,
    /// The path's last INT records, from which the wrapped fields of the next ones are restored.
    hops: Vec<Hop>,
}

impl ProbeState {
    /// What a new probe carries: no more room than its path needs.
    fn blank(&self, wants: Signal) -> Telemetry {
        Telemetry::with_room(match (wants, self.hops.len()) {
            (Signal::Int, 0) => USUAL_HOPS,
            (Signal::Int, hops) => hops,
            _ => 0,
        })
    }

    /// Whether the switches did their part for the signal, and what they wrote.
    fn read(&mut self, wants: Signal, stamps: &Telemetry) -> (bool, Option<Feedback<'_>>) {
        match wants {
            Signal::Int if stamps.hops > 0 => {
                self.hops.resize(stamps.hops.into(), Hop::default());
                for (hop, record) in self.hops.iter_mut().zip(stamps.records()) {
                    *hop = record.after(*hop);
                }
                (true, Some(Feedback::Telemetry(&self.hops[..stamps.records().len()])))
            }
            Signal::Int => (false, None),
            Signal::Pint => {
                let load = stamps.pint.map(|code| pint_load(code.into(), PINT_BASE));
                (load.is_some(), load.map(Feedback::Utilisation))
            }
            Signal::Notice => (stamps.notifies, None),
            Signal::Rtt | Signal::Cnp | Signal::Echo => (true, None),
        }
    }
}

impl<T: Copy> Host<T> {
    /// Probes on behalf of a flow, unless another user claimed its QP first.
    pub(super) fn send_probe(&mut self, id: FlowId, mut probe: control::Probe, now: Time) {
        let (flow, qp) = (&self.flows[id], self.flows[id].registration);
        let (Some(at), (own, peer)) = (flow.address, flow.ends()) else { return };
        if !probe.baseline && self.flows.by_own_qpn(own, peer, qp.qpn) != Some(id) {
            return;
        }
        // With no subscription, the flow samples marks with its probes.
        if flow.is_born_marked() && matches!(probe.wants, Signal::Cnp | Signal::Echo) {
            probe.wants = Signal::Rtt;
        }
        if let Some(marks) = self.flows[id].marks_for(probe) {
            marks.read.subscribe(probe);
        }
        let Some(qpn) = self.destination(at, id, probe, now) else { return };
        let (flow, control::Probe { wants, gap, baseline }) = (&self.flows[id], probe);
        let (route, len) = match baseline {
            true => (flow.control_route(), qp.mtu),
            false => (flow.data_route(), Bytes::ZERO),
        };
        let message = Message::Probe(Probe {
            flow: FlowKey { sender_qpn: qp.qpn, receiver_qpn: qp.peer_qpn },
            wants,
            gap,
            sent_at: now,
            baseline,
            telemetry: flow.probes.blank(wants),
            leg: if flow.traits.reads && !baseline { Leg::Outward } else { Leg::OneWay },
            ..Probe::default()
        });
        self.send_datagram(at, Kind::Probe, (route, qpn), len, message);
    }

    /// Sends a probe back, with its wish cleared if that was for marks that cannot be seen here.
    pub(super) fn on_probe(
        &mut self,
        (at, local): (AddressId, LocalAddress),
        (from, qpn): (IpAddr, u32),
        mut probe: Probe,
        waited: Span,
    ) -> Kind {
        let Probe { flow: key, wants, gap, baseline, leg, .. } = probe;
        let flow = (self.flow_at(local, from, key.receiver_qpn).ok())
            .filter(|&id| self.flows[id].registration.peer_qpn == key.sender_qpn);
        let subscription = control::Probe { wants, gap, baseline };
        match flow
            .filter(|_| local.sees_packets)
            .and_then(|id| self.flows[id].marks_for(subscription))
        {
            Some(marks) => marks.written.subscribe(subscription),
            None if matches!(wants, Signal::Cnp | Signal::Echo) => probe.wants = Signal::Rtt,
            None => {}
        }
        (probe.leg, probe.turnaround) = (Leg::OneWay, if baseline { waited } else { Span::ZERO });
        let (route, answer) = match flow {
            Some(id) if leg == Leg::Outward => {
                let telemetry = Telemetry::with_room(probe.telemetry.room.into());
                let back = Probe { marked: false, telemetry, leg: Leg::Return, ..probe };
                (self.flows[id].data_route(), Message::Probe(back))
            }
            _ => (Route::control(from), Message::Reply(probe)),
        };
        self.send_datagram(at, Kind::Reply, (route, qpn), Bytes::ZERO, answer);
        Kind::Probe
    }

    /// `back_at` is when it would have arrived, had the peer's daemon answered at once.
    pub(super) fn on_reply(
        &mut self,
        (at, local): (AddressId, LocalAddress),
        from: IpAddr,
        probe: Probe,
        back_at: Time,
        now: Time,
    ) -> Result<Kind, Dropped> {
        let id = self.flow_at(local, from, probe.flow.sender_qpn)?;
        self.note_answer(at, from);
        let (flow, round_trip) = (&mut self.flows[id], back_at - probe.sent_at);
        let Probe { baseline, marked, wants, sent_at, .. } = probe;
        let is_overtaken = !baseline && sent_at <= flow.probes.newest_answered;
        let latest = self.settings.to_fabric(LATEST).max(LATEST_IN_FABRIC_TIME);
        if is_overtaken
            || sent_at < flow.registered_at
            || round_trip.is_zero()
            || round_trip > latest
        {
            return Err(Dropped::Late);
        }
        if !baseline {
            flow.probes.newest_answered = sent_at;
            flow.congestion_signals += u64::from(marked);
            self.counters.marked_probes += u64::from(marked);
        }
        let (is_served, feedback) = flow.probes.read(wants, &probe.telemetry);
        let reply =
            Reply { baseline, round_trip, served: is_served.then_some(wants), marked, feedback };
        self.controller.on_reply(id, &reply, now);
        Ok(Kind::Reply)
    }
}
