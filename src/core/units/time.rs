use super::text::{Notation, UnitError, serde_as_text, write_scaled};
use std::{fmt, ops, str::FromStr, time::Duration};

/// A length of fabric time, in ticks of 10 ps: one byte at 800 Gb/s, and 5.8 years in 64 bits.
///
/// `{}` prints the exact time, `{:.1}` a rounded one for people.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Span(u64);

super::quantity!(Span);
serde_as_text!(Span, NOTATION);

impl Span {
    pub const TICKS_PER_NANO: u64 = 100;
    pub const TICKS_PER_SEC: f64 = 1e11;

    #[inline]
    pub const fn from_ticks(ticks: u64) -> Self {
        Self(ticks)
    }

    #[inline]
    pub const fn nanos(count: u64) -> Self {
        Self(count.saturating_mul(Self::TICKS_PER_NANO))
    }

    pub const fn micros(count: u64) -> Self {
        Self::nanos(count.saturating_mul(1_000))
    }

    pub const fn millis(count: u64) -> Self {
        Self::nanos(count.saturating_mul(1_000_000))
    }

    pub const fn secs(count: u64) -> Self {
        Self::nanos(count.saturating_mul(1_000_000_000))
    }

    /// Rounds to the nearest tick; a negative value or NaN gives zero.
    #[inline]
    pub fn from_secs_f64(seconds: f64) -> Self {
        Self((seconds * Self::TICKS_PER_SEC + 0.5) as u64)
    }

    #[inline]
    pub const fn ticks(self) -> u64 {
        self.0
    }

    /// Whole nanoseconds, rounded down.
    #[inline]
    pub const fn as_nanos(self) -> u64 {
        self.0 / Self::TICKS_PER_NANO
    }

    #[inline]
    pub fn as_micros_f64(self) -> f64 {
        self.0 as f64 / (Self::TICKS_PER_SEC / 1e6)
    }

    #[inline]
    pub fn as_secs_f64(self) -> f64 {
        self.0 as f64 / Self::TICKS_PER_SEC
    }
}

/// The same length, undilated.
impl From<Duration> for Span {
    fn from(duration: Duration) -> Self {
        Self::nanos(u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX))
    }
}

/// The same length, undilated.
impl From<Span> for Duration {
    fn from(span: Span) -> Self {
        Self::from_nanos(span.as_nanos())
    }
}

const UNITS: [(f64, &str); 4] = [(1e11, "s"), (1e8, "ms"), (1e5, "us"), (1e2, "ns")];

const NOTATION: Notation = Notation {
    examples: "a time such as 500ns, 2us, 1.5ms or 10s",
    limit: 365.0 * 86_400.0 * Span::TICKS_PER_SEC,
    unit: |unit| match unit.to_lowercase().as_str() {
        "ns" | "nsec" => Ok(1e2),
        "us" | "µs" | "μs" | "usec" => Ok(1e5),
        "ms" | "msec" => Ok(1e8),
        "s" | "sec" => Ok(1e11),
        "min" => Ok(60e11),
        "" => Err("has no unit"),
        _ => Err("has an unknown unit"),
    },
};

impl FromStr for Span {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Self, UnitError> {
        NOTATION.parse(text).map(|ticks| Self(ticks.round() as u64))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_scaled(f, self.0 as f64, &UNITS)
    }
}

/// An instant of fabric time, counted from the start of a run or from boot.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(Span);

impl Time {
    pub const ZERO: Self = Self(Span::ZERO);
    /// Later than every real instant.
    pub const NEVER: Self = Self(Span::MAX);

    #[inline]
    pub const fn from_ticks(ticks: u64) -> Self {
        Self(Span(ticks))
    }

    #[inline]
    pub const fn ticks(self) -> u64 {
        self.0.0
    }

    /// The time since [`Time::ZERO`].
    #[inline]
    pub const fn since_zero(self) -> Span {
        self.0
    }
}

impl ops::Add<Span> for Time {
    type Output = Time;
    #[inline]
    fn add(self, span: Span) -> Time {
        Time(self.0 + span)
    }
}

impl ops::AddAssign<Span> for Time {
    #[inline]
    fn add_assign(&mut self, span: Span) {
        self.0 += span;
    }
}

impl ops::Sub<Span> for Time {
    type Output = Time;
    #[inline]
    fn sub(self, span: Span) -> Time {
        Time(self.0 - span)
    }
}

/// Zero when `earlier` is in fact later, so a clock that steps back does no harm.
impl ops::Sub for Time {
    type Output = Span;
    #[inline]
    fn sub(self, earlier: Time) -> Span {
        self.0 - earlier.0
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
