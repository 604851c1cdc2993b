//! Values over time, in bounded memory, for the page's plots.

use serde::{Deserialize, Serialize};

use rocecc_core::units::Time;

const MAX_POINTS: usize = 600;

/// An engine fills what it can see. The page draws the first few lines of each.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Traces {
    /// In bytes, a line per port, the busiest first.
    pub queue: Vec<Line>,
    /// In Gb/s, a line per flow.
    pub rate: Vec<Line>,
    /// In microseconds, a line per flow.
    pub rtt: Vec<Line>,
}

impl Traces {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.rate.is_empty() && self.rtt.is_empty()
    }
}

/// Takes any number of samples, and averages neighbours to stay under a few hundred points.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Line {
    pub label: String,
    buckets: Vec<Bucket>,
    width_us: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Bucket {
    start_us: f64,
    sum: f64,
    samples: f64,
}

impl Line {
    pub fn new(label: impl Into<String>) -> Self {
        Self { label: label.into(), ..Self::default() }
    }

    /// Adds a sample no earlier than the last. Time counts from the start of the run.
    pub fn push(&mut self, at: Time, value: f64) {
        if !value.is_finite() {
            return;
        }
        self.add(Bucket { start_us: at.since_zero().as_micros_f64(), sum: value, samples: 1.0 });
        if let [first, .., last] = self.buckets[..]
            && self.buckets.len() > MAX_POINTS
        {
            self.width_us = (last.start_us - first.start_us) / (MAX_POINTS / 2) as f64;
            std::mem::take(&mut self.buckets).into_iter().for_each(|bucket| self.add(bucket));
        }
    }

    fn add(&mut self, bucket: Bucket) {
        match self.buckets.last_mut() {
            Some(last) if bucket.start_us <= last.start_us + self.width_us => {
                last.sum += bucket.sum;
                last.samples += bucket.samples;
            }
            _ => self.buckets.push(bucket),
        }
    }

    /// Microseconds and values.
    pub fn points(&self) -> impl Iterator<Item = (f64, f64)> + '_ {
        self.buckets.iter().map(|bucket| (bucket.start_us, bucket.sum / bucket.samples))
    }
}
