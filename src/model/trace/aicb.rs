//! The workloads that AICB writes for SimAI: a line of parallelism, a count, and a row for each layer.
//!
//! A row has the compute time in nanoseconds, the collective and its size, for the forward pass, the
//! input's gradient and the weights' gradient. As in SimAI, the first two collectives block and the
//! third overlaps with later rows. The rows hold one stage's microbatches one after another. SimAI
//! adds the pipeline by a formula; here the stages run 1F1B.

use std::sync::Arc;

use super::Target;
use crate::graph::layout::{DATA, EXPERT, EXPERT_DATA, Layout, TENSOR};
use crate::graph::pipeline::{Pass, Stage};
use crate::graph::{Builder, Collective, Graph, MAX_PROGRAM_NODES, Program, Transfer};
use crate::scenario::flows::{MAX_SIZE, Row, rows};
use crate::scenario::{Error, MAX_HOSTS};
use rocecc_core::units::{Bytes, Span};

const TP_KEY: &str = "model_parallel_npu_group";
const MAX_ROWS: usize = 1_000_000;
const MAX_NANOS: f64 = 3.6e12;
const FORM: &str =
    "a layer is `name -1`, then `compute_ns COLLECTIVE bytes` three times, then `update_ns`";
/// The row with which each microbatch begins.
const FIRST_ROW: &str = "embedding_layer";

struct Phase {
    compute: Span,
    /// With the stream of its group.
    transfer: Option<(usize, Transfer)>,
}

struct Layer {
    begins_microbatch: bool,
    /// Forward, the input's gradient and the weights' gradient.
    phases: [Phase; 3],
}

pub fn is_likely(text: &str) -> bool {
    rows("", text).take(20).any(|row| is_header(&row))
}

fn is_header(row: &Row<'_>) -> bool {
    row.remaining().any(|word| word.to_ascii_lowercase().starts_with(TP_KEY))
}

/// The number after `key`, whose colon may be missing.
fn setting(header: &Row<'_>, key: &str, usual: u64, most: u64) -> Result<u64, Error> {
    let mut row = header.clone();
    while let Some(word) = row.word() {
        let (name, rest) = word.split_once(':').unwrap_or((word, ""));
        if name.eq_ignore_ascii_case(key) {
            return match rest {
                "" => row.field(key, usual..=most),
                _ => Err(row.error(format!("write a space after `{name}:`"))),
            };
        }
    }
    Ok(usual)
}

pub fn parse(name: &str, text: &str, target: Target<'_>) -> Result<Graph, Error> {
    let mut rows = rows(name, text).skip_while(|row| !is_header(row));
    let cut_short = |what: String| {
        Error::new(name, format!("the file is cut short: {what}. Generate it again with AICB"))
    };
    let header = rows.next().ok_or_else(|| cut_short("it has no header".into()))?;
    let degree = |key| setting(&header, key, 1, MAX_HOSTS as u64).map(|it| it as usize);
    let layout = Layout::new(target.ranks, degree(TP_KEY)?, degree("pp")?, degree("ep")?)
        .map_err(|problem| header.error(problem))?;
    let mut count_row = rows.next().ok_or_else(|| cut_short("it has only a header".into()))?;
    let count = count_row.field("the number of layers", 1..=MAX_ROWS)?;
    count_row.end("the second line holds only the number of layers")?;
    if (6 * count * layout.pp) as u64 > MAX_PROGRAM_NODES {
        let nodes = 6 * count * layout.pp;
        return Err(count_row.error(format!(
            "the stages have about {nodes} operations; allowed: up to {MAX_PROGRAM_NODES}"
        )));
    }
    let layers = rows.by_ref().take(count).map(layer).collect::<Result<Vec<_>, _>>()?;
    if layers.len() < count {
        return Err(cut_short(format!("it announces {count} layers and holds {}", layers.len())));
    }
    let activations = Bytes::new(setting(&header, "pp_comm", 0, MAX_SIZE.get())?);
    let microbatches = setting(&header, "ga", 1, MAX_ROWS as u64)? as usize;
    let parts = Parts::new(&layers, microbatches);
    let stage = |number| Stage {
        number,
        stages: layout.pp,
        microbatches: parts.microbatches.len(),
        activations,
    };
    let programs: Vec<_> =
        (0..layout.pp).map(|number| parts.program(layout, stage(number))).collect();
    let mut graph = layout.graph(target.fabric, |stage, _| programs[stage].clone());
    let surplus = rows.filter(|row| layer(row.clone()).is_ok()).count();
    let doubts = [
        (
            surplus > 0,
            format!("it announces {count} layers, so the {surplus} after them are left out"),
        ),
        (
            setting(&header, "checkpoints", 0, u64::MAX)? > 0,
            "recomputation from checkpoints is left out".into(),
        ),
        (
            layout.pp > 1 && parts.microbatches.len() != microbatches,
            format!(
                "its rows do not form {microbatches} equal microbatches that begin with `{FIRST_ROW}`, so the stages run one after another"
            ),
        ),
    ];
    graph
        .warnings
        .extend(doubts.into_iter().filter(|it| it.0).map(|(_, doubt)| format!("{name}: {doubt}")));
    Ok(graph)
}

