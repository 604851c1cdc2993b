//! How fast reports come, and how soon the loop answers them.

use std::time::Duration;

use rocecc_core::units::Span;

/// Spinning starts when reports come about as fast as a sleeping thread wakes, and goes on down to
/// half of that rate.
const BURST_REPORTS: u64 = 32;
const BURST_TIME: Duration = Duration::from_millis(1);

/// The reports for which a prompt answer matters.
#[derive(Debug, Default)]
pub struct Demand {
    reports: u64,
    since: Duration,
}

impl Demand {
    #[inline]
    pub fn count(&mut self, reports: usize) {
        self.reports += reports as u64;
    }

    /// For a loop that sleeps: whether a burst has just come.
    pub fn is_high(&mut self, now: Duration) -> bool {
        let is_high = self.reports >= BURST_REPORTS;
        if is_high || now > self.since + BURST_TIME {
            *self = Self { reports: 0, since: now };
        }
        is_high
    }

    /// For a loop that spins: whether the reports of the last `elapsed` are enough to go on.
    pub fn is_sustained(&mut self, elapsed: Duration) -> bool {
        let least = BURST_REPORTS as f64 / 2.0 * elapsed.div_duration_f64(BURST_TIME);
        std::mem::take(&mut self.reports) as f64 >= least
    }
}

/// Reports that nothing waits for, as of flows that are only observed. Ringing the doorbell for each
/// would cost their program far more than pacing does, so dense ones are fetched by the clock.
#[derive(Debug, Default)]
pub struct BatchPolling {
    demand: Demand,
    until: Duration,
}

impl BatchPolling {
    /// A client's ring holds several times what 800 Gb/s bring in this time.
    const NAP: Duration = Duration::from_micros(250);

    #[inline]
    pub fn count(&mut self, reports: usize) {
        self.demand.count(reports);
    }

    /// A report has come that needs a prompt answer.
    #[inline]
    pub fn interrupt(&mut self) {
        *self = Self { demand: Demand { reports: 0, ..self.demand }, until: Duration::ZERO };
    }

    /// When to fetch the next reports, unless their clients are to ring.
    pub fn nap_until(&mut self, now: Duration) -> Option<Duration> {
        if self.demand.is_high(now) {
            self.until = now + 2 * BURST_TIME;
        }
        (now < self.until).then_some(now + Self::NAP)
    }
}

/// A moving mean of the loop's delay, on the wall clock.
#[derive(Debug, Default)]
pub struct TypicalDelay(Span);

impl TypicalDelay {
    /// Clients say when they rang, so no claim of theirs may count for more than this.
    const LONGEST: Span = Span::micros(200);
    const SMOOTHING: u64 = 16;

    /// One stall of the host moves it little.
    #[inline]
    pub fn observe(&mut self, delay: Span) {
        let delay = delay.min(self.0 * 4 + Span::micros(10)).min(Self::LONGEST);
        self.0 = (self.0 * (Self::SMOOTHING - 1) + delay) / Self::SMOOTHING;
    }

    pub fn get(&self) -> Span {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dense_reports_that_can_wait_are_fetched_by_the_clock_until_one_cannot() {
        let (mut polling, now) = (BatchPolling::default(), Duration::from_secs(1));
        polling.count(1);
        assert_eq!(polling.nap_until(now), None);
        polling.count(BURST_REPORTS as usize);
        assert_eq!(polling.nap_until(now), Some(now + BatchPolling::NAP));
        assert_eq!(polling.nap_until(now + 3 * BURST_TIME), None);
        polling.count(BURST_REPORTS as usize);
        polling.interrupt();
        assert_eq!(polling.nap_until(now + 3 * BURST_TIME), None);
    }

    #[test]
    fn only_dense_reports_start_the_spinning_and_half_as_dense_ones_keep_it_up() {
        let starts = |gap_micros: u64| {
            let mut demand = Demand::default();
            (0..1000).any(|index| {
                demand.count(1);
                demand.is_high(Duration::from_micros(index * gap_micros))
            })
        };
        assert_eq!([10, 25, 50, 10_000].map(starts), [true, true, false, false]);
        let lasts = |reports| Demand { reports, ..Demand::default() }.is_sustained(BURST_TIME * 2);
        assert_eq!([40, 20].map(lasts), [true, false]);
    }

    #[test]
    fn the_typical_delay_follows_a_lasting_change_but_not_a_stall() {
        let mut typical = TypicalDelay::default();
        let mut after = |count, micros| {
            (0..count).for_each(|_| typical.observe(Span::micros(micros)));
            typical.get().as_micros_f64().round()
        };
        assert_eq!([after(100, 30), after(100, 1), after(1, 50_000)], [30.0, 1.0, 2.0]);
        assert_eq!(after(1000, 50_000), 200.0);
    }
}
