//! The operator's command line.

mod check_config;
mod daemons;
mod doctor;
mod fleet;
mod harm;
mod library;
mod links;
mod plan;
mod run;
mod sample;
mod set;
mod status;
mod top;
mod trial;
mod why;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

/// Shows and steers RoCE congestion control on this host, and shows it on others.
#[derive(Parser)]
#[command(name = "rocecc", version)]
enum Command {
    /// Shows each device's settings, signals and flows
    Status(status::Args),
    /// Changes the algorithm, a rate cap or a job's share under live traffic; the change survives restarts
    Set(set::Args),
    /// Runs an unmodified verbs program with its RC traffic paced
    Run(run::Args),
    /// Checks the daemon's config file without applying it
    CheckConfig(check_config::Args),
    /// Tells which of a scenario's jobs can take turns on their links, and what they gain
    Plan(plan::Args),
    /// Shows live flows and jobs, with their rates, windows, RTTs and marks
    Top(top::Args),
    /// Tells where a job waits, which jobs and hosts fill that place, and what to do
    Why(why::Args),
    /// Reports what a job's trial has shown: its speed when enforced and when only observed
    Trial(trial::Args),
    /// Checks this host's RoCE set-up and its paths, or with --hosts a fabric's links, and gives a fix for each fault
    Doctor(doctor::Args),
}

/// An error that the user's input caused. The command then exits with 2, not 1.
#[derive(Debug)]
struct BadInput(String);

impl std::fmt::Display for BadInput {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for BadInput {}

fn main() -> ExitCode {
    rocecc_manual::write_if_asked::<Command>();
    let outcome = match Command::parse() {
        Command::Status(args) => status::run(&args),
        Command::Set(args) => set::run(&args),
        Command::Run(args) => run::run(&args),
        Command::CheckConfig(args) => check_config::run(&args),
        Command::Plan(args) => plan::run(&args),
        Command::Top(args) => top::run(&args),
        Command::Why(args) => why::run(&args),
        Command::Trial(args) => trial::run(&args),
        Command::Doctor(args) => doctor::run(&args),
    };
    outcome.unwrap_or_else(|error| report(&error))
}

/// Prints an error, and returns its exit status.
fn report(error: &anyhow::Error) -> ExitCode {
    // As under `rocecc status | head`.
    if error
        .downcast_ref()
        .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    let _ = writeln!(io::stderr(), "rocecc: {error:#}");
    let is_bad_input = error.is::<BadInput>() || error.is::<rocecc_core::document::Error>();
    ExitCode::from(if is_bad_input { 2 } else { 1 })
}
