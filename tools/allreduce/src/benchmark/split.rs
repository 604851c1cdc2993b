//! `NCCL_TESTS_SPLIT`: groups of ranks that each run the allreduce, all at the same time.

use rocecc::communicator::{Error, Variables};
use std::fmt;

const FORM: &str = "write AND, OR, MOD or DIV and a number, such as \"MOD 8\" or \"AND 0x7\"";

/// How a rank's number gives that of its group.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Split {
    And(usize),
    Or(usize),
    Mod(usize),
    Div(usize),
}

impl Split {
    /// As in nccl-tests, the mask wins, and is hexadecimal with or without `0x`.
    pub fn read(variables: &Variables) -> Result<Option<Self>, Error> {
        let parse = |name: &str, form: &str, parse: fn(&str) -> Option<Self>| {
            let text = variables.get(name)?;
            let problem = || Error::Usage(format!("{name} is {text:?}: {form}"));
            Some(parse(&text.to_lowercase()).ok_or_else(problem))
        };
        let mask = |text: &str| {
            usize::from_str_radix(text.strip_prefix("0x").unwrap_or(text), 16).ok().map(Self::And)
        };
        parse("NCCL_TESTS_SPLIT_MASK", "write a hexadecimal mask, such as 0x7", mask)
            .or_else(|| parse("NCCL_TESTS_SPLIT", FORM, Self::parse))
            .transpose()
    }

    fn parse(text: &str) -> Option<Self> {
        let (operation, number) = text.split_at(text.find(|c: char| c.is_ascii_digit())?);
        let number = match number.split_at_checked(2) {
            Some(("0x", digits)) => usize::from_str_radix(digits, 16),
            Some(("0b", digits)) => usize::from_str_radix(digits, 2),
            _ => number.parse(),
        };
        match (operation.trim(), number.ok()?) {
            ("and" | "&", mask) => Some(Self::And(mask)),
            ("or" | "|", mask) => Some(Self::Or(mask)),
            ("mod" | "%", count @ 1..) => Some(Self::Mod(count)),
            ("div" | "/", size @ 1..) => Some(Self::Div(size)),
            _ => None,
        }
    }

    pub fn group_of(self, rank: usize) -> usize {
        match self {
            Self::And(mask) => rank & mask,
            Self::Or(mask) => rank | mask,
            Self::Mod(count) => rank % count,
            Self::Div(size) => rank / size,
        }
    }
}

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::And(mask) => write!(f, "AND {mask:#x}"),
            Self::Or(mask) => write!(f, "OR {mask:#x}"),
            Self::Mod(count) => write!(f, "MOD {count}"),
            Self::Div(size) => write!(f, "DIV {size}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn groups(name: &str, value: &str) -> Result<[usize; 4], Error> {
        let variables = [(format!("NCCL_TESTS_{name}"), value.to_owned())].into_iter().collect();
        let split = Split::read(&variables)?.unwrap();
        Ok([0, 1, 6, 17].map(|rank| split.group_of(rank)))
    }

    #[test]
    fn each_form_gives_the_groups_of_nccl_tests() {
        for (name, value, expected) in [
            ("SPLIT_MASK", "0x1", [0, 1, 0, 1]),
            ("SPLIT_MASK", "10", [0, 0, 0, 16]),
            ("SPLIT", "MOD 2", [0, 1, 0, 1]),
            ("SPLIT", "and 0X7", [0, 1, 6, 1]),
            ("SPLIT", "|0b11", [3, 3, 7, 19]),
            ("SPLIT", "/ 4", [0, 0, 1, 4]),
        ] {
            assert_eq!(groups(name, value).unwrap(), expected, "{value}");
        }
        for value in ["MOD 0", "2", "XOR 1", "MOD", "MOD -2", "%2é"] {
            assert!(groups("SPLIT", value).unwrap_err().to_string().contains(FORM), "{value}");
        }
    }
}
