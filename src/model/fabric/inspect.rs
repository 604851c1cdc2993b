//! Figures of a whole fabric, and the search for a deadlock.

use super::packet::{NONE, PRIORITIES, Packet};
use super::{Fabric, NodeId, PortId, PortStats};
use rocecc_core::units::Bytes;
use std::collections::BTreeMap;

/// Counts over all ports.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Totals {
    pub pauses: u64,
    /// Packets that found no room in a switch.
    pub drops: u64,
    /// Packets lost at random.
    pub lost: u64,
    pub marks: u64,
    pub notices: u64,
    /// The wire bytes of every packet that was dropped, lost or had no route.
    pub discarded: Bytes,
}

impl<P: Packet> Fabric<P> {
    pub fn port(&self, port: PortId) -> &PortStats {
        &self.ports[port as usize].stats
    }

    /// Every port, in the order of [`PortId`].
    pub fn ports(&self) -> impl Iterator<Item = &PortStats> {
        self.ports.iter().map(|port| &port.stats)
    }

    /// The switch port that sent the most bytes; the first of them in a tie.
    pub fn busiest_port(&self) -> Option<&PortStats> {
        (self.ports().filter(|port| port.on_switch))
            .min_by_key(|port| std::cmp::Reverse(port.sent_bytes))
    }

    /// Whether any packet has been dropped or lost so far.
    pub fn has_discarded(&self) -> bool {
        !self.discarded.is_zero()
    }

    pub fn totals(&self) -> Totals {
        let sum = |count: fn(&PortStats) -> u64| self.ports().map(count).sum();
        Totals {
            pauses: sum(|port| port.pauses),
            drops: sum(|port| port.drops),
            lost: sum(|port| port.lost),
            marks: sum(|port| port.marks),
            notices: sum(|port| port.notices),
            discarded: self.discarded,
        }
    }

    /// A ring of switches, each paused by the next because of packets that wait for the one after.
    /// While other traffic still moves such a ring may yet clear; once none does, it is a deadlock.
    pub fn pause_cycle(&self) -> Option<Vec<NodeId>> {
        (0..PRIORITIES).find_map(|class| {
            let mut waits_for = self.paused_dependencies(class);
            // Whatever waits on nothing that itself waits is not part of a ring.
            loop {
                let before = waits_for.clone();
                waits_for.retain(|_, ports| {
                    ports.retain(|port| before.contains_key(port));
                    !ports.is_empty()
                });
                if waits_for == before {
                    break;
                }
            }
            let mut trail = vec![*waits_for.keys().next()?];
            loop {
                let next = waits_for[trail.last()?][0];
                if let Some(start) = trail.iter().position(|&port| port == next) {
                    return Some(trail[start..].iter().map(|&port| self.port(port).node).collect());
                }
                trail.push(next);
            }
        })
    }

    /// For each paused port, the paused ports further on that hold packets which it sent.
    fn paused_dependencies(&self, class: usize) -> BTreeMap<PortId, Vec<PortId>> {
        let mut waits_for = BTreeMap::<PortId, Vec<PortId>>::new();
        for (id, port) in (0..).zip(&self.ports).filter(|(_, port)| port.is_paused(class)) {
            for packet in port.lanes[class].queues[0].iter(&self.store.slots) {
                if packet.ingress != NONE && self.ports[packet.ingress as usize].is_paused(class) {
                    let ports = waits_for.entry(packet.ingress).or_default();
                    if ports.last() != Some(&id) {
                        ports.push(id);
                    }
                }
            }
        }
        waits_for
    }
}
