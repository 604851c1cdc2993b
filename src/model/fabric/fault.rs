//! Links that slow down, lose packets or fail while the fabric runs.

use super::{Config, Fabric, NodeId, Routes, Step, Topology, nanos_up};
use rocecc_core::units::{Rate, Time};
use std::ops::Range;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Damage {
    Rate(Rate),
    /// The chance that a packet is lost.
    Loss(f64),
    /// What waits for the link is lost, and routes avoid it at once.
    Down,
}

/// It strikes both directions of every link between its two nodes.
#[derive(Debug, Clone, PartialEq)]
pub struct Fault {
    pub ends: [NodeId; 2],
    pub damage: Damage,
    pub during: Range<Time>,
}

impl Fault {
    pub fn new(ends: [NodeId; 2], damage: Damage, during: Range<Time>) -> Self {
        Self { ends, damage, during }
    }

    pub fn strikes(&self, [a, b]: [NodeId; 2]) -> bool {
        self.ends == [a, b] || self.ends == [b, a]
    }
}

/// The faults to come, and the healthy fabric that they are applied to.
pub(super) struct Schedule {
    faults: Vec<Fault>,
    topology: Topology,
    path_seed: u64,
    healthy_loss: Vec<f64>,
    are_down: Vec<bool>,
}

impl<P> Fabric<P> {
    /// `config` made the fabric. Call it once, before the first of the `faults` is due.
    pub fn schedule_faults(&mut self, config: &Config, faults: Vec<Fault>) {
        for (index, fault) in (0..).zip(&faults) {
            for at in
                [fault.during.start, fault.during.end].into_iter().filter(|&at| at != Time::NEVER)
            {
                self.agenda.push(nanos_up(at), Step::Fault.of(index));
            }
        }
        self.faults = (!faults.is_empty()).then(|| {
            Box::new(Schedule {
                faults,
                topology: config.topology.clone(),
                path_seed: config.path_seed,
                healthy_loss: self.ports.iter().map(|port| port.loss).collect(),
                are_down: vec![false; config.topology.links.len()],
            })
        });
    }

    /// The fault `index` begins or ends at `now`.
    #[cold]
    pub(super) fn apply_faults(&mut self, index: usize, now: Time) {
        let Some(schedule) = self.faults.as_deref_mut() else { return };
        let Schedule { faults, topology, path_seed, healthy_loss, are_down } = schedule;
        let mut must_reroute = false;
        for (number, link) in topology.links.iter().enumerate() {
            if !faults[index].strikes(link.ends) {
                continue;
            }
            let (mut rate, mut delivered, mut is_down) = (link.cable.rate, 1.0, false);
            for fault in
                faults.iter().filter(|it| it.strikes(link.ends) && it.during.contains(&now))
            {
                match fault.damage {
                    Damage::Rate(slowed) => rate = rate.min(slowed),
                    Damage::Loss(loss) => delivered *= 1.0 - loss,
                    Damage::Down => (delivered, is_down) = (0.0, true),
                }
            }
            for port in [2 * number, 2 * number + 1] {
                self.ports[port].set_rate(rate);
                self.ports[port].loss = 1.0 - delivered * (1.0 - healthy_loss[port]);
            }
            must_reroute |= std::mem::replace(&mut are_down[number], is_down) != is_down;
        }
        if must_reroute && let Ok(routes) = Routes::avoiding(topology, *path_seed, are_down) {
            self.routes = routes;
        }
    }
}
