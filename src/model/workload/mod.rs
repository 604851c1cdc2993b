//! A scenario's jobs as state machines, one per member, that read no clock and move no bytes.
//!
//! An engine (the simulator, or `rocecc-allreduce --scenario` on real verbs) gives each [`Rank`]
//! its [`Event`]s and carries out its [`Action`]s. Time counts from the start of the run. The engine
//! knows nothing of the kinds of job, so a new kind is one more `Pattern` here.

mod allreduce;
mod chain;
mod channel;
mod flows;
mod graph;
mod incast;
mod parameter_server;
mod rank;
mod solver;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use rand::SeedableRng;
use rand_pcg::Pcg64;

pub use chain::Chain;
pub use channel::{Channel, Load};
pub use graph::{StepRecord, Timed, Track};
pub use rank::{FlowRecord, Rank, RankRecord};

use crate::graph::{Graph, Transfer};
use crate::scenario::{Job, Kind, Scenario};
use rank::Pattern;
use rocecc_core::collective::Schedule;
use rocecc_core::units::{Bytes, Time};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    /// Means something only to the job.
    pub tag: u64,
    /// What crosses the fabric: `data`, then filler.
    pub size: Bytes,
    /// Real values, which the engine delivers unchanged. Never longer than `size`.
    pub data: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// The run begins. Every rank gets this first, at time zero.
    Start,
    /// One for each [`Action::Wake`], earliest first.
    Timer,
    /// The peer's NIC has acknowledged all of an [`Action::Send`].
    Sent { id: u64 },
    /// All of a message is here. Messages may overtake each other.
    Received { from: usize, message: Message },
    /// This rank's part in [`Action::Allreduce`] is over.
    Reduced,
    /// What the rank joined by [`Action::Join`] has ended. A send also says when it begins.
    Transfer { group: usize, has_ended: bool },
    /// [`Chain`] lets one more iteration begin.
    Released,
}

/// What carries a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    /// Any of the connections to the peer, or several.
    Shared,
    /// A flow of its own, with fresh congestion state, which does not queue behind others.
    OwnConnection,
    /// This channel of a ring.
    Ring(u8),
    /// It only tells the peer how far this rank is, as NCCL's flags do. It may take no time.
    Note,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Sends to a rank of the same job, whether or not it expects the message yet.
    Send {
        to: usize,
        id: u64,
        message: Message,
        via: Via,
    },
    /// The rank is ready for the group's next transfer. Only from [`Workload::rank_of_transfers`].
    Join {
        group: usize,
        transfer: Transfer,
    },
    /// Takes part in an allreduce of the job's `size`. Other ranks may have begun it already.
    Allreduce,
    Wake {
        at: Time,
    },
    /// Goes to [`Chain::iteration_ended`].
    IterationEnded,
    /// The rank has nothing more to do, and nothing is on its way to or from it.
    Done,
}

/// One job of a scenario, with its random choices made.
#[derive(Clone)]
pub struct Workload {
    job: Arc<Job>,
    /// What its messages follow from, if they follow from a graph.
    graph: Option<Arc<Graph>>,
    seed: u64,
    /// For a flows job, what each rank sends.
    flows: Vec<Arc<[flows::Planned]>>,
    /// For a flows job, how many flows each rank receives.
    inbound: Vec<usize>,
    /// For a parameter server, where its blocks lie at first.
    layout: Option<parameter_server::Layout>,
}

impl Workload {
    pub fn new(scenario: &Scenario, job_index: usize, seed: u64) -> Self {
        let job = Arc::new(scenario.jobs[job_index].clone());
        let seed = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add((job_index as u64) << 32);
        let flows = match &job.kind {
            Kind::Flows(arrivals) => {
                flows::plan(arrivals, &job, &scenario.fabric, Pcg64::seed_from_u64(!seed))
            }
            _ => Vec::new(),
        };
        let layout = match &job.kind {
            Kind::ParameterServer(keys) => {
                Some(parameter_server::Layout::new(&job, keys, scenario.fabric.link_rate, seed))
            }
            _ => None,
        };
        let mut inbound = vec![0; flows.len()];
        flows.iter().flat_map(|sent| sent.iter()).for_each(|flow| inbound[flow.to] += 1);
        Self { graph: job.graph_of_messages().cloned(), job, seed, flows, inbound, layout }
    }

