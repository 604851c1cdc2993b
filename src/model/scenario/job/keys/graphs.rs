//! The keys of the jobs that are graphs: single collectives, sends, language models and traces.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use super::{Keys, MAX_ALLTOALL_HOSTS, MAX_SIZE, MAX_SPAN, needed};
use crate::graph::layout::Layout;
use crate::graph::llm::{Llm, Shard};
use crate::graph::{
    Builder, Collective, Graph, MAX_NODES_RUN, MAX_PROGRAM_NODES, Op, Role, Transfer,
};
use crate::scenario::document::within;
use crate::scenario::{Allreduce, Fabric, Invalid, Kind};
use crate::trace;
use rocecc_core::collective::Schedule;
use rocecc_core::units::{Bytes, Span};

const MAX_LAYERS: usize = 4_096;
const MAX_WIDTH: usize = 1 << 24;
const MAX_COUNT: usize = 1 << 16;

/// Gives a job of one transfer its graph. Where servers have NVLink, every engine must use that.
pub(super) fn of_one_transfer(
    kind: Kind,
    fabric: &Fabric,
    ranks: usize,
    size: Bytes,
) -> (Kind, Option<Graph>) {
    let collective = match kind {
        Kind::Allreduce(Allreduce { schedule: Schedule::Ring }) => Collective::Allreduce,
        Kind::Alltoall => Collective::Exchange,
        Kind::Incast => Collective::Send,
        Kind::Collective(collective) => collective,
        _ => return (kind, None),
    };
    let mut graph = Graph::of_one(fabric, ranks, Transfer::new(collective, size));
    let has_nvlink = fabric.gpus > 1 && collective != Collective::Send;
    graph.is_eager = collective == Collective::Exchange && !has_nvlink;
    (if has_nvlink { Kind::Collective(collective) } else { kind }, Some(graph))
}

impl Keys {
    /// The n-th GPU of `from` sends to the n-th of `to`.
    pub(super) fn sends(&mut self, fabric: &Fabric) -> Result<(Vec<usize>, Graph), Invalid> {
        let from = needed("from", self.from.take(), self.kind)?.resolve("from", fabric)?;
        let to = needed("to", self.to.take(), self.kind)?.resolve("to", fabric)?;
        if from.len() != to.len() || from.iter().zip(&to).any(|(from, to)| from == to) {
            return Err(Invalid::new("to", "list one other host for each host in `from`"));
        }
        let hosts = Vec::from_iter(BTreeSet::from_iter(from.iter().chain(&to).copied()));
        let rank_of: HashMap<usize, usize> = hosts.iter().copied().zip(0..).collect();
        let transfer = Transfer::new(Collective::Send, needed("size", self.size, self.kind)?);
        let mut builders: Vec<_> = hosts.iter().map(|_| Builder::default()).collect();
        let pairs = from.iter().zip(&to).map(|(from, to)| [(rank_of[from], 0), (rank_of[to], 1)]);
        for (rank, stream) in pairs.clone().flatten() {
            builders[rank].transfer(stream, transfer, []);
        }
        let mut graph = Graph::new(fabric, builders.into_iter().map(Builder::finish));
        pairs.for_each(|pair| graph.add_group(Role::Pipeline, pair));
        Ok((hosts, graph))
    }

    pub(super) fn trace(
        &mut self,
        fabric: &Fabric,
        folder: &Path,
    ) -> Result<(Vec<usize>, Graph), Invalid> {
        let hosts = self.members(fabric, usize::MAX)?;
        let path = folder.join(needed("file", self.file.take(), self.kind)?);
        let target = trace::Target { fabric, ranks: hosts.len(), flops: self.flops()? };
        let graph = trace::read(&path, target).map_err(|error| Invalid::new("file", error))?;
        self.check_work("file", graph.nodes())?;
        Ok((hosts, check_sizes(graph, ["file", "file"])?))
    }

