//! How much one rank may send another, for an engine that sets memory aside beforehand.

use std::collections::BTreeMap;

use super::{Workload, graph::NOTE, incast, parameter_server, solver};
use crate::graph::{Graph, Seat};
use crate::scenario::{Job, Kind};
use rocecc_core::units::Bytes;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub messages: u64,
    pub bytes: Bytes,
}

/// Upper bounds on the messages from one rank to another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Channel {
    /// Over the whole job.
    pub total: Load,
    /// From the oldest message that the receiver has not yet been given to the newest sent.
    pub window: Load,
}

impl Load {
    fn add(&mut self, other: Self, times: u64) {
        self.messages += other.messages * times;
        self.bytes += other.bytes * times;
    }
}

impl Channel {
    fn of(largest: Bytes, total: u64, window: u64) -> Self {
        let load = |messages| Load { messages, bytes: largest * messages };
        Self { total: load(total), window: load(window.min(total)) }
    }
}

impl Workload {
    /// The channels on which `from` sends, by receiver.
    pub fn channels(&self, from: usize) -> BTreeMap<usize, Channel> {
        let (job, ranks) = (&self.job, self.job.hosts.len());
        let iterations = job.iterations as u64;
        let others = (0..ranks).filter(|&to| to != from);
        match &job.kind {
            Kind::Allreduce(_) => BTreeMap::new(),
            Kind::Incast if from + 1 < ranks => {
                [(ranks - 1, Channel::of(job.size, iterations, 1))].into()
            }
            Kind::Incast => {
                let requests = Channel::of(incast::REQUEST, iterations - 1, 1);
                others.filter(|_| iterations > 1).map(|to| (to, requests)).collect()
            }
            Kind::Alltoall | Kind::Collective(_) | Kind::Step => {
                self.graph().map(|graph| of_graph(graph, job, from)).unwrap_or_default()
            }
            Kind::Flows(_) => {
                let mut channels = BTreeMap::<_, Channel>::new();
                for flow in self.flows[from].iter() {
                    let channel = channels.entry(flow.to).or_default();
                    channel.total.messages += 1;
                    channel.total.bytes += flow.size;
                    channel.window = channel.total;
                }
                channels
            }
            Kind::Solver(keys) => {
                let peers = solver::protocol(keys, from).peers().into_iter();
                peers
                    .map(|(to, ahead)| {
                        (to, Channel::of(solver::NOTE, 3 * iterations + 2, ahead + 1))
                    })
                    .collect()
            }
            Kind::ParameterServer(keys) => {
                let channel =
                    Channel::of(parameter_server::largest_message(job, keys), iterations, 2);
                others.filter(|&to| from.max(to) >= keys.workers).map(|to| (to, channel)).collect()
            }
        }
    }
}

/// A rank is never more than one transfer of a group ahead of the peers that it sends to.
fn of_graph(graph: &Graph, job: &Job, from: usize) -> BTreeMap<usize, Channel> {
    let mut channels = BTreeMap::<usize, Channel>::new();
    for &Seat { group, member, .. } in &graph.ranks[from].seats {
        let mut largest = BTreeMap::<usize, Load>::new();
        for transfer in graph.transfers(group) {
            let (traffic, mut loads) = (graph.traffic(group, transfer), BTreeMap::<_, Load>::new());
            for to in traffic.receivers(member) {
                let (size, count) = match traffic.slices(job.qps) {
                    slices if transfer.collective.is_ring() => {
                        (slices.size, slices.count * job.qps as u64)
                    }
                    _ => (traffic.part(member, to), 1),
                };
                loads.entry(to).or_default().add(Load { messages: 1, bytes: size }, count);
            }
            for to in traffic.waiting_for(member).filter(|_| !graph.is_eager) {
                loads.entry(to).or_default().add(Load { messages: 1, bytes: NOTE }, 2);
            }
            for (to, load) in loads {
                let to = graph.groups[group].ranks[to];
                channels.entry(to).or_default().total.add(load, job.iterations as u64);
                let most = largest.entry(to).or_default();
                *most = Load {
                    messages: most.messages.max(load.messages),
                    bytes: most.bytes.max(load.bytes),
                };
            }
        }
        largest
            .into_iter()
            .for_each(|(to, load)| channels.entry(to).or_default().window.add(load, 2));
    }
    channels
}
