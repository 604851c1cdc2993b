//! Dates completions by the NIC's stamps.
//!
//! Only some providers can read the NIC's clock, so it is never read. Each completion came between
//! two polls, and the stamps say how far apart completions were. Together they narrow down when.

use rocecc_core::units::{Span, Time};

/// Two crystals of 50 ppm part by no more.
const DRIFT: f64 = 100e-6;
/// A poll reads the host's clock a little after it has looked.
const POLL_TIME: Span = Span::micros(1);

/// When something happened, on the host's clock.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Interval {
    pub earliest: Time,
    pub latest: Time,
}

#[derive(Debug, Clone)]
pub struct NicClock {
    mask: u64,
    ticks_per_count: f64,
    /// The latest stamp that was dated.
    anchor: Option<(u64, Interval)>,
}

impl NicClock {
    /// For a counter of `khz` that wraps at `mask`. `None` if the device does not stamp, or if the
    /// counter wraps within seconds, and so cannot date a completion that was polled late.
    pub fn new(mask: u64, khz: u64, dilation: f64) -> Option<Self> {
        let ticks_per_count = Span::TICKS_PER_SEC / (khz as f64 * 1e3 * dilation);
        (khz > 0 && mask / khz >= 2_000).then_some(Self { mask, ticks_per_count, anchor: None })
    }

    /// Narrows the time between the two polls around a completion.
    #[inline]
    pub fn date(&mut self, stamp: u64, polls: Interval) -> Interval {
        let dated = match self.predict(stamp) {
            Some(Interval { earliest, latest })
                if earliest <= polls.latest && polls.earliest <= latest + POLL_TIME =>
            {
                let latest = latest.min(polls.latest);
                Interval { earliest: earliest.max(polls.earliest).min(latest), latest }
            }
            // The counter has been set, or has come round unseen.
            _ => polls,
        };
        self.anchor = Some((stamp, dated));
        dated
    }

    #[inline]
    fn predict(&self, stamp: u64) -> Option<Interval> {
        let (then, Interval { earliest, latest }) = self.anchor?;
        let span = |counts: u64| Span::from_ticks(counts & self.mask).scale(self.ticks_per_count);
        // Another CQ's completion may be an older one.
        let (ahead, behind) = match stamp.wrapping_sub(then) & self.mask <= self.mask / 2 {
            true => (span(stamp.wrapping_sub(then)), Span::ZERO),
            false => (Span::ZERO, span(then.wrapping_sub(stamp))),
        };
        let drift = (ahead + behind).scale(DRIFT);
        Some(Interval {
            earliest: earliest + ahead - behind - drift,
            latest: latest + ahead + drift - behind,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const MASK: u64 = (1 << 32) - 1;

    #[test]
    fn a_device_without_a_usable_counter_has_no_clock() {
        assert!(NicClock::new(0, 0, 1.0).is_none());
        assert!(NicClock::new((1 << 17) - 1, 1_000, 1.0).is_none());
    }

    proptest! {
        #![proptest_config(rocecc_core::testing::seeded(64))]

        /// A 1 GHz counter that drifts, wraps, and is set once; the program polls every 3 us.
        #[test]
        fn late_polls_are_dated_to_a_fraction_of_their_gap(
            ppm in -90.0..90.0f64,
            gaps in prop::collection::vec(500..4_000u64, 800),
            step in 1_000_000..MASK / 2,
        ) {
            let mut clock = NicClock::new(MASK, 1_000_000, 1.0).unwrap();
            let at = |nanos| Time::ZERO + Span::secs(9) + Span::nanos(nanos);
            let mut nanos = 0;
            for (index, gap) in gaps.into_iter().enumerate() {
                nanos += gap;
                let origin = MASK - 500_000 + if index < 400 { 0 } else { step };
                let stamp = (origin + (nanos as f64 * (1.0 + ppm * 1e-6)) as u64) & MASK;
                let polled = nanos.next_multiple_of(3_000);
                let polls = Interval { earliest: at(polled) - Span::micros(3), latest: at(polled) };
                let Interval { earliest, latest } = clock.date(stamp, polls);
                let rounding = Span::nanos(2);
                prop_assert!(earliest <= at(nanos) + rounding && at(nanos) <= latest + rounding);
                prop_assert!(index % 400 < 200 || latest - earliest < Span::nanos(300));
            }
        }
    }
}
