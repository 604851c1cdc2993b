//! The one place where wall time becomes fabric time.

use nix::time::{ClockId, clock_gettime};
use rocecc_core::units::{Span, Time};
use std::time::Duration;

/// Tells programs how many times slower than real the fabric runs. The lab sets it.
pub const DILATION_VARIABLE: &str = "ROCECC_DILATION";

const MAX_DILATION: f64 = 1e6;

/// A dilation that is not a number in range.
#[derive(Debug, thiserror::Error)]
#[error("a dilation of {0:?} is not allowed: give a number from 1 to 1000000")]
pub struct DilationError(String);

/// `CLOCK_MONOTONIC` divided by the dilation. All processes of a host agree on it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Clock {
    dilation: f64,
}

impl Clock {
    /// Fabric time is wall time.
    pub const REAL: Self = Self { dilation: 1.0 };

    pub fn dilated(dilation: f64) -> Result<Self, DilationError> {
        if (1.0..=MAX_DILATION).contains(&dilation) {
            Ok(Self { dilation })
        } else {
            Err(DilationError(dilation.to_string()))
        }
    }

    /// The clock that [`DILATION_VARIABLE`] asks for; real time when it is not set.
    pub fn from_env() -> Result<Self, DilationError> {
        match std::env::var(DILATION_VARIABLE) {
            Ok(text) => Self::dilated(text.trim().parse().map_err(|_| DilationError(text))?),
            Err(_) => Ok(Self::REAL),
        }
    }

    pub fn dilation(self) -> f64 {
        self.dilation
    }

    #[inline]
    pub fn now(self) -> Time {
        self.at(monotonic())
    }

    /// The fabric time at a reading of [`monotonic`].
    #[inline]
    pub fn at(self, reading: Duration) -> Time {
        Time::ZERO + self.to_fabric(reading)
    }

    /// The reading of [`monotonic`] from which `now()` is at least `time`, for absolute timers.
    pub fn reading_at(self, time: Time) -> Duration {
        self.to_wall(time.since_zero())
    }

    #[inline]
    pub fn to_fabric(self, wall: Duration) -> Span {
        let span = Span::from(wall);
        if self.dilation == 1.0 { span } else { span.scale(self.dilation.recip()) }
    }

    /// Rounds up, so that a sleep never ends before its deadline.
    pub fn to_wall(self, span: Span) -> Duration {
        let wall = if self.dilation == 1.0 { span } else { span.scale(self.dilation) };
        Duration::from_nanos(wall.ticks().div_ceil(Span::TICKS_PER_NANO))
    }
}

/// Undilated time since boot, for heartbeats and timeouts.
#[inline]
pub fn monotonic() -> Duration {
    // Linux always has this clock.
    clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Duration::ZERO, Duration::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timer_never_fires_before_its_deadline() {
        for dilation in [1.0, 7.3, 1000.0] {
            let clock = Clock::dilated(dilation).unwrap();
            for ticks in [1, 99, 12_345_678_901] {
                let deadline = Time::from_ticks(ticks);
                let fired = clock.at(clock.reading_at(deadline));
                assert!(fired >= deadline && fired - deadline <= Span::nanos(1));
            }
        }
        assert!(Clock::dilated(f64::NAN).is_err());
    }
}
