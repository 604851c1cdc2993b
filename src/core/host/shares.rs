//! Claims and allotments: this device's part in dividing ports among jobs, as sender and receiver.

use std::collections::{BTreeMap, VecDeque};
use std::mem::replace;
use std::net::IpAddr;
use std::time::Duration;

use super::{Dropped, HEARTBEAT_INTERVAL, Host, Kind, Process};
use crate::control::FlowId;
use crate::control::rule::Weight;
use crate::control::shares::{Corrections, Heard, asks_for_allotment, combine};
use crate::units::{Bytes, Span, Time};
use crate::wire::Message;
use crate::wire::shares::{Allotment, Claim, Entries, SharesMessage};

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
pub(super) struct Shares {
    claims: Heard<Claim>,
    corrections: Corrections,
    allotments: Heard<Allotment>,
    /// What is left of the current round.
    outbox: VecDeque<(IpAddr, SharesMessage)>,
    has_allotted_flows: bool,
}

/// One flow's part.
#[derive(Debug, Default)]
pub(super) struct FlowShare {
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
    /// Adds to `claim` what the flow has done since the last call.
    fn measure(&mut self, claim: Claim, acked: Bytes, busy: Span, now: Time) -> Claim {
        let elapsed = (now - replace(&mut self.counted_at, now)).max(Span::nanos(1));
        let growth = acked - replace(&mut self.acked, acked);
        self.lately_acked = self.lately_acked * MEMORY + growth.as_f64();
        let is_backlogged = (busy - replace(&mut self.busy, busy)) / elapsed >= BACKLOGGED;
        Claim { weight: self.own_weight, rate: growth / elapsed, is_backlogged, ..claim }
    }
}

impl Process {
    /// For one of its flows.
    fn claim(&self) -> Claim {
        Claim::new(
            self.job_key,
            self.rule.share.map(Weight::get),
            self.rule.priority.unwrap_or_default(),
        )
    }
}

fn kind_of(message: &SharesMessage) -> Kind {
    if matches!(message.entries, Entries::Claims(_)) { Kind::Claim } else { Kind::Allotment }
}

impl<T: Copy> Host<T> {
    /// Call it at each heartbeat. It costs nothing where no rule has a share, a priority or a weight.
    pub(super) fn share_ports(&mut self, now: Time) {
        let shares = &mut self.shares;
        shares.claims.expire(now);
        shares.allotments.expire(now);
        shares.corrections.update(&shares.claims, self.settings.control.link_rate);
        let is_asked = !shares.allotments.is_empty();
        if replace(&mut shares.has_allotted_flows, false) || is_asked {
            self.flows.ids().into_iter().for_each(|id| self.update_allotment(id, now));
        }
        if self.shares.outbox.is_empty() {
            let has_own_claims = self.settings.rules.has_weights()
                || self.processes.iter().any(|(_, process)| asks_for_allotment(&process.claim()));
            let mut round = if is_asked || has_own_claims { self.claims(now) } else { Vec::new() };
            round.extend(self.requests_for_claims());
            let beats = round.len().div_ceil(MESSAGES_PER_BEAT) as u32;
            let lifetime = SHORTEST_LIFETIME.max(HEARTBEAT_INTERVAL * beats * SPARE_MESSAGES);
            let message = |(peer, entries)| (peer, SharesMessage { lifetime, entries });
            self.shares.outbox.extend(round.into_iter().map(message));
        }
        for _ in 0..MESSAGES_PER_BEAT {
            if let Some((peer, message)) = self.shares.outbox.pop_front() {
                self.send_shares(peer, message);
            }
        }
    }

    fn send_shares(&mut self, peer: IpAddr, message: SharesMessage) {
        self.send_udp(
            self.flows.address_toward(peer),
            kind_of(&message),
            peer,
            Message::Shares(message),
        );
    }

    pub(super) fn on_shares(
        &mut self,
        from: IpAddr,
        message: SharesMessage,
        now: Time,
    ) -> Result<Kind, Dropped> {
        self.flows.address_toward(from).ok_or(Dropped::Stranger)?;
        let (kind, SharesMessage { lifetime, entries }) = (kind_of(&message), message);
        let (shares, until) = (&mut self.shares, now + self.settings.to_fabric(lifetime));
        match entries {
            Entries::Allotments(allotments) => shares.allotments.replace(from, allotments, until),
            Entries::Claims(claims) => {
                shares.claims.replace(from, claims, until);
                // Once no job asks for them, the answers stop, and with them the claims.
                if shares.claims.wants_allotments() {
                    let link_rate = self.settings.control.link_rate;
                    let allotments = shares.claims.allotments(from, link_rate, &shares.corrections);
                    self.send_shares(
                        from,
                        SharesMessage { lifetime, entries: Entries::Allotments(allotments) },
                    );
                }
            }
        }
        Ok(kind)
    }

    pub(super) fn update_allotment(&mut self, id: FlowId, now: Time) {
        let (flow, link_rate) = (&mut self.flows[id], self.settings.control.link_rate);
        let job = self.processes[flow.process].job_key;
        let allotment = self.shares.allotments.allotment(flow.ends().1, job, link_rate);
        let allotment = allotment.filter(|_| !flow.traits.reads);
        self.shares.has_allotted_flows |= allotment.is_some();
        if replace(&mut flow.share.allotment, allotment) != allotment {
            self.apply_rules(id, now);
        }
    }

    /// For each peer that has asked, or to which a job with a share, a priority or a weight sends.
    fn claims(&mut self, now: Time) -> Vec<(IpAddr, Entries)> {
        let mut by_peer = BTreeMap::<IpAddr, Vec<(Claim, f64)>>::new();
        let active_since = now - self.settings.to_fabric(CLAIMED_FOR);
        for id in self.flows.ids() {
            let (totals, flow) = (self.flows.totals[id], &mut self.flows[id]);
            let process = &self.processes[flow.process];
            let busy = self.controller.waits(id, now).unwrap_or_default().busy;
            let claim = flow.share.measure(process.claim(), totals.acked, busy, now);
            // A READ's data goes to this host's port, and a job that is only observed must not slow others.
            if totals.reported_at > active_since
                && !flow.traits.reads
                && !process.is_observed(&self.settings)
            {
                by_peer.entry(flow.ends().1).or_default().push((claim, flow.share.lately_acked));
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
