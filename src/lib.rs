//! Userspace congestion control for RDMA over Converged Ethernet.
//!
//! The supported API is these modules:
//!
//! | to | use | feature |
//! |---|---|---|
//! | write an algorithm | [`cc`], [`units`] | |
//! | read a scenario, for the simulator | [`scenario`] | |
//! | run paced collectives | `communicator`, [`collective`] | `communicator` |
//! | pace a transport of your own | [`pacer`], `client`, `clock` | `client` |
//! | call libibverbs safely | `verbs` | `verbs` |
//!
//! The rest serves rocecc's own programs, and is hidden here. What a release has made public keeps
//! working all the same.
//!
//! The modules that need no feature are pure: they read no clock and open no socket, so the
//! daemon, the lab and the simulator run the same code. `docs/architecture.md` is the map.

// So that the manual's example of an algorithm works unchanged inside this crate.
extern crate self as rocecc;

pub mod cc;
pub mod collective;
pub mod pacer;
pub mod scenario;
pub mod units;

#[cfg(feature = "client")]
pub mod client;
#[cfg(feature = "client")]
pub mod clock;
#[cfg(feature = "communicator")]
pub mod communicator;
#[cfg(feature = "verbs")]
pub mod verbs;

// `make compat` sets `released_api`, as its checker passes over what is hidden.
#[cfg_attr(not(released_api), doc(hidden))]
pub mod bench;
#[cfg_attr(not(released_api), doc(hidden))]
pub mod control;
#[cfg_attr(not(released_api), doc(hidden))]
pub mod document;
#[cfg_attr(not(released_api), doc(hidden))]
pub mod fabric;
#[doc(hidden)]
pub mod paths;
#[cfg_attr(not(released_api), doc(hidden))]
pub mod plan;
#[cfg_attr(not(released_api), doc(hidden))]
pub mod report;
#[cfg_attr(not(released_api), doc(hidden))]
pub mod wire;
#[cfg_attr(not(released_api), doc(hidden))]
pub mod workload;

mod keyword;
mod prefetch;
#[cfg(test)]
mod testing;

#[cfg(doctest)]
#[doc = include_str!("../docs/adding-an-algorithm.md")]
mod manual {}
