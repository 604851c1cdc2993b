//! End-to-end tests on real Soft-RoCE. They run inside the lab: `scripts/test-lab.sh [FILTER]`.
//! Slow ones are `#[ignore]`d, and `make test-all` includes them.

pub mod harness;

mod allreduce;
mod daemon;
mod fabric;
mod faults;
mod hosts;
mod interleaving;
mod interleaving_claims;
mod jobs;
mod ops;
mod scenarios;
