//! The model of a network and its jobs, which the simulator and the lab share.

pub mod fabric;
pub mod graph;
#[cfg(test)]
#[path = "../../tests/parsers/mutate.rs"]
#[expect(dead_code, reason = "no parser here takes only text")]
mod mutate;
pub mod plan;
pub mod report;
pub mod scenario;
pub mod trace;
pub mod workload;
