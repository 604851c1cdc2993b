//! The packet-level simulator: rocecc's own algorithms, pacer, switch model and collective
//! schedules, driven by simulated NICs. `docs/simulator.md` describes the model.

mod endpoint;
mod fast;
mod jobs;
mod memory;
mod network;
mod replay;
mod scenario;
mod trace;

pub use memory::memory_needed;
pub use replay::{Outcome, Replay};
pub use scenario::simulate_sending;
pub use scenario::{check, simulate, work};
pub use trace::{Observer, Sample};
