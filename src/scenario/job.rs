//! The `[[job]]` tables.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;

use super::distribution::Distribution;
use super::document::within;
use super::flows::{self, Flow, MAX_FLOWS, MAX_SIZE};
use super::hosts::HostList;
use super::{Fabric, Invalid, MAX_JOBS};
use crate::collective::{Schedule, Spread};
use crate::units::{Bytes, Span};
use crate::{cc, keyword_enum};

const MAX_NAME_CHARS: usize = 64;
const MAX_QPS: usize = 64;
const MAX_ITERATIONS: usize = 1_000_000;
/// Each member records each of its iterations.
const MAX_MEMBER_ITERATIONS: usize = 50_000_000;
const MAX_ALLTOALL_HOSTS: usize = 4_096;
const MAX_SPAN: Span = Span::secs(3_600);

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
}

#[derive(Clone, Debug)]
pub enum Kind {
    Allreduce(Allreduce),
    /// Every other member sends `size` to the last.
    Incast,
    /// Every member sends `size` in all, in equal parts to the others.
    Alltoall,
    Flows(Arrivals),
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
    Random {
        sizes: Distribution,
        load: f64,
        duration: Span,
    },
}

keyword_enum! {
    enum KindName {
        Allreduce = "allreduce",
        Incast = "incast",
        Alltoall = "alltoall",
        Flows = "flows",
    }
}

keyword_enum! {
    enum Algorithm {
        Ring = "ring",
    }
}

/// Each check takes the keys that it understands, so any that remain belong to another kind.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Keys {
    name: String,
    kind: KindName,
    start: Option<Span>,
    size: Option<Bytes>,
    iterations: Option<usize>,
    compute: Option<Span>,
    jitter: Option<Span>,
    cc: Option<cc::Name>,
    qps: Option<usize>,
    spread: Option<Spread>,
    paced: Option<bool>,
    after: Option<String>,
    hosts: Option<HostList>,
    algorithm: Option<Algorithm>,
    from: Option<HostList>,
    to: Option<HostList>,
    file: Option<String>,
    distribution: Option<String>,
    load: Option<f64>,
    duration: Option<Span>,
}

pub(super) fn check_all(
    tables: Vec<Keys>,
    fabric: &Fabric,
    folder: &Path,
) -> Result<Vec<Job>, Invalid> {
    if tables.len() > MAX_JOBS {
        return Err(Invalid::new(
            "job",
            format!(
                "{} jobs are too many; allowed: up to {MAX_JOBS}",
                tables.len()
            ),
        ));
    }
    let mut positions = HashMap::new();
    for (position, keys) in tables.iter().enumerate() {
        let invalid = |message: String| Invalid::new(format_args!("job.{position}.name"), message);
        let name = &keys.name;
        if !(1..=MAX_NAME_CHARS).contains(&name.chars().count()) || name.contains(char::is_control)
        {
            return Err(invalid(format!(
                "allowed: 1 to {MAX_NAME_CHARS} printable characters"
            )));
        }
        if positions.insert(name.clone(), position).is_some() {
            return Err(invalid(format!(
                "an earlier job is also called `{name}`; names must differ"
            )));
        }
    }
    let check = |keys: Keys| {
        let table = format!("job.{}", keys.name);
        keys.check(fabric, folder, &positions)
            .map_err(|invalid| invalid.under(&table))
    };
    let jobs = tables
        .into_iter()
        .map(check)
        .collect::<Result<Vec<_>, _>>()?;
    jobs.iter().try_for_each(|job| check_leader(job, &jobs))?;
    Ok(jobs)
}

fn check_leader(job: &Job, jobs: &[Job]) -> Result<(), Invalid> {
    let Some(leader) = job.after.map(|position| &jobs[position]) else {
        return Ok(());
    };
    let problem = if leader.name == job.name {
        "a job cannot follow itself".into()
    } else if leader.iterations < job.iterations {
        format!(
            "`{}` has only {} of the {} iterations that this job would follow",
            leader.name, leader.iterations, job.iterations
        )
    } else {
        return Ok(());
    };
    Err(Invalid::new(
        format_args!("job.{}.after", job.name),
        problem,
    ))
}

impl Keys {
    fn check(
        mut self,
        fabric: &Fabric,
        folder: &Path,
        positions: &HashMap<String, usize>,
    ) -> Result<Job, Invalid> {
        let (kind, hosts) = match self.kind {
            KindName::Allreduce => {
                self.algorithm.take();
                (
                    Kind::Allreduce(Allreduce {
                        schedule: Schedule::Ring,
                    }),
                    self.members(fabric, usize::MAX)?,
                )
            }
            KindName::Incast => (Kind::Incast, self.incast(fabric)?),
            KindName::Alltoall => (Kind::Alltoall, self.members(fabric, MAX_ALLTOALL_HOSTS)?),
            KindName::Flows => self.flows(fabric, folder)?,
        };
        let span =
            |key, span: Option<Span>| within(key, span.unwrap_or_default(), Span::ZERO..=MAX_SPAN);
        let size = match kind {
            Kind::Flows(_) => Bytes::ZERO,
            _ => within(
                "size",
                needed("size", self.size.take(), self.kind)?,
                Bytes::new(1)..=MAX_SIZE,
            )?,
        };
        let most_iterations = match kind {
            Kind::Flows(_) => 1,
            _ => MAX_ITERATIONS.min(MAX_MEMBER_ITERATIONS / hosts.len()),
        };
        self.refuse_the_rest()?;
        Ok(Job {
            start: span("start", self.start)?,
            iterations: within(
                "iterations",
                self.iterations.unwrap_or(1),
                1..=most_iterations,
            )?,
            compute: span("compute", self.compute)?,
            jitter: span("jitter", self.jitter)?,
            cc: self.cc,
            qps: within("qps", self.qps.unwrap_or(1), 1..=MAX_QPS)?,
            spread: self.spread.unwrap_or(Spread::Adaptive),
            paced: self.paced.unwrap_or(true),
            after: self
                .after
                .map(|name| position_of(&name, positions))
                .transpose()?,
            name: self.name,
            kind,
            hosts,
            size,
        })
    }

