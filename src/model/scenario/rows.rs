//! Lines of numbers, as the ns-3 simulators' files hold them and as people and spreadsheets save them.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use super::Error;
use rocecc_core::units::{Rate, Span};

/// One line of numbers.
#[derive(Clone)]
pub struct Row<'a> {
    file: &'a str,
    line: usize,
    /// The fields that are still unread.
    rest: &'a str,
    /// What separates fields, besides space.
    delimiter: char,
}

/// The lines of `text` that hold more than space, empty cells or a `#` comment.
pub fn rows<'a>(file: &'a str, text: &'a str) -> impl Iterator<Item = Row<'a>> {
    let lines = text.trim_start_matches('\u{feff}').lines();
    let lines = lines.flat_map(|line| line.split('\r')).zip(1..);
    lines.filter_map(move |(text, line)| {
        let rest = text.split('#').next().unwrap_or_default();
        Some(Row { file, line, rest, delimiter: delimiter(rest) })
            .filter(|row| row.peek().is_some())
    })
}

/// A comma separates only where no cell holds two numbers, so that `5 2,5` is not read as three.
fn delimiter(line: &str) -> char {
    let is_one_value =
        |cell: &str| cell.split_whitespace().filter(|word| is_number(word)).count() <= 1;
    let separates = line.contains(',') && !line.contains(';') && line.split(',').all(is_one_value);
    if separates { ',' } else { ';' }
}

fn is_number(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c))
}

