//! A host's own record of each flow, under the controller's number for it.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::ops::{Index, IndexMut};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::marks::Marks;
use super::probes::ProbeState;
use super::shares::FlowShare;
use super::survey::FlowSurvey;
use super::{AddressId, ProcessId, Registration, Route, Traits};
use crate::control::FlowId;
use crate::pacer::Progress;
use crate::units::{Bytes, Span, Time};
use crate::wire::{TrafficClass, flow_source_port};

#[derive(Debug)]
pub struct Flow {
    pub registration: Registration,
    pub traits: Traits,
    pub process: ProcessId,
    /// `None` if no message can be exchanged on its behalf.
    pub address: Option<AddressId>,
    pub moves: u64,
    /// CNPs, echoes, marked probes and notices that came for the flow.
    pub congestion_signals: u64,
    /// Those of them that were notices.
    pub notices: u64,
    pub marks_received: u64,
    uid: u32,
    pub(super) registered_at: Time,
    pub(super) probes: ProbeState,
    /// Few flows ever subscribe to marks.
    pub(super) marks: Option<Box<Marks>>,
    pub(super) share: FlowShare,
    pub(super) survey: FlowSurvey,
}

/// The little that every report and grant touches, kept apart so that it stays in the cache.
#[derive(Clone, Copy, Debug)]
#[repr(align(64))]
pub struct Totals<T> {
    pub name: T,
    /// The flow ran under an earlier daemon, and has not reported to this one yet.
    is_resumed: bool,
    pub sent: Bytes,
    pub acked: Bytes,
    pub throttled: Span,
    late_samples: u64,
    pub reported_at: Time,
}

impl<T: Copy> Totals<T> {
    pub(super) fn new(name: T, is_resumed: bool) -> Self {
        let (sent, acked, throttled) = Default::default();
        Self { name, is_resumed, sent, acked, throttled, late_samples: 0, reported_at: Time::ZERO }
    }

    /// Takes a report, and returns what it added. Counts never fall, whatever a client says.
    #[inline]
    pub(super) fn advance(&mut self, report: &Progress, now: Time) -> Progress {
        let before = *self;
        self.sent = self.sent.max(report.sent);
        self.acked = self.acked.max(report.acked);
        self.throttled = self.throttled.max(report.throttled);
        self.late_samples = self.late_samples.max(report.late_samples);
        self.reported_at = now;
        if std::mem::take(&mut self.is_resumed) {
            return Progress::default();
        }
        Progress {
            sent: self.sent - before.sent,
            acked: self.acked - before.acked,
            throttled: self.throttled - before.throttled,
            late_samples: self.late_samples - before.late_samples,
            ..Progress::default()
        }
    }
}

impl Flow {
    pub(super) fn new(
        (registration, traits): (Registration, Traits),
        (process, uid): (ProcessId, u32),
        address: Option<AddressId>,
        now: Time,
    ) -> Self {
        Self {
            registration,
            traits,
            process,
            address,
            moves: 0,
            congestion_signals: 0,
            notices: 0,
            marks_received: 0,
            uid,
            registered_at: now,
            probes: ProbeState::default(),
            marks: None,
            share: FlowShare::default(),
            survey: FlowSurvey::default(),
        }
    }

    /// This host's address, and the peer's.
    pub fn ends(&self) -> (IpAddr, IpAddr) {
        (self.registration.address(), self.registration.peer_address())
    }

    /// See [`Condition::Stalled`](crate::control::Condition::Stalled).
    pub fn is_stalled(&self) -> bool {
        self.survey.is_stalled
    }

    /// Its class has the bits of a CE mark, so marks on its packets say nothing of the fabric.
    pub fn is_born_marked(&self) -> bool {
        TrafficClass(self.registration.traffic_class).is_marked()
    }

    /// The way and the queue of the flow's own packets.
    pub fn data_route(&self) -> Route {
        let Registration { flow_label, qpn, peer_qpn, traffic_class, .. } = self.registration;
        Route {
            peer: self.ends().1,
            // A client must not have the daemon send packets that are marked already.
            class: TrafficClass(traffic_class).without_mark(),
            service_level: self.traits.service_level,
            source_port: flow_source_port(flow_label, qpn, peer_qpn),
            hop_limit: Route::HOP_LIMIT,
        }
    }

    /// The same way, ahead of its queues.
    pub(super) fn control_route(&self) -> Route {
        Route { source_port: self.data_route().source_port, ..Route::control(self.ends().1) }
    }

