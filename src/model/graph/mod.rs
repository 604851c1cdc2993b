//! One iteration of a job as a graph of compute, collectives and sends for each rank.
//!
//! A rank's [`Program`] has streams, as a GPU has. A stream runs its nodes in order, and a node may
//! also wait for nodes of other streams. Each group of ranks has one stream in each of its members,
//! so the n-th transfers of those streams are one operation. Ranks that do the same share a program.

mod builder;
pub mod layout;
pub mod llm;
pub mod pipeline;
mod traffic;

use std::collections::HashSet;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

pub use builder::Builder;
pub use traffic::{Slices, Traffic};

use crate::scenario::Fabric;
use rocecc_core::keyword_enum;
use rocecc_core::units::{Bytes, Rate, Span, Time};

/// The most nodes in all different programs of a job, and over all of its ranks and iterations.
pub const MAX_PROGRAM_NODES: u64 = 20_000_000;
pub const MAX_NODES_RUN: u64 = 1_000_000_000;

keyword_enum! {
    /// The kind of parallelism that a group serves. Time in which several are under way counts
    /// towards the first of them.
    #[derive(Hash, PartialOrd, Ord)]
    pub enum Role {
        Tensor = "tensor",
        Expert = "expert",
        Pipeline = "pipeline",
        Data = "data",
    }
}

impl Role {
    pub const ALL: [Self; 4] = [Self::Tensor, Self::Expert, Self::Pipeline, Self::Data];
}

/// As in nccl-tests, the size of the first five is that of the whole vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Collective {
    Allreduce,
    Allgather,
    Reducescatter,
    Broadcast,
    /// Each member divides the size among all members, itself included.
    Alltoall,
    /// Each member divides the size among the others.
    Exchange,
    /// Each member sends the size to the next.
    Shift,
    /// Each other member sends the size to the last.
    Send,
}

impl Collective {
    /// Whether members pass slices round a ring. In the others, they send to each peer at once.
    pub fn is_ring(self) -> bool {
        matches!(self, Self::Allreduce | Self::Allgather | Self::Reducescatter | Self::Broadcast)
    }

    pub fn is_point_to_point(self) -> bool {
        matches!(self, Self::Shift | Self::Send)
    }

    /// What each of so many members sends, over the size. nccl-tests scales bus bandwidth by it.
    pub fn bus_factor(self, members: usize) -> f64 {
        let others = (members - 1) as f64 / members as f64;
        match self {
            Self::Allreduce => 2.0 * others,
            Self::Allgather | Self::Reducescatter | Self::Alltoall => others,
            Self::Broadcast | Self::Exchange | Self::Shift | Self::Send => 1.0,
        }
    }
}

/// How an all-to-all divides its size. The number is a place in [`Graph::loads`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Split {
    Even,
    ByReceiver(u16),
    BySender(u16),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Transfer {
    pub collective: Collective,
    pub size: Bytes,
    pub split: Split,
    /// Below 1 in a sample, which sends only the beginning of a long transfer.
    pub share: f32,
}

impl Transfer {
    pub fn new(collective: Collective, size: Bytes) -> Self {
        Self { collective, size, split: Split::Even, share: 1.0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    Compute(Span),
    /// Waits for a time of the run.
    Until(Time),
    Transfer(Transfer),
}

/// The moment at which a stream has finished its first `count` nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark {
    pub stream: u32,
    pub count: u32,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    pub after: Box<[Mark]>,
}

#[derive(Clone, Debug, Default)]
pub struct Program {
    pub streams: Vec<Vec<Node>>,
}

impl Program {
    pub fn nodes(&self) -> u64 {
        self.streams.iter().map(|nodes| nodes.len() as u64).sum()
    }

    pub fn transfers(&self, stream: usize) -> impl Iterator<Item = Transfer> {
        self.streams.get(stream).into_iter().flatten().filter_map(|node| match node.op {
            Op::Transfer(transfer) => Some(transfer),
            _ => None,
        })
    }