impl<'a> Row<'a> {
    /// The next field, as text.
    pub fn word(&mut self) -> Option<&'a str> {
        let separates = |c: char| c.is_whitespace() || c == self.delimiter || c == '"';
        let rest = self.rest.trim_start_matches(separates);
        let word;
        (word, self.rest) = rest.split_at(rest.find(separates).unwrap_or(rest.len()));
        Some(word).filter(|word| !word.is_empty())
    }

    /// The next field, which stays unread.
    pub fn peek(&self) -> Option<&'a str> {
        self.clone().word()
    }

    /// The fields that are still unread.
    pub fn remaining(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        let mut row = self.clone();
        std::iter::from_fn(move || row.word())
    }

    /// The cells of a table's row, empty ones included. Between delimiters or tabs, one may hold spaces.
    pub(super) fn cells(&self) -> Vec<Self> {
        let cell = |rest| Self { rest, ..*self };
        match [self.delimiter, '\t'].into_iter().find(|&it| self.rest.contains(it)) {
            Some(delimiter) => self.rest.split(delimiter).map(cell).collect(),
            None => self.remaining().map(cell).collect(),
        }
    }

    /// Whether it starts with a word, as a title, a row of column names or a note does.
    pub fn is_prose(&self) -> bool {
        !self.peek().is_some_and(is_number)
    }

    /// A whole number may also be written as `20000.0` or `2.00E+04`.
    pub fn field<T>(&mut self, what: &str, allowed: RangeInclusive<T>) -> Result<T, Error>
    where
        T: FromStr + PartialOrd + Display,
    {
        let text = self.needed(what)?;
        let value =
            text.parse().ok().or_else(|| text.parse::<f64>().ok()?.to_string().parse().ok());
        self.within(what, text, value, allowed, "a number")
    }

    /// A number that may end in `%`.
    pub(super) fn percentage(
        &mut self,
        what: &str,
        allowed: RangeInclusive<f64>,
    ) -> Result<f64, Error> {
        let text = self.needed(what)?;
        self.within(what, text, text.trim_end_matches('%').parse().ok(), allowed, "a number")
    }

    /// `100Gbps`, `100 Gb/s` or, as ns-3 takes it, a bare number of bits per second.
    pub fn rate(&mut self, what: &str, allowed: RangeInclusive<Rate>) -> Result<Rate, Error> {
        let text = self.with_unit(what)?;
        let value = text.parse().map(Rate::bps).or_else(|_| text.parse()).ok();
        self.within(what, &text, value, allowed, "a rate such as 100Gbps or 100000000000,")
    }

    /// `1us` or `0.001 ms`.
    pub fn span(&mut self, what: &str, allowed: RangeInclusive<Span>) -> Result<Span, Error> {
        let text = self.with_unit(what)?;
        self.within(what, &text, text.parse().ok(), allowed, "a time with its unit, such as 1us,")
    }

    fn with_unit(&mut self, what: &str) -> Result<String, Error> {
        let number = self.needed(what)?;
        let has_unit = self.peek().is_some_and(|next| next.starts_with(char::is_alphabetic));
        Ok(match (has_unit && number.parse::<f64>().is_ok()).then(|| self.word()).flatten() {
            Some(unit) => format!("{number} {unit}"),
            None => number.to_owned(),
        })
    }

    fn needed(&mut self, what: &str) -> Result<&'a str, Error> {
        self.word().ok_or_else(|| self.error(format!("the line is truncated: {what} is missing")))
    }

    fn within<T: PartialOrd + Display>(
        &self,
        what: &str,
        text: &str,
        value: Option<T>,
        allowed: RangeInclusive<T>,
        form: &str,
    ) -> Result<T, Error> {
        value.filter(|value| allowed.contains(value)).ok_or_else(|| {
            let (low, high) = allowed.into_inner();
            let hint = if text.contains(',') { ", with a decimal point and no comma" } else { "" };
            self.error(format!("{what} is {text:?}; allowed: {form} from {low} to {high}{hint}"))
        })
    }

    /// Refuses a field more, saying what the `form` of the line is.
    pub fn end(&mut self, form: &str) -> Result<(), Error> {
        match self.word() {
            Some(extra) => Err(self.error(format!("unexpected {extra:?}: {form}"))),
            None => Ok(()),
        }
    }

    pub fn error(&self, message: impl Display) -> Error {
        Error::at_line(self.file, self.line, message)
    }

    /// For the first line of a file, which `announced` so many of `what`: a warning if records are
    /// among the `rest` after those. ns-3 ignores them too, and its own samples end in some.
    pub fn surplus(
        &self,
        what: &str,
        announced: usize,
        rest: impl Iterator<Item = Row<'a>>,
    ) -> Option<String> {
        let is_record =
            |row: &Row<'_>| row.remaining().take(3).filter(|it| is_number(it)).count() == 3;
        let surplus = rest.filter(is_record).count();
        let listed = announced + surplus;
        let message = format!(
            "the file announces {announced} {what} and lists {listed}; the last {surplus} are left \
             out, as in ns-3. Raise the count to use them"
        );
        (surplus > 0).then(|| self.error(message).to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link(text: &str) -> Result<(u64, Rate, Span), Error> {
        let mut row = rows("f", text).next().unwrap();
        let size = row.field("the size", 0..=u64::MAX)?;
        let rate = row.rate("the rate", Rate::mbps(1.0)..=Rate::gbps(800.0))?;
        let span = row.span("the delay", Span::ZERO..=Span::secs(1))?;
        row.end("three fields").map(|()| (size, rate, span))
    }

    #[test]
    fn every_spelling_of_a_line_gives_the_same_values() {
        for text in [
            "20000 25Gbps 1500ns",
            "2.00E+04\t25000000000.0\t1.5us # a note",
            "20000.0 25 Gb/s 0.0015 ms",
            ",,\n20000,2.5e10,1.5 us,,",
            "\"20000\";\"25 Gbps\";\"1.5us\"",
        ] {
            assert_eq!(link(text), Ok((20_000, Rate::gbps(25.0), Span::nanos(1500))), "{text}");
        }
    }

    #[test]
    fn what_could_be_misread_is_refused_with_the_form() {
        for (text, hint) in [
            ("20000.5 25G 1us", "the size is \"20000.5\""),
            ("20,000 25G 1us", "no comma"),
            ("20000;25G;1,5us", "no comma"),
            ("20000 25 1us", "such as 100Gbps"),
            ("20000 25 GB/s 1us", "\"25 GB/s\""),
            ("20000 25G 0.001", "with its unit"),
        ] {
            let message = link(text).unwrap_err().message;
            assert!(message.contains(hint), "{text}: {message}");
        }
    }
}
