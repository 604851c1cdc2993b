//! Pacing for unmodified verbs programs: `librocecc_verbs.so`, which `rocecc run` preloads.
//!
//! - [`queue`] decides what is held, split, hidden and flushed. It does no I/O.
//! - [`device`] drives a context's queues, from the program's calls and from one thread.
//! - [`hooks`] are the C entry points, and [`provider`] the calls onward to libibverbs.
//!
//! The program keeps the provider's own QPs and CQs, so whatever is not hooked works as before.

// Unit tests are linked without the exported symbols, from which all else is reached.
#![cfg_attr(test, allow(dead_code))]

mod abi;
mod device;
mod hooks;
mod lock;
mod notes;
mod provider;
mod queue;
mod ticker;
