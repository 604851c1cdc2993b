//! The base RTT to each peer, which outlives its flows.
//!
//! It is the least round trip of a full packet. Completions give samples, but a flow that starts
//! into a standing queue never sees an empty one, so a few probes measure it in the control class.

use super::flow::Flow;
use super::probing::{Allowance, Gate};
use super::{FlowId, Settings};
use crate::pacer::{Sample, Timers};
use crate::units::{Bytes, Rate, Span, Time};
use foldhash::HashMap;
use rand::{Rng, SeedableRng};
use std::collections::BTreeSet;
use std::net::IpAddr;

pub(super) type PeerId = usize;
/// A peer's address, and the tenant that talks to it. Samples come from clients, so one tenant's
/// must not set another's base RTT.
type Address = (IpAddr, u32);

/// Probes in one measurement. Their gaps double, to outlast the rush at a job's start.
const PROBES: u32 = 6;
/// Routes change, so a peer in use is measured afresh this often.
const REMEASURE: Span = Span::secs(60);
/// The share of the link that a device's measurements may take, and the burst, in probes.
const LINK_SHARE: f64 = 0.005;
const BURST: u64 = 8;
/// Beyond this many, peers that have no flow are forgotten.
const REMEMBERED: usize = 65_536;
/// Smaller samples come from a wrong link rate, not from a network.
const SHORTEST_RTT: Span = Span::nanos(500);

struct Peer {
    address: Address,
    least: Option<Span>,
    /// The least of small posts, which serves until there is a full packet's.
    least_small: Option<Span>,
    /// The least since the current measurement began.
    least_lately: Span,
    measured_at: Time,
    probes_sent: u32,
    answers: u32,
    /// When the next of its flows may send a probe of its own.
    free_at: Time,
    /// How many of its flows have work.
    busy_flows: u32,
}

#[derive(Default)]
pub(super) struct Peers {
    by_address: HashMap<Address, PeerId>,
    peers: Vec<Peer>,
    flows: BTreeSet<(PeerId, FlowId)>,
    unused: BTreeSet<PeerId>,
    probe_timers: Timers,
    /// When the probes sent so far are paid for, and so when the next may go.
    paid_at: Time,
    next_allowed: Time,
    pub allowance: Allowance,
}

impl Peer {
    fn new(address: Address) -> Self {
        Self {
            address,
            least: None,
            least_small: None,
            least_lately: Span::MAX,
            measured_at: Time::ZERO,
            probes_sent: 0,
            answers: 0,
            free_at: Time::ZERO,
            busy_flows: 0,
        }
    }

    #[inline]
    fn observe(&mut self, rtt: Span) {
        let rtt = rtt.max(SHORTEST_RTT);
        self.least = Some(self.least.map_or(rtt, |least| least.min(rtt)));
        self.least_lately = self.least_lately.min(rtt);
    }
}

impl Peers {
    pub fn attach(&mut self, address: Address, flow: FlowId, now: Time) -> PeerId {
        let id = self.by_address.get(&address).copied().unwrap_or_else(|| self.insert(address));
        self.unused.remove(&id);
        if self.first_flow(id).is_none() && self.peers[id].answers < PROBES / 2 {
            self.measure(id, now);
        }
        self.flows.insert((id, flow));
        id
    }

    fn first_flow(&self, id: PeerId) -> Option<FlowId> {
        self.flows.range((id, 0)..(id + 1, 0)).next().map(|&(_, flow)| flow)
    }

    fn insert(&mut self, address: Address) -> PeerId {
        let reused = (self.peers.len() >= REMEMBERED).then(|| self.unused.pop_first()).flatten();
        let id = reused.unwrap_or(self.peers.len());
        match self.peers.get_mut(id) {
            Some(old) => {
                self.by_address.remove(&old.address);
                *old = Peer::new(address);
            }
            None => self.peers.push(Peer::new(address)),
        }
        self.by_address.insert(address, id);
        id
    }

