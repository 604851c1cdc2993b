//! End-to-end tests on real Soft-RoCE. They run inside the lab: `scripts/test-lab.sh [FILTER]`.
//! They cover verbs semantics, and each feature once with a small input. How well control works is
//! checked on the virtual clock, in `tools/sim/tests`.
//! Slow ones are `#[ignore]`d, and `make test-all` includes them.

pub mod harness;

mod allreduce;
mod daemon;
mod fabric;
mod faults;
mod hosts;
mod interleaving;
mod jobs;
mod ops;
mod scenarios;