    fn keys(&self) -> [Key; 2] {
        let (own, peer) = self.ends();
        [
            Key::Own(own, peer, self.registration.qpn),
            Key::Peer(own, peer, self.registration.peer_qpn),
        ]
    }
}

/// Two addresses, and the number of the QP at one of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Key {
    Own(IpAddr, IpAddr, u32),
    Peer(IpAddr, IpAddr, u32),
}

pub(super) struct Flows<T> {
    flows: Vec<Option<Flow>>,
    pub totals: Vec<Totals<T>>,
    /// Who claims each QP. Feedback goes to the first, so a later user cannot take it away.
    claims: HashMap<Key, SmallVec<[FlowId; 2]>>,
    by_user: HashMap<u32, usize>,
    /// The flows that have an address.
    by_peer: BTreeSet<(IpAddr, FlowId)>,
}

/// More claims than this on one QP number are not a QP that was closed and opened again.
const MAX_CLAIMS: usize = 4;

impl<T> Default for Flows<T> {
    fn default() -> Self {
        let (flows, totals, claims, by_user, by_peer) = Default::default();
        Self { flows, totals, claims, by_user, by_peer }
    }
}

impl<T: Copy> Flows<T> {
    pub fn insert(&mut self, id: FlowId, flow: Flow, totals: Totals<T>) {
        for key in flow.keys() {
            let claims = self.claims.entry(key).or_default();
            // The same user's newer claim means that the kernel has used the number again.
            let own =
                |&first: &FlowId| self.flows[first].as_ref().is_some_and(|f| f.uid == flow.uid);
            claims.insert(if claims.first().is_some_and(own) { 0 } else { claims.len() }, id);
            claims.truncate(MAX_CLAIMS);
        }
        *self.by_user.entry(flow.uid).or_default() += 1;
        self.by_peer.extend(flow.address.map(|_| (flow.ends().1, id)));
        if id >= self.flows.len() {
            self.flows.resize_with(id + 1, || None);
            self.totals.resize(id + 1, totals);
        }
        (self.flows[id], self.totals[id]) = (Some(flow), totals);
    }

    pub fn remove(&mut self, id: FlowId) {
        let Some(flow) = self.flows.get_mut(id).and_then(Option::take) else {
            return;
        };
        for key in flow.keys() {
            if let Entry::Occupied(mut claims) = self.claims.entry(key) {
                claims.get_mut().retain(|claim| *claim != id);
                if claims.get().is_empty() {
                    claims.remove();
                }
            }
        }
        self.by_peer.remove(&(flow.ends().1, id));
        match self.by_user.get_mut(&flow.uid) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.by_user.remove(&flow.uid)),
        }
    }

    pub fn ids(&self) -> Vec<FlowId> {
        (0..self.flows.len()).filter(|&id| self.flows[id].is_some()).collect()
    }

    pub fn get(&self, id: FlowId) -> Option<&Flow> {
        self.flows.get(id)?.as_ref()
    }

    /// The local address by which `peer` knows this device.
    pub fn address_toward(&self, peer: IpAddr) -> Option<AddressId> {
        self[self.toward(peer).next()?].address
    }

    pub fn toward(&self, peer: IpAddr) -> impl Iterator<Item = FlowId> {
        self.by_peer.range((peer, 0)..=(peer, FlowId::MAX)).map(|&(_, id)| id)
    }

    /// Those with which packets can be exchanged.
    pub fn peers(&self) -> Vec<IpAddr> {
        let mut peers: Vec<_> = self.by_peer.iter().map(|&(peer, _)| peer).collect();
        peers.dedup();
        peers
    }

    pub fn held_by(&self, uid: u32) -> usize {
        self.by_user.get(&uid).copied().unwrap_or(0)
    }

    pub fn by_own_qpn(&self, own: IpAddr, peer: IpAddr, qpn: u32) -> Option<FlowId> {
        self.claims.get(&Key::Own(own, peer, qpn))?.first().copied()
    }

    pub fn by_peer_qpn(&self, own: IpAddr, peer: IpAddr, qpn: u32) -> Option<FlowId> {
        self.claims.get(&Key::Peer(own, peer, qpn))?.first().copied()
    }
}

/// For a number that a lookup has just given.
impl<T> Index<FlowId> for Flows<T> {
    type Output = Flow;

    fn index(&self, id: FlowId) -> &Flow {
        self.flows[id].as_ref().expect("lookups give only flows that exist")
    }
}

impl<T> IndexMut<FlowId> for Flows<T> {
    fn index_mut(&mut self, id: FlowId) -> &mut Flow {
        self.flows[id].as_mut().expect("lookups give only flows that exist")
    }
}
