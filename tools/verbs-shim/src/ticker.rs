//! The clock for every post and poll. Two calls of `clock_gettime` would cost more than all the
//! rest, so between readings it follows the processor's cycle counter.
#![allow(unsafe_code)]

use rocecc_client::clock::Clock;
use rocecc_core::units::Time;

/// About a millisecond, over which the two clocks part by nanoseconds.
const READING_LASTS: u64 = 1 << 21;
/// A reading that took longer was interrupted, and is no base for others.
const MAX_READING_TIME: u64 = 1 << 11;
const FRACTION_BITS: u32 = 24;

#[derive(Debug, Clone, Copy)]
struct Reading {
    cycles: u64,
    time: Time,
}

#[derive(Debug)]
pub struct Ticker {
    clock: Clock,
    is_steady: bool,
    base: Option<Reading>,
    latest: Reading,
    /// For how many cycles after `latest` the time is extrapolated.
    lasts: u64,
    ticks_per_cycle: u64,
    now: Time,
}

impl Ticker {
    pub fn new(clock: Clock) -> Self {
        // The kernel keeps time by the counter only if it is steady and the same on every core.
        let source = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
        Self {
            clock,
            is_steady: std::fs::read(source).is_ok_and(|name| name == b"tsc\n"),
            base: None,
            latest: Reading { cycles: 0, time: Time::ZERO },
            lasts: 0,
            ticks_per_cycle: 0,
            now: Time::ZERO,
        }
    }

    pub fn clock(&self) -> Clock {
        self.clock
    }

    /// Never goes back.
    #[inline]
    pub fn now(&mut self) -> Time {
        let elapsed = cycles().wrapping_sub(self.latest.cycles);
        let now = if elapsed < self.lasts {
            let ticks = (elapsed * self.ticks_per_cycle) >> FRACTION_BITS;
            Time::from_ticks(self.latest.time.ticks() + ticks)
        } else {
            self.read()
        };
        self.now = self.now.max(now);
        self.now
    }

    #[cold]
    fn read(&mut self) -> Time {
        let (before, time, after) = (cycles(), self.clock.now(), cycles());
        self.lasts = 0;
        if !self.is_steady || after.wrapping_sub(before) > MAX_READING_TIME {
            return time;
        }
        self.latest = Reading { cycles: before.midpoint(after), time };
        let base = *self.base.get_or_insert(self.latest);
        let cycles = self.latest.cycles.saturating_sub(base.cycles);
        if cycles >= 4 * READING_LASTS {
            let ticks = u128::from((time - base.time).ticks()) << FRACTION_BITS;
            self.ticks_per_cycle = (ticks / u128::from(cycles)) as u64;
            self.base = Some(self.latest);
        }
        if let Some(without_overflow) = u64::MAX.checked_div(self.ticks_per_cycle) {
            self.lasts = READING_LASTS.min(without_overflow);
        }
        time
    }
}

#[inline]
fn cycles() -> u64 {
    cfg_select! {
        // SAFETY: every x86-64 processor has the instruction.
        target_arch = "x86_64" => unsafe { std::arch::x86_64::_rdtsc() },
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    #[test]
    fn it_stays_with_the_clock_that_it_extrapolates() {
        for dilation in [1.0, 1000.0] {
            let clock = Clock::dilated(dilation).unwrap();
            let slack = clock.to_fabric(Duration::from_micros(5));
            let mut ticker = Ticker::new(clock);
            for _ in 0..200 {
                let (before, now, after) = (clock.now(), ticker.now(), clock.now());
                assert!(before - slack <= now && now <= after + slack);
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }
}