    /// Those of a stream, each once.
    fn collectives(&self, stream: usize) -> Vec<Collective> {
        let mut collectives = Vec::new();
        for Transfer { collective, .. } in self.transfers(stream) {
            collectives.extend((!collectives.contains(&collective)).then_some(collective));
        }
        collectives
    }
}

/// Ranks that communicate, as an NCCL communicator's do. A member is a position in `ranks`.
#[derive(Clone, Debug)]
pub struct Group {
    pub ranks: Vec<usize>,
    pub role: Role,
    /// Each run of members that share a server.
    servers: Vec<Range<usize>>,
    /// How many rings run side by side: one for each NIC that the group has in every server.
    rings: usize,
    /// The first member's stream.
    stream: usize,
    /// Those that it carries out, each once.
    collectives: Vec<Collective>,
}

/// A rank's place in a group.
#[derive(Clone, Copy, Debug)]
pub struct Seat {
    pub stream: usize,
    pub group: usize,
    pub member: usize,
}

#[derive(Clone, Debug)]
pub struct RankPlan {
    pub program: Arc<Program>,
    pub seats: Vec<Seat>,
}

/// A job takes whole servers, so rank `r` is GPU `r % gpus` of its server.
#[derive(Clone)]
pub struct Graph {
    pub ranks: Vec<RankPlan>,
    pub groups: Vec<Group>,
    /// For uneven all-to-alls, each member's share. The shares of one add up to 1.
    pub loads: Vec<Vec<f64>>,
    /// Whether members send without waiting to hear that their peers are ready.
    pub is_eager: bool,
    /// Whether ranks record when each of their transfers began and ended.
    pub is_sample: bool,
    /// How long the step took where it was traced.
    pub recorded: Option<Span>,
    /// What a trace holds that the graph leaves out.
    pub warnings: Vec<String>,
    gpus: usize,
    nvlink_rate: Rate,
    has_rails: bool,
}

impl Graph {
    /// With each rank's program, and no groups yet.
    pub fn new(fabric: &Fabric, programs: impl IntoIterator<Item = Arc<Program>>) -> Self {
        Self {
            ranks: programs
                .into_iter()
                .map(|program| RankPlan { program, seats: Vec::new() })
                .collect(),
            groups: Vec::new(),
            loads: Vec::new(),
            is_eager: false,
            is_sample: false,
            recorded: None,
            warnings: Vec::new(),
            gpus: fabric.gpus,
            nvlink_rate: fabric.nvlink_rate,
            has_rails: fabric.has_rails(),
        }
    }

    /// One transfer among all `ranks`.
    pub fn of_one(fabric: &Fabric, ranks: usize, transfer: Transfer) -> Self {
        let mut builder = Builder::default();
        builder.transfer(0, transfer, []);
        let mut graph = Self::new(fabric, vec![builder.finish(); ranks]);
        graph.add_group(Role::Data, (0..ranks).map(|rank| (rank, 0)));
        graph
    }

    /// Makes a group of two or more ranks, each with the stream in which it has the group's transfers.
    pub fn add_group(&mut self, role: Role, members: impl IntoIterator<Item = (usize, usize)>) {
        let (ranks, streams): (Vec<_>, Vec<_>) = members.into_iter().unzip();
        for (member, (&rank, &stream)) in ranks.iter().zip(&streams).enumerate() {
            self.ranks[rank].seats.push(Seat { stream, group: self.groups.len(), member });
        }
        let mut servers: Vec<Range<usize>> = Vec::new();
        for run in ranks.chunk_by(|a, b| a / self.gpus == b / self.gpus) {
            let first = servers.last().map_or(0, |last| last.end);
            servers.push(first..first + run.len());
        }
        let collectives = self.ranks[ranks[0]].program.collectives(streams[0]);
        let rings = servers.iter().map(Range::len).min().unwrap_or(1);
        self.groups.push(Group { ranks, role, servers, rings, stream: streams[0], collectives });
    }

