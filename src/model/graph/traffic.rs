//! What one transfer sends over the fabric and over NVLink.
//!
//! A ring that has `k` members in each server runs as `k` rings of NICs, each with a `k`-th of the
//! bytes. That is the load of NCCL's channels, which pass through all of a server's GPUs and leave it
//! by different NICs. NVLink is a rate without queues: a transfer takes at least its time there.

use std::ops::Range;

use super::{Collective, Graph, Group, Split, Transfer};
use rocecc_core::units::{Bytes, Span};

/// An assumption: about what a small collective takes within a server, beyond its launch.
const NVLINK_DELAY: Span = Span::micros(2);
/// NCCL's sizes of a ring's messages.
const LARGEST_SLICE: u64 = 1 << 20;
const LEAST_SLICE: u64 = 32 << 10;

/// What each channel of a ring sends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slices {
    pub count: u64,
    pub size: Bytes,
    /// How many a member can send before it has received any. Each that arrives frees one more.
    pub lead: u64,
}

/// Members are positions in the group.
#[derive(Clone, Copy)]
pub struct Traffic<'a> {
    graph: &'a Graph,
    group: &'a Group,
    transfer: Transfer,
}

impl<'a> Traffic<'a> {
    pub(super) fn new(graph: &'a Graph, group: &'a Group, transfer: Transfer) -> Self {
        Self { graph, group, transfer }
    }

    fn members(self) -> usize {
        self.group.ranks.len()
    }

    fn server_of(self, member: usize) -> usize {
        self.group.servers.partition_point(|server| server.end <= member)
    }

    /// The other members in the same server.
    pub fn neighbours(self, member: usize) -> impl Iterator<Item = usize> + use<> {
        self.group.servers[self.server_of(member)].clone().filter(move |&other| other != member)
    }

    /// The members of other servers that `member` sends to. Each starts with its successor, so that
    /// none is everyone's first.
    pub fn receivers(self, member: usize) -> impl Iterator<Item = usize> + use<> {
        let last = self.members() - 1;
        let candidates = match self.transfer.collective {
            Collective::Alltoall | Collective::Exchange => member + 1..member + 1 + last,
            Collective::Shift => member + 1..member + 2,
            Collective::Send => last..last + 1,
            _ => self.along_ring(member, 1),
        };
        self.distant(member, candidates)
    }

    /// The members of other servers that send to `member`.
    pub fn senders(self, member: usize) -> impl Iterator<Item = usize> + use<> {
        let last = self.members() - 1;
        let candidates = match self.transfer.collective {
            Collective::Alltoall | Collective::Exchange => 0..last + 1,
            Collective::Shift => member + last..member + last + 1,
            Collective::Send => 0..if member == last { last } else { 0 },
            _ => self.along_ring(member, self.group.servers.len() - 1),
        };
        self.distant(member, candidates)
    }

    /// The members that must be ready before `member` counts as moving data.
    pub fn awaited_by(self, member: usize) -> impl Iterator<Item = usize> {
        let of_send = self.transfer.collective.is_point_to_point().then(|| self.senders(member));
        self.receivers(member).chain(self.neighbours(member)).chain(of_send.into_iter().flatten())
    }

    /// The members that await `member`.
    pub fn waiting_for(self, member: usize) -> impl Iterator<Item = usize> {
        let of_send = self.transfer.collective.is_point_to_point().then(|| self.receivers(member));
        self.senders(member).chain(self.neighbours(member)).chain(of_send.into_iter().flatten())
    }

    /// The member on the same ring so many servers ahead, if `member` is on a ring.
    fn along_ring(self, member: usize, ahead: usize) -> Range<usize> {
        let (servers, own) = (&self.group.servers, self.server_of(member));
        let ring = member - servers[own].start;
        let peer = servers[(own + ahead) % servers.len()].start + ring;
        peer..peer + usize::from(ring < self.group.rings)
    }

