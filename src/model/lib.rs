//! The model of a network and its jobs, which the simulator and the lab share.

pub mod fabric;
pub mod graph;
pub mod plan;
pub mod report;
pub mod scenario;
pub mod trace;
pub mod workload;
