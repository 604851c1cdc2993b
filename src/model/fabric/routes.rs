//! Shortest paths, and the hash that spreads flows over equal ones.

use super::topology::{Cable, NodeId, Topology, TopologyError};
use rocecc_core::units::{Bytes, Rate, Span};
use std::collections::{HashMap, VecDeque};
use std::hint::select_unpredictable;

/// The most entries that the forwarding tables may have in all.
const MAX_TABLE: usize = 1 << 26;

/// One direction of a link, named after its sending end. Link `i` has ports `2i` and `2i + 1`.
pub type PortId = u32;

/// The other direction of the same link.
#[inline]
pub(super) fn reverse(port: PortId) -> PortId {
    port ^ 1
}

/// What ECMP hashes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Tuple {
    pub src: NodeId,
    pub dst: NodeId,
    pub src_port: u16,
    pub dst_port: u16,
}

/// A node's IPv4 address in the HPCC simulator, which the hash and its FCT files use.
#[inline]
pub fn hpcc_address(node: NodeId) -> u32 {
    0x0b00_0001 + (node << 8)
}

impl Tuple {
    /// The `nth` connection that job number `job` of a scenario opens from `src` to `dst`.
    pub fn of_connection(job: usize, src: NodeId, dst: NodeId, nth: usize) -> Self {
        Self { src, dst, src_port: 0xc000 | (job * 64 + nth) as u16, dst_port: 4791 }
    }

    /// The same, from the other end.
    #[inline]
    pub fn reversed(&self) -> Self {
        Self { src: self.dst, dst: self.src, src_port: self.dst_port, dst_port: self.src_port }
    }

    /// 32-bit MurmurHash3 of the addresses and ports, so that a replay takes ns-3's paths.
    #[inline(always)]
    fn hash(&self, seed: u32) -> u32 {
        let ports = u32::from(self.src_port) | u32::from(self.dst_port) << 16;
        let mut hash = seed;
        for word in [hpcc_address(self.src), hpcc_address(self.dst), ports] {
            hash ^= word.wrapping_mul(0xcc9e_2d51).rotate_left(15).wrapping_mul(0x1b87_3593);
            hash = hash.rotate_left(13).wrapping_mul(5).wrapping_add(0xe654_6b64);
        }
        hash ^= 12;
        hash = (hash ^ hash >> 16).wrapping_mul(0x85eb_ca6b);
        hash = (hash ^ hash >> 13).wrapping_mul(0xc2b2_ae35);
        hash ^ hash >> 16
    }
}

const NO_PORT: PortId = PortId::MAX;

/// A run of equally good ports in `Routes::choices`. With fewer than two, `start` is the port.
#[derive(Clone, Copy)]
struct Group {
    start: u32,
    len: u32,
}

impl Default for Group {
    fn default() -> Self {
        Self { start: NO_PORT, len: 0 }
    }
}

/// How a node is reached. Hosts with one link share the column of the switch at its other end,
/// which keeps the table small enough for the cache.
#[derive(Clone, Copy)]
struct Place {
    anchor: NodeId,
    column: u32,
    /// From the anchor to the node. There is none when the node is its own anchor.
    last_hop: PortId,
}

/// The forwarding tables of a whole fabric.
pub struct Routes {
    /// The far end and the cable of each port.
    ports: Vec<(NodeId, Cable)>,
    places: Vec<Place>,
    columns: usize,
    groups: Vec<Group>,
    choices: Vec<PortId>,
    /// One host of each column, where it has any.
    samples: Vec<NodeId>,
    salt: u32,
}

/// The links that one flow crosses.
#[derive(Debug, Clone, Default)]
pub struct Path {
    pub ports: Vec<PortId>,
    pub cables: Vec<Cable>,
}

impl Path {
    /// The time that a packet of `size` takes when nothing is queued.
    pub fn latency(&self, size: Bytes) -> Span {
        self.cables.iter().map(|cable| cable.delay + size / cable.rate).sum()
    }

