//! The values that rules and settings hold.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::units::Rate;
use crate::wire::TrafficClass;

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

/// The traffic class for QPs that chose none, and so would connect with 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "serde_json::Value")]
pub struct DefaultClass(u8);

impl DefaultClass {
    pub fn get(self) -> Option<u8> {
        (self.0 != 0).then_some(self.0)
    }
}

impl FromStr for DefaultClass {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_lowercase();
        let class = match text.strip_prefix("0x") {
            _ if ["none", "off"].contains(&text.as_str()) => Ok(0),
            Some(digits) => u8::from_str_radix(digits, 16),
            None => text.parse(),
        };
        match class.map(TrafficClass) {
            Ok(class) if class.is_marked() => Err(format!(
                "the low bits of {text} say \"congested\"; use {}",
                class.without_mark().0
            )),
            Ok(class) => Ok(Self(class.0)),
            Err(_) => {
                Err(format!("{text} is no TOS byte; allowed: 0 to 254, such as 106, or none"))
            }
        }
    }
}

impl TryFrom<serde_json::Value> for DefaultClass {
    type Error = String;

    fn try_from(value: serde_json::Value) -> Result<Self, String> {
        value.as_str().map_or_else(|| value.to_string().parse(), str::parse)
    }
}

impl fmt::Display for DefaultClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == 0 { f.pad("none") } else { self.0.fmt(f) }
    }
}
