//! A training step of a transformer, from its shape and its parallelism.
//!
//! It follows Megatron-LM with sequence parallelism and gated feed-forward layers. Every value takes
//! two bytes, and a backward pass has twice the operations of a forward one.

use std::sync::Arc;

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_pcg::Pcg64;

use super::Collective::{self, Allgather, Allreduce, Alltoall, Reducescatter};
use super::layout::{DATA, EXPERT, EXPERT_DATA, Layout, TENSOR};
use super::pipeline::{Pass, Stage};
use super::{Builder, Graph, Mark, Program, Split, Transfer};
use crate::scenario::Fabric;
use rocecc_core::keyword_enum;
use rocecc_core::units::{Bytes, Span};

const VALUE_BYTES: f64 = 2.0;
/// At most, in one pass through one layer.
const NODES_PER_LAYER: u64 = 12;

keyword_enum! {
    /// What data replicas divide among them.
    pub enum Shard {
        /// Nothing: gradients are allreduced.
        None = "none",
        /// The optimizer's state, as in ZeRO-1: one gather of weights and one scatter of gradients a step.
        Optimizer = "optimizer",
        /// Weights too, as in FSDP and ZeRO-3: gathers and scatters for every microbatch.
        Full = "full" | "fsdp",
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Llm {
    pub layers: usize,
    pub hidden: usize,
    pub ffn: usize,
    /// Key and value heads over query heads.
    pub kv_share: f64,
    pub vocab: usize,
    pub sequence: usize,
    /// Sequences in one.
    pub microbatch: usize,
    pub microbatches: usize,
    /// 1 in a dense model.
    pub experts: usize,
    pub top_k: usize,
    /// A layer's k-th busiest expert gets tokens in proportion to `k^-zipf`.
    pub zipf: f64,
    pub shard: Shard,
    /// What a GPU achieves, in operations a second.
    pub flops: f64,
    pub layout: Layout,
}

/// One rank's part of a layer, or of an embedding.
#[derive(Clone, Copy)]
struct Block {
    layer: Option<usize>,
    /// The weights that all replicas hold, and those of experts.
    weights: [Bytes; 2],
    /// The forward time of attention or the embedding, and that of the feed-forward layer.
    times: [Span; 2],
}

impl Llm {
    /// Upper bounds on the nodes of one rank's program, and on how many different programs there are.
    pub fn nodes(&self) -> (u64, u64) {
        let blocks = self.layers.div_ceil(self.layout.pp) as u64 + 2;
        let programs = self.layout.pp * self.variants();
        (2 * NODES_PER_LAYER * blocks * self.microbatches as u64, programs as u64)
    }

    /// Members of an expert group do different work only if their loads differ.
    fn variants(&self) -> usize {
        if self.zipf > 0.0 { self.layout.ep } else { 1 }
    }

    pub fn graph(&self, fabric: &Fabric) -> Graph {
        let variants = self.variants();
        let uneven = (0..self.layers).filter(|_| variants > 1);
        let loads: Vec<_> = uneven.map(|layer| self.load(layer)).collect();
        let programs: Vec<_> = (0..self.layout.pp * variants)
            .map(|nth| self.program(nth / variants, nth % variants, &loads))
            .collect();
        let program =
            |stage: usize, member: usize| programs[stage * variants + member % variants].clone();
        Graph { loads, ..self.layout.graph(fabric, program) }
    }

    /// Each expert group member's share of a layer's tokens. Which experts are busy differs by layer.
    fn load(&self, layer: usize) -> Vec<f64> {
        let mut weights: Vec<_> = (1..=self.experts).map(|k| (k as f64).powf(-self.zipf)).collect();
        weights.shuffle(&mut Pcg64::seed_from_u64(layer as u64));
        let total: f64 = weights.iter().sum();
        let members = weights.chunks(self.experts / self.layout.ep);
        members.map(|own| own.iter().sum::<f64>() / total).collect()
    }

    fn tokens(&self) -> f64 {
        self.sequence as f64 * self.microbatch as f64
    }

    /// A microbatch's values between two layers.
    fn activations(&self) -> Bytes {
        Bytes::from_f64(self.tokens() * self.hidden as f64 * VALUE_BYTES)
    }

    fn blocks(&self, stage: Stage) -> Vec<Block> {
        let (hidden, tp) = (self.hidden as f64, self.layout.tp as f64);
        let bytes = |weights: f64| Bytes::from_f64(weights * VALUE_BYTES / tp);
        let time =
            |products: f64| Span::from_secs_f64(2.0 * products * self.tokens() / tp / self.flops);
        let attention = hidden * hidden * (2.0 + 2.0 * self.kv_share);
        let expert = 3.0 * hidden * self.ffn as f64;
        let weights = match self.experts {
            1 => [bytes(attention + expert), Bytes::ZERO],
            all => [bytes(attention), bytes(expert * (all / self.layout.ep) as f64)],
        };
        // Causal attention takes two products with half of the sequence.
        let scores = self.sequence as f64 * hidden;
        let times = [time(attention + scores), time(expert * self.top_k as f64)];
        let [first, end] = [0, 1].map(|next| (stage.number + next) * self.layers / stage.stages);
        let layers = (first..end).map(|layer| Block { layer: Some(layer), weights, times });
        let table = self.vocab as f64 * hidden;
        let embedding = |time| Block {
            layer: None,
            weights: [bytes(table), Bytes::ZERO],
            times: [time, Span::ZERO],
        };
        let input = (self.vocab > 0 && stage.number == 0).then(|| embedding(Span::ZERO));
        let output = (self.vocab > 0 && stage.is_last()).then(|| embedding(time(table)));
        input.into_iter().chain(layers).chain(output).collect()
    }

    fn program(&self, number: usize, member: usize, loads: &[Vec<f64>]) -> Arc<Program> {
        let (stages, microbatches) = (self.layout.pp, self.microbatches);
        let activations = self.activations() / self.layout.tp as u64;
        let stage = Stage { number, stages, microbatches, activations };
        let (forward, mut builder) = (self.blocks(stage), Builder::default());
        let backward: Vec<_> = forward.iter().rev().copied().collect();
        stage.write(&mut builder, |builder, pass, microbatch| {
            let is_forward = pass == Pass::Forward;
            let blocks = if is_forward { &forward } else { &backward };
            let lookahead = match self.shard {
                Shard::Full => 1,
                Shard::Optimizer if is_forward && microbatch == 0 => blocks.len(),
                _ => 0,
            };
            let reduces = self.shard == Shard::Full || microbatch + 1 == microbatches;
            let reduction = if self.shard == Shard::None { Allreduce } else { Reducescatter };
            let gather = |builder: &mut Builder, block| self.replicas(builder, Allgather, block);
            let mut gathers: Vec<_> =
                blocks[..lookahead].iter().map(|block| gather(builder, block)).collect();
            for (nth, block) in blocks.iter().enumerate() {
                gathers.get(nth).into_iter().flatten().for_each(|&end| builder.wait(end));
                if let Some(next) = blocks.get(nth + lookahead).filter(|_| lookahead > 0) {
                    gathers.push(gather(builder, next));
                }
                let load =
                    block.layer.and_then(|layer| Some((layer as u16, loads.get(layer)?[member])));
                self.pass_through(builder, block, pass, load);
                if !is_forward && reduces {
                    self.replicas(builder, reduction, block);
                }
            }
        });
        builder.finish()
    }

    /// Launches a collective over a block's weights or gradients.
    fn replicas(&self, builder: &mut Builder, collective: Collective, block: &Block) -> Vec<Mark> {
        let launch =
            |(stream, size)| self.layout.launch(builder, stream, Transfer::new(collective, size));
        [DATA, EXPERT_DATA].into_iter().zip(block.weights).filter_map(launch).collect()
    }

    /// `load` is the number of an uneven layer's load, and this rank's share of it.
    fn pass_through(
        &self,
        builder: &mut Builder,
        block: &Block,
        pass: Pass,
        load: Option<(u16, f64)>,
    ) {
        let layout = self.layout;
        let work = if pass == Pass::Forward { 1.0 } else { 2.0 };
        let divided = |builder: &mut Builder, size, time: Span| {
            layout.blocking(builder, TENSOR, Transfer::new(Allgather, size));
            builder.compute(time.scale(work));
            layout.blocking(builder, TENSOR, Transfer::new(Reducescatter, size));
        };
        let attention =
            |builder: &mut Builder| divided(builder, self.activations(), block.times[0]);
        let feed_forward = |builder: &mut Builder| {
            let routed = self.activations() * self.top_k as u64;
            let exchange = |builder: &mut Builder, split: fn(u16) -> Split| {
                let split = load.map_or(Split::Even, |(number, _)| split(number));
                let even = Transfer::new(Alltoall, routed / layout.tp as u64);
                layout.blocking(builder, EXPERT, Transfer { split, ..even });
            };
            let busyness = load.map_or(1.0, |(_, share)| share * layout.ep as f64);
            exchange(builder, Split::ByReceiver);
            divided(builder, routed.scale(busyness), block.times[1].scale(busyness));
            exchange(builder, Split::BySender);
        };
        match (block.layer, pass) {
            (None, _) => builder.compute(block.times[0].scale(work)),
            (_, Pass::Forward) => {
                attention(builder);
                feed_forward(builder);
            }
            (_, Pass::Backward) => {
                feed_forward(builder);
                attention(builder);
            }
        }
    }
}
