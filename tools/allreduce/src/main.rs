//! `rocecc-allreduce`: the allreduce benchmark, and the traffic of scenario jobs.

mod args;
mod benchmark;
mod check;
mod gpu_flags;
mod host;
mod jobs;
mod local;
#[cfg(test)]
#[path = "../../../tests/parsers/mutate.rs"]
#[allow(dead_code, reason = "the other programs' tests use the rest")]
mod mutate;
mod output;
mod site;

use args::{Algorithm, Args};
use clap::{CommandFactory, Parser};
use host::Host;
use rocecc::communicator::{Error, Variables};
use std::io::Write;
use std::process::ExitCode;

fn main() -> ExitCode {
    rocecc_manual::write_if_asked::<Args>();
    run(&Args::parse()).unwrap_or_else(|error| {
        // In one write, so that the messages of ranks that share a terminal do not mix.
        let _ = std::io::stderr().write_all(format!("rocecc-allreduce: {error:#}\n").as_bytes());
        let is_bad_input = error.downcast_ref().is_some_and(Error::is_bad_input);
        ExitCode::from(if is_bad_input { 2 } else { 1 })
    })
}

fn run(args: &Args) -> anyhow::Result<ExitCode> {
    if args.gpu.asks_for_version() {
        std::io::stdout().write_all(Args::command().render_version().as_bytes())?;
        return Ok(ExitCode::SUCCESS);
    }
    let variables = Variables::from_env();
    let sweep = benchmark::Sweep::new(args, &variables)?;
    let launch = args.launch(&variables)?;
    let scenario =
        args.jobs.load(launch.as_ref().map_or(args.devices.len(), |launch| launch.ranks))?;
    let Some(launch) = launch else {
        return local::start_ranks(args, &variables);
    };
    let mut settings = sweep.settings();
    settings.extend(scenario.iter().flat_map(|scenario| jobs::settings(args, scenario)));
    let host = Host::join(args, &launch, &variables, settings)?;
    // The benchmark prints them in its header.
    if launch.rank == 0 && (scenario.is_some() || args.algorithm == Algorithm::Conditional) {
        let split = sweep.split.map(|_| "NCCL_TESTS_SPLIT has no effect in this mode".to_owned());
        for warning in host.warnings.iter().chain(&split) {
            eprintln!("rocecc-allreduce: warning: {warning}");
        }
    }
    match scenario {
        Some(scenario) => jobs::run(args, &scenario, host)?,
        None if args.algorithm == Algorithm::Conditional => jobs::convergence::run(args, host)?,
        None => return benchmark::run(&sweep, host),
    }
    Ok(ExitCode::SUCCESS)
}
