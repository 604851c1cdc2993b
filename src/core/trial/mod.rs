//! A trial switches a whole job between enforcing and observing, and measures the difference.
//!
//! - [`Schedule`]: which slots enforce. It follows from the job's name and the calendar, so the
//!   job's hosts agree on it without a message.
//! - [`Meter`]: the job's goodput in one slot, over whole iterations if it has any.
//! - [`Estimate`]: the effect, with an interval that holds however often it is looked at.
//! - [`Pooled`]: the same over all of the job's devices, for the report.

mod estimate;
mod meter;
mod pooled;
mod schedule;
#[cfg(test)]
mod tests;

pub use estimate::{Arms, Estimate, LEAST_EFFECT, Verdict};
pub use meter::Meter;
pub use pooled::Pooled;
pub use schedule::Schedule;

use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What an operator may ask for.
pub const DURATIONS: RangeInclusive<Duration> = Duration::from_secs(10)..=Duration::from_hours(6);
/// The most trials that a device remembers.
pub const MAX_TRIALS: usize = 64;

/// One device's part in a trial, as it is saved.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trial {
    pub job: String,
    /// The owner of the job's processes, once one has been seen.
    pub uid: Option<u32>,
    pub results: Results,
}

/// What other hosts may read of it. Times of day count from the Unix epoch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Results {
    pub started: Duration,
    pub lasts: Duration,
    /// In order. Slots in which the job had no process here are missing.
    pub slots: Vec<Slot>,
    pub outcome: Option<Outcome>,
    /// An operator has since chosen the job's mode, which ends the trial and its outcome's effect.
    pub is_overruled: bool,
    /// How far this host's calendar is ahead of most of its peers'.
    pub clock_ahead_s: Option<f64>,
    /// As `ncclGetVersion` gives it.
    pub nccl: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slot {
    pub number: u64,
    pub is_enforced: bool,
    pub bytes_per_s: f64,
    /// What the device sends in one iteration, if the job had a period.
    pub iteration_bytes: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub verdict: Verdict,
    pub at: Duration,
}

impl Results {
    pub fn is_running(&self) -> bool {
        self.outcome.is_none() && !self.is_overruled
    }

    /// What the ended trial has set `observe_only` to.
    pub fn leaves_observed(&self) -> Option<bool> {
        match self.outcome.filter(|_| !self.is_overruled)?.verdict {
            Verdict::Harm => Some(true),
            Verdict::Gain => Some(false),
            Verdict::NoEffect | Verdict::Unknown => None,
        }
    }

    /// The number and the goodputs of each pair of slots that was measured in full.
    pub fn pairs(&self) -> impl Iterator<Item = (u64, Arms)> {
        self.slots.chunk_by(|a, b| a.number / 2 == b.number / 2).filter_map(|pair| {
            let rate = |arm| Some(pair.iter().find(|slot| slot.is_enforced == arm)?.bytes_per_s);
            Some((pair[0].number / 2, Arms { enforced: rate(true)?, observed: rate(false)? }))
        })
    }

    /// The bytes of an iteration, if most slots of both kinds agree on them.
    pub fn iteration_bytes(&self) -> Option<f64> {
        let are_alike = |a: f64, b: f64| a.max(b) < a.min(b) * meter::ALIKE_BYTES;
        let typical = |arm| {
            let slots = || self.slots.iter().filter(move |slot| slot.is_enforced == arm);
            let bytes = Vec::from_iter(slots().filter_map(|slot| slot.iteration_bytes));
            let median = crate::bench::quantile(&bytes, 0.5);
            let agreeing = bytes.iter().filter(|&&it| are_alike(it, median)).count();
            (2 * agreeing > slots().count()).then_some(median)
        };
        let (enforced, observed) = (typical(true)?, typical(false)?);
        are_alike(enforced, observed).then_some(observed)
    }
}
