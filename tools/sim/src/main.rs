//! `rocecc-sim`: what congestion control does on a fabric that you do not have.

mod cli;
#[cfg(test)]
#[path = "../../../tests/parsers/mutate.rs"]
mod mutate;

use clap::Parser;
use std::process::ExitCode;

fn main() -> ExitCode {
    rocecc_manual::write_if_asked::<cli::Arguments>();
    let Err(error) = cli::Arguments::parse().execute() else {
        return ExitCode::SUCCESS;
    };
    eprintln!("rocecc-sim: {error:#}");
    let is_bad_input = error.is::<rocecc_model::scenario::Error>();
    let interrupted = error.downcast_ref().copied().map(cli::Interrupted::exit_status);
    ExitCode::from(interrupted.unwrap_or(if is_bad_input { 2 } else { 1 }))
}
