//! What a `[[policy]]` table means, in a daemon's config and in a scenario alike.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::units::Rate;

/// No daemon, however broken, can slow a flow below this.
pub const RATE_FLOOR: Rate = Rate::bps(100_000.0);

/// A limit on payload, or `none`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Cap(pub Rate);

impl Cap {
    pub const NONE: Self = Self(Rate::UNLIMITED);
}

impl Default for Cap {
    fn default() -> Self {
        Self::NONE
    }
}

impl FromStr for Cap {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if ["none", "off", "unlimited"].contains(&text.trim().to_lowercase().as_str()) {
            return Ok(Self::NONE);
        }
        let rate: Rate = text.parse().map_err(|error| format!("{error}, or none"))?;
        if rate < RATE_FLOOR {
            return Err(format!("{rate} is too low; allowed: {RATE_FLOOR} or more, or none"));
        }
        Ok(Self(rate))
    }
}

impl fmt::Display for Cap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::NONE { f.pad("none") } else { self.0.fmt(f) }
    }
}

impl TryFrom<String> for Cap {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Cap> for String {
    fn from(cap: Cap) -> Self {
        cap.to_string()
    }
}

/// A flow's share of a bottleneck, against flows of weight 1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "f64")]
pub struct Weight(f64);

impl Weight {
    const ALLOWED: &str = "allowed: 0.01 to 100";

    pub fn get(self) -> f64 {
        self.0
    }
}

impl TryFrom<f64> for Weight {
    type Error = String;

    fn try_from(weight: f64) -> Result<Self, String> {
        if (0.01..=100.0).contains(&weight) {
            return Ok(Self(weight));
        }
        Err(format!("{weight} is out of range; {}", Self::ALLOWED))
    }
}

impl FromStr for Weight {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.trim().parse::<f64>();
        number.map_err(|_| format!("not a number; {}", Self::ALLOWED))?.try_into()
    }
}

/// Whether `job` is `pattern`, with some text or none in the place of each `*`.
pub fn matches(pattern: &str, job: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else {
        return pattern == job;
    };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = job.strip_prefix(start).and_then(|job| job.strip_suffix(end));
    let find_all =
        |text| middle.split('*').try_fold(text, |text: &str, part| Some(text.split_once(part)?.1));
    between.and_then(find_all).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text_anywhere() {
        for pattern in ["*train", "pre*", "*-*", "p*e*n", "*", "pre-train*", "pre-train"] {
            assert!(matches(pattern, "pre-train"), "{pattern}");
        }
        for pattern in ["train*", "*pre", "pre-t*train", "p*x*n", "*n*p*", "pre"] {
            assert!(!matches(pattern, "pre-train"), "{pattern}");
        }
    }
}
