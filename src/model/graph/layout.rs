//! Megatron-LM's order of ranks: tensor peers are adjacent, then come data replicas, then stages.
//! Adjacent replicas share out the experts.

use std::sync::Arc;

use super::{Builder, Graph, Mark, Program, Role, Transfer};
use crate::scenario::Fabric;

// The streams after the main one.
pub const TENSOR: usize = 1;
pub const EXPERT: usize = 2;
pub const DATA: usize = 3;
/// Among the replicas that hold the same experts.
pub const EXPERT_DATA: usize = 4;
pub(super) const TO_NEXT: usize = 5;
pub(super) const FROM_PREVIOUS: usize = 6;
pub(super) const TO_PREVIOUS: usize = 7;
pub(super) const FROM_NEXT: usize = 8;

/// The degrees of tensor, data, pipeline and expert parallelism.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub tp: usize,
    pub dp: usize,
    pub pp: usize,
    pub ep: usize,
}

impl Layout {
    /// Data parallelism takes what the others leave of the `ranks`.
    pub fn new(ranks: usize, tp: usize, pp: usize, ep: usize) -> Result<Self, String> {
        let least = tp.saturating_mul(pp).saturating_mul(ep);
        if least == 0 || !ranks.is_multiple_of(least) {
            return Err(format!(
                "tp {tp}, pp {pp} and ep {ep} need a multiple of {least} GPUs, and the job has {ranks}"
            ));
        }
        Ok(Self { tp, dp: ranks / (tp * pp), pp, ep })
    }

    /// The role of a stream's groups, the distance between their members, and their size.
    fn groups(self, stream: usize) -> (Role, usize, usize) {
        let Self { tp, dp, ep, .. } = self;
        match stream {
            TENSOR => (Role::Tensor, 1, tp),
            EXPERT => (Role::Expert, tp, ep),
            DATA => (Role::Data, tp, dp),
            _ => (Role::Data, tp * ep, dp / ep),
        }
    }

    /// [`Builder::launch`], unless the stream's group is one rank or there is nothing to send.
    pub fn launch(self, builder: &mut Builder, stream: usize, transfer: Transfer) -> Option<Mark> {
        let is_needed = self.groups(stream).2 > 1 && !transfer.size.is_zero();
        is_needed.then(|| builder.launch(stream, transfer))
    }

    /// The same for [`Builder::blocking`].
    pub fn blocking(self, builder: &mut Builder, stream: usize, transfer: Transfer) {
        self.launch(builder, stream, transfer).into_iter().for_each(|end| builder.wait(end));
    }

    /// `program` gives that of a stage and of a place in the expert group.
    pub fn graph(self, fabric: &Fabric, program: impl Fn(usize, usize) -> Arc<Program>) -> Graph {
        let (stage, ranks) = (self.tp * self.dp, self.tp * self.dp * self.pp);
        let programs = (0..ranks).map(|rank| program(rank / stage, rank / self.tp % self.ep));
        let mut graph = Graph::new(fabric, programs);
        for stream in [TENSOR, EXPERT, DATA, EXPERT_DATA] {
            let (role, stride, size) = self.groups(stream);
            graph.tile(role, stream, stride, size);
        }
        for rank in 0..ranks - stage {
            graph.add_group(Role::Pipeline, [(rank, TO_NEXT), (rank + stage, FROM_PREVIOUS)]);
            graph.add_group(Role::Pipeline, [(rank + stage, TO_PREVIOUS), (rank, FROM_NEXT)]);
        }
        graph
    }
}

impl Graph {
    /// Puts every rank that uses `stream` into a group of `size` ranks that lie `stride` apart.
    pub fn tile(&mut self, role: Role, stream: usize, stride: usize, size: usize) {
        for first in (0..self.ranks.len()).filter(|rank| (rank / stride).is_multiple_of(size)) {
            if self.ranks[first].program.streams.get(stream).is_some_and(|it| !it.is_empty()) {
                self.add_group(role, (0..size).map(|nth| (first + nth * stride, stream)));
            }
        }
    }
}
