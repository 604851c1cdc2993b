//! A trial as all of a job's devices together have seen it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Arms, Estimate, Results, Schedule, Verdict};
use crate::bench::quantile;
use crate::control::interleave::JobKey;

/// A clock is reported from this offset, or from less if that outlasts a slot's settling.
const WRONG_CLOCK: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, PartialEq)]
pub struct Pooled {
    pub verdict: Verdict,
    /// Its goodputs are the sums over the devices.
    pub estimate: Option<Estimate>,
    /// If the job has a period.
    pub iteration_s: Option<Arms>,
    /// The devices that have no trial, or an earlier one, or one of another length.
    pub missed: Vec<usize>,
    /// With how far each is ahead, in seconds.
    pub wrong_clocks: Vec<(usize, f64)>,
}

impl Pooled {
    /// `devices` has an entry for each device on which the job runs.
    pub fn of(devices: &[Option<&Results>]) -> Self {
        let newest = devices.iter().flatten().max_by_key(|results| results.started);
        let is_newest = |results: &&Results| {
            newest.is_some_and(|newest| {
                // A clock that is behind can date a verdict before the start, but not its own start too.
                let ended = results
                    .outcome
                    .map_or(results.started.saturating_add(results.lasts), |it| it.at);
                let ahead = |it: &Results| it.clock_ahead_s.unwrap_or(0.0).abs();
                results.lasts == newest.lasts
                    && ended.as_secs_f64() + ahead(results) + ahead(newest)
                        >= newest.started.as_secs_f64()
            })
        };
        let (mut missed, mut wrong_clocks, mut counted) = (Vec::new(), Vec::new(), Vec::new());
        let mut is_diluted = false;
        for (index, device) in devices.iter().enumerate() {
            let Some(results) = device.filter(is_newest) else {
                missed.push(index);
                continue;
            };
            let settling = Schedule::new(JobKey::of(""), results.lasts).settling();
            let ahead = results.clock_ahead_s.unwrap_or(0.0);
            if ahead.abs() >= settling.min(WRONG_CLOCK).as_secs_f64() {
                wrong_clocks.push((index, ahead));
            }
            match ahead.abs() < settling.as_secs_f64() {
                true => counted.push(results),
                false => is_diluted = true,
            }
        }
        let mut pairs = BTreeMap::<u64, Arms>::new();
        for (number, arms) in counted.iter().flat_map(|results| results.pairs()) {
            let sum = pairs.entry(number).or_default();
            *sum = [*sum, arms].into_iter().sum();
        }
        let estimate = Estimate::of(pairs.into_values());
        let taking_part = || devices.iter().flatten().copied().filter(is_newest);
        let all_reached =
            |verdict| taking_part().all(|it| it.outcome.is_some_and(|it| it.verdict == verdict));
        let verdict = match estimate.map(|it| it.verdict()).unwrap_or_default() {
            // One device may have been sure a little sooner than the sum is.
            _ if newest.is_some() && all_reached(Verdict::Harm) => Verdict::Harm,
            _ if newest.is_some() && all_reached(Verdict::Gain) => Verdict::Gain,
            Verdict::NoEffect if is_diluted || !missed.is_empty() => Verdict::Unknown,
            verdict => verdict,
        };
        Self { verdict, estimate, iteration_s: iteration_s(&counted), missed, wrong_clocks }
    }
}

/// The median over the devices that send, if most of them have found a period.
fn iteration_s(devices: &[&Results]) -> Option<Arms> {
    let senders = devices.iter().filter_map(|results| {
        Some((results.iteration_bytes(), Estimate::of(results.pairs().map(|it| it.1))?.goodput))
    });
    let (periodic, others): (Vec<_>, Vec<_>) = senders.partition(|(bytes, _)| bytes.is_some());
    let median = |rate: fn(Arms) -> f64| {
        let times = periodic.iter().filter_map(|&(bytes, goodput)| Some(bytes? / rate(goodput)));
        quantile(&Vec::from_iter(times), 0.5)
    };
    (periodic.len() > others.len())
        .then(|| Arms { enforced: median(|it| it.enforced), observed: median(|it| it.observed) })
}
