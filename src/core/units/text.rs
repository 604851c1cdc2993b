//! What the units' text forms have in common.

/// Text that is not a valid rate, size or time.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} {problem}: write {examples}")]
pub struct UnitError {
    pub(super) text: String,
    pub(super) problem: &'static str,
    pub(super) examples: &'static str,
}

/// How one kind of quantity is written.
pub(super) struct Notation {
    pub examples: &'static str,
    /// The largest value, in the base unit.
    pub limit: f64,
    /// The worth of a unit as typed, in the base unit.
    pub unit: fn(&str) -> Result<f64, &'static str>,
}

impl Notation {
    pub fn parse(&self, text: &str) -> Result<f64, UnitError> {
        self.value(text.trim()).map_err(|problem| UnitError {
            text: text.to_owned(),
            problem,
            examples: self.examples,
        })
    }

    fn value(&self, text: &str) -> Result<f64, &'static str> {
        let number = text.trim_end_matches(|c: char| c.is_alphabetic() || c == '/');
        let unit = &text[number.len()..];
        if number.contains(',') {
            return Err("has a comma, which could be a decimal point or a separator");
        }
        let number: f64 = (number.trim().replace('_', "").parse())
            .map_err(|_| "is not a number followed by a unit")?;
        if number < 0.0 {
            return Err("is negative");
        }
        if number == 0.0 && unit.is_empty() {
            return Ok(0.0);
        }
        let value = number * (self.unit)(unit)?;
        if value > self.limit {
            return Err("is too large");
        }
        Ok(value)
    }
}

/// Writes `value` in the largest of `units` that it reaches, or else the last. Without a precision
/// the text parses back to the same value.
pub(super) fn write_scaled(
    f: &mut std::fmt::Formatter<'_>,
    value: f64,
    units: &[(f64, &str)],
) -> std::fmt::Result {
    let fitting = units.iter().find(|(worth, _)| value >= *worth);
    let (worth, name) = fitting.or(units.last()).copied().unwrap_or((1.0, ""));
    let text = match f.precision() {
        Some(digits) => format!("{:.digits$}{name}", value / worth),
        None => format!("{}{name}", value / worth),
    };
    f.pad_integral(true, "", &text)
}

/// Serde through `Display` and `FromStr`. A bare number is read as its text would be.
macro_rules! serde_as_text {
    ($name:ident, $notation:expr) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.collect_str(self)
            }
        }
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                struct Text;
                impl serde::de::Visitor<'_> for Text {
                    type Value = $name;
                    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                        f.write_str($notation.examples)
                    }
                    fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<$name, E> {
                        text.parse().map_err(E::custom)
                    }
                    fn visit_i64<E: serde::de::Error>(self, n: i64) -> Result<$name, E> {
                        self.visit_str(&n.to_string())
                    }
                    fn visit_u64<E: serde::de::Error>(self, n: u64) -> Result<$name, E> {
                        self.visit_str(&n.to_string())
                    }
                    fn visit_f64<E: serde::de::Error>(self, n: f64) -> Result<$name, E> {
                        self.visit_str(&n.to_string())
                    }
                }
                from.deserialize_any(Text)
            }
        }
        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(self, f)
            }
        }
    };
}
pub(super) use serde_as_text;
