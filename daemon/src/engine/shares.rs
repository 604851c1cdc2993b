//! Claims and allotments: this device's part in dividing ports among jobs, as sender and receiver.

use std::collections::{BTreeMap, VecDeque};
use std::mem::replace;
use std::net::IpAddr;
use std::time::Duration;

use rocecc_client::HEARTBEAT_INTERVAL;
use rocecc_core::control::shares::{Corrections, Heard, asks_for_allotment, combine};
use rocecc_core::units::{Bytes, Span, Time};
use rocecc_core::wire::shares::{Allotment, Claim, Entries, SharesMessage};

use super::Engine;
use super::membership::apply_rules;

/// Each takes the control loop some microseconds. With more peers, each is written to less often.
const MESSAGES_PER_BEAT: usize = 32;
/// A message outlives so many of its successors, and at least the shortest lifetime.
const SPARE_MESSAGES: u32 = 3;
const SHORTEST_LIFETIME: Duration = Duration::from_secs(1);
/// A flow is claimed for until it has been silent for this long, which bridges a job's compute.
const CLAIMED_FOR: Duration = Duration::from_secs(1);
/// What is kept of a flow's past traffic at each round of claims.
const MEMORY: f64 = 0.75;
/// A flow that has work for this much of the time wants all that it can get.
const BACKLOGGED: f64 = 0.9;

#[derive(Default)]
pub struct Shares {
    pub claims: Heard<Claim>,
    pub corrections: Corrections,
    pub allotments: Heard<Allotment>,
    /// What is left of the current round.
    outbox: VecDeque<(IpAddr, SharesMessage)>,
    has_allotted_flows: bool,
}

/// One flow's part.
#[derive(Debug, Default)]
pub struct FlowShare {
    /// The weight that this host's rules give it.
    pub own_weight: f64,
    pub allotment: Option<Allotment>,
    /// Its totals at the last round of claims.
    counted_at: Time,
    acked: Bytes,
    busy: Span,
    /// In bytes, fading.
    lately_acked: f64,
}

impl FlowShare {
    pub fn new(own_weight: f64) -> Self {
        Self { own_weight, ..Self::default() }
    }

    /// Adds to `claim` what the flow has done since the last call.
    fn measure(&mut self, claim: Claim, acked: Bytes, busy: Span, now: Time) -> Claim {
        let elapsed = (now - replace(&mut self.counted_at, now)).max(Span::nanos(1));
        let growth = acked - replace(&mut self.acked, acked);
        self.lately_acked = self.lately_acked * MEMORY + growth.as_f64();
        let is_backlogged = (busy - replace(&mut self.busy, busy)) / elapsed >= BACKLOGGED;
        Claim { weight: self.own_weight, rate: growth / elapsed, is_backlogged, ..claim }
    }
}

impl Engine {
    /// Call it at each heartbeat. It costs nothing where no rule has a share, a priority or a weight.
    pub(super) fn share_ports(&mut self, now: Time) {
        let shares = &mut self.shares;
        shares.claims.expire(now);
        shares.allotments.expire(now);
        shares.corrections.update(&shares.claims, self.setup.link_rate);
        let is_asked = !shares.allotments.is_empty();
        if is_asked || shares.has_allotted_flows {
            self.apply_allotments(now);
        }
        if self.shares.outbox.is_empty() {
            let has_own_claims = self.setup.policy.has_weights()
                || self.clients.iter().any(|client| asks_for_allotment(&client.claim()));
            let mut round = if is_asked || has_own_claims { self.claims(now) } else { Vec::new() };
            round.extend(self.requests_for_claims());
            let beats = round.len().div_ceil(MESSAGES_PER_BEAT) as u32;
            let lifetime = SHORTEST_LIFETIME.max(HEARTBEAT_INTERVAL * beats * SPARE_MESSAGES);
            let message = |(peer, entries)| (peer, SharesMessage { lifetime, entries });
            self.shares.outbox.extend(round.into_iter().map(message));
        }
        for _ in 0..MESSAGES_PER_BEAT {
            if let Some((peer, message)) = self.shares.outbox.pop_front()
                && let Some(mut sources) = self.sources(self.flows.site_toward(peer))
            {
                sources.send_shares(peer, &message);
            }
        }
    }

    fn apply_allotments(&mut self, now: Time) {
        self.shares.has_allotted_flows = false;
        for client in self.clients.iter() {
            for id in client.flows() {
                let (flow, link_rate) = (&mut self.flows[id], self.setup.link_rate);
                let allotment =
                    self.shares.allotments.allotment(flow.ends().1, client.job_key, link_rate);
                let allotment = allotment.filter(|_| !flow.traits.reads);
                self.shares.has_allotted_flows |= allotment.is_some();
                if replace(&mut flow.share.allotment, allotment) != allotment {
                    apply_rules(&mut self.controller, client, (id, flow), &self.setup, now);
                }
            }
        }
    }

    /// For each peer that has asked, or to which a job with a share, a priority or a weight sends.
    fn claims(&mut self, now: Time) -> Vec<(IpAddr, Entries)> {
        let mut by_peer = BTreeMap::<IpAddr, Vec<(Claim, f64)>>::new();
        let active_since = now - self.clock.to_fabric(CLAIMED_FOR);
        // A job that is only observed must not slow others.
        for client in self.clients.iter().filter(|client| !client.is_observed(&self.setup)) {
            for id in client.flows() {
                let (tally, flow) = (self.flows.tallies[id], &mut self.flows[id]);
                let busy = self.controller.waits(id, now).unwrap_or_default().busy;
                let claim = flow.share.measure(client.claim(), tally.acked, busy, now);
                // A READ's data goes to this host's port, not to the peer's.
                if tally.reported_at > active_since && !flow.traits.reads {
                    by_peer
                        .entry(flow.ends().1)
                        .or_default()
                        .push((claim, flow.share.lately_acked));
                }
            }
        }
        by_peer.retain(|&peer, flows| {
            self.shares.allotments.from(peer).is_some()
                || flows.iter().any(|(it, _)| asks_for_allotment(it))
        });
        by_peer.into_iter().map(|(peer, flows)| (peer, Entries::Claims(combine(&flows)))).collect()
    }

    /// Hosts whose jobs have no share do not know that this port is divided until they are told.
    fn requests_for_claims(&self) -> Vec<(IpAddr, Entries)> {
        if !self.shares.claims.wants_allotments() {
            return Vec::new();
        }
        let unheard =
            self.flows.peers().into_iter().filter(|&peer| self.shares.claims.from(peer).is_none());
        unheard.map(|peer| (peer, Entries::Allotments(Vec::new()))).collect()
    }
}
