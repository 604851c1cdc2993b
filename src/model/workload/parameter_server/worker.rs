//! A worker: pushes gradients, and waits for the new parameters.

use super::capacity::Planner;
use super::{Layout, Move, encode, model};
use crate::scenario::Job;
use crate::workload::rank::{Io, Pattern};
use crate::workload::{Message, RankRecord};
use rocecc_core::units::{Span, Time};

pub(super) struct Worker {
    rank: usize,
    iterations: usize,
    layout: Layout,
    parameters: Vec<f32>,
    pushed: Time,
    /// How long each server took to answer the push.
    answers: Vec<Option<Span>>,
    /// What the replies say will move after this iteration.
    announced: Vec<Move>,
    planner: Option<Planner>,
    /// What the next push announces.
    planned: Vec<Move>,
}

impl Worker {
    pub fn new(job: &Job, rank: usize, layout: Layout, planner: Option<Planner>) -> Self {
        Self {
            rank,
            iterations: job.iterations,
            parameters: vec![0.0; layout.parameters()],
            pushed: Time::ZERO,
            answers: vec![None; layout.servers],
            announced: Vec::new(),
            layout,
            planner,
            planned: Vec::new(),
        }
    }
}

impl Pattern for Worker {
    fn begin(&mut self, io: &mut Io<'_>) {
        let Self { rank, layout, parameters, .. } = self;
        let moves = std::mem::take(&mut self.planned);
        self.pushed = io.now;
        for server in (0..layout.servers).map(|turn| (*rank + turn) % layout.servers) {
            let gradients = layout
                .share_of(server)
                .map(|at| model::gradient(parameters[at], at, *rank, io.iteration));
            io.send_data(layout.workers + server, io.iteration as u64, encode(&moves, gradients));
        }
    }

    fn on_received(&mut self, from: usize, message: Message, io: &mut Io<'_>) {
        let server = from - self.layout.workers;
        let (moves, values) = self.layout.decode(&message.data).unwrap_or_default();
        self.layout
            .share_of(server)
            .zip(values)
            .for_each(|(at, value)| self.parameters[at] = value);
        self.answers[server] = Some(io.now - self.pushed);
        self.announced = moves;
    }

    fn ended(&mut self, io: &mut Io<'_>) -> bool {
        let Some(times) = self.answers.iter().copied().collect::<Option<Vec<_>>>() else {
            return false;
        };
        self.answers.fill(None);
        if let Some(planner) = &mut self.planner {
            planner.observe(&self.layout, &times);
        }
        self.layout.apply(&self.announced);
        // Moves take one iteration to announce. While some are under way, their effect is unknown.
        let to_gain = self.iterations.saturating_sub(io.iteration + 2);
        if let Some(planner) = self.planner.as_ref().filter(|_| self.announced.is_empty()) {
            self.planned = planner.moves(&self.layout, to_gain);
        }
        true
    }

    /// Each worker checks a share of its copy, and all together the whole.
    fn audit(&self, record: &mut RankRecord) {
        let workers = self.layout.workers;
        let mut digest = 0;
        for (at, value) in self.parameters.iter().enumerate().skip(self.rank).step_by(workers) {
            record.wrong += u64::from(
                value.to_bits() != model::trained_alone(at, workers, self.iterations).to_bits(),
            );
            digest += u64::from(model::hash(at as u64, value.to_bits().into()));
        }
        record.count("parameter_digest", digest);
    }
}