    fn members(&mut self, fabric: &Fabric, most: usize) -> Result<Vec<usize>, Invalid> {
        let list = self
            .hosts
            .take()
            .unwrap_or_else(|| HostList::all(fabric.hosts));
        let hosts = list.resolve("hosts", fabric.hosts)?;
        let most = most.min(fabric.hosts);
        if !(2..=most).contains(&hosts.len()) {
            return Err(Invalid::new(
                "hosts",
                format!("{} listed; allowed: 2 to {most} hosts", hosts.len()),
            ));
        }
        Ok(hosts)
    }

    fn incast(&mut self, fabric: &Fabric) -> Result<Vec<usize>, Invalid> {
        let senders = needed("from", self.from.take(), self.kind)?.resolve("from", fabric.hosts)?;
        let [to] = needed("to", self.to.take(), self.kind)?.resolve("to", fabric.hosts)?[..] else {
            return Err(Invalid::new("to", "an incast has one receiver"));
        };
        if senders.contains(&to) {
            return Err(Invalid::new(
                "to",
                format!("host {to} is also in `from`; a host cannot send to itself"),
            ));
        }
        Ok([senders, vec![to]].concat())
    }

    fn flows(&mut self, fabric: &Fabric, folder: &Path) -> Result<(Kind, Vec<usize>), Invalid> {
        if let Some(file) = self.file.take() {
            let flows = flows::read(&folder.join(file), fabric.hosts)
                .map_err(|error| Invalid::new("file", error))?;
            let hosts: std::collections::BTreeSet<_> =
                flows.iter().flat_map(|flow| [flow.src, flow.dst]).collect();
            return Ok((
                Kind::Flows(Arrivals::Listed(flows.into())),
                hosts.into_iter().collect(),
            ));
        }
        let name = self.distribution.take().ok_or_else(|| {
            Invalid::new(
                "distribution",
                "a flows job needs `file`, or `distribution`, `load` and `duration`",
            )
        })?;
        let sizes = Distribution::find(&name, folder)
            .map_err(|error| Invalid::new("distribution", error))?;
        let hosts = self.members(fabric, usize::MAX)?;
        let load = within(
            "load",
            needed("load", self.load.take(), self.kind)?,
            0.001..=1.0,
        )?;
        let between_flows = sizes.mean() / (fabric.link_rate * (load * hosts.len() as f64));
        let longest = (between_flows * MAX_FLOWS as u64).min(MAX_SPAN);
        let duration = within(
            "duration",
            needed("duration", self.duration.take(), self.kind)?,
            Span::micros(1)..=longest,
        )?;
        Ok((
            Kind::Flows(Arrivals::Random {
                sizes,
                load,
                duration,
            }),
            hosts,
        ))
    }

    fn refuse_the_rest(&self) -> Result<(), Invalid> {
        const RANDOM_FLOWS: &str = "flows without a `file`";
        let unused = [
            ("size", self.size.is_some(), "every kind but flows"),
            (
                "hosts",
                self.hosts.is_some(),
                "allreduce, alltoall and flows without a `file`",
            ),
            ("algorithm", self.algorithm.is_some(), "allreduce"),
            ("from", self.from.is_some(), "incast"),
            ("to", self.to.is_some(), "incast"),
            ("file", self.file.is_some(), "flows"),
            ("distribution", self.distribution.is_some(), RANDOM_FLOWS),
            ("load", self.load.is_some(), RANDOM_FLOWS),
            ("duration", self.duration.is_some(), RANDOM_FLOWS),
        ];
        match unused.iter().find(|(_, present, _)| *present) {
            Some((key, _, owners)) => Err(Invalid::new(
                key,
                format!(
                    "this {} job has no such key; it is allowed for {owners}",
                    self.kind
                ),
            )),
            None => Ok(()),
        }
    }
}

fn needed<T>(key: &str, value: Option<T>, kind: KindName) -> Result<T, Invalid> {
    value.ok_or_else(|| Invalid::new(key, format!("a job of kind {kind} needs this key")))
}

fn position_of(name: &str, positions: &HashMap<String, usize>) -> Result<usize, Invalid> {
    positions.get(name).copied().ok_or_else(|| {
        let mut names: Vec<_> = positions.keys().map(String::as_str).collect();
        names.sort_unstable();
        Invalid::new(
            "after",
            format!("there is no job `{name}`; allowed: {}", names.join(", ")),
        )
    })
}
