//! The order of a pipeline stage's work under 1F1B (Narayanan et al., SC 2021), and its sends.

use super::layout::{FROM_NEXT, FROM_PREVIOUS, TO_NEXT, TO_PREVIOUS};
use super::{Builder, Collective, Transfer};
use rocecc_core::units::Bytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    Forward,
    Backward,
}

#[derive(Clone, Copy)]
pub struct Stage {
    pub number: usize,
    pub stages: usize,
    pub microbatches: usize,
    /// What a rank sends to its peer in the next stage for each microbatch, and gets back.
    pub activations: Bytes,
}

impl Stage {
    pub fn is_last(self) -> bool {
        self.number + 1 == self.stages
    }

    /// Has `work` write each pass of each microbatch. Receives are posted ahead and sends are not
    /// waited for, so both overlap with other microbatches.
    pub fn write(self, builder: &mut Builder, mut work: impl FnMut(&mut Builder, Pass, usize)) {
        let ahead = (self.stages - 1 - self.number).min(self.microbatches);
        let send = Transfer::new(Collective::Send, self.activations);
        let (previous, next) = (self.number > 0, !self.is_last());
        let mut run = |pass, microbatch| {
            let (input, output) = match pass {
                Pass::Forward => (previous.then_some(FROM_PREVIOUS), next.then_some(TO_NEXT)),
                Pass::Backward => (next.then_some(FROM_NEXT), previous.then_some(TO_PREVIOUS)),
            };
            if let Some(stream) = input {
                let arrival = builder.transfer(stream, send, []);
                builder.wait(arrival);
            }
            work(builder, pass, microbatch);
            if let Some(stream) = output {
                builder.launch(stream, send);
            }
        };
        for turn in 0..self.microbatches + ahead {
            if turn < self.microbatches {
                run(Pass::Forward, turn);
            }
            if turn >= ahead {
                run(Pass::Backward, turn - ahead);
            }
        }
    }
}
