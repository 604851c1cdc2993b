//! A job's goodput on one device, over the measured part of one slot.
//!
//! A slot may hold only a few iterations, so bytes over time would be off by up to one of them. The
//! meter therefore measures from the start of one long pause to the start of another. It does not
//! know which pauses end an iteration, so it follows many thresholds at once, and then takes the
//! highest at which the pauses came regularly.

use crate::units::{Bytes, Span, Time};

/// Each is half an octave below the one before, from half of the measured time.
const THRESHOLDS: usize = 32;
/// Iterations are alike if their bytes, and their lengths, differ by less than these factors.
pub(super) const ALIKE_BYTES: f64 = 1.1;
const ALIKE_TIMES: f64 = 2.0;
/// Whole iterations must cover this much of the measured time.
const LEAST_COVERED: f64 = 0.2;

/// A time, and the bytes that had been acknowledged by then.
type Mark = (Time, Bytes);

/// The pauses of at least one length.
#[derive(Clone, Debug)]
struct Pauses {
    threshold: Span,
    /// Where the first and the last began.
    ends: Option<(Mark, Mark)>,
    intervals: u32,
    /// The least and the most between two of them.
    bytes: (Bytes, Bytes),
    times: (Span, Span),
}

impl Pauses {
    fn add(&mut self, mark: Mark) {
        let Some((_, last)) = &mut self.ends else { return self.ends = Some((mark, mark)) };
        let (time, bytes) = (mark.0 - last.0, mark.1 - last.1);
        if !bytes.is_zero() {
            (*last, self.intervals) = (mark, self.intervals + 1);
            self.bytes = (self.bytes.0.min(bytes), self.bytes.1.max(bytes));
            self.times = (self.times.0.min(time), self.times.1.max(time));
        }
    }

    /// The time and the bytes between the first and the last, if they came regularly.
    fn regular(&self) -> Option<(Span, Bytes)> {
        let (first, last) = self.ends.filter(|_| self.intervals > 0)?;
        (self.bytes.1 < self.bytes.0.scale(ALIKE_BYTES)
            && self.times.1 < self.times.0.scale(ALIKE_TIMES))
        .then_some((last.0 - first.0, last.1 - first.1))
    }
}

#[derive(Clone, Debug)]
pub struct Meter {
    began: Time,
    acked: Bytes,
    /// The last acknowledgement, if it left its flow with nothing to do.
    drained_at: Option<Time>,
    /// The shortest threshold first.
    pauses: Vec<Pauses>,
}

impl Meter {
    /// It is to measure for about `length`.
    pub fn new(now: Time, length: Span) -> Self {
        let pauses = (0..THRESHOLDS).rev().map(|step| Pauses {
            threshold: length.scale((-1.0 - step as f64 / 2.0).exp2()),
            ends: None,
            intervals: 0,
            bytes: (Bytes::MAX, Bytes::ZERO),
            times: (Span::MAX, Span::ZERO),
        });
        Self { began: now, acked: Bytes::ZERO, drained_at: None, pauses: pauses.collect() }
    }

    /// One of the job's flows has sent or completed something.
    pub fn count(&mut self, acked: Bytes, is_drained: bool, now: Time) {
        if let Some(since) = self.drained_at {
            let reached = self.pauses.iter_mut().take_while(|it| it.threshold <= now - since);
            reached.for_each(|pauses| pauses.add((since, self.acked)));
        }
        self.acked += acked;
        self.drained_at = is_drained.then_some(now);
    }

    /// The bytes a second, and those of an iteration if it had pauses between them.
    pub fn finish(mut self, now: Time) -> (f64, Option<f64>) {
        // The pause under way may be long enough already.
        self.count(Bytes::ZERO, false, now);
        let elapsed = (now - self.began).max(Span::nanos(1));
        let highest = |least_intervals| {
            self.pauses.iter().rev().filter(|it| it.intervals >= least_intervals).find_map(|it| {
                let (time, bytes) = it.regular().filter(|it| it.0 / elapsed >= LEAST_COVERED)?;
                let iteration = Some(bytes.as_f64() / f64::from(it.intervals));
                Some((bytes.as_f64() / time.as_secs_f64(), iteration))
            })
        };
        let whole = (self.acked.as_f64() / elapsed.as_secs_f64(), None);
        highest(2).or_else(|| highest(1)).unwrap_or(whole)
    }
}
