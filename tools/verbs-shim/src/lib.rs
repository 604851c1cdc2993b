//! Pacing for unmodified verbs programs: `librocecc_verbs.so`, which `rocecc run` preloads.
//!
//! - [`queue`] keeps what the program was promised: depth, order, completions and events.
//! - [`device`] drives rocecc's scheduler over a context's queues, from the program's calls and
//!   from one thread.
//! - [`hooks`] are the C entry points, and [`provider`] the calls onward to libibverbs.
//!
//! The program keeps the provider's own QPs and CQs, so whatever is not hooked works as before.

// Unit tests are linked without the exported symbols, from which all else is reached.
#![cfg_attr(test, allow(dead_code))]

mod abi;
mod cancellation;
mod descriptors;
mod device;
mod hooks;
mod lock;
mod notes;
mod priority;
mod provider;
mod queue;
mod ticker;
