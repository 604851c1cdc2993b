//! A real iteration to convergence, which stops when an allreduce says so.

use super::rank::{Io, Pattern};
use super::{Message, RankRecord};
use crate::scenario::{Job, Solver};
use rocecc_core::collective::conditional::{Condition, Conditional, Fold, Note};
use rocecc_core::units::Bytes;

pub(super) const NOTE: Bytes = Bytes::new(Note::BYTES as u64);

/// One rank's share of the problem: heat on a rod that also loses heat along its length, solved by
/// Jacobi sweeps. Rods do not touch, so ranks exchange only their residuals. Later ranks lose heat
/// faster and converge sooner, as the parts of a real mesh do not keep step.
struct Rod {
    temperature: Vec<f64>,
    diagonal: f64,
}

impl Rod {
    fn new(size: Bytes, rank: usize, ranks: usize) -> Self {
        let loss = 0.3 + 0.2 * rank as f64 / ranks as f64;
        Self { temperature: vec![0.0; size.get() as usize / 8], diagonal: 2.0 + loss }
    }

    /// Returns the sum of the squared residuals before the sweep.
    fn sweep(&mut self) -> f64 {
        let (mut left, mut squares) = (0.0, 0.0);
        for at in 0..self.temperature.len() {
            let (here, right) =
                (self.temperature[at], self.temperature.get(at + 1).copied().unwrap_or(0.0));
            let residual = 1.0 + left + right - self.diagonal * here;
            self.temperature[at] += residual / self.diagonal;
            (left, squares) = (here, squares + residual * residual);
        }
        squares
    }
}

pub(super) fn protocol(keys: &Solver, rank: usize) -> Conditional {
    let lowest = if keys.bounded { 0.0 } else { f64::NEG_INFINITY };
    let condition = Condition {
        fold: Fold::Sum,
        threshold: keys.tolerance * keys.tolerance,
        bounds: keys.conditional.then_some(lowest..=f64::INFINITY),
    };
    Conditional::new(&keys.clusters, rank, condition).expect("the scenario checked the clusters")
}

pub(super) struct Member {
    keys: Solver,
    rank: usize,
    size: Bytes,
    iterations: usize,
    rod: Rod,
    protocol: Conditional,
    converged: bool,
}

impl Member {
    pub fn new(job: &Job, keys: &Solver, rank: usize) -> Self {
        Self {
            keys: keys.clone(),
            rank,
            size: job.size,
            iterations: job.iterations,
            rod: Rod::new(job.size, rank, job.hosts.len()),
            protocol: protocol(keys, rank),
            converged: false,
        }
    }

    fn send_notes(&mut self, io: &mut Io<'_>) {
        for (to, note) in self.protocol.take_notes() {
            io.send_data(to, 0, note.to_bytes().into());
        }
    }

    /// How many sweeps the whole problem takes in one process.
    fn sweeps_alone(&self) -> usize {
        let ranks = self.keys.clusters.iter().map(Vec::len).sum();
        let mut rods: Vec<_> = (0..ranks).map(|rank| Rod::new(self.size, rank, ranks)).collect();
        let converges = |_: &usize| {
            let partials = self
                .keys
                .clusters
                .iter()
                .map(|cluster| Fold::Sum.over(cluster.iter().map(|&rank| rods[rank].sweep())));
            Fold::Sum.over(partials) <= self.keys.tolerance * self.keys.tolerance
        };
        (1..=self.iterations).find(converges).unwrap_or(self.iterations)
    }
}

impl Pattern for Member {
    fn begin(&mut self, io: &mut Io<'_>) {
        self.protocol.contribute(self.rod.sweep()).expect("a sum of squares is within the bounds");
        self.send_notes(io);
    }

    fn ended(&mut self, _io: &mut Io<'_>) -> bool {
        let decision = self.protocol.take_decision();
        self.converged = decision == Some(false);
        decision.is_some()
    }

    fn on_received(&mut self, from: usize, message: Message, io: &mut Io<'_>) {
        match Note::from_bytes(&message.data) {
            Some(note) => self.protocol.receive(from, note),
            None => io.record.wrong += NOTE.get(),
        }
        self.send_notes(io);
    }

    fn converged(&self) -> bool {
        self.converged
    }

    fn drained(&mut self, io: &mut Io<'_>) -> bool {
        self.protocol.finish();
        self.send_notes(io);
        self.protocol.is_closed()
    }

    fn audit(&self, record: &mut RankRecord) {
        let tally = self.protocol.tally();
        record.count("rounds_local", tally.local);
        record.count("rounds_hidden", tally.hidden);
        record.count("rounds_waited", tally.waited);
        record.count("distant_messages", tally.distant_notes);
        if self.rank == 0 {
            record.count("converged", self.converged.into());
            record.wrong += self.sweeps_alone().abs_diff(record.iterations.len()) as u64;
        }
    }
}