    fn distant(self, member: usize, peers: Range<usize>) -> impl Iterator<Item = usize> + use<> {
        let (own, members) = (self.group.servers[self.server_of(member)].clone(), self.members());
        peers.map(move |peer| peer % members).filter(move |peer| !own.contains(peer))
    }

    /// What a member sends to one of its receivers. It is never nothing.
    pub fn part(self, from: usize, to: usize) -> Bytes {
        let Transfer { collective, size, split, share } = self.transfer;
        let members = self.members();
        let whole = match (collective, split) {
            (Collective::Exchange, _) => {
                let (peers, distance) = (members as u64 - 1, (to + members - from) % members);
                size / peers + Bytes::new((distance as u64 <= size.get() % peers).into())
            }
            (Collective::Alltoall, Split::Even) => size / members as u64,
            (_, Split::ByReceiver(load)) => size.scale(self.graph.loads[load as usize][to]),
            (_, Split::BySender(load)) => size.scale(self.graph.loads[load as usize][from]),
            (Collective::Shift | Collective::Send, _) => size,
            _ => size.scale(collective.bus_factor(members) / self.group.rings as f64),
        };
        whole.scale(share.into()).max(Bytes::new(1))
    }

    /// For a ring whose members have so many channels to their successors.
    pub fn slices(self, channels: usize) -> Slices {
        let hops = self.group.servers.len().max(2) as u64 - 1;
        let steps = hops * if self.transfer.collective == Collective::Allreduce { 2 } else { 1 };
        let whole = Self { transfer: Transfer { share: 1.0, ..self.transfer }, ..self };
        let bytes = whole.part(0, 0).get().div_ceil(channels as u64);
        let lead = if bytes / steps > LEAST_SLICE { 2 } else { 1 };
        let count = bytes.div_ceil(LARGEST_SLICE).max(steps * lead);
        let sent = (count as f64 * f64::from(self.transfer.share)).round() as u64;
        Slices { count: sent.max(1), size: Bytes::new(bytes.div_ceil(count)), lead }
    }

    /// About the sum of all parts.
    pub fn fabric_bytes(self) -> Bytes {
        let (members, Group { servers, rings, .. }) = (self.members(), self.group);
        let Transfer { collective, size, share, .. } = self.transfer;
        let of_each = size.scale(collective.bus_factor(members) * f64::from(share));
        let distant = (members - servers[0].len()) as f64;
        match collective {
            _ if self.group.is_local() => Bytes::ZERO,
            Collective::Alltoall | Collective::Exchange => {
                of_each.scale(members as f64 * distant / (members - 1) as f64)
            }
            Collective::Shift => of_each * servers.len() as u64,
            Collective::Send => of_each * self.senders(members - 1).count() as u64,
            _ => self.part(0, 0) * (servers.len() * rings) as u64,
        }
    }

    /// The least time that the transfer takes, for what its busiest GPU moves over NVLink.
    pub fn nvlink_time(self) -> Span {
        let Transfer { collective, size, split, share } = self.transfer;
        let (Group { ranks, servers, .. }, gpus) = (self.group, self.graph.gpus);
        let (members, local) = (self.members(), servers[0].len());
        let changes_rail = self.graph.has_rails && ranks[0] % gpus != ranks[members - 1] % gpus;
        if local == 1 && !changes_rail {
            return Span::ZERO;
        }
        let part = match collective {
            _ if self.group.is_local() => 1.0,
            Collective::Alltoall | Collective::Exchange if !self.graph.has_rails => {
                (local - 1) as f64 / (members - 1) as f64
            }
            _ if local > 1 => (local - 1) as f64 / local as f64,
            _ => 1.0,
        };
        let busiest = match split {
            Split::Even => 1.0,
            Split::ByReceiver(load) | Split::BySender(load) => {
                self.graph.loads[load as usize].iter().copied().fold(0.0, f64::max) * members as f64
            }
        };
        let bytes = size.scale(collective.bus_factor(members) * part * busiest * f64::from(share));
        NVLINK_DELAY + bytes / self.graph.nvlink_rate
    }
}
