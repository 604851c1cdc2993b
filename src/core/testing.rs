//! What the crates' tests share.

use proptest::test_runner::{Config, RngSeed};
use rand::{Rng, SeedableRng};

/// Property tests that try the same `cases` on every run.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(4791), failure_persistence: None, ..Config::default() }
}

/// `count` damaged copies of the samples: bytes changed, cut off or repeated. The same every run.
pub fn damaged(samples: Vec<Vec<u8>>, count: usize) -> impl Iterator<Item = Vec<u8>> {
    let mut random = rand_pcg::Pcg32::seed_from_u64(4791);
    (0..count).map(move |index| {
        let mut bytes = samples[index % samples.len()].clone();
        for _ in 0..random.random_range(1..4) {
            let [at, other] = [(); 2].map(|()| random.random_range(0..bytes.len()));
            match random.random_range(0..8) {
                0 => bytes.truncate(at + 1),
                1 => bytes.extend_from_within(at..),
                2 | 3 => bytes[at] = bytes[other],
                4 | 5 => bytes[at] ^= 1 << random.random_range(0..8),
                _ => bytes[at] = random.random(),
            }
        }
        bytes
    })
}
