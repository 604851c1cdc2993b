//! A scenario's rules, and the receivers' division of their ports among jobs.
//!
//! Real daemons exchange claims ten times a second, and most runs are shorter than that. So a job is
//! claimed for from its first message to a receiver until the run ends, as if it had long been running.

use super::registration::address;
use super::{Effect, Userspace};
use crate::network::{Hosts, QpId};
use rocecc_core::cc::Name;
use rocecc_core::control::rule::Weight;
use rocecc_core::control::shares::{BACKGROUND_WEIGHT, Corrections, Heard, asks_for_division};
use rocecc_core::control::{Exceptions, Policy};
use rocecc_core::units::Time;
use rocecc_core::wire::shares::{Allotment, Claim, Priority};
use rocecc_model::fabric::NodeId;
use rocecc_model::scenario::Scenario;
use std::collections::{BTreeMap, BTreeSet};

/// What the rules say of one job.
pub struct Terms {
    /// What holds for its flows unless their receiver allots them something else.
    pub policy: Policy,
    /// For its connections from one host to another.
    claim: Claim,
}

impl Terms {
    pub fn of(scenario: &Scenario, job: usize) -> Self {
        let spec = &scenario.jobs[job];
        let mut policy = Policy::default();
        let mut claim = Claim::new(job as u64, None, Priority::Normal);
        claim.flows = spec.qps as u16;
        for (index, rule) in scenario.rules_for(&spec.name) {
            policy.weight = rule.weight.map_or(policy.weight, Weight::get);
            policy.cap = rule.max_rate.map(|cap| (index, cap.0)).or(policy.cap);
            claim.share = rule.share.map(Weight::get).or(claim.share);
            claim.priority = rule.priority.unwrap_or(claim.priority);
        }
        if claim.priority == Priority::Background {
            policy.weight *= BACKGROUND_WEIGHT;
        }
        Self { policy, claim }
    }

    /// What `cc` cannot do of them. Under a cap, weights hold whatever the algorithm.
    pub fn warning(&self, cc: Name) -> Option<String> {
        match self.claim.share {
            Some(_) => cc.warning_for_weight(BACKGROUND_WEIGHT),
            None => cc.warning_for_weight(self.policy.weight).filter(|_| self.policy.cap.is_none()),
        }
    }
}

/// One receiver.
#[derive(Default)]
pub struct Port {
    /// The open connections that have sent to it.
    flows: BTreeSet<QpId>,
    /// By job.
    senders: BTreeMap<usize, BTreeSet<NodeId>>,
    allotments: Vec<Allotment>,
    awaits_division: bool,
}

/// One for each host, or none if no job asks for a division.
pub fn ports(terms: &[Terms], hosts: usize) -> Vec<Port> {
    let is_divided = terms.iter().any(|terms| asks_for_division(&terms.claim));
    (0..if is_divided { hosts } else { 0 }).map(|_| Port::default()).collect()
}

impl Userspace {
    /// A paced connection has a message to send.
    #[inline]
    pub(super) fn claim(&mut self, hosts: &mut Hosts, qp: QpId) {
        let tuple = hosts.qps[qp].header.tuple;
        if let Some(port) = self.ports.get_mut(tuple.dst as usize)
            && port.flows.insert(qp)
        {
            let senders = port.senders.entry(self.flows[qp].job as usize).or_default();
            if senders.insert(tuple.src) && !std::mem::replace(&mut port.awaits_division, true) {
                self.delay(hosts, Effect::Divide(tuple.dst));
            }
            self.apply_allotment(hosts, qp);
        }
    }

    pub(super) fn withdraw_claim(&mut self, receiver: NodeId, qp: QpId) {
        if let Some(port) = self.ports.get_mut(receiver as usize) {
            port.flows.remove(&qp);
        }
    }

    pub(super) fn divide(&mut self, hosts: &mut Hosts, receiver: NodeId) {
        let port = &mut self.ports[receiver as usize];
        port.awaits_division = false;
        let of_all_senders = |(&job, senders): (&usize, &BTreeSet<NodeId>)| {
            let claim = self.terms[job].claim;
            let flows = claim.flows.saturating_mul(senders.len() as u16);
            Claim { flows, is_backlogged: true, ..claim }
        };
        // A receiver allots every sender the same, so one peer stands for all.
        let (mut claims, peer) = (Heard::default(), address(receiver));
        claims.replace(peer, port.senders.iter().map(of_all_senders).collect(), Time::NEVER);
        if claims.is_divided() {
            let link_rate = self.daemons[receiver as usize].controller.settings().link_rate;
            port.allotments = claims.allotments(peer, link_rate, &Corrections::default());
            for qp in port.flows.clone() {
                self.apply_allotment(hosts, qp);
            }
        }
    }

    fn apply_allotment(&mut self, hosts: &mut Hosts, qp: QpId) {
        let (flow, tuple) = (&self.flows[qp], hosts.qps[qp].header.tuple);
        let mut allotments = self.ports[tuple.dst as usize].allotments.iter();
        if let Some((_, id)) = flow.paced
            && let Some(allotment) = allotments.find(|it| it.job == u64::from(flow.job))
        {
            let daemon = &mut self.daemons[tuple.src as usize];
            let (id, now) = (id as usize, daemon.clock.read(hosts.now()));
            let Allotment { weight, ceiling, .. } =
                allotment.bounded(daemon.controller.settings().link_rate);
            let policy = Policy { weight, ..self.terms[flow.job as usize].policy };
            daemon.controller.set_policy(id, policy, now);
            let exceptions = Exceptions { ceiling, ..Exceptions::default() };
            daemon.controller.set_exceptions(id, Some(flow.cc), exceptions, now);
        }
        self.drain_outputs(hosts, tuple.src as usize);
    }
}
