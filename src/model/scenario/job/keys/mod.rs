//! From the keys of one `[[job]]` table to a job.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;

use super::{Arrivals, Job, Kind, Partition, SpeedChange};
use crate::graph::Collective;
use crate::graph::llm::Shard;
use crate::scenario::distribution::Distribution;
use crate::scenario::document::within;
use crate::scenario::flows::{self, MAX_FLOWS, MAX_SIZE};
use crate::scenario::hosts::HostList;
use crate::scenario::{Fabric, Invalid};
use rocecc_core::collective::Spread;
use rocecc_core::units::{Bytes, Span};
use rocecc_core::{cc, keyword_enum};

mod graphs;
mod training;

const MAX_QPS: usize = 64;
/// NCCL has at least so many channels to each peer.
const NCCL_QPS: usize = 2;
const MAX_ITERATIONS: usize = 1_000_000;
/// Each member records each of its iterations.
const MAX_MEMBER_ITERATIONS: usize = 50_000_000;
const MAX_ALLTOALL_HOSTS: usize = 4_096;
const MAX_SPAN: Span = Span::secs(3_600);

keyword_enum! {
    enum KindName {
        Allreduce = "allreduce",
        Incast = "incast",
        Alltoall = "alltoall",
        Allgather = "allgather" | "all-gather",
        Reducescatter = "reducescatter" | "reduce-scatter",
        Send = "send",
        Llm = "llm",
        Trace = "trace",
        Flows = "flows",
        ParameterServer = "parameter-server",
    }
}

keyword_enum! {
    enum Algorithm {
        Ring = "ring",
        Hierarchical = "hierarchical",
        Conditional = "conditional",
    }
}

/// Each check takes the keys that it understands, so any that remain belong to another kind.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(in crate::scenario) struct Keys {
    pub(super) name: String,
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
    clusters: Option<Vec<HostList>>,
    tolerance: Option<f64>,
    bounded: Option<bool>,
    workers: Option<HostList>,
    servers: Option<HostList>,
    partition: Option<Partition>,
    blocks: Option<usize>,
    zipf: Option<f64>,
    update: Option<Span>,
    exponent: Option<f64>,
    speeds: Option<Vec<f64>>,
    change: Option<Vec<SpeedChange>>,
    layers: Option<usize>,
    hidden: Option<usize>,
    ffn: Option<usize>,
    heads: Option<usize>,
    kv_heads: Option<usize>,
    vocab: Option<usize>,
    sequence: Option<usize>,
    microbatch: Option<usize>,
    microbatches: Option<usize>,
    experts: Option<usize>,
    top_k: Option<usize>,
    tp: Option<usize>,
    pp: Option<usize>,
    dp: Option<usize>,
    ep: Option<usize>,
    shard: Option<Shard>,
    tflops: Option<f64>,
}

impl Keys {
    pub(super) fn check(
        mut self,
        fabric: &Fabric,
        folder: &Path,
        positions: &HashMap<String, usize>,
    ) -> Result<Job, Invalid> {
        let mut graph = None;
        let mut built = |kind, (hosts, own)| {
            graph = Some(own);
            (kind, hosts)
        };
        let (kind, hosts) = match self.kind {
            KindName::Llm => built(Kind::Step, self.llm(fabric)?),
            KindName::Trace => built(Kind::Step, self.trace(fabric, folder)?),
            KindName::Send => built(Kind::Collective(Collective::Send), self.sends(fabric)?),
            KindName::Allgather => {
                (Kind::Collective(Collective::Allgather), self.members(fabric, usize::MAX)?)
            }
            KindName::Reducescatter => {
                (Kind::Collective(Collective::Reducescatter), self.members(fabric, usize::MAX)?)
            }
            KindName::Allreduce => self.allreduce(fabric)?,
            KindName::ParameterServer => self.parameter_server(fabric)?,
            KindName::Incast => (Kind::Incast, self.incast(fabric)?),
            KindName::Alltoall => (Kind::Alltoall, self.members(fabric, MAX_ALLTOALL_HOSTS)?),
            KindName::Flows => self.flows(fabric, folder)?,
        };
        let span =
            |key, span: Option<Span>| within(key, span.unwrap_or_default(), Span::ZERO..=MAX_SPAN);
        let size = match kind {
            Kind::Flows(_) | Kind::Step => Bytes::ZERO,
            _ => within(
                "size",
                needed("size", self.size.take(), self.kind)?,
                training::sizes(&kind, hosts.len()).unwrap_or(Bytes::new(1)..=MAX_SIZE),
            )?,
        };
        let most_iterations = match kind {
            Kind::Flows(_) => 1,
            _ => MAX_ITERATIONS.min(MAX_MEMBER_ITERATIONS / hosts.len()),
        };
        self.refuse_the_rest()?;
        let usual_qps = if matches!(kind, Kind::Step) { NCCL_QPS } else { 1 };
        let (kind, graph) = match graph {
            None => graphs::of_one_transfer(kind, fabric, hosts.len(), size),
            graph => (kind, graph),
        };
        Ok(Job {
            start: span("start", self.start)?,
            iterations: within("iterations", self.iterations.unwrap_or(1), 1..=most_iterations)?,
            compute: span("compute", self.compute)?,
            jitter: span("jitter", self.jitter)?,
            cc: self.cc,
            qps: within("qps", self.qps.unwrap_or(usual_qps), 1..=MAX_QPS)?,
            spread: self.spread.unwrap_or(Spread::Adaptive),
            paced: self.paced.unwrap_or(true),
            after: self.after.map(|name| position_of(&name, positions)).transpose()?,
            name: self.name,
            kind,
            hosts,
            size,
            graph: graph.map(Arc::new),
        })
    }

