//! What a NIC tells the kernel: which devices exist, their counters, and their own congestion
//! control. All of it is read, and nothing is ever written.

pub mod counters;
pub mod devices;
pub mod firmware;
pub mod identity;
pub mod pauses;
#[cfg(test)]
mod tests;