    /// The same groups with other programs, whose ranks record when each transfer began and ended.
    pub fn sample(&self, programs: impl IntoIterator<Item = Arc<Program>>) -> Self {
        let mut sample = Self { is_eager: false, is_sample: true, ..self.clone() };
        for (rank, program) in sample.ranks.iter_mut().zip(programs) {
            rank.seats.retain(|seat| program.transfers(seat.stream).next().is_some());
            rank.program = program;
        }
        for group in &mut sample.groups {
            group.collectives = sample.ranks[group.ranks[0]].program.collectives(group.stream);
        }
        sample
    }

    pub fn traffic(&self, group: usize, transfer: Transfer) -> Traffic<'_> {
        Traffic::new(self, &self.groups[group], transfer)
    }

    /// A group's transfers of one iteration, in order.
    pub fn transfers(&self, group: usize) -> impl Iterator<Item = Transfer> {
        let Group { ranks, stream, .. } = &self.groups[group];
        self.ranks[ranks[0]].program.transfers(*stream)
    }

    /// The ranks that `rank` sends to over the fabric, in order, and for each whether in a ring.
    pub fn peers(&self, rank: usize) -> Vec<(usize, bool)> {
        let mut peers = Vec::new();
        for &Seat { group, member, .. } in &self.ranks[rank].seats {
            let Group { ranks, collectives, .. } = &self.groups[group];
            for &collective in collectives {
                let traffic = self.traffic(group, Transfer::new(collective, Bytes::ZERO));
                peers.extend(traffic.receivers(member).map(|to| (ranks[to], collective.is_ring())));
            }
        }
        peers.sort_unstable();
        peers.dedup();
        peers
    }

    /// About how much payload one iteration sends over the fabric.
    pub fn fabric_bytes(&self) -> Bytes {
        let of_group = |group| -> Bytes {
            self.transfers(group).map(|it| self.traffic(group, it).fabric_bytes()).sum()
        };
        self.distant_groups().map(of_group).sum()
    }

    /// How many transfers of one iteration cross the fabric.
    pub fn fabric_transfers(&self) -> u64 {
        self.distant_groups().map(|group| self.transfers(group).count() as u64).sum()
    }

    /// At most how many pairs of a sender and a receiver need connections.
    pub fn pairs(&self) -> usize {
        let of_group = |Group { ranks, collectives, .. }: &Group| {
            let is_full =
                |it: &Collective| matches!(it, Collective::Alltoall | Collective::Exchange);
            ranks.len() * if collectives.iter().any(is_full) { ranks.len() } else { 1 }
        };
        self.distant_groups().map(|group| of_group(&self.groups[group])).sum()
    }

    fn distant_groups(&self) -> impl Iterator<Item = usize> {
        (0..self.groups.len()).filter(|&group| !self.groups[group].is_local())
    }

    /// Each that some rank runs, once.
    pub fn programs(&self) -> impl Iterator<Item = &Program> {
        let mut seen = HashSet::new();
        let programs = self.ranks.iter().map(|rank| &rank.program);
        programs.filter(move |&program| seen.insert(Arc::as_ptr(program))).map(Arc::as_ref)
    }

    /// Over all ranks.
    pub fn nodes(&self) -> u64 {
        self.ranks.iter().map(|rank| rank.program.nodes()).sum()
    }

    /// How many collectives rank 0 takes part in during an iteration, and the sum of their sizes.
    pub fn collectives(&self) -> (u64, Bytes) {
        let transfers = self.ranks[0].seats.iter().flat_map(|seat| self.transfers(seat.group));
        let collectives = transfers.filter(|it| !it.collective.is_point_to_point());
        collectives.fold((0, Bytes::ZERO), |(count, sum), it| (count + 1, sum + it.size))
    }
}

/// Shows a program once, however many ranks share it.
impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.programs()).entries(&self.groups).entries(&self.loads).finish()
    }
}

impl Group {
    /// Whether all members are in one server.
    pub fn is_local(&self) -> bool {
        self.servers.len() == 1
    }
}
