//! All that rocecc decides. Nothing here reads a clock or opens a socket, so the daemon, the
//! preloaded library, the lab and the simulator run the same code.

// So that the manual's example of an algorithm works unchanged inside this crate.
extern crate self as rocecc;

pub mod bench;
pub mod cc;
pub mod collective;
pub mod control;
pub mod document;
pub mod host;
mod keyword;
pub mod links;
pub mod pacer;
pub mod paths;
pub mod prefetch;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
pub mod trial;
pub mod units;
pub mod wire;
