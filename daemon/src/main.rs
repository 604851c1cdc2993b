//! The congestion-control daemon.

fn main() {}
