//! Synchronous training against parameter servers of uneven capacity.
//!
//! In each iteration every worker pushes its gradient, each block to the server that holds it. A
//! server waits for all of them, updates its blocks and sends them back. The values are real, so
//! a lost or stale update changes the final parameters, and the audit counts it.
//!
//! The first worker times the servers and decides which blocks move. Its next push announces the
//! moves, and each server's reply repeats them, so that all ranks switch at the same iteration.
//! The blocks themselves travel while the workers compute.

mod capacity;
mod model;
mod partition;
mod server;
mod worker;

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_pcg::Pcg64;

use super::rank::Pattern;
use crate::scenario::{Job, ParameterServer, Partition};
use rocecc_core::units::{Bytes, Rate, Span};

const VALUE: usize = size_of::<f32>();

/// A block, and the server that holds it from the next iteration on.
type Move = (usize, usize);

/// What every member knows of the blocks.
#[derive(Clone)]
pub(super) struct Layout {
    workers: usize,
    servers: usize,
    link_rate: Rate,
    /// Block `b` holds the parameters from `bounds[b]` up to `bounds[b + 1]`.
    bounds: Vec<usize>,
    owners: Vec<usize>,
}

impl Layout {
    pub fn new(job: &Job, keys: &ParameterServer, link_rate: Rate, seed: u64) -> Self {
        let mut weights: Vec<_> = (1..=keys.blocks).map(|k| (k as f64).powf(-keys.zipf)).collect();
        weights.shuffle(&mut Pcg64::seed_from_u64(!seed));
        // Every block has one parameter, and its share of the rest.
        let (spare, total) =
            ((job.size.get() as usize / VALUE - keys.blocks) as f64, weights.iter().sum::<f64>());
        let mut bounds = vec![0];
        let mut passed = 0.0;
        for (block, weight) in weights.iter().enumerate() {
            passed += weight;
            bounds.push(block + 1 + (spare * passed / total).round() as usize);
        }
        let servers = keys.speeds.len();
        let owners = (0..keys.blocks).map(|block| block % servers).collect();
        let mut layout = Self { workers: keys.workers, servers, link_rate, bounds, owners };
        if keys.partition == Partition::Oracle {
            let time = |server: usize, count: usize| {
                let traffic = Bytes::new((2 * keys.workers * count * VALUE) as u64) / link_rate;
                (traffic + layout.update_time(keys, count, keys.speeds[server])).as_secs_f64()
            };
            layout.owners = partition::afresh(&layout.sizes(), servers, &time);
        }
        layout
    }

    fn range(&self, block: usize) -> std::ops::Range<usize> {
        self.bounds[block]..self.bounds[block + 1]
    }

    fn sizes(&self) -> Vec<usize> {
        self.bounds.windows(2).map(|pair| pair[1] - pair[0]).collect()
    }

    fn parameters(&self) -> usize {
        self.bounds[self.owners.len()]
    }

    fn blocks_of(&self, server: usize) -> impl Iterator<Item = usize> + '_ {
        (0..self.owners.len()).filter(move |&block| self.owners[block] == server)
    }

    /// The positions of a server's parameters, in the order in which messages carry them.
    fn share_of(&self, server: usize) -> impl Iterator<Item = usize> + '_ {
        self.blocks_of(server).flat_map(|block| self.range(block))
    }

    fn apply(&mut self, moves: &[Move]) {
        moves.iter().for_each(|&(block, server)| self.owners[block] = server);
    }

    fn update_time(&self, keys: &ParameterServer, count: usize, speed: f64) -> Span {
        let even_shares = (count * self.servers) as f64 / self.parameters() as f64;
        keys.update.scale(even_shares.powf(keys.exponent) / speed)
    }

    /// `None` for a message that no member would have sent.
    fn decode(&self, data: &[u8]) -> Option<(Vec<Move>, Vec<f32>)> {
        let number = |word: &[u8; 4]| u32::from_le_bytes(*word) as usize;
        let (count, words) = data.as_chunks().0.split_first()?;
        let (moves, values) = words.split_at_checked(2 * number(count))?;
        let moves: Vec<_> =
            moves.chunks(2).map(|pair| (number(&pair[0]), number(&pair[1]))).collect();
        let sound =
            moves.iter().all(|&(block, server)| block < self.owners.len() && server < self.servers);
        sound.then(|| (moves, values.iter().copied().map(f32::from_le_bytes).collect()))
    }
}

/// Every message is a count, that many moves, and then values.
fn encode(moves: &[Move], values: impl Iterator<Item = f32>) -> Vec<u8> {
    let numbers = std::iter::once(moves.len())
        .chain(moves.iter().flat_map(|&(block, server)| [block, server]));
    numbers
        .map(|number| (number as u32).to_le_bytes())
        .chain(values.map(f32::to_le_bytes))
        .collect::<Vec<_>>()
        .into_flattened()
}

pub(super) fn largest_message(job: &Job, keys: &ParameterServer) -> Bytes {
    job.size + Bytes::new(4 + 8 * keys.blocks as u64)
}

pub(super) fn member(
    job: &Job,
    keys: &ParameterServer,
    rank: usize,
    layout: Layout,
) -> Box<dyn Pattern> {
    if rank >= keys.workers {
        return Box::new(server::Server::new(job, keys, rank, layout));
    }
    let plans = rank == 0 && keys.partition == Partition::Flexpara;
    let planner = plans.then(|| capacity::Planner::new(layout.servers, layout.link_rate));
    Box::new(worker::Worker::new(job, rank, layout, planner))
}
