//! Soft-RoCE hosts and a switch, in a virtual machine.

fn main() {}
