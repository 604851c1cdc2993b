//! What a control loop counts. These are plain numbers, which only its thread touches.

use std::time::Duration;

use rocecc_core::pacer::Progress;
use rocecc_core::units::Span;

#[derive(Clone, Debug, Default)]
pub struct Stats {
    pub reports: u64,
    pub rtt: Histogram,
    pub late_samples: u64,
    /// These four are on the wall clock.
    pub loop_delay: Histogram,
    pub typical_delay: Span,
    pub spun: Duration,
    pub probe_time: Duration,
    /// Times that a sleeping client was woken for a grant.
    pub client_wakeups: u64,
    pub send_errors: u64,
}

impl Stats {
    #[inline]
    pub fn count_report(&mut self, report: &Progress, growth: &Progress) {
        self.reports += 1;
        self.late_samples = self.late_samples.saturating_add(growth.late_samples);
        if let Some(sample) = report.sample {
            self.rtt.observe(sample.rtt);
        }
    }
}

const FIRST_BOUND: Span = Span::micros(1);
/// The last bound is 131 ms.
const BOUNDS: usize = 18;
/// A client's lie must not swamp the sum.
const LARGEST_OBSERVATION: Span = Span::secs(10);

/// Times in buckets that double, from a microsecond up.
#[derive(Clone, Debug, Default)]
pub struct Histogram {
    counts: [u64; BOUNDS + 1],
    sum_ticks: u128,
}

impl Histogram {
    #[inline]
    pub fn observe(&mut self, time: Span) {
        let units = time.ticks().saturating_sub(1) / FIRST_BOUND.ticks();
        let bucket = (u64::BITS - units.leading_zeros()) as usize;
        self.counts[bucket.min(BOUNDS)] += 1;
        self.sum_ticks += u128::from(time.min(LARGEST_OBSERVATION).ticks());
    }

    pub fn sum_seconds(&self) -> f64 {
        self.sum_ticks as f64 / Span::TICKS_PER_SEC
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Each finite bound, with the number of observations up to it.
    pub fn cumulative(&self) -> impl Iterator<Item = (Span, u64)> {
        (0..BOUNDS).map(|bucket| (FIRST_BOUND * (1 << bucket), self.counts[..=bucket].iter().sum()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_includes_its_bound() {
        let mut histogram = Histogram::default();
        for nanos in [0, 1000, 1001, 2000, 4000, 4001, u64::MAX] {
            histogram.observe(Span::nanos(nanos));
        }
        let counts: Vec<u64> = histogram.cumulative().map(|(_, count)| count).collect();
        assert_eq!(
            (&counts[..4], counts[BOUNDS - 1], histogram.count()),
            (&[2, 4, 5, 6][..], 6, 7)
        );
    }
}
