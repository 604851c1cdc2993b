//! The vectors of an allreduce job. Each iteration reduces other values, and every sum is checked.

use rocecc::communicator::{Communicator, Error, Reduction, Shared};
use rocecc_core::collective::{DataType, Operation, Schedule};
use rocecc_model::scenario::Job;

use super::CHECK_LATER;
use super::mailbox::check_memory;

/// Each costs a registration, and an exchange with every peer.
const MAX_BUFFERS: usize = 32;

pub struct Vectors {
    reduction: Reduction,
    /// Iterations take these in rotation, in place.
    buffers: Vec<Shared>,
    rank: usize,
    ranks: usize,
    iterations: usize,
    reduced: usize,
    checked: usize,
    wrong: u64,
}

/// Element `at` of the sum of `ranks` vectors whose weights add up to `weight`. These are whole
/// numbers below 2^24 for any number of ranks, so every order of adding gives exactly this.
fn element(iteration: usize, at: usize, ranks: u32, weight: u32) -> f32 {
    let mixed =
        (at as u32 ^ (iteration as u32).wrapping_mul(0x85eb_ca6b)).wrapping_mul(0x9e37_79b1);
    (ranks * (mixed >> 24) + weight * (1 + (mixed >> 20) % 16)) as f32
}

fn weight(rank: usize) -> u32 {
    1 + rank as u32 % 31
}

impl Vectors {
    /// Every member of the job must call it.
    pub fn new(
        job: &Job,
        schedule: &Schedule,
        communicator: &mut Communicator,
    ) -> Result<Self, Error> {
        let count = job.size.get().div_ceil(4) as usize;
        let reduction = Reduction {
            count,
            data: DataType::F32,
            operation: Operation::Sum,
            schedule: Some(schedule.clone()),
        };
        let buffers = ((CHECK_LATER / job.size) as usize).clamp(1, job.iterations.min(MAX_BUFFERS));
        check_memory(4 * count * buffers)?;
        communicator.prepare(&reduction)?;
        let mut this = Self {
            reduction,
            buffers: (0..buffers)
                .map(|_| communicator.allocate(4 * count))
                .collect::<Result<_, _>>()?,
            rank: communicator.rank(),
            ranks: communicator.ranks(),
            iterations: job.iterations,
            reduced: 0,
            checked: 0,
            wrong: 0,
        };
        (0..buffers).for_each(|iteration| this.fill(iteration));
        Ok(this)
    }

    pub fn reduce(&mut self, communicator: &mut Communicator) -> Result<(), Error> {
        let index = self.reduced % self.buffers.len();
        if self.reduced == self.checked + self.buffers.len() {
            self.recycle_one();
        }
        self.reduced += 1;
        communicator.allreduce_with(&self.reduction, None, &mut self.buffers[index])
    }

    /// Readies the buffers that later iterations need. Called in compute time, it costs the job nothing.
    pub fn recycle(&mut self) {
        while self.checked < self.reduced.min(self.iterations - self.buffers.len()) {
            self.recycle_one();
        }
    }

    /// How many elements came out wrong in all.
    pub fn wrong(mut self) -> u64 {
        (self.checked..self.reduced).for_each(|iteration| self.check(iteration));
        self.wrong
    }

    fn recycle_one(&mut self) {
        self.check(self.checked);
        self.fill(self.checked + self.buffers.len());
        self.checked += 1;
    }

    fn fill(&mut self, iteration: usize) {
        let (index, weight) = (iteration % self.buffers.len(), weight(self.rank));
        let values = self.buffers[index].elements_mut::<f32>().iter_mut();
        values.enumerate().for_each(|(at, value)| *value = element(iteration, at, 1, weight));
    }

    fn check(&mut self, iteration: usize) {
        let (ranks, weight) = (self.ranks as u32, (0..self.ranks).map(weight).sum());
        let sums =
            self.buffers[iteration % self.buffers.len()].elements::<f32>().iter().enumerate();
        self.wrong +=
            sums.filter(|&(at, &sum)| sum != element(iteration, at, ranks, weight)).count() as u64;
    }
}
