//! The first window, which the receiver sets.
//!
//! Until its first acknowledgement a sender knows nothing of the others, so a wide incast overruns
//! a port within one round trip. The receiver knows who is connected. It divides a few times its
//! link rate among those hosts, and each of their flows starts with the window of that rate.

use super::FlowId;
use crate::units::Rate;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

/// So many hosts may start at line rate together. Their first windows then queue for three round
/// trips, and a host with few peers is not slowed at all.
const FULL_STARTS: f64 = 4.0;
/// A host with so few peers, as in a ring, tells them nothing.
const UNTOLD: usize = 2;
/// Budgets that are kept for peers with no flow, since one may come before its flow registers.
const MOST_UNCLAIMED: usize = 4_096;

/// How many hosts a receiver that gave this budget has planned for.
#[inline]
pub(super) fn hosts_behind(budget: Rate, link_rate: Rate) -> u32 {
    (link_rate / budget * FULL_STARTS).round() as u32
}

/// The receiving side: which peers are connected, and which of them must be told.
#[derive(Debug, Default)]
pub(super) struct Offer {
    connections: BTreeMap<IpAddr, u32>,
    /// The count that the budget is worked out for: a power of two, so that it seldom changes.
    planned: usize,
    untold: BTreeSet<IpAddr>,
}

impl Offer {
    pub fn connect(&mut self, peer: IpAddr) {
        let count = self.connections.entry(peer).or_default();
        *count += 1;
        if *count == 1 && self.planned > UNTOLD {
            self.untold.insert(peer);
        }
        if self.connections.len() > self.planned.max(UNTOLD) {
            self.replan();
        }
    }

    pub fn disconnect(&mut self, peer: IpAddr) {
        let Some(count) = self.connections.get_mut(&peer) else {
            return;
        };
        *count -= 1;
        if *count == 0 {
            self.connections.remove(&peer);
            self.untold.remove(&peer);
        }
        if self.planned > UNTOLD && self.connections.len() * 4 <= self.planned {
            self.replan();
        }
    }

    fn replan(&mut self) {
        self.planned = self.connections.len().next_power_of_two();
        self.untold = self.connections.keys().copied().collect();
    }

    pub fn budget(&self, link_rate: Rate) -> Rate {
        link_rate * (FULL_STARTS / self.planned.max(1) as f64)
    }

    #[inline]
    pub fn pop_untold(&mut self) -> Option<IpAddr> {
        self.untold.pop_first()
    }
}

/// The sending side: what each peer allows, and the flows that it applies to.
#[derive(Debug, Default)]
pub(super) struct Allowances {
    rates: BTreeMap<IpAddr, Rate>,
    flows: BTreeSet<(IpAddr, FlowId)>,
}

impl Allowances {
    /// Returns the rate at which the new flow starts.
    pub fn attach(&mut self, peer: IpAddr, flow: FlowId) -> Rate {
        self.flows.insert((peer, flow));
        self.rates.get(&peer).copied().unwrap_or(Rate::UNLIMITED)
    }

    /// A peer tells only those that are connected, so its word lapses with the last flow.
    pub fn detach(&mut self, peer: IpAddr, flow: FlowId) {
        self.flows.remove(&(peer, flow));
        if self.flows_to(peer).next().is_none() {
            self.rates.remove(&peer);
        }
    }

    pub fn set(&mut self, peer: IpAddr, rate: Rate) {
        if self.rates.len() >= self.flows.len() + MOST_UNCLAIMED {
            let flows = &self.flows;
            self.rates.retain(|&to, _| flows.range((to, 0)..=(to, FlowId::MAX)).next().is_some());
        }
        self.rates.insert(peer, rate);
    }

    pub fn flows_to(&self, peer: IpAddr) -> impl Iterator<Item = FlowId> + '_ {
        self.flows.range((peer, 0)..=(peer, FlowId::MAX)).map(|&(_, flow)| flow)
    }
}
