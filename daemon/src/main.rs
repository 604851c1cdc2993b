//! The congestion-control daemon.

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    rocecc_manual::write_if_asked::<roceccd::Flags>();
    roceccd::run(roceccd::Flags::parse())
}
