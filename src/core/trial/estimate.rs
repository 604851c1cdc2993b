//! What pairs of slots say of the effect of enforcing.
//!
//! Daemons look after every pair and operators whenever they like, so an ordinary t interval would
//! be wrong far more often than it says. This one inverts the scale-invariant sequential t-test with
//! a Gaussian mixture over the effect size. For normal differences, the chance that it *ever*
//! misses the truth is at most [`RISK`]. It needs five pairs.

use std::iter::Sum;

use serde::{Deserialize, Serialize};

use crate::bench::quantile;
use crate::keyword_enum;

const RISK: f64 = 0.05;
/// A smaller change is neither gain nor harm, however sure it is.
pub const LEAST_EFFECT: f64 = 0.005;
/// There is no effect once the whole interval is this close to zero.
const NO_EFFECT: f64 = 0.01;
/// A checkpoint can empty one slot. Up to one pair in so many is left out, if it lies so many
/// median absolute deviations from the median.
const OUTLIERS: (usize, f64) = (10, 9.0);

keyword_enum! {
    #[derive(Default)]
    pub enum Verdict {
        #[default]
        Unknown = "unknown",
        NoEffect = "no-effect",
        Gain = "gain",
        Harm = "harm",
    }
}

/// Goodput under each kind of slot, in bytes a second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Arms {
    pub enforced: f64,
    pub observed: f64,
}

impl Arms {
    /// The difference over the mean. It is symmetric, and bounded even if one of them is zero.
    pub fn difference(self) -> Option<f64> {
        let mean = (self.enforced + self.observed) / 2.0;
        Some((self.enforced - self.observed) / mean).filter(|it| mean > 0.0 && it.is_finite())
    }

    pub fn mean(all: &[Self]) -> Self {
        let (sum, count) = (all.iter().copied().sum::<Self>(), all.len().max(1) as f64);
        Self { enforced: sum.enforced / count, observed: sum.observed / count }
    }
}

impl Sum for Arms {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, it| Self {
            enforced: sum.enforced + it.enforced,
            observed: sum.observed + it.observed,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    pub pairs: usize,
    pub outliers: usize,
    pub goodput: Arms,
    /// How much faster the job is when enforced: 0.03 is 3%.
    pub speedup: f64,
    /// The 95% interval of that.
    pub interval: Option<(f64, f64)>,
}

impl Estimate {
    /// `None` if the job sent nothing.
    pub fn of(pairs: impl IntoIterator<Item = Arms>) -> Option<Self> {
        let mut pairs =
            Vec::from_iter(pairs.into_iter().filter_map(|it| Some((it.difference()?, it))));
        pairs.first()?;
        let outliers = drop_outliers(&mut pairs);
        let (differences, arms): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
        let count = differences.len() as f64;
        let mean = differences.iter().sum::<f64>() / count;
        let variance = differences.iter().map(|it| (it - mean).powi(2)).sum::<f64>() / count;
        // The share of the second moment that the mean must have for the test to reject.
        let share =
            (1.0 - (RISK * RISK / (count + 1.0)).powf(count.recip())) * (count + 1.0) / count;
        let radius = (share < 1.0).then(|| (variance * share / (1.0 - share)).sqrt());
        let speedup = |difference: f64| {
            let difference = difference.clamp(-1.99, 1.99);
            2.0 * difference / (2.0 - difference)
        };
        Some(Self {
            pairs: arms.len(),
            outliers,
            goodput: Arms::mean(&arms),
            speedup: speedup(mean),
            interval: radius.map(|radius| (speedup(mean - radius), speedup(mean + radius))),
        })
    }

    pub fn verdict(&self) -> Verdict {
        match self.interval {
            Some((low, _)) if low > 0.0 && self.speedup >= LEAST_EFFECT => Verdict::Gain,
            Some((_, high)) if high < 0.0 && self.speedup <= -LEAST_EFFECT => Verdict::Harm,
            Some((low, high)) if low > -NO_EFFECT && high < NO_EFFECT => Verdict::NoEffect,
            _ => Verdict::Unknown,
        }
    }
}

fn drop_outliers(pairs: &mut Vec<(f64, Arms)>) -> usize {
    let median = quantile(&Vec::from_iter(pairs.iter().map(|it| it.0)), 0.5);
    let distance = |pair: &(f64, Arms)| (pair.0 - median).abs();
    pairs.sort_by(|a, b| distance(a).total_cmp(&distance(b)));
    let limit = distance(&pairs[pairs.len() / 2]) * OUTLIERS.1;
    let furthest = pairs.iter().rev().take(pairs.len() / OUTLIERS.0);
    let outliers = furthest.take_while(|pair| distance(pair) > limit).count();
    pairs.truncate(pairs.len() - outliers);
    outliers
}
