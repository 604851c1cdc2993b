//! What the library's tests share.

use proptest::test_runner::{Config, RngSeed};

/// Property tests that try the same `cases` on every run.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(4791), failure_persistence: None, ..Config::default() }
}
