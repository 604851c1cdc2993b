//! Parameter types that refuse, as they are read, the values that would break an algorithm.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use std::ops::Deref;

/// A gain or a share: above 0 and at most 1.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(transparent)]
pub struct Fraction(pub f64);

impl<'de> Deserialize<'de> for Fraction {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        match f64::deserialize(from)? {
            value if value > 0.0 && value <= 1.0 => Ok(Self(value)),
            value => Err(D::Error::custom(format!(
                "{value} is out of range: give a number above 0 and at most 1"
            ))),
        }
    }
}

impl Deref for Fraction {
    type Target = f64;

    fn deref(&self) -> &f64 {
        &self.0
    }
}

/// A rate, size or time above zero.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(transparent)]
pub struct Positive<T>(pub T);

impl<'de, T: Deserialize<'de> + Default + PartialOrd> Deserialize<'de> for Positive<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        match T::deserialize(from)? {
            value if value > T::default() => Ok(Self(value)),
            _ => Err(D::Error::custom("this is out of range: give a value above zero")),
        }
    }
}

impl<T> Deref for Positive<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// The parameter's value if it was given, else `default`.
#[inline]
pub(super) fn given_or<T: Copy>(parameter: Option<Positive<T>>, default: T) -> T {
    parameter.map_or(default, |given| given.0)
}
