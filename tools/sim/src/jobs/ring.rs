//! One rank's part in NCCL's ring allreduce.
//!
//! Each channel reduces an equal share of the vector on its own connection, in rounds. A round has
//! `2 (ranks - 1)` steps, and a step passes on the chunk that the step before brought, in two slices.

use super::nccl::Shape;
use rocecc_core::units::Bytes;

const LARGEST_CHUNK: u64 = 2 * Shape::ALLREDUCE.largest_message.get();
/// A chunk up to this size goes as one slice.
const LEAST_SLICE: u64 = 32 << 10;

pub struct Ring {
    pub successor: usize,
    steps: u64,
    /// How many rounds have chunks of the largest size, and the chunk of the last one, if it is less.
    full_rounds: u64,
    last_chunk: u64,
    /// By channel: the slices sent and received in this allreduce. A predecessor that is in the next
    /// one already takes the second figure beyond the total.
    channels: Vec<(u64, u64)>,
}

impl Ring {
    pub fn new(size: Bytes, rank: usize, ranks: usize, channels: usize) -> Self {
        let per_step = size.get().div_ceil((ranks * channels) as u64);
        Self {
            successor: (rank + 1) % ranks,
            steps: 2 * (ranks as u64 - 1),
            full_rounds: per_step / LARGEST_CHUNK,
            last_chunk: per_step % LARGEST_CHUNK,
            channels: vec![(0, 0); channels],
        }
    }

    /// How many slices each channel sends.
    fn total(&self) -> u64 {
        self.steps * (2 * self.full_rounds + self.last_chunk.div_ceil(LEAST_SLICE).min(2))
    }

    /// The size of a channel's slice number `nth`, and how many must arrive before it can go.
    fn slice(&self, nth: u64) -> (u64, u64) {
        let round = (nth / (2 * self.steps)).min(self.full_rounds);
        let chunk = if round < self.full_rounds { LARGEST_CHUNK } else { self.last_chunk };
        let slices = if chunk > LEAST_SLICE { 2 } else { 1 };
        let needed = (nth + 1).saturating_sub(slices).max(round * 2 * self.steps);
        ((chunk + nth % slices) / slices, needed)
    }

    /// A channel that can send now, and the size of its slice.
    pub fn next_slice(&mut self) -> Option<(usize, Bytes)> {
        let (channel, size) = self.channels.iter().enumerate().find_map(|(channel, counts)| {
            let (size, needed) = self.slice(counts.0);
            (counts.0 < self.total() && counts.1 >= needed).then_some((channel, size))
        })?;
        self.channels[channel].0 += 1;
        Some((channel, Bytes::new(size)))
    }

    pub fn arrived(&mut self, channel: usize) {
        self.channels[channel].1 += 1;
    }

    /// If all has been sent and received, says so and makes ready for the next allreduce.
    pub fn take_end(&mut self) -> bool {
        let total = self.total();
        let ended = self.channels.iter().all(|&(sent, received)| sent.min(received) == total);
        if ended {
            self.channels.iter_mut().for_each(|counts| *counts = (0, counts.1 - total));
        }
        ended
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_channel_passes_on_its_share_in_slices_of_up_to_a_mebibyte() {
        for (mib, expected) in [(1, vec![64; 12]), (24, [[1024; 12], [512; 12]].concat())] {
            let mut ring = Ring::new(Bytes::mib(mib), 0, 4, 2);
            let mut slices: Vec<_> = std::iter::from_fn(|| ring.next_slice()).collect();
            assert_eq!(slices.len(), 4, "one chunk of each channel needs nothing from the ring");
            for channel in [0, 1] {
                for _ in &expected {
                    assert!(!ring.take_end());
                    ring.arrived(channel);
                    slices.extend(std::iter::from_fn(|| ring.next_slice()));
                }
                let own = slices.iter().filter(|slice| slice.0 == channel);
                assert_eq!(own.map(|slice| slice.1.get() >> 10).collect::<Vec<_>>(), expected);
            }
            assert!(ring.take_end());
        }
    }
}