    pub fn detach(&mut self, id: PeerId, flow: FlowId) {
        self.flows.remove(&(id, flow));
        if self.first_flow(id).is_none() {
            self.unused.insert(id);
            self.probe_timers.set(id, Time::NEVER);
        }
    }

    /// One of the peer's flows may have begun or ended its work. Returns how many have some now.
    #[inline]
    pub fn change_flow(&mut self, id: PeerId, was_busy: bool, is_busy: bool) -> u32 {
        let count = &mut self.peers[id].busy_flows;
        *count = *count + u32::from(is_busy) - u32::from(was_busy);
        *count
    }

    fn measure(&mut self, id: PeerId, now: Time) {
        let peer = &mut self.peers[id];
        (peer.measured_at, peer.least_lately, peer.probes_sent, peer.answers) =
            (now, Span::MAX, 0, 0);
        self.probe_timers.set(id, now);
    }

    #[inline]
    pub fn keep_fresh(&mut self, id: PeerId, now: Time) {
        if now - self.peers[id].measured_at > REMEASURE {
            self.measure(id, now);
        }
    }

    #[inline]
    pub fn base_rtt(&self, id: PeerId) -> Option<Span> {
        self.peers[id].least.or(self.peers[id].least_small)
    }

    #[inline]
    pub fn observe(&mut self, id: PeerId, sample: Sample, mtu: Bytes, link_rate: Rate) {
        let peer = &mut self.peers[id];
        // Each switch stores a packet before it forwards it, so a short one comes back sooner.
        if sample.size >= mtu {
            peer.observe(sample.rtt);
        } else if peer.least.is_none() {
            let rtt = (sample.rtt + (mtu - sample.size) / link_rate).max(SHORTEST_RTT);
            peer.least_small = Some(peer.least_small.map_or(rtt, |least| least.min(rtt)));
        }
    }

    pub fn on_baseline(&mut self, id: PeerId, rtt: Span) {
        let peer = &mut self.peers[id];
        peer.observe(rtt);
        peer.answers = peer.answers.saturating_add(1);
        // Only probes may raise it: completions alone would ratchet it up under a standing queue.
        if peer.answers == PROBES {
            peer.least = Some(peer.least_lately);
        }
    }

    #[inline]
    pub fn gate(&mut self, id: PeerId) -> Gate<'_> {
        Gate { allowance: &mut self.allowance, peer_free_at: &mut self.peers[id].free_at }
    }

    pub fn deadline(&mut self) -> Time {
        self.probe_timers.earliest().max(self.next_allowed).max(self.allowance.next_allowed())
    }

    /// A flow on whose behalf a baseline probe should go now.
    pub fn baseline_due(
        &mut self,
        flows: &[Option<Flow>],
        settings: &Settings,
        now: Time,
    ) -> Option<FlowId> {
        if now < self.next_allowed.max(self.allowance.next_allowed()) {
            return None;
        }
        let id = self.probe_timers.pop_due(now)?;
        let flow_id = self.first_flow(id)?;
        let peer = &mut self.peers[id];
        let flow = flows[flow_id].as_ref()?;
        let cost = flow.spec.mtu / (settings.link_rate * LINK_SHARE);
        self.paid_at = self.paid_at.max(now) + cost;
        self.next_allowed = self.paid_at - cost * BURST;
        self.allowance.charge(now);
        peer.probes_sent += 1;
        if peer.probes_sent < PROBES {
            let seed =
                settings.seed.rotate_left(32) ^ (id as u64) << 8 ^ u64::from(peer.probes_sent);
            let jitter = rand_pcg::Pcg32::seed_from_u64(seed).random_range(0.5..1.0);
            let gap = flow.path().base_rtt.scale(jitter * f64::from(1 << peer.probes_sent));
            self.probe_timers.set(id, now + gap);
        }
        Some(flow_id)
    }
}
