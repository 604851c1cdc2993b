//! Which nodes there are, and how they are wired.

use rocecc_core::units::{Rate, Span};

/// A host or a switch. In the ready-made shapes, host N is node N and the switches follow.
pub type NodeId = u32;

/// The most nodes that a fabric may have.
pub const MAX_NODES: usize = 1 << 15;

/// What a link is like, in each direction.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Cable {
    pub rate: Rate,
    pub delay: Span,
    /// The chance that it corrupts a packet.
    pub loss: f64,
}

impl Cable {
    pub fn new(rate: Rate, delay: Span) -> Self {
        Self { rate, delay, loss: 0.0 }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Link {
    pub ends: [NodeId; 2],
    pub cable: Cable,
}

/// Any graph of hosts and switches. Only switches forward.
#[derive(Debug, Clone, PartialEq)]
pub struct Topology {
    /// For each node, whether it is a switch.
    pub is_switch: Vec<bool>,
    pub links: Vec<Link>,
}

/// A topology that cannot be built.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum TopologyError {
    #[error("the topology has {0} nodes, and at most {MAX_NODES} are allowed")]
    TooLarge(usize),
    #[error("the topology's {0} racks and hosts with several links need too large a route table")]
    TooManyRoutes(usize),
    #[error("a link names node {node}, but the topology has {nodes} nodes, counted from 0")]
    UnknownNode { node: NodeId, nodes: usize },
    #[error("a link joins node {0} to itself")]
    Loop(NodeId),
    #[error("the link between nodes {0} and {1} needs a rate of at least 1kbps")]
    TooSlow(NodeId, NodeId),
}

impl Topology {
    /// Every host on one switch.
    pub fn star(hosts: usize, access: Cable) -> Self {
        Self::racks(hosts, 1, access, |_| 0)
    }

    /// Two switches and a trunk. The left one has the first half of the hosts, and the odd one.
    pub fn dumbbell(hosts: usize, access: Cable, trunk: Cable) -> Self {
        let mut topology = Self::racks(hosts, 2, access, |host| host / hosts.div_ceil(2));
        topology.connect(hosts, hosts + 1, trunk);
        topology
    }

    /// Hosts fill the ToRs in order, and every ToR has one trunk to every spine.
    pub fn clos(hosts: usize, tors: usize, spines: usize, access: Cable, trunk: Cable) -> Self {
        let per_rack = hosts.div_ceil(tors.max(1));
        let mut topology = Self::racks(hosts, tors + spines, access, |host| host / per_rack);
        for tor in 0..tors {
            for spine in 0..spines {
                topology.connect(hosts + tor, hosts + tors + spine, trunk);
            }
        }
        topology
    }

    /// Each host on its switch, and no trunks yet.
    pub(super) fn racks(
        hosts: usize,
        switches: usize,
        access: Cable,
        switch_of: impl Fn(usize) -> usize,
    ) -> Self {
        let is_switch = (0..hosts + switches).map(|node| node >= hosts).collect();
        let mut topology = Self { is_switch, links: Vec::new() };
        for host in 0..hosts {
            topology.connect(host, hosts + switch_of(host), access);
        }
        topology
    }

    pub fn connect(&mut self, a: usize, b: usize, cable: Cable) {
        self.links.push(Link { ends: [a as NodeId, b as NodeId], cable });
    }

    pub fn nodes(&self) -> usize {
        self.is_switch.len()
    }

    pub fn is_host(&self, node: NodeId) -> bool {
        self.is_switch.get(node as usize) == Some(&false)
    }

    pub fn hosts(&self) -> impl Iterator<Item = NodeId> + '_ {
        (0..self.nodes() as NodeId).filter(|&node| self.is_host(node))
    }

    /// The rate of the slowest link that a host has.
    pub fn host_rate(&self) -> Rate {
        (self.links.iter())
            .filter(|link| link.ends.iter().any(|&node| self.is_host(node)))
            .fold(Rate::UNLIMITED, |slowest, link| slowest.min(link.cable.rate))
    }

    pub(super) fn check(&self) -> Result<(), TopologyError> {
        let nodes = self.nodes();
        if nodes > MAX_NODES {
            return Err(TopologyError::TooLarge(nodes));
        }
        for &Link { ends: [a, b], cable } in &self.links {
            if a.max(b) as usize >= nodes {
                return Err(TopologyError::UnknownNode { node: a.max(b), nodes });
            }
            if a == b {
                return Err(TopologyError::Loop(a));
            }
            if cable.rate < Rate::bps(1e3) {
                return Err(TopologyError::TooSlow(a, b));
            }
        }
        Ok(())
    }
}
