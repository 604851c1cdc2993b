//! The benchmark: every size, type and operation, out of place and then in place.

mod measure;
mod split;
mod sweep;

pub use measure::{Iterations, Measurement};
pub use sweep::Sweep;

use crate::host::Host;
use crate::output::{About, Output};
use measure::Meter;
use rocecc::communicator::{Communicator, Error, Group, Options, Reduction};
use std::process::ExitCode;

pub fn run(sweep: &Sweep, host: Host) -> anyhow::Result<ExitCode> {
    let (args, Host { group: mut world, device, options, launcher, sources, warnings }) =
        (sweep.args, host);
    let mut output = Output::new(sweep, &world).map_err(|error| world.abort(&error))?;
    let members = sweep.group_with(world.rank(), world.ranks());
    let group = world.subgroup("benchmark", &members).expect("a rank is in its own group");
    let schedules = sweep.schedules(group.ranks());
    let options = Options { schedules, cc: args.cc.first().copied(), ..options };
    let communicator = Communicator::connect(group, &device, options.clone())?;
    let about = About {
        rank: world.rank(),
        group: sweep.split.map(|split| split.group_of(world.rank())),
        ..About::new(&communicator, &options, sources, warnings)
    };
    let ranks = world.gather(&about)?;
    output.header(ranks, launcher, communicator.clock())?;

    let mut meter = Meter::new(args, communicator, sweep.sizes().last().unwrap_or(0))?;
    for _ in 0..if args.run_cycles == 0 { u64::MAX } else { args.run_cycles } {
        for (&data, &operation) in
            args.datatype.iter().flat_map(|data| args.op.iter().map(move |it| (data, it)))
        {
            for size in sweep.sizes() {
                let reduction =
                    Reduction { count: size / data.size(), data, operation, schedule: None };
                measure_row(&mut meter, &mut world, &reduction, &mut output)?;
            }
        }
    }

    let mut communicator = meter.communicator;
    communicator.flush()?;
    let mut links = communicator.take_link_reports();
    links.iter_mut().for_each(|link| link.peer = members[link.peer]);
    let has_passed = output.footer(world.gather(&(links, communicator.pacing().to_string()))?)?;
    let has_passed = world.broadcast(&has_passed)?;
    communicator.close()?;
    Ok(if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn measure_row(
    meter: &mut Meter,
    world: &mut Group,
    reduction: &Reduction,
    output: &mut Output,
) -> Result<(), Error> {
    let mut measure = |in_place| {
        // Groups start together, so that they load the fabric at the same time.
        if meter.communicator.ranks() < world.ranks() {
            meter.communicator.flush()?;
            world.barrier()?;
        }
        meter.measure(reduction, in_place)
    };
    let own = [measure(false)?, measure(true)?];
    // Its last pieces' acknowledgements would otherwise wait, and count as a slow link.
    meter.communicator.flush()?;
    let (schedule, all) = (meter.communicator.schedule_for(reduction)?, world.gather(&own)?);
    output.row(reduction, &schedule, &all).map_err(|error| world.abort(&error))
}
