//! Allreduce as pure state: what each rank sends, combines and waits for.
//!
//! A [`Plan`] cuts the vector into blocks, and each block goes through the [`Schedule`] by itself.
//! Several blocks are under way at once, so one is combined while the others travel. A [`Run`] is
//! one rank's progress through a plan; the communicator and the simulator both carry out its
//! [`Action`]s, and both choose among a peer's connections with [`Paths`].

pub mod conditional;
mod element;
mod kernel;
mod paths;
mod plan;
mod run;
mod schedule;
#[cfg(test)]
mod tests;

pub use element::{DataType, Element, Operation};
pub use kernel::{Instructions, Kernel};
pub use paths::{Paths, Spread};
pub use plan::{MAX_LABEL, MAX_RANKS, Plan};
pub use run::{Action, Combine, Piece, Run, Target};
pub use schedule::{Clusters, Schedule, Source};