    /// A packet of `size` out and one of `reply` back.
    pub fn round_trip(&self, size: Bytes, reply: Bytes) -> Span {
        self.latency(size) + self.latency(reply)
    }

    pub fn bottleneck(&self) -> Rate {
        self.cables.iter().fold(Rate::UNLIMITED, |rate, cable| rate.min(cable.rate))
    }
}

impl Routes {
    /// Each `path_seed` draws other paths; 0 gives those of the HPCC simulator.
    pub fn new(topology: &Topology, path_seed: u64) -> Result<Self, TopologyError> {
        Self::avoiding(topology, path_seed, &[])
    }

    /// The same, without the links whose entry in `are_down` says so.
    pub fn avoiding(
        topology: &Topology,
        path_seed: u64,
        are_down: &[bool],
    ) -> Result<Self, TopologyError> {
        topology.check()?;
        let mut routes = Self {
            ports: (topology.links.iter())
                .flat_map(|link| [(link.ends[1], link.cable), (link.ends[0], link.cable)])
                .collect(),
            places: Vec::new(),
            columns: 0,
            groups: Vec::new(),
            choices: Vec::new(),
            samples: Vec::new(),
            salt: (path_seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32,
        };
        let mut exits = routes.exits(topology.nodes());
        for ports in &mut exits {
            ports.retain(|&port| are_down.get(port as usize / 2) != Some(&true));
        }
        let anchors = routes.place_hosts(topology, &exits);
        routes.columns = anchors.len() + 1;
        if topology.nodes() * routes.columns > MAX_TABLE {
            return Err(TopologyError::TooManyRoutes(anchors.len()));
        }
        routes.groups = vec![Group::default(); topology.nodes() * routes.columns];
        let mut known = HashMap::new();
        for (column, &anchor) in anchors.iter().enumerate() {
            routes.fill_column(topology, &exits, column + 1, anchor, &mut known);
        }
        Ok(routes)
    }

    /// Each node's ports, highest neighbour first, as the HPCC simulator orders them.
    fn exits(&self, nodes: usize) -> Vec<Vec<PortId>> {
        let mut exits = vec![Vec::new(); nodes];
        for port in 0..self.ports.len() as PortId {
            exits[self.peer(reverse(port)) as usize].push(port);
        }
        for ports in &mut exits {
            ports.sort_by_key(|&port| std::cmp::Reverse(self.peer(port)));
        }
        exits
    }

    /// Gives every host a column, and returns their anchors. Column 0 leads nowhere.
    fn place_hosts(&mut self, topology: &Topology, exits: &[Vec<PortId>]) -> Vec<NodeId> {
        let nowhere = Place { anchor: NodeId::MAX, column: 0, last_hop: NO_PORT };
        self.places = vec![nowhere; topology.nodes()];
        let (mut anchors, mut columns) = (Vec::new(), HashMap::new());
        for host in topology.hosts() {
            let (anchor, last_hop) = match exits[host as usize][..] {
                [only] if !topology.is_host(self.peer(only)) => (self.peer(only), reverse(only)),
                _ => (host, NO_PORT),
            };
            let column = *columns.entry(anchor).or_insert_with(|| {
                anchors.push(anchor);
                self.samples.push(host);
                anchors.len() as u32
            });
            self.places[host as usize] = Place { anchor, column, last_hop };
        }
        anchors
    }

    fn fill_column(
        &mut self,
        topology: &Topology,
        exits: &[Vec<PortId>],
        column: usize,
        anchor: NodeId,
        known: &mut HashMap<Vec<PortId>, u32>,
    ) {
        let forwards = |node: NodeId| node == anchor || !topology.is_host(node);
        let mut distance = vec![u32::MAX; topology.nodes()];
        distance[anchor as usize] = 0;
        let mut frontier = VecDeque::from([anchor]);
        let mut closer = Vec::new();
        while let Some(node) = frontier.pop_front() {
            let here = distance[node as usize];
            closer.clear();
            for &port in &exits[node as usize] {
                let peer = self.peer(port);
                let there = &mut distance[peer as usize];
                if *there == u32::MAX && forwards(node) {
                    *there = here + 1;
                    frontier.push_back(peer);
                } else if *there < here && forwards(peer) {
                    closer.push(port);
                }
            }
            let len = closer.len() as u32;
            let start = match closer[..] {
                [] => NO_PORT,
                [only] => only,
                _ => *known.entry(closer.clone()).or_insert_with(|| {
                    self.choices.extend(&closer);
                    self.choices.len() as u32 - len
                }),
            };
            let group = Group { start, len };
            self.groups[node as usize * self.columns + column] = group;
        }
    }

    /// The node at the far end of `port`.
    #[inline]
    pub fn peer(&self, port: PortId) -> NodeId {
        self.ports[port as usize].0
    }

    /// The port by which `node` sends the flow on, if it has a route.
    #[inline(always)]
    pub fn next_hop(&self, node: NodeId, tuple: &Tuple) -> Option<PortId> {
        let place = self.places.get(tuple.dst as usize)?;
        let group = self.groups.get(node as usize * self.columns + place.column as usize)?;
        if group.len > 1 {
            let choice = tuple.hash(node ^ self.salt) % group.len;
            return Some(self.choices[(group.start + choice) as usize]);
        }
        let port = select_unpredictable(node == place.anchor, place.last_hop, group.start);
        (port != NO_PORT).then_some(port)
    }

    /// The equally good ports from `node` toward `dst`, if there are several.
    pub(super) fn choices(&self, node: NodeId, dst: NodeId) -> &[PortId] {
        let column = self.places[dst as usize].column as usize;
        match self.groups[node as usize * self.columns + column] {
            Group { start, len: len @ 2.. } => &self.choices[start as usize..][..len as usize],
            _ => &[],
        }
    }

    /// For each hop from `src` to `dst`, the ports of all shortest paths, in order of their numbers.
    pub fn all_paths(&self, src: NodeId, dst: NodeId) -> Vec<Vec<PortId>> {
        let (mut hops, mut nodes) = (Vec::new(), vec![src]);
        let tuple = Tuple { src, dst, ..Tuple::default() };
        while nodes.first().is_some_and(|&node| node != dst) {
            let mut ports = Vec::new();
            for &node in &nodes {
                match self.choices(node, dst) {
                    [] => ports.extend(self.next_hop(node, &tuple)),
                    several => ports.extend(several),
                }
            }
            ports.sort_unstable();
            nodes = ports.iter().map(|&port| self.peer(port)).collect();
            nodes.sort_unstable();
            nodes.dedup();
            hops.push(ports);
        }
        hops
    }

    /// The way that a flow takes, or `None` if its ends are not connected.
    pub fn path(&self, tuple: &Tuple) -> Option<Path> {
        let mut path = Path::default();
        let mut node = tuple.src;
        while node != tuple.dst {
            let port = self.next_hop(node, tuple)?;
            path.ports.push(port);
            path.cables.push(self.ports[port as usize].1);
            node = self.peer(port);
        }
        Some(path)
    }

    /// The largest value of `measure` over paths between hosts. Each host is paired with one host
    /// of every other switch, and with the next host.
    pub fn longest(&self, topology: &Topology, measure: impl Fn(&Path) -> Span) -> Span {
        let hosts: Vec<NodeId> = topology.hosts().collect();
        let neighbours = hosts.windows(2).map(|pair| (pair[0], pair[1]));
        let distant =
            (hosts.iter()).flat_map(|&src| self.samples.iter().map(move |&dst| (src, dst)));
        (neighbours.chain(distant))
            .filter_map(|(src, dst)| self.path(&Tuple { src, dst, ..Tuple::default() }))
            .map(|path| measure(&path))
            .max()
            .unwrap_or(Span::ZERO)
    }
}
