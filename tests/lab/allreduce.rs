//! `rocecc-allreduce` and the communicator.
