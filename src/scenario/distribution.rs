//! Flow size distributions: lines of `bytes cumulative_percent`, linear between them.

use std::path::Path;

use super::Error;
use super::document::read_text;
use super::flows::{MAX_SIZE, rows};
use crate::units::Bytes;

/// Published with the HPCC simulator; see `distributions/README.md`.
const BUILT_IN: [(&str, &str); 2] = [
    ("WebSearch", include_str!("distributions/WebSearch.txt")),
    ("FbHdp", include_str!("distributions/FbHdp.txt")),
];
const MAX_FILE_BYTES: u64 = 16 << 20;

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
        let (mut size, mut percent) = (0.0, 0.0);
        let mut points = Vec::new();
        for mut row in rows(name, text) {
            size = row.field("the size in bytes", size..=MAX_SIZE.as_f64())?;
            percent = row.field("the cumulative percentage", percent..=100.0)?;
            row.end("a line is `bytes cumulative_percent`")?;
            if points.is_empty() {
                points.push((size, 0.0));
            }
            points.push((size, percent / 100.0));
        }
        if percent != 100.0 {
            return Err(Error::new(
                name,
                format!("the cumulative percentage ends at {percent}; it must reach 100"),
            ));
        }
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
