//! The value of `--seed`.

use std::str::FromStr;

const MAX_SEEDS: u64 = 10_000;

/// `7`, `1,2,5` or `1-10`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Seeds(pub Vec<u64>);

impl FromStr for Seeds {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = |text: &str| {
            (text.trim().parse::<u64>())
                .map_err(|_| format!("{text:?} is not a whole number; write 7, 1,2,5 or 1-10"))
        };
        let mut seeds = Vec::new();
        for part in text.split(',') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let (first, last) = (number(first)?, number(last)?);
            if first > last {
                return Err(format!("the range {part} runs backwards"));
            }
            if last - first >= MAX_SEEDS - seeds.len() as u64 {
                return Err(format!("at most {MAX_SEEDS} seeds are allowed"));
            }
            seeds.extend(first..=last);
        }
        Ok(Self(seeds))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mutate::{quick_and_million, survives_text};

    quick_and_million! { seed_lists }

    fn seed_lists(count: usize) {
        survives_text(count, &["7", "1,2,5", "3, 10-40"], |text| text.parse::<Seeds>().is_ok());
    }

    #[test]
    fn lists_and_ranges_mix() {
        assert_eq!("7, 1-3".parse(), Ok(Seeds(vec![7, 1, 2, 3])));
        for bad in ["", "3-1", "-1", "1.5", "0-18446744073709551615"] {
            assert!(bad.parse::<Seeds>().is_err(), "{bad}");
        }
    }
}
