//! One unit for all the figures that a reader compares.

/// Each with its worth in the unit in which a report holds the quantity, the smallest first.
pub(super) type Units = &'static [Unit];

pub(super) const TIMES: Units =
    &[Unit::new(1.0, "us", 2), Unit::new(1e3, "ms", 3), Unit::new(1e6, "s", 3)];
pub(super) const SIZES: Units =
    &[Unit::new(1.0, "B", 0), Unit::new(1024.0, "KiB", 1), Unit::new(1_048_576.0, "MiB", 2)];
pub(super) const RATES: Units = &[Unit::new(1e-3, "Mbps", 2), Unit::new(1.0, "Gbps", 2)];
pub(super) const COUNTS: Units = &[Unit::new(1.0, "", 0)];
pub(super) const RATIOS: Units = &[Unit::new(1.0, "", 2)];

#[derive(Clone, Copy)]
pub(super) struct Unit {
    pub worth: f64,
    pub name: &'static str,
    decimals: usize,
}

impl Unit {
    pub const fn new(worth: f64, name: &'static str, decimals: usize) -> Self {
        Self { worth, name, decimals }
    }

    /// The largest of `units` in which none of `values`, zero aside, falls below 1.
    pub fn fitting(units: Units, values: impl IntoIterator<Item = f64>) -> Self {
        let least = values.into_iter().filter(|&value| value > 0.0).reduce(f64::min).unwrap_or(0.0);
        *units.iter().rfind(|unit| least >= unit.worth).unwrap_or(&units[0])
    }

    pub fn number(self, value: f64) -> String {
        format!("{:.*}", self.decimals, value / self.worth)
    }

    pub fn show(self, value: f64) -> String {
        self.number(value) + self.name
    }
}
