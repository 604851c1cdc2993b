//! `rocecc top`.

mod frame;
mod sample;
mod screen;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use rocecc::clock::Clock;
use rocecc::units::Span;

use crate::BadInput;
use crate::daemons::Devices;
use frame::Order;
use sample::Sampler;

const INTERVALS: std::ops::RangeInclusive<Span> = Span::millis(50)..=Span::secs(3_600);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    devices: Devices,
    /// Only the flows of this job
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
    /// What comes first
    #[arg(long, value_name = "COLUMN", ignore_case = true, default_value = "goodput")]
    sort: Order,
    /// The time between two updates, such as 500ms or 2s
    #[arg(short = 'd', long, value_name = "TIME", default_value = "1s", value_parser = interval)]
    interval: Duration,
    /// Prints this many updates as plain text [default: the full screen on a terminal, else 1]
    #[arg(short = 'n', long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..))]
    iterations: Option<u64>,
}

/// A bare number counts seconds, as in top.
fn interval(text: &str) -> Result<Duration, String> {
    let span = match text.trim().parse() {
        Ok(seconds) => Span::from_secs_f64(seconds),
        Err(_) => text.parse::<Span>().map_err(|error| error.to_string())?,
    };
    let allowed = format!("allowed: {} to {}", INTERVALS.start(), INTERVALS.end());
    INTERVALS.contains(&span).then(|| span.into()).ok_or(allowed)
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let clock = Clock::from_env().map_err(|error| BadInput(error.to_string()))?;
    args.devices.names()?;
    let mut sampler = Sampler::new(args.devices.clone(), args.job.clone(), clock);
    if args.iterations.is_none() && io::stdout().is_terminal() {
        screen::run(sampler, args.interval, args.sort)?;
        return Ok(ExitCode::SUCCESS);
    }
    // Rates are differences, so the first sample is not shown.
    let mut sample = sampler.take();
    for index in 0..args.iterations.unwrap_or(1) {
        std::thread::sleep(args.interval);
        sample = sampler.take();
        let frame = frame::Frame::new(&sample, args.sort)?;
        let gap = if index > 0 { "\n" } else { "" };
        writeln!(io::stdout(), "{gap}{}", frame.text())?;
    }
    Ok(ExitCode::from(u8::from(!sample.errors.is_empty())))
}
