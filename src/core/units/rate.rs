use super::float::{from_count, to_count};
use super::text::{Notation, UnitError, serde_as_text, write_scaled};
use super::{Bytes, Span};
use std::{fmt, ops, str::FromStr};

/// A rate in bits per second: never negative, never NaN.
///
/// `Bytes / Rate` is a [`Span`], `Rate * Span` is [`Bytes`], and `Bytes / Span` is a `Rate`.
/// `{}` prints the exact rate, `{:.1}` a rounded one for people.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub struct Rate(f64);

serde_as_text!(Rate, NOTATION);

/// Ticks that one byte takes at one bit per second.
const BYTE_TICKS: f64 = 8.0 * Span::TICKS_PER_SEC;

impl Rate {
    pub const ZERO: Self = Self(0.0);
    /// No limit: any size takes no time.
    pub const UNLIMITED: Self = Self(f64::INFINITY);

    /// A negative value or NaN gives zero.
    #[inline]
    pub const fn bps(bits_per_second: f64) -> Self {
        Self(if bits_per_second > 0.0 { bits_per_second } else { 0.0 })
    }

    pub const fn mbps(count: f64) -> Self {
        Self::bps(count * 1e6)
    }

    pub const fn gbps(count: f64) -> Self {
        Self::bps(count * 1e9)
    }

    #[inline]
    pub const fn as_bps(self) -> f64 {
        self.0
    }

    pub fn as_gbps(self) -> f64 {
        self.0 / 1e9
    }

    #[inline]
    pub fn bytes_per_second(self) -> f64 {
        self.0 / 8.0
    }

    #[inline]
    pub fn min(self, other: Self) -> Self {
        if other.0 < self.0 { other } else { self }
    }

    #[inline]
    pub fn max(self, other: Self) -> Self {
        if other.0 > self.0 { other } else { self }
    }

    /// `high` wins where the bounds cross.
    #[inline]
    pub fn clamp(self, low: Self, high: Self) -> Self {
        self.max(low).min(high)
    }
}

impl ops::Add for Rate {
    type Output = Rate;
    #[inline]
    fn add(self, other: Rate) -> Rate {
        Rate(self.0 + other.0)
    }
}

impl ops::Sub for Rate {
    type Output = Rate;
    #[inline]
    fn sub(self, other: Rate) -> Rate {
        Rate::bps(self.0 - other.0)
    }
}

impl ops::Mul<f64> for Rate {
    type Output = Rate;
    #[inline]
    fn mul(self, factor: f64) -> Rate {
        Rate::bps(self.0 * factor)
    }
}

impl ops::Div<f64> for Rate {
    type Output = Rate;
    #[inline]
    fn div(self, divisor: f64) -> Rate {
        Rate::bps(self.0 / divisor)
    }
}

impl ops::Div for Rate {
    type Output = f64;
    #[inline]
    fn div(self, other: Rate) -> f64 {
        self.0 / other.0
    }
}

impl ops::Mul<Span> for Rate {
    type Output = Bytes;
    #[inline]
    fn mul(self, span: Span) -> Bytes {
        Bytes::from_f64(self.0 * from_count(span.ticks()) * (1.0 / BYTE_TICKS))
    }
}

impl ops::Div<Rate> for Bytes {
    type Output = Span;
    #[inline]
    fn div(self, rate: Rate) -> Span {
        Span::from_ticks(to_count(self.as_f64() * BYTE_TICKS / rate.0))
    }
}

impl ops::Div<Span> for Bytes {
    type Output = Rate;
    #[inline]
    fn div(self, span: Span) -> Rate {
        Rate::bps(self.as_f64() * BYTE_TICKS / from_count(span.ticks()))
    }
}

impl std::iter::Sum for Rate {
    fn sum<I: Iterator<Item = Rate>>(rates: I) -> Rate {
        rates.fold(Rate::ZERO, ops::Add::add)
    }
}

const UNITS: [(f64, &str); 5] =
    [(1e12, "Tbps"), (1e9, "Gbps"), (1e6, "Mbps"), (1e3, "kbps"), (1.0, "bps")];

const NOTATION: Notation = Notation {
    examples: "a rate in bits per second such as 25Gbps, 25G or 500 Mb/s",
    limit: 1e15,
    unit: |unit| {
        if ["Bps", "B/s", "B/S", "B"].iter().any(|bytes| unit.ends_with(bytes)) {
            return Err("could mean bytes or bits per second");
        }
        let unit = unit.to_lowercase();
        let (worth, rest) = match ["k", "m", "g", "t"].iter().position(|p| unit.starts_with(p)) {
            Some(power) => (1000f64.powi(power as i32 + 1), &unit[1..]),
            None if unit.is_empty() => return Err("has no unit"),
            None => (1.0, unit.as_str()),
        };
        match rest {
            "" | "b" | "be" | "bps" | "b/s" | "b/sec" | "bit" | "bit/s" | "bits/s" => Ok(worth),
            _ => Err("has an unknown unit"),
        }
    },
};

impl FromStr for Rate {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Self, UnitError> {
        // Whole bits, so that 0.1G and 100M are equal.
        NOTATION.parse(text).map(|bits| Self::bps(bits.round()))
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_infinite() {
            return f.pad_integral(true, "", "unlimited");
        }
        write_scaled(f, self.0.round(), &UNITS)
    }
}
