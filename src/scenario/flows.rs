//! Flow files of the HPCC simulator: a count, then `src dst priority port bytes start_seconds`.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::Path;
use std::str::FromStr;

use super::Error;
use super::document::read_text;
use crate::units::{Bytes, Span};

pub const MAX_FLOWS: usize = 20_000_000;
pub const MAX_SIZE: Bytes = Bytes::mib(1 << 20);
const MAX_FILE_BYTES: u64 = 1 << 30;
const MAX_START_SECONDS: f64 = 86_400.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    pub src: usize,
    pub dst: usize,
    pub priority: u8,
    pub port: u16,
    pub size: Bytes,
    pub start: Span,
}

/// Reads the flows of a file whose nodes are numbered below `nodes`.
pub fn read(path: &Path, nodes: usize) -> Result<Vec<Flow>, Error> {
    parse(&path.display().to_string(), &read_text(path, MAX_FILE_BYTES)?, nodes)
}

/// Returns the flows in order of their start. As in the HPCC simulator, whatever follows the
/// counted records is ignored: its own samples end in prose.
pub fn parse(name: &str, text: &str, nodes: usize) -> Result<Vec<Flow>, Error> {
    let mut rows = rows(name, text);
    let mut header = rows
        .next()
        .ok_or_else(|| Error::new(name, "the file is empty; it starts with the number of flows"))?;
    let count = header.field("the number of flows", 1..=MAX_FLOWS)?;
    header.end("the first line holds only the number of flows")?;
    let mut flows = rows.take(count).map(|row| flow(row, nodes)).collect::<Result<Vec<_>, _>>()?;
    if flows.len() < count {
        let found = flows.len();
        return Err(header.error(format!(
            "the file is truncated: it announces {count} flows and holds {found}"
        )));
    }
    flows.sort_by_key(|flow| flow.start);
    Ok(flows)
}

fn flow(mut row: Row<'_>, nodes: usize) -> Result<Flow, Error> {
    let last_node = nodes.saturating_sub(1);
    let flow = Flow {
        src: row.field("the source", 0..=last_node)?,
        dst: row.field("the destination", 0..=last_node)?,
        priority: row.field("the priority", 0..=7)?,
        port: row.field("the port", 0..=u16::MAX)?,
        size: Bytes::new(row.field("the size in bytes", 1..=MAX_SIZE.get())?),
        start: Span::from_secs_f64(row.field("the start in seconds", 0.0..=MAX_START_SECONDS)?),
    };
    row.end("a flow is `src dst priority port bytes start_seconds`")?;
    if flow.src == flow.dst {
        return Err(row.error(format!("host {} sends to itself", flow.src)));
    }
    Ok(flow)
}

/// One line of numbers.
pub struct Row<'a> {
    file: &'a str,
    line: usize,
    fields: std::str::SplitWhitespace<'a>,
}

/// The lines of `text` that hold more than space or a `#` comment.
pub fn rows<'a>(file: &'a str, text: &'a str) -> impl Iterator<Item = Row<'a>> {
    let lines = text.trim_start_matches('\u{feff}').lines();
    let lines = lines.flat_map(|line| line.split('\r')).zip(1..);
    lines.filter_map(move |(text, line)| {
        let content = text.split('#').next().unwrap_or_default().trim();
        (!content.is_empty()).then(|| Row { file, line, fields: content.split_whitespace() })
    })
}

impl<'a> Row<'a> {
    /// The next field, as text.
    pub fn word(&mut self) -> Option<&'a str> {
        self.fields.next()
    }

    pub fn field<T>(&mut self, what: &str, allowed: RangeInclusive<T>) -> Result<T, Error>
    where
        T: FromStr + PartialOrd + Display,
    {
        let Some(text) = self.fields.next() else {
            return Err(self.error(format!("the line is truncated: {what} is missing")));
        };
        text.parse().ok().filter(|value| allowed.contains(value)).ok_or_else(|| {
            let (low, high) = allowed.into_inner();
            self.error(format!("{what} is {text:?}; allowed: a number from {low} to {high}, with spaces between fields"))
        })
    }

    /// Refuses a field more, saying what the `form` of the line is.
    pub fn end(&mut self, form: &str) -> Result<(), Error> {
        match self.fields.next() {
            Some(extra) => Err(self.error(format!("unexpected {extra:?}: {form}"))),
            None => Ok(()),
        }
    }

    pub fn error(&self, message: impl Display) -> Error {
        Error::at_line(self.file, self.line, message)
    }
}
