//! The allreduce benchmark, and the traffic of scenario jobs.

fn main() {}
