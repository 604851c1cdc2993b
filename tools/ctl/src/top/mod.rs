//! `rocecc top`.

mod frame;
mod screen;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use crate::fleet::{Fleet, FleetArgs, wall_time};
use crate::sample::Sampler;
use frame::{Frame, Order, Selection};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    fleet: FleetArgs,
    /// Only the flows of this job
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
    /// What comes first
    #[arg(long, value_name = "COLUMN", ignore_case = true, default_value = "goodput")]
    sort: Order,
    /// The time between two updates, such as 500ms or 2s
    #[arg(short = 'd', long, value_name = "TIME", default_value = "1s", value_parser = wall_time)]
    interval: Duration,
    /// Prints this many updates as plain text [default: the full screen on a terminal, else 1]
    #[arg(short = 'n', long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..))]
    iterations: Option<u64>,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let mut sampler = Sampler::new(Fleet::new(&args.fleet)?)?;
    let selection = Selection { job: args.job.clone(), order: args.sort };
    if args.iterations.is_none() && io::stdout().is_terminal() {
        screen::run(sampler, args.interval, selection)?;
        return Ok(ExitCode::SUCCESS);
    }
    // Rates are differences, so the first sample is not shown.
    let mut sample = sampler.take();
    for index in 0..args.iterations.unwrap_or(1) {
        std::thread::sleep(args.interval);
        sample = sampler.take();
        let frame = Frame::new(&sample, &selection)?;
        let gap = if index > 0 { "\n" } else { "" };
        writeln!(io::stdout(), "{gap}{}", frame.text())?;
    }
    Ok(ExitCode::from(u8::from(!sample.unanswered.is_empty())))
}
