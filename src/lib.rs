//! Userspace congestion control for RDMA over Converged Ethernet.
//!
//! | to | use | feature |
//! |---|---|---|
//! | write an algorithm | [`cc`], [`units`] | |
//! | read a scenario, for the simulator | `scenario` | `scenario`, a default |
//! | run paced collectives | `communicator`, [`collective`] | `communicator` |
//! | pace a transport of your own | [`pacer`], `client`, `clock` | `client` |
//! | call libibverbs safely | `verbs` | `verbs` |
//!
//! What the manual shows of these keeps working. The crates behind this one serve rocecc's own
//! programs, and may change freely. `docs/architecture.md` is the map.

#[cfg(feature = "communicator")]
pub mod communicator;

#[cfg(feature = "verbs")]
pub use rocecc_client::verbs;
#[cfg(feature = "client")]
pub use rocecc_client::{self as client, clock};
pub use rocecc_core::{cc, collective, pacer, units};
#[cfg(feature = "scenario")]
pub use rocecc_model::scenario;

#[cfg(all(doctest, feature = "communicator"))]
#[doc = include_str!("../docs/rust-api.md")]
mod manual {}
