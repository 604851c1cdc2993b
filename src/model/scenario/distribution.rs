//! Flow size distributions: lines of `bytes cumulative_percent`, linear between them. The second
//! column may also be a probability, which ends at 1. Under a header, a table may have other columns.

use std::path::Path;

use super::Error;
use super::document::read_text;
use super::flows::{MAX_SIZE, Row, rows};
use rocecc_core::units::Bytes;

/// Published with the HPCC simulator; see `distributions/README.md`.
const BUILT_IN: [(&str, &str); 2] = [
    ("WebSearch", include_str!("distributions/WebSearch.txt")),
    ("FbHdp", include_str!("distributions/FbHdp.txt")),
];
const MAX_FILE_BYTES: u64 = 16 << 20;
const FORM: &str = "a line is `bytes cumulative_percent`";

#[derive(Clone, Debug, PartialEq)]
pub struct Distribution {
    /// Sizes, each with the share of flows that are no larger, from 0 to 1.
    points: Vec<(f64, f64)>,
}

impl Distribution {
    /// A built-in distribution by name, or else a file relative to `folder`.
    pub fn find(name: &str, folder: &Path) -> Result<Self, Error> {
        if let Some((name, text)) =
            BUILT_IN.iter().find(|(known, _)| known.eq_ignore_ascii_case(name.trim()))
        {
            return Self::parse(name, text);
        }
        let path = folder.join(name);
        let text = read_text(&path, MAX_FILE_BYTES).map_err(|error| {
            Error::new(
                error.place,
                format!("{}; allowed: WebSearch, FbHdp or a file", error.message),
            )
        })?;
        Self::parse(&path.display().to_string(), &text)
    }

    pub fn parse(name: &str, text: &str) -> Result<Self, Error> {
        let (mut size, mut cumulative) = (0f64, 0f64);
        let mut points = Vec::new();
        let mut rows = rows(name, text).peekable();
        let header = std::iter::from_fn(|| rows.next_if(Row::is_prose)).last();
        let Some(first) = rows.peek() else {
            return Err(Error::new(name, format!("the file is empty of numbers; {FORM}")));
        };
        let columns = header.and_then(|header| Columns::named(&header, first));
        for row in rows {
            (size, cumulative) = point(row, columns, (size, cumulative))?;
            if points.is_empty() {
                points.push((size, 0.0));
            }
            points.push((size, cumulative));
        }
        // Shares that a program added up may miss the whole by its rounding.
        if ![100.0, 1.0].iter().any(|whole| (cumulative / whole - 1.0).abs() < 1e-6) {
            let message = format!(
                "the second column ends at {cumulative}; it is cumulative, and must reach 100 (percent) or 1"
            );
            return Err(Error::new(name, message));
        }
        points.iter_mut().for_each(|point| point.1 /= cumulative);
        Ok(Self { points })
    }

    /// The size that `share` of all flows do not exceed.
    pub fn quantile(&self, share: f64) -> Bytes {
        let upper =
            self.points.partition_point(|point| point.1 <= share).clamp(1, self.points.len() - 1);
        let ((low, below), (high, above)) = (self.points[upper - 1], self.points[upper]);
        let along = if above > below { (share - below) / (above - below) } else { 0.0 };
        Bytes::from_f64(low + along * (high - low)).max(Bytes::new(1))
    }

    pub fn mean(&self) -> Bytes {
        let slices = self
            .points
            .windows(2)
            .map(|pair| (pair[0].0 + pair[1].0) / 2.0 * (pair[1].1 - pair[0].1));
        Bytes::from_f64(slices.sum()).max(Bytes::new(1))
    }
}

/// The columns of a table with a header.
#[derive(Clone, Copy)]
struct Columns {
    size: usize,
    share: usize,
    count: usize,
}

impl Columns {
    /// If `header` names the two once each, and fits the `first` row.
    fn named(header: &Row<'_>, first: &Row<'_>) -> Option<Self> {
        let name = |cell: &Row<'_>| cell.remaining().collect::<String>().to_lowercase();
        let names: Vec<_> = header.cells().iter().map(name).collect();
        let column = |parts: &[&str]| {
            let is_meant = |&at: &usize| parts.iter().any(|part| names[at].contains(part));
            let mut found = (0..names.len()).filter(is_meant);
            found.next().filter(|_| found.next().is_none())
        };
        let (size, share) =
            (column(&["byte", "size"])?, column(&["cum", "cdf", "percent", "prob"])?);
        let count = names.len();
        (size != share && count == first.cells().len()).then_some(Self { size, share, count })
    }
}

/// A row's size and cumulative share, neither of which is below that of the point `before`.
fn point(
    mut row: Row<'_>,
    columns: Option<Columns>,
    before: (f64, f64),
) -> Result<(f64, f64), Error> {
    let read_size =
        |row: &mut Row<'_>| row.field("the size in bytes", before.0..=MAX_SIZE.as_f64());
    let mut cells = row.cells();
    let size = match columns.filter(|columns| columns.count == cells.len()) {
        Some(Columns { size, share, .. }) => {
            let bytes = read_size(&mut cells[size])?;
            cells[size].end(FORM)?;
            row = cells.swap_remove(share);
            bytes
        }
        None => read_size(&mut row)?,
    };
    let share = row.percentage("the cumulative percentage", before.1..=100.0)?;
    row.end(FORM).map(|()| (size, share))
}
