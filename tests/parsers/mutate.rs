//! Inputs made by damaging good ones, so that most get past a parser's first check.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;

/// Values at the edges of types and ranges, and what editors leave behind.
const AWKWARD: &str = "0|1|-1|2|255|256|65535|65536|4294967295|4294967296|9223372036854775807|\
    18446744073709551615|99999999999999999999999|0.0|-0|.5|1e308|1e-320|1e|inf|nan|0x10|1_000|\
    |\u{feff}|\r\n|\n|\t| |\u{a0}|\0|é|µ|İ|🦀|\"|'|[|]|{|}|,|-|=|#|.|:|/|^|\\|true|B|K|TiB|Gbps|ns|s";

/// Gives `parse` so many damaged copies of `samples`. It says whether it accepted one.
pub fn survives(count: usize, samples: &[impl AsRef<[u8]>], mut parse: impl FnMut(&[u8]) -> bool) {
    let samples: Vec<&[u8]> = samples.iter().map(AsRef::as_ref).collect();
    for sample in &samples {
        assert!(parse(sample), "a sample is refused: {}", sample.escape_ascii());
    }
    let awkward: Vec<_> = AWKWARD.split('|').map(str::as_bytes).collect();
    let (mut random, mut accepted) = (Pcg64Mcg::seed_from_u64(4791), 0);
    for _ in 0..count {
        let mut input = pick(&mut random, &samples).to_vec();
        for _ in 0..random.random_range(1..=3) {
            damage(&mut random, &mut input, &samples, &awkward);
        }
        match catch_unwind(AssertUnwindSafe(|| parse(&input))) {
            Ok(outcome) => accepted += usize::from(outcome),
            Err(_) => panic!("the parser panicked on: {}", input.escape_ascii()),
        }
    }
    assert!(
        (count / 200..count - count / 200).contains(&accepted),
        "{accepted} of {count} inputs were accepted, so they test only one side of the parser"
    );
}

/// The same, for a parser of text.
pub fn survives_text(
    count: usize,
    samples: &[impl AsRef<[u8]>],
    mut parse: impl FnMut(&str) -> bool,
) {
    survives(count, samples, |bytes| parse(&String::from_utf8_lossy(bytes)));
}

/// Declares each test twice: a quick one, and one of a million inputs for `make test-all`.
macro_rules! quick_and_million {
    ($($test:ident)*) => {
        mod quick {
            $(#[test] fn $test() { super::$test(4_000) })*
        }
        mod million {
            $(#[test] #[ignore = "slow"] fn $test() { super::$test(1_000_000) })*
        }
    };
}
pub(crate) use quick_and_million;

fn pick<'a>(random: &mut impl Rng, choices: &[&'a [u8]]) -> &'a [u8] {
    choices[random.random_range(0..choices.len())]
}

fn damage(random: &mut impl Rng, input: &mut Vec<u8>, samples: &[&[u8]], awkward: &[&[u8]]) {
    let is_in_number = |byte: u8| byte.is_ascii_digit() || byte == b'.';
    let is_in_word = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
    let is_in_line = |byte: u8| byte != b'\n';
    let (at, donor) = (random.random_range(0..=input.len()), pick(random, samples));
    let from = random.random_range(0..=donor.len());
    let (old, new) = match random.random_range(0..9) {
        0..=2 => {
            let digit = input[at..].iter().position(u8::is_ascii_digit);
            let number = run(input, at + digit.unwrap_or(0), is_in_number);
            (number, pick(random, awkward).to_vec())
        }
        3 => (at..at, pick(random, awkward).to_vec()),
        4 => (run(input, at, is_in_word), donor[run(donor, from, is_in_word)].to_vec()),
        5 => (run(input, at, is_in_line), donor[run(donor, from, is_in_line)].to_vec()),
        6 => (at..input.len().min(at + 1), vec![random.random()]),
        7 => (at..input.len().min(at + random.random_range(1..8)), vec![]),
        _ => (at..input.len(), donor[from..].to_vec()),
    };
    input.splice(old, new);
}

/// The bytes around `at` that all belong together.
fn run(bytes: &[u8], at: usize, belongs: impl Fn(u8) -> bool) -> std::ops::Range<usize> {
    let before = bytes[..at].iter().rev().take_while(|&&it| belongs(it));
    let after = bytes[at..].iter().take_while(|&&it| belongs(it));
    at - before.count()..at + after.count()
}