    pub(super) fn llm(&mut self, fabric: &Fabric) -> Result<(Vec<usize>, Graph), Invalid> {
        let (hosts, kind) = (self.members(fabric, usize::MAX)?, self.kind);
        let given =
            |key, value: Option<usize>, most| within(key, needed(key, value, kind)?, 1..=most);
        let or =
            |key, value: Option<usize>, usual, most| within(key, value.unwrap_or(usual), 1..=most);
        let layers = given("layers", self.layers.take(), MAX_LAYERS)?;
        let hidden = given("hidden", self.hidden.take(), MAX_WIDTH)?;
        let experts = or("experts", self.experts.take(), 1, MAX_COUNT)?;
        let ep = or("ep", self.ep.take(), 1, MAX_ALLTOALL_HOSTS)?;
        if !experts.is_multiple_of(ep) {
            return Err(Invalid::new(
                "ep",
                format!("it must divide `experts`, which is {experts}"),
            ));
        }
        let tp = or("tp", self.tp.take(), 1, MAX_COUNT)?;
        let pp = or("pp", self.pp.take(), 1, layers)?;
        let layout = Layout::new(hosts.len(), tp, pp, ep).map_err(|it| Invalid::new("tp", it))?;
        if let Some(dp) = self.dp.take().filter(|&dp| dp != layout.dp) {
            let message = format!(
                "tp {tp} and pp {pp} leave {} replicas on the job's {} GPUs, not {dp}; change `hosts`, or remove this key",
                layout.dp,
                hosts.len()
            );
            return Err(Invalid::new("dp", message));
        }
        let kv_share = match (self.heads.take(), self.kv_heads.take()) {
            (_, None) => 1.0,
            (heads, kv_heads) => {
                let heads = heads.ok_or_else(|| Invalid::new("kv_heads", "also give `heads`"))?;
                given("kv_heads", kv_heads, within("heads", heads, 1..=MAX_COUNT)?)? as f64
                    / heads as f64
            }
        };
        let llm = Llm {
            layers,
            hidden,
            ffn: or("ffn", self.ffn.take(), hidden * 8 / 3, 3 * MAX_WIDTH)?,
            kv_share,
            vocab: within("vocab", self.vocab.take().unwrap_or(0), 0..=MAX_WIDTH)?,
            sequence: given("sequence", self.sequence.take(), MAX_WIDTH)?,
            microbatch: or("microbatch", self.microbatch.take(), 1, MAX_COUNT)?,
            microbatches: or("microbatches", self.microbatches.take(), 1, MAX_COUNT)?,
            experts,
            top_k: or("top_k", self.top_k.take(), experts.min(2), experts)?,
            zipf: within("zipf", self.zipf.take().unwrap_or(0.0), 0.0..=4.0)?,
            shard: self.shard.take().unwrap_or(Shard::None),
            flops: needed("tflops", self.flops()?, kind)?,
            layout,
        };
        let (nodes, programs) = llm.nodes();
        if nodes * programs > MAX_PROGRAM_NODES {
            let message = format!(
                "the stages have about {} operations in all; allowed: up to {MAX_PROGRAM_NODES}. Use fewer microbatches or layers",
                nodes * programs
            );
            return Err(Invalid::new("microbatches", message));
        }
        self.check_work("microbatches", nodes * hosts.len() as u64)?;
        Ok((hosts, check_sizes(llm.graph(fabric), ["hidden", "tflops"])?))
    }

    fn flops(&mut self) -> Result<Option<f64>, Invalid> {
        self.tflops.take().map(|it| Ok(within("tflops", it, 1e-6..=1e9)? * 1e12)).transpose()
    }

    fn check_work(&self, key: &str, nodes_in_step: u64) -> Result<(), Invalid> {
        let nodes = nodes_in_step.saturating_mul(self.iterations.unwrap_or(1) as u64);
        if nodes <= MAX_NODES_RUN {
            return Ok(());
        }
        let message = format!(
            "the ranks would run about {nodes} operations in all; allowed: up to {MAX_NODES_RUN}. Use fewer iterations or hosts, or a shorter step"
        );
        Err(Invalid::new(if nodes_in_step > MAX_NODES_RUN { key } else { "iterations" }, message))
    }
}

/// Refuses a step with too large a transfer or too much compute, under the first or the second key.
fn check_sizes(graph: Graph, [size_key, time_key]: [&str; 2]) -> Result<Graph, Invalid> {
    for stream in graph.programs().flat_map(|program| &program.streams) {
        let mut compute = Span::ZERO;
        for node in stream {
            match node.op {
                Op::Transfer(Transfer { size, .. }) if size > MAX_SIZE => {
                    let message = format!("a transfer has {size:.1}; allowed: up to {MAX_SIZE}");
                    return Err(Invalid::new(size_key, message));
                }
                Op::Compute(time) => compute += time,
                _ => {}
            }
        }
        if compute > MAX_SPAN {
            let message = format!("a step computes for {compute:.0}; allowed: up to {MAX_SPAN}");
            return Err(Invalid::new(time_key, message));
        }
    }
    Ok(graph)
}