fn layer(mut row: Row<'_>) -> Result<Layer, Error> {
    if row.remaining().count() < 12 {
        return Err(row.error(format!("the line is cut short: {FORM}")));
    }
    let begins_microbatch = row.word().is_some_and(|name| name.eq_ignore_ascii_case(FIRST_ROW));
    row.field("the dependency", -1..=MAX_ROWS as i64)?;
    let phases = [phase(&mut row, TENSOR)?, phase(&mut row, TENSOR)?, phase(&mut row, DATA)?];
    row.field("the update time", 0.0..=MAX_NANOS)?;
    row.end(FORM).map(|()| Layer { begins_microbatch, phases })
}

/// A collective runs in the group of the `usual` stream, unless its name ends in another.
fn phase(row: &mut Row<'_>, usual: usize) -> Result<Phase, Error> {
    let compute =
        Span::from_secs_f64(row.field("a compute time in nanoseconds", 0.0..=MAX_NANOS)? / 1e9);
    let word = row.word().unwrap_or_default().to_ascii_uppercase();
    let (name, stream) = match (word.strip_suffix("_DP_EP"), word.strip_suffix("_EP")) {
        (Some(name), _) => (name, EXPERT_DATA),
        (_, Some(name)) => (name, EXPERT),
        _ => (word.as_str(), usual),
    };
    let collective = match name {
        "NONE" => None,
        "ALLREDUCE" => Some(Collective::Allreduce),
        "ALLGATHER" => Some(Collective::Allgather),
        "REDUCESCATTER" => Some(Collective::Reducescatter),
        "ALLTOALL" => Some(Collective::Alltoall),
        _ => {
            return Err(row.error(format!(
                "unknown collective {word:?}; allowed: NONE, ALLREDUCE, ALLGATHER, REDUCESCATTER and ALLTOALL, each also with _EP or _DP_EP"
            )));
        }
    };
    let size = Bytes::new(row.field("a size in bytes", 0..=MAX_SIZE.get())?);
    Ok(Phase { compute, transfer: collective.map(|it| (stream, Transfer::new(it, size))) })
}

/// The rows of each microbatch, and those before and after them, which run once a step.
struct Parts<'a> {
    before: &'a [Layer],
    microbatches: Vec<&'a [Layer]>,
    after: &'a [Layer],
}

impl<'a> Parts<'a> {
    fn new(layers: &'a [Layer], microbatches: usize) -> Self {
        let starts: Vec<_> =
            (0..layers.len()).filter(|&row| layers[row].begins_microbatch).collect();
        if let [first, second, ..] = starts[..]
            && let (length, end) = (second - first, first + (second - first) * microbatches)
            && end <= layers.len()
            && starts.iter().copied().eq((first..end).step_by(length))
        {
            let microbatches = layers[first..end].chunks(length).collect();
            return Self { before: &layers[..first], microbatches, after: &layers[end..] };
        }
        Self { before: &[], microbatches: vec![layers], after: &[] }
    }

    fn program(&self, layout: Layout, stage: Stage) -> Arc<Program> {
        let run = |builder: &mut Builder, phase: &Phase, blocks: bool| {
            builder.compute(phase.compute);
            let end = phase.transfer.and_then(|(stream, it)| layout.launch(builder, stream, it));
            end.filter(|_| blocks).into_iter().for_each(|end| builder.wait(end));
        };
        let through = |builder: &mut Builder, pass, layers: &[Layer]| match pass {
            Pass::Forward => layers.iter().for_each(|layer| run(builder, &layer.phases[0], true)),
            Pass::Backward => layers.iter().rev().for_each(|layer| {
                run(builder, &layer.phases[1], true);
                run(builder, &layer.phases[2], false);
            }),
        };
        let mut builder = Builder::default();
        through(&mut builder, Pass::Forward, self.before);
        stage.write(&mut builder, |builder, pass, nth| {
            through(builder, pass, self.microbatches[nth])
        });
        through(&mut builder, Pass::Forward, self.after);
        through(&mut builder, Pass::Backward, self.after);
        through(&mut builder, Pass::Backward, self.before);
        builder.finish()
    }
}
