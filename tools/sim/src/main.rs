//! The packet-level simulator.

fn main() {}
