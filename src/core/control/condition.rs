//! Whether a flow is coming to harm, and from what.

use crate::cc::Path;
use crate::keyword_enum;
use crate::pacer::{Grant, Progress};
use crate::units::{Bytes, Span, Time};

keyword_enum! {
    /// How a flow fares.
    #[derive(Default)]
    pub enum Condition {
        /// Idle, or at a rate that congestion control, a cap or the program has set.
        #[default]
        Normal = "normal",
        /// Held to almost nothing, behind a queue that stays long all the same.
        Starved = "starved",
        /// Its cuts did not shorten the queue, so it pushes for a share as unpaced traffic does.
        Competing = "competing",
        /// The path is free, but its program polls too late to use what it is allowed.
        HostLimited = "host-limited",
        /// Nothing of what it has posted has been acknowledged for [`STALL`].
        Stalled = "stalled",
    }
}

/// On the wall clock. NCCL's first retry comes after 4.3 s.
pub const STALL: std::time::Duration = std::time::Duration::from_secs(2);

/// A verdict covers this many round trips.
const ROUND_TRIPS: u64 = 16;
/// A starved flow gets less than this share of its link.
const STARVED_SHARE: f64 = 0.02;
/// Its least RTT is above this many base RTTs.
const LONG_QUEUE: u64 = 3;
/// A flow that its host slows gets less than this share of its limit.
const HOST_LIMITED_SHARE: f64 = 0.8;

/// Judges a flow by what it has done over a period in which it always had work.
#[derive(Debug)]
pub(super) struct Assessment {
    verdict: Condition,
    began: Time,
    ends: Time,
    acked: Bytes,
    late_samples: u64,
    samples: u32,
    least_rtt: Span,
}

impl Default for Assessment {
    fn default() -> Self {
        Self {
            verdict: Condition::Normal,
            began: Time::NEVER,
            ends: Time::ZERO,
            acked: Bytes::ZERO,
            late_samples: 0,
            samples: 0,
            least_rtt: Span::MAX,
        }
    }
}

impl Assessment {
    pub fn verdict(&self) -> Condition {
        self.verdict
    }

    /// Takes a report of a flow that has work. True if it is time to [`conclude`](Self::conclude).
    #[inline]
    pub fn observe(&mut self, progress: &Progress, now: Time) -> bool {
        if let Some(sample) = progress.sample {
            self.samples = self.samples.saturating_add(1);
            self.least_rtt = self.least_rtt.min(sample.rtt);
        }
        now >= self.ends
    }

    /// Ends the period and begins the next. `gives_way` is false for an algorithm that would
    /// compete rather than starve, whose small share is therefore a fair one.
    #[cold]
    pub fn conclude(
        &mut self,
        progress: &Progress,
        (grant, path): (&Grant, &Path),
        gives_way: bool,
        now: Time,
    ) {
        let sampled = (self.samples > 0).then_some(self.least_rtt);
        let mut verdict = Condition::Normal;
        if now > self.began {
            let rate = (progress.acked - self.acked) / (now - self.began);
            let late = progress.late_samples.saturating_sub(self.late_samples);
            let is_queued = sampled.is_some_and(|rtt| rtt > path.base_rtt * LONG_QUEUE);
            let is_held = grant.rate < path.link_rate * (STARVED_SHARE * 2.0);
            if gives_way && is_queued && is_held && rate < path.link_rate * STARVED_SHARE {
                verdict = Condition::Starved;
            } else if !is_queued
                && late > u64::from(self.samples)
                && rate < grant.rate.min(path.link_rate) * HOST_LIMITED_SHARE
            {
                verdict = Condition::HostLimited;
            }
        }
        *self = Self {
            verdict,
            began: now,
            ends: now + sampled.unwrap_or_default().max(path.base_rtt) * ROUND_TRIPS,
            acked: progress.acked,
            late_samples: progress.late_samples,
            ..Self::default()
        };
    }
}