    /// The same members and connections, which run `graph` once from the start of the run.
    pub fn running(&self, graph: Graph) -> Self {
        let (start, compute, jitter) = Default::default();
        let job = Job { iterations: 1, after: None, start, compute, jitter, ..self.job().clone() };
        Self { job: Arc::new(job), graph: Some(Arc::new(graph)), ..self.clone() }
    }

    pub fn graph(&self) -> Option<&Graph> {
        self.graph.as_deref()
    }

    /// Every job of `scenario`, in order.
    pub fn all(scenario: &Scenario, seed: u64) -> Vec<Self> {
        (0..scenario.jobs.len()).map(|index| Self::new(scenario, index, seed)).collect()
    }

    pub fn job(&self) -> &Job {
        &self.job
    }

    /// The host of each rank.
    pub fn hosts(&self) -> &[usize] {
        &self.job.hosts
    }

    /// What carries out [`Action::Allreduce`], if the job ever asks for one.
    pub fn schedule(&self) -> Option<&Schedule> {
        match &self.job.kind {
            Kind::Allreduce(allreduce) if self.graph.is_none() => Some(&allreduce.schedule),
            _ => None,
        }
    }

    pub fn rank(&self, rank: usize) -> Rank {
        let job = &self.job;
        let pattern: Box<dyn Pattern> = match &job.kind {
            _ if let Some(graph) = &self.graph => {
                Box::new(graph::Member::new(graph.clone(), rank, Some(job.qps)))
            }
            Kind::Alltoall | Kind::Collective(_) | Kind::Step => unreachable!("these have graphs"),
            Kind::Allreduce(_) => Box::new(allreduce::Bulk::default()),
            Kind::Incast if rank + 1 == job.hosts.len() => Box::new(incast::Receiver::new(job)),
            Kind::Incast => Box::new(incast::Sender::new(job)),
            Kind::Solver(keys) => Box::new(solver::Member::new(job, keys, rank)),
            Kind::ParameterServer(keys) => parameter_server::member(
                job,
                keys,
                rank,
                self.layout.clone().expect("`new` laid it out"),
            ),
            Kind::Flows(_) => {
                Box::new(flows::Host::new(self.flows[rank].clone(), self.inbound[rank]))
            }
        };
        self.rank_with(rank, pattern)
    }

    /// A rank that sends no messages, but leaves each transfer of its graph to the engine.
    pub fn rank_of_transfers(&self, rank: usize) -> Option<Rank> {
        let graph = self.graph.as_ref().or(self.job.graph.as_ref())?;
        Some(self.rank_with(rank, Box::new(graph::Member::new(graph.clone(), rank, None))))
    }

    fn rank_with(&self, rank: usize, pattern: Box<dyn Pattern>) -> Rank {
        Rank::new(
            self.job.clone(),
            pattern,
            Pcg64::seed_from_u64(self.seed.wrapping_add(rank as u64)),
        )
    }

    /// About how much payload the whole job sends: the length of a progress bar.
    pub fn total_bytes(&self) -> Bytes {
        let (job, ranks) = (&self.job, self.job.hosts.len() as u64);
        let each_iteration = match &job.kind {
            Kind::Allreduce(_) => job.size * (2 * (ranks - 1)),
            Kind::Incast => job.size * (ranks - 1),
            Kind::Alltoall | Kind::Collective(_) | Kind::Step => {
                self.graph().map_or(Bytes::ZERO, Graph::fabric_bytes)
            }
            Kind::Solver(_) => solver::NOTE * (2 * ranks),
            Kind::ParameterServer(keys) => job.size * (2 * keys.workers as u64),
            Kind::Flows(_) => {
                self.flows.iter().flat_map(|sent| sent.iter()).map(|flow| flow.size).sum()
            }
        };
        each_iteration * job.iterations as u64
    }
}
