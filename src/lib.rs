//! Userspace congestion control for RDMA over Converged Ethernet.
//!
//! The modules that need no feature are pure: they read no clock and open no socket, so the
//! daemon, the lab and the simulator run the same code. `docs/architecture.md` is the map.

// So that the manual's example of an algorithm works unchanged inside this crate.
extern crate self as rocecc;

pub mod bench;
pub mod cc;
pub mod collective;
pub mod control;
pub mod fabric;
pub mod pacer;
pub mod plan;
pub mod report;
pub mod scenario;
pub mod units;
pub mod wire;
pub mod workload;

#[cfg(feature = "client")]
pub mod client;
#[cfg(feature = "client")]
pub mod clock;
#[cfg(feature = "communicator")]
pub mod communicator;
#[cfg(feature = "verbs")]
pub mod verbs;

mod prefetch;
#[cfg(test)]
mod testing;

#[cfg(doctest)]
#[doc = include_str!("../docs/adding-an-algorithm.md")]
mod manual {}
