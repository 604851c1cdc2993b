//! The `[[job]]` tables.

mod keys;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;

use super::distribution::Distribution;
use super::flows::Flow;
use super::{Fabric, Invalid, MAX_JOBS};
use crate::graph::{Collective, Graph};
pub(super) use keys::Keys;
use rocecc_core::collective::{Schedule, Spread};
use rocecc_core::units::{Bytes, Span};
use rocecc_core::{cc, keyword_enum};

const MAX_NAME_CHARS: usize = 64;

#[derive(Clone, Debug)]
pub struct Job {
    pub name: String,
    pub kind: Kind,
    /// The members. A rank is a position in this list.
    pub hosts: Vec<usize>,
    pub start: Span,
    pub size: Bytes,
    pub iterations: usize,
    pub compute: Span,
    /// Each member computes up to this much longer, drawn anew for each iteration.
    pub jitter: Span,
    /// In place of the run's algorithm.
    pub cc: Option<cc::Name>,
    /// Queue pairs between two members.
    pub qps: usize,
    /// How an allreduce shares its pieces among those.
    pub spread: Spread,
    /// False for a job that bypasses rocecc.
    pub paced: bool,
    /// The position of the job that each iteration follows.
    pub after: Option<usize>,
    /// An iteration, where its traffic is fixed beforehand.
    pub graph: Option<Arc<Graph>>,
}

impl Job {
    pub fn is_collective(&self) -> bool {
        matches!(self.kind, Kind::Allreduce(_) | Kind::Alltoall | Kind::Collective(_) | Kind::Step)
    }

    /// The graph, if the job's messages follow from it. An allreduce of one NIC to a server has real
    /// sums and an incast has requests, so only the simulator's fast mode uses their graphs.
    pub fn graph_of_messages(&self) -> Option<&Arc<Graph>> {
        self.graph.as_ref().filter(|_| !matches!(self.kind, Kind::Allreduce(_) | Kind::Incast))
    }
}

#[derive(Clone, Debug)]
pub enum Kind {
    Allreduce(Allreduce),
    /// Every other member sends `size` to the last.
    Incast,
    /// Every member sends `size` in all, in equal parts to the others.
    Alltoall,
    /// One transfer of `size` in each iteration.
    Collective(Collective),
    /// A training step, from a model's shape or from a trace.
    Step,
    Flows(Arrivals),
    /// An allreduce job with a `tolerance`, or with `algorithm = "conditional"`.
    Solver(Solver),
    ParameterServer(ParameterServer),
}

#[derive(Clone, Debug)]
pub struct Allreduce {
    pub schedule: Schedule,
}

#[derive(Clone, Debug)]
pub enum Arrivals {
    /// From a flow file, in order of their start.
    Listed(Arc<[Flow]>),
    /// Poisson arrivals between random members, which offer `load` of each member's link.
    Random { sizes: Distribution, load: f64, duration: Span },
}

/// An iteration to convergence, whose only traffic is the test of its residual.
#[derive(Clone, Debug)]
pub struct Solver {
    /// Ranks, each cluster's leader first.
    pub clusters: Arc<[Vec<usize>]>,
    /// The norm of the residual at which it stops.
    pub tolerance: f64,
    /// Whether a cluster may decide from its own values.
    pub conditional: bool,
    /// Whether the allreduce is told that no residual is negative.
    pub bounded: bool,
}

/// The first `workers` ranks push gradients to the others, and get the parameters back.
#[derive(Clone, Debug)]
pub struct ParameterServer {
    pub workers: usize,
    pub partition: Partition,
    pub blocks: usize,
    /// The k-th largest block has a size in proportion to `k^-zipf`.
    pub zipf: f64,
    /// How long a server of speed 1 takes to update an even share of the parameters.
    pub update: Span,
    /// That time grows as the share to this power.
    pub exponent: f64,
    pub speeds: Vec<f64>,
    /// In order of their iteration.
    pub changes: Vec<SpeedChange>,
}

keyword_enum! {
    /// Which server holds which block.
    pub enum Partition {
        /// By the block's number.
        Hash = "hash",
        /// By capacities learnt while the job runs.
        Flexpara = "flexpara",
        /// Fixed, by the first speeds as the scenario gives them: the yardstick.
        Oracle = "oracle",
    }
}

/// From `iteration` on, counted from 0, the server on host `server` works at `speed`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SpeedChange {
    pub iteration: usize,
    pub server: usize,
    pub speed: f64,
}

pub(super) fn check_all(
    tables: Vec<Keys>,
    fabric: &Fabric,
    folder: &Path,
) -> Result<Vec<Job>, Invalid> {
    if tables.len() > MAX_JOBS {
        return Err(Invalid::new(
            "job",
            format!("{} jobs are too many; allowed: up to {MAX_JOBS}", tables.len()),
        ));
    }
    let mut positions = HashMap::new();
    for (position, keys) in tables.iter().enumerate() {
        let invalid = |message: String| Invalid::new(format_args!("job.{position}.name"), message);
        let name = &keys.name;
        if !(1..=MAX_NAME_CHARS).contains(&name.chars().count()) || name.contains(char::is_control)
        {
            return Err(invalid(format!("allowed: 1 to {MAX_NAME_CHARS} printable characters")));
        }
        if positions.insert(name.clone(), position).is_some() {
            return Err(invalid(format!(
                "an earlier job is also called `{name}`; names must differ"
            )));
        }
    }
    let check = |keys: Keys| {
        let table = format!("job.{}", keys.name);
        keys.check(fabric, folder, &positions).map_err(|invalid| invalid.under(&table))
    };
    let jobs = tables.into_iter().map(check).collect::<Result<Vec<_>, _>>()?;
    jobs.iter().try_for_each(|job| check_leader(job, &jobs))?;
    Ok(jobs)
}

fn check_leader(job: &Job, jobs: &[Job]) -> Result<(), Invalid> {
    let Some(leader) = job.after.map(|position| &jobs[position]) else {
        return Ok(());
    };
    let problem = if leader.name == job.name {
        "a job cannot follow itself".into()
    } else if [job, leader].iter().any(|job| matches!(job.kind, Kind::Solver(_))) {
        "a solver stops when it converges, so it can neither follow nor be followed".into()
    } else if leader.iterations < job.iterations {
        format!(
            "`{}` has only {} of the {} iterations that this job would follow",
            leader.name, leader.iterations, job.iterations
        )
    } else {
        return Ok(());
    };
    Err(Invalid::new(format_args!("job.{}.after", job.name), problem))
}
