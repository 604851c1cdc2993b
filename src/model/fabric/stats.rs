//! What each port records about itself.

use super::topology::NodeId;
use rocecc_core::units::{Bytes, Rate, Span, Time};

/// Buckets per doubling of the queue, as a power of two: percentiles are within 0.8%.
const PRECISION: u32 = 6;
/// A series is thinned to half its length whenever it has this many samples, or sooner on a fabric
/// so large that all ports together would have more than the second figure.
const MAX_SAMPLES: usize = 512;
const MAX_SAMPLES_IN_ALL: usize = 1 << 22;

/// One port's record. Sizes are bytes on the wire.
#[derive(Debug, Clone, Default)]
#[repr(C)] // Keeps what every packet touches together.
pub struct PortStats {
    pub node: NodeId,
    pub peer: NodeId,
    pub on_switch: bool,
    pub sent_bytes: Bytes,
    pub sent_packets: u64,
    pub(super) first_data: Option<(Time, Bytes)>,
    pub(super) last_data: (Time, Bytes),
    pub(super) queue: QueueMeter,
    pub rate: Rate,
    /// CE marks made.
    pub marks: u64,
    /// Pause frames received, not counting resumes.
    pub pauses: u64,
    /// Packets for this port that found no room.
    pub drops: u64,
    /// Packets that the link corrupted.
    pub lost: u64,
    /// FACC notices sent.
    pub notices: u64,
    /// The queue and the bytes sent over time, for ports of switches.
    pub series: Vec<Sample>,
    /// Pause frames sent, and how many had been by each sample of `series`.
    pub(super) pauses_sent: u32,
    pause_series: Vec<u32>,
}

/// One interval of a port's history.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Sample {
    /// The end of the interval.
    pub at: Time,
    /// The longest queue during it.
    pub queue: Bytes,
    /// All that the port had sent by then.
    pub sent: Bytes,
}

impl PortStats {
    pub(super) fn new(node: NodeId, peer: NodeId, on_switch: bool, rate: Rate) -> Self {
        Self { node, peer, on_switch, rate, ..Self::default() }
    }

    /// From the start of the first data packet to the end of the last.
    pub fn active(&self) -> Span {
        self.first_data.map_or(Span::ZERO, |(first, _)| self.last_data.0 - first)
    }

    /// The share of [`Self::active`] spent sending.
    pub fn utilisation(&self) -> f64 {
        match self.first_data {
            Some((_, before)) if !self.active().is_zero() => {
                ((self.last_data.1 - before) / self.active() / self.rate).min(1.0)
            }
            _ => 0.0,
        }
    }

    /// The queue that was not exceeded for `fraction` of [`Self::active`].
    pub fn queue_percentile(&self, fraction: f64) -> Bytes {
        let mut allowed = self.active().scale(1.0 - fraction).ticks();
        for (bucket, &ticks) in self.queue.ticks.iter().enumerate().rev() {
            if ticks > allowed {
                return Bytes::new(middle(bucket)).min(self.queue_max());
            }
            allowed -= ticks;
        }
        Bytes::ZERO
    }

    pub fn queue_max(&self) -> Bytes {
        Bytes::new(self.queue.highest.max(self.queue.peak))
    }

    /// How many pauses `ports` had sent by each sample. The last counts all that followed too.
    pub fn pause_history<'a>(ports: impl IntoIterator<Item = &'a Self>) -> Vec<(Time, u64)> {
        let (mut history, mut total) = (Vec::new(), 0);
        for port in ports {
            history.extend(port.series.iter().skip(history.len()).map(|sample| (sample.at, 0)));
            let counts = history.iter_mut().zip(&port.pause_series);
            counts.for_each(|((_, sum), &count)| *sum += u64::from(count));
            total += u64::from(port.pauses_sent);
        }
        history.last_mut().into_iter().for_each(|last| last.1 = total);
        history
    }

    pub(super) fn sample(&mut self, at: Time) {
        self.pause_series.push(self.pauses_sent);
        let queue = &mut self.queue;
        self.series.push(Sample { at, queue: Bytes::new(queue.peak), sent: self.sent_bytes });
        queue.highest = queue.highest.max(queue.peak);
        queue.peak = queue.bytes;
    }

    pub(super) fn thin(&mut self) {
        let merge = |pair: &[Sample]| Sample { queue: pair[0].queue.max(pair[1].queue), ..pair[1] };
        self.series = self.series.chunks_exact(2).map(merge).collect();
        self.pause_series = self.pause_series.chunks_exact(2).map(|pair| pair[1]).collect();
    }
}

/// A queue's length, and how long it has spent at each.
#[derive(Debug, Clone, Default)]
pub(super) struct QueueMeter {
    pub bytes: u64,
    since: Time,
    /// The longest since the last sample, and the longest before it.
    peak: u64,
    highest: u64,
    ticks: Vec<u64>,
}

impl QueueMeter {
    #[inline]
    pub fn set(&mut self, now: Time, bytes: u64) {
        if self.bytes > 0 {
            let bucket = bucket(self.bytes);
            if bucket >= self.ticks.len() {
                self.ticks.resize(bucket + 1, 0);
            }
            self.ticks[bucket] += (now - self.since).ticks();
        }
        (self.bytes, self.since) = (bytes, now);
        self.peak = self.peak.max(bytes);
    }
}

#[inline]
fn bucket(bytes: u64) -> usize {
    let shift = (bytes | 1 << PRECISION).ilog2() - PRECISION;
    ((u64::from(shift) << PRECISION) + (bytes >> shift)) as usize
}

fn middle(bucket: usize) -> u64 {
    let shift = (bucket >> PRECISION).saturating_sub(1);
    let lowest = ((bucket - (shift << PRECISION)) as u64) << shift;
    lowest + (1 << shift) / 2
}

/// When to sample: evenly, and ever more rarely, so that a series stays bounded.
pub(super) struct Sampler {
    pub next: Time,
    interval: Span,
    taken: usize,
    most: usize,
}

impl Sampler {
    pub fn new(ports: usize) -> Self {
        Self {
            next: Time::ZERO,
            interval: Span::micros(1),
            taken: 0,
            most: (MAX_SAMPLES_IN_ALL / ports.max(1)).clamp(8, MAX_SAMPLES).next_multiple_of(2),
        }
    }

    /// Returns the time of the sample that is due, and whether to thin the series after it.
    pub fn step(&mut self, now: Time) -> (Time, bool) {
        let due = if self.taken == 0 { now } else { self.next };
        self.taken += 1;
        let full = self.taken == self.most;
        if full {
            self.taken /= 2;
            self.interval = self.interval * 2;
        }
        self.next = due + self.interval;
        (due, full)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_stands_for_sizes_within_one_percent() {
        for bytes in (1..5_000).chain((5_000..50_000_000).step_by(9_973)) {
            assert!(middle(bucket(bytes)).abs_diff(bytes) * 100 <= bytes, "{bytes}");
        }
    }

    #[test]
    fn percentiles_weigh_by_time() {
        let at = |micros| Time::ZERO + Span::micros(micros);
        let mut stats = PortStats { first_data: Some((at(0), Bytes::ZERO)), ..Default::default() };
        stats.last_data.0 = at(1000);
        for (micros, bytes) in [(100, 50), (400, 100), (405, 0)] {
            stats.queue.set(at(micros), bytes);
        }
        let percentiles = [0.5, 0.99, 0.999].map(|p| stats.queue_percentile(p).get());
        assert_eq!(percentiles, [0, 50, 100]);
    }
}
