//! Completion times and slowdowns of independent flows.

use serde::{Deserialize, Serialize};

use super::{mean, percentile, sorted};
use crate::workload::FlowRecord;

const BINS: usize = 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FlowSummary {
    pub count: usize,
    pub fct_mean_us: f64,
    pub fct_max_us: f64,
    pub slowdown_p50: f64,
    pub slowdown_p95: f64,
    pub slowdown_p99: f64,
    /// The flows in order of size, in up to 20 groups of about equal count.
    #[serde(default)]
    pub by_size: Vec<SizeBin>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SizeBin {
    pub max_bytes: u64,
    pub count: usize,
    pub fct_mean_us: f64,
    pub slowdown_p50: f64,
    pub slowdown_p95: f64,
    pub slowdown_p99: f64,
}

impl FlowSummary {
    /// `None` when there are no flows.
    pub fn new(mut flows: Vec<FlowRecord>) -> Option<Self> {
        let longest = flows.iter().map(|flow| flow.completion).max()?;
        flows.sort_unstable_by_key(|flow| (flow.size, flow.completion));
        let all = SizeBin::new(&flows);
        let mut by_size = Vec::new();
        let mut rest = flows.as_slice();
        while !rest.is_empty() {
            // Flows of one size stay together: sorted by time, a split would rank them.
            let largest = rest[rest.len().div_ceil(BINS - by_size.len()) - 1].size;
            let (bin, larger) = rest.split_at(rest.partition_point(|flow| flow.size <= largest));
            by_size.push(SizeBin::new(bin));
            rest = larger;
        }
        Some(Self {
            count: all.count,
            fct_mean_us: all.fct_mean_us,
            fct_max_us: longest.as_micros_f64(),
            slowdown_p50: all.slowdown_p50,
            slowdown_p95: all.slowdown_p95,
            slowdown_p99: all.slowdown_p99,
            by_size,
        })
    }
}

impl SizeBin {
    fn new(flows: &[FlowRecord]) -> Self {
        let slowdowns = sorted(flows.iter().map(|flow| (flow.completion / flow.ideal).max(1.0)));
        let times: Vec<_> = flows.iter().map(|flow| flow.completion.as_micros_f64()).collect();
        Self {
            max_bytes: flows.last().map_or(0, |flow| flow.size.get()),
            count: flows.len(),
            fct_mean_us: mean(&times),
            slowdown_p50: percentile(&slowdowns, 0.5),
            slowdown_p95: percentile(&slowdowns, 0.95),
            slowdown_p99: percentile(&slowdowns, 0.99),
        }
    }
}
