//! Names for switch ports that say where they are.

use std::collections::{BTreeMap, BTreeSet};

use crate::fabric::NodeId;

/// A switch with hosts is a ToR, one next to a ToR is a spine, and any other is a core. Each
/// kind is counted from 0, in the order of the nodes, as in a scenario.
pub struct PortNames(BTreeMap<NodeId, String>);

impl PortNames {
    /// From the node and the peer of every port of every switch.
    pub fn new(ports: &[(NodeId, NodeId)]) -> Self {
        let nodes_with = |is_wanted: &dyn Fn(NodeId) -> bool| -> BTreeSet<NodeId> {
            ports.iter().filter(|(_, peer)| is_wanted(*peer)).map(|(node, _)| *node).collect()
        };
        let switches = nodes_with(&|_| true);
        let tors = nodes_with(&|peer| !switches.contains(&peer));
        let spines = &nodes_with(&|peer| tors.contains(&peer)) - &tors;
        let cores = &(&switches - &tors) - &spines;
        let tiers = [("tor", tors), ("spine", spines), ("core", cores)];
        let named = tiers.into_iter().flat_map(|(tier, nodes)| {
            nodes.into_iter().enumerate().map(move |(nth, node)| (node, format!("{tier}{nth}")))
        });
        Self(named.collect())
    }

    /// Such as "tor2 to spine0".
    pub fn name(&self, node: NodeId, peer: NodeId) -> String {
        let name = |node| self.0.get(&node).cloned().unwrap_or_else(|| format!("host{node}"));
        format!("{} to {}", name(node), name(peer))
    }
}
