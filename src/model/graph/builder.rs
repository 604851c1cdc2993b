//! Writes a program node by node.

use std::sync::Arc;

use super::{Mark, Node, Op, Program, Transfer};
use rocecc_core::units::Span;

/// The stream that [`Builder::compute`] writes to, where a program has one.
pub(super) const MAIN: usize = 0;

#[derive(Default)]
pub struct Builder {
    program: Program,
    /// What the main stream's next node waits for.
    awaited: Vec<Mark>,
}

impl Builder {
    /// Appends to any stream, and returns the end of the new node.
    pub fn push(&mut self, stream: usize, op: Op, after: impl IntoIterator<Item = Mark>) -> Mark {
        let streams = &mut self.program.streams;
        streams.resize_with(streams.len().max(stream + 1), Vec::new);
        // Of each other stream, only the latest mark matters.
        let mut after: Vec<_> = after.into_iter().collect();
        after.retain(|mark| mark.count > 0 && mark.stream as usize != stream);
        after.sort_unstable_by(|a, b| b.cmp(a));
        after.dedup_by_key(|mark| mark.stream);
        streams[stream].push(Node { op, after: after.into() });
        Mark { stream: stream as u32, count: streams[stream].len() as u32 }
    }

    pub fn transfer(
        &mut self,
        stream: usize,
        transfer: Transfer,
        after: impl IntoIterator<Item = Mark>,
    ) -> Mark {
        self.push(stream, Op::Transfer(transfer), after)
    }

    pub fn compute(&mut self, time: Span) {
        if !time.is_zero() {
            let awaited = std::mem::take(&mut self.awaited);
            self.push(MAIN, Op::Compute(time), awaited);
        }
    }

    /// Begins a transfer when the main stream gets here, and lets that go on beside it.
    pub fn launch(&mut self, stream: usize, transfer: Transfer) -> Mark {
        let count = self.program.streams.get(MAIN).map_or(0, Vec::len) as u32;
        let after = [&self.awaited[..], &[Mark { stream: MAIN as u32, count }]].concat();
        self.transfer(stream, transfer, after)
    }

    /// Holds the main stream here until `mark`.
    pub fn wait(&mut self, mark: Mark) {
        match self.awaited.iter_mut().find(|it| it.stream == mark.stream) {
            Some(earlier) => *earlier = mark.max(*earlier),
            None => self.awaited.push(mark),
        }
    }

    /// A transfer that the main stream waits for.
    pub fn blocking(&mut self, stream: usize, transfer: Transfer) {
        let end = self.launch(stream, transfer);
        self.wait(end);
    }

    pub fn finish(self) -> Arc<Program> {
        Arc::new(self.program)
    }
}