    fn members(&mut self, fabric: &Fabric, most: usize) -> Result<Vec<usize>, Invalid> {
        let list = self.hosts.take().unwrap_or_else(|| HostList::all(fabric.servers()));
        let hosts = list.resolve("hosts", fabric)?;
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
        let senders = needed("from", self.from.take(), self.kind)?.resolve("from", fabric)?;
        let nics = needed("to", self.to.take(), self.kind)?.resolve("to", fabric)?;
        if nics.len() > fabric.gpus {
            return Err(Invalid::new("to", "an incast has one receiver"));
        }
        let to = nics[0];
        if senders.contains(&to) {
            return Err(Invalid::new(
                "to",
                format!(
                    "host {} is also in `from`; a host cannot send to itself",
                    to / fabric.gpus
                ),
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
            return Ok((Kind::Flows(Arrivals::Listed(flows.into())), hosts.into_iter().collect()));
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
        let load = within("load", needed("load", self.load.take(), self.kind)?, 0.001..=1.0)?;
        let between_flows = sizes.mean() / (fabric.link_rate * (load * hosts.len() as f64));
        let longest = (between_flows * MAX_FLOWS as u64).min(MAX_SPAN);
        let duration = within(
            "duration",
            needed("duration", self.duration.take(), self.kind)?,
            Span::micros(1)..=longest,
        )?;
        Ok((Kind::Flows(Arrivals::Random { sizes, load, duration }), hosts))
    }

    fn refuse_the_rest(&self) -> Result<(), Invalid> {
        const RANDOM_FLOWS: &str = "flows without a `file`";
        const SERVER: &str = "parameter-server";
        let unused = [
            ("size", self.size.is_some(), "every kind but flows, llm and trace"),
            ("hosts", self.hosts.is_some(), "collectives, llm, trace and flows without a `file`"),
            ("algorithm", self.algorithm.is_some(), "allreduce"),
            ("from", self.from.is_some(), "incast and send"),
            ("to", self.to.is_some(), "incast and send"),
            ("file", self.file.is_some(), "flows and trace"),
            ("distribution", self.distribution.is_some(), RANDOM_FLOWS),
            ("load", self.load.is_some(), RANDOM_FLOWS),
            ("duration", self.duration.is_some(), RANDOM_FLOWS),
            ("clusters", self.clusters.is_some(), "allreduce"),
            ("tolerance", self.tolerance.is_some(), "allreduce"),
            ("bounded", self.bounded.is_some(), "allreduce with a `tolerance`"),
            ("workers", self.workers.is_some(), SERVER),
            ("servers", self.servers.is_some(), SERVER),
            ("partition", self.partition.is_some(), SERVER),
            ("blocks", self.blocks.is_some(), SERVER),
            ("zipf", self.zipf.is_some(), "parameter-server and llm"),
            ("update", self.update.is_some(), SERVER),
            ("exponent", self.exponent.is_some(), SERVER),
            ("speeds", self.speeds.is_some(), SERVER),
            ("change", self.change.is_some(), SERVER),
            ("layers", self.layers.is_some(), "llm"),
            ("hidden", self.hidden.is_some(), "llm"),
            ("ffn", self.ffn.is_some(), "llm"),
            ("heads", self.heads.is_some(), "llm"),
            ("kv_heads", self.kv_heads.is_some(), "llm"),
            ("vocab", self.vocab.is_some(), "llm"),
            ("sequence", self.sequence.is_some(), "llm"),
            ("microbatch", self.microbatch.is_some(), "llm"),
            ("microbatches", self.microbatches.is_some(), "llm"),
            ("experts", self.experts.is_some(), "llm"),
            ("top_k", self.top_k.is_some(), "llm"),
            ("tp", self.tp.is_some(), "llm"),
            ("pp", self.pp.is_some(), "llm"),
            ("dp", self.dp.is_some(), "llm"),
            ("ep", self.ep.is_some(), "llm"),
            ("shard", self.shard.is_some(), "llm"),
            ("tflops", self.tflops.is_some(), "llm and trace"),
        ];
        match unused.iter().find(|(_, present, _)| *present) {
            Some((key, _, owners)) => Err(Invalid::new(
                key,
                format!("this {} job has no such key; it is allowed for {owners}", self.kind),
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
        Invalid::new("after", format!("there is no job `{name}`; allowed: {}", names.join(", ")))
    })
}
