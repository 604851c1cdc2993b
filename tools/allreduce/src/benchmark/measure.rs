//! Timing and checking one size, type and operation.

use crate::{args::Args, check::Pattern};
use rocecc::communicator::{Communicator, Error, Reduction, Shared};
use serde::{Deserialize, Serialize};

/// One rank's view of out-of-place or of in-place calls.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Measurement {
    /// The mean for one allreduce.
    pub time_us: f64,
    pub wrong: u64,
    pub iterations: Option<Iterations>,
}

/// How the time of one allreduce varied between iterations.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Iterations {
    pub min_us: f64,
    pub max_us: f64,
    pub p99_us: f64,
    /// The standard deviation over the mean.
    pub cv: f64,
}

pub struct Meter<'a> {
    pub communicator: Communicator,
    args: &'a Args,
    input: Shared,
    output: Shared,
    round: u64,
}

impl<'a> Meter<'a> {
    pub fn new(
        args: &'a Args,
        mut communicator: Communicator,
        bytes: usize,
    ) -> Result<Self, Error> {
        let input = communicator.allocate(bytes)?;
        let output = communicator.allocate(bytes)?;
        Ok(Self { communicator, args, input, output, round: 0 })
    }

    pub fn measure(&mut self, reduction: &Reduction, in_place: bool) -> Result<Measurement, Error> {
        self.communicator.prepare(reduction)?;
        self.refill(reduction, in_place);
        (0..self.args.warmup_iters).try_for_each(|_| self.call(reduction, in_place))?;
        self.communicator.barrier()?;
        let mut measurement = self.time(reduction, in_place)?;
        for _ in 0..self.args.check {
            let pattern = self.refill(reduction, in_place);
            self.call(reduction, in_place)?;
            let bytes = reduction.count * reduction.data.size();
            measurement.wrong += pattern.count_wrong(&self.output.elements()[..bytes]);
        }
        Ok(measurement)
    }

    fn time(&mut self, reduction: &Reduction, in_place: bool) -> Result<Measurement, Error> {
        let (clock, Args { iters, agg_iters, per_iter_timing, per_iter_skip, .. }) =
            (self.communicator.clock(), self.args);
        let (mut times, start) = (Vec::new(), clock.now());
        let mut previous = start;
        for _ in 0..*iters {
            (0..*agg_iters).try_for_each(|_| self.call(reduction, in_place))?;
            if *per_iter_timing {
                let now = clock.now();
                times.push((now - previous).as_micros_f64() / f64::from(*agg_iters));
                previous = now;
            }
        }
        let time_us =
            (clock.now() - start).as_micros_f64() / f64::from(*iters) / f64::from(*agg_iters);
        // A rank that went on to other work would hold up those that still wait for it.
        self.communicator.barrier()?;
        times.drain(..times.len().min(*per_iter_skip as usize));
        Ok(Measurement { time_us, wrong: 0, iterations: Iterations::of(times) })
    }

    fn call(&mut self, reduction: &Reduction, in_place: bool) -> Result<(), Error> {
        let input = (!in_place).then_some(&*self.input);
        self.communicator.allreduce_with(reduction, input, &mut self.output)
    }

    fn refill(&mut self, reduction: &Reduction, in_place: bool) -> Pattern {
        let Reduction { count, data, operation, .. } = *reduction;
        let (rank, ranks) = (self.communicator.rank(), self.communicator.ranks());
        self.round += 1;
        let pattern = Pattern::new(data, operation, count, rank, ranks, self.round);
        let bytes = count * data.size();
        if in_place {
            pattern.fill(&mut self.output.elements_mut()[..bytes]);
        } else {
            pattern.fill(&mut self.input.elements_mut()[..bytes]);
            self.output.view_mut(0..bytes).fill(0xee);
        }
        pattern
    }
}

impl Iterations {
    fn of(mut times: Vec<f64>) -> Option<Self> {
        times.sort_by(f64::total_cmp);
        let (min_us, max_us, count) = (*times.first()?, *times.last()?, times.len() as f64);
        let mean = times.iter().sum::<f64>() / count;
        let variance = times.iter().map(|time| (time - mean).powi(2)).sum::<f64>() / count;
        let cv = if mean > 0.0 { variance.sqrt() / mean } else { 0.0 };
        Some(Self { min_us, max_us, p99_us: times[(times.len() * 99).div_ceil(100) - 1], cv })
    }
}
