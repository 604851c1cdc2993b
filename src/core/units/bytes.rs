use super::float::{from_count, to_count};
use super::text::{Notation, UnitError, serde_as_text, write_scaled};
use std::{fmt, str::FromStr};

/// A size. `KB` is 1,000 bytes; `KiB` and a bare `K` (as in nccl-tests) are 1,024.
///
/// `{}` prints the exact size, `{:.1}` a rounded one for people.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bytes(u64);

super::quantity!(Bytes);
serde_as_text!(Bytes, NOTATION);

impl Bytes {
    #[inline]
    pub const fn new(bytes: u64) -> Self {
        Self(bytes)
    }

    pub const fn kib(count: u64) -> Self {
        Self(count << 10)
    }

    pub const fn mib(count: u64) -> Self {
        Self(count << 20)
    }

    /// Rounds to nearest; a negative value or NaN gives zero.
    #[inline]
    pub fn from_f64(bytes: f64) -> Self {
        Self(to_count(bytes))
    }

    #[inline]
    pub const fn get(self) -> u64 {
        self.0
    }

    #[inline]
    pub fn as_f64(self) -> f64 {
        from_count(self.0)
    }
}

const NOTATION: Notation = Notation {
    examples: "a size such as 4096, 64KiB or 1.5GB",
    // Up to here an f64 holds every whole number.
    limit: (1u64 << 53) as f64,
    unit: |unit| {
        let unit = unit.to_lowercase();
        if matches!(unit.as_str(), "" | "b" | "byte" | "bytes") {
            return Ok(1.0);
        }
        let power = (["k", "m", "g", "t"].iter().position(|p| unit.starts_with(p)))
            .ok_or("has an unknown unit")? as i32;
        match &unit[1..] {
            "" | "i" | "ib" => Ok(1024f64.powi(power + 1)),
            "b" => Ok(1000f64.powi(power + 1)),
            _ => Err("has an unknown unit"),
        }
    },
};

impl FromStr for Bytes {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Self, UnitError> {
        NOTATION.parse(text).map(|bytes| Self(bytes.round() as u64))
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [(f64, &str); 4] =
            [((1 << 30) as f64, "GiB"), ((1 << 20) as f64, "MiB"), (1024.0, "KiB"), (1.0, "B")];
        let whole = |(worth, _): &(f64, &str)| self.0.is_multiple_of(*worth as u64);
        let first = match f.precision() {
            Some(_) => 0,
            None => UNITS.iter().position(whole).unwrap_or(0),
        };
        write_scaled(f, self.as_f64(), &UNITS[first..])
    }
}
