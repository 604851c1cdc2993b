//! The daemon's protocol: how a process gets its limits, and how an operator reaches the daemon.
//!
//! A [`Client`] never fails and, once made, never waits. With no daemon its flows are unpaced.
//! When the daemon stops, they keep their limits for a grace time and are then let go gradually.
//! When it returns, they are registered again.

pub mod admin;
pub mod clock;
pub mod config;
mod connection;
pub mod descriptor;
mod flows;
mod job;
mod lapse;
mod mapping;
pub mod memory;
mod paced;
pub mod protocol;
mod session;
pub mod settings;
pub mod status;
#[cfg(test)]
mod tests;
pub mod topic;
#[cfg(feature = "verbs")]
pub mod verbs;
mod words;

pub use job::{MAX_JOB_NAME, clean_job_name, job_name};
pub use lapse::{GRACE, HEARTBEAT_INTERVAL};
pub use paced::{Client, Options, State};
pub use protocol::{FlowId, Registration, Traits, run_dir};
pub use rocecc_core::control::rule::RATE_FLOOR;
