//! The benchmark: every size, type and operation, out of place and then in place.

mod measure;
mod sweep;

pub use measure::{Iterations, Measurement};
pub use sweep::Sweep;

use crate::host::Host;
use crate::output::{About, Output};
use measure::Meter;
use rocecc::communicator::{Communicator, Error, Options, Reduction};
use std::process::ExitCode;

pub fn run(sweep: &Sweep, host: Host) -> anyhow::Result<ExitCode> {
    let (args, Host { group, device, options, launcher, sources, ignored }) = (sweep.args, host);
    let mut output = Output::new(sweep, &group).map_err(|error| group.abort(&error))?;
    let schedules = sweep.schedules(group.ranks());
    let options = Options { schedules, cc: args.cc.first().copied(), ..options };
    let mut communicator = Communicator::connect(group, &device, options.clone())?;
    let about = About::new(&communicator, &options, sources, ignored);
    let ranks = communicator.group().gather(&about)?;
    output.header(ranks, launcher, communicator.clock())?;

    let mut meter = Meter::new(args, communicator, sweep.sizes().last().unwrap_or(0))?;
    for _ in 0..if args.run_cycles == 0 { u64::MAX } else { args.run_cycles } {
        for (&data, &operation) in
            args.datatype.iter().flat_map(|data| args.op.iter().map(move |it| (data, it)))
        {
            for size in sweep.sizes() {
                let reduction =
                    Reduction { count: size / data.size(), data, operation, schedule: None };
                measure_row(&mut meter, &reduction, &mut output)?;
            }
        }
    }

    let mut communicator = meter.communicator;
    communicator.flush()?;
    let ending = (communicator.take_link_reports(), communicator.pacing().to_string());
    let has_passed = output.footer(communicator.group().gather(&ending)?)?;
    let has_passed = communicator.group().broadcast(&has_passed)?;
    communicator.close()?;
    Ok(if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn measure_row(meter: &mut Meter, reduction: &Reduction, output: &mut Output) -> Result<(), Error> {
    let own = [meter.measure(reduction, false)?, meter.measure(reduction, true)?];
    let communicator = &mut meter.communicator;
    // Its last pieces' acknowledgements would otherwise wait, and count as a slow link.
    communicator.flush()?;
    let (schedule, all) =
        (communicator.schedule_for(reduction)?, communicator.group().gather(&own)?);
    output.row(reduction, &schedule, &all).map_err(|error| communicator.group().abort(&error))
}
