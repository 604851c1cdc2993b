//! The form in which every benchmark reports: our figure beside its peer or limit.

use serde::{Deserialize, Serialize};

/// One comparison. Benchmark programs print each as a line of JSON, which `make bench` gathers.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Row {
    /// What is measured, beside what, and whether native, emulated or simulated.
    pub name: String,
    pub ours: f64,
    /// The peer or limit, measured in the same run, where the row has one.
    pub peer: Option<f64>,
    pub unit: String,
    /// The target in words.
    pub target: String,
    pub holds: bool,
    /// The interquartile range of our repeats, over their median.
    pub spread: f64,
}

impl Row {
    /// Compares the medians of repeated measurements. `holds` judges `(ours, peer)`; with no
    /// `peer` samples its second argument is NaN.
    pub fn from_samples(
        name: impl Into<String>,
        unit: &str,
        (ours, peer): (&[f64], &[f64]),
        target: &str,
        holds: impl Fn(f64, f64) -> bool,
    ) -> Self {
        let (median, peer_median) = (quantile(ours, 0.5), quantile(peer, 0.5));
        let range = quantile(ours, 0.75) - quantile(ours, 0.25);
        Self {
            name: name.into(),
            ours: median,
            peer: (!peer.is_empty()).then_some(peer_median),
            unit: unit.to_owned(),
            target: target.to_owned(),
            holds: holds(median, peer_median),
            spread: if range > 0.0 && median != 0.0 { range / median.abs() } else { 0.0 },
        }
    }

    /// The row as one line of JSON.
    pub fn line(&self) -> String {
        serde_json::json!(self).to_string()
    }
}

/// Element `floor(fraction * n)` of the sorted samples; NaN when there are none.
pub fn quantile(samples: &[f64], fraction: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let index = (fraction * sorted.len() as f64) as usize;
    sorted.get(index).or(sorted.last()).copied().unwrap_or(f64::NAN)
}
