//! What a run measured, as JSON, as a table and as a page. `docs/results.md` defines each figure.

#[cfg(feature = "plots")]
mod chart;
mod flows;
mod job;
#[cfg(feature = "plots")]
mod page;
mod table;
#[cfg(test)]
mod tests;
mod traces;

use serde::{Deserialize, Serialize};

pub use flows::{FlowSummary, SizeBin};
pub use job::JobResult;
pub use traces::{Line, Traces};

use crate::scenario::Override;
use crate::workload::{FlowRecord, RankRecord, Workload};
use crate::{cc, keyword_enum};

/// Of the JSON. Keys may be added without changing it.
pub const VERSION: u32 = 1;

keyword_enum! {
    /// What carried the traffic.
    pub enum Engine {
        /// Soft-RoCE on the lab's switch.
        Lab = "lab",
        Sim = "sim",
        /// The user's own devices and switches, whose queues rocecc cannot see.
        Verbs = "verbs",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub version: u32,
    pub engine: Engine,
    /// The name of the input file.
    #[serde(default)]
    pub scenario: String,
    pub runs: Vec<Run>,
}

/// One scenario under one algorithm and seed. A figure that the engine cannot see is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub cc: cc::Name,
    /// The swept values, each as `KEY=VALUE`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub settings: Vec<String>,
    /// Of the switch port that sent the most bytes, from its first data packet to its last.
    pub utilisation: Option<f64>,
    /// Of the same port, weighted by time.
    pub queue_p99_bytes: Option<u64>,
    pub pfc_pauses: Option<u64>,
    pub drops: Option<u64>,
    pub retransmits: Option<u64>,
    pub seed: u64,
    pub dilation: f64,
    pub wall_s: f64,
    pub jobs: Vec<JobResult>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flows: Option<FlowSummary>,
    /// Why the figures may not hold.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// On real verbs, the host's clock at time zero of the run, in ticks of `units::Time`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin_ticks: Option<u64>,
    /// Further figures of one engine, which appear in the JSON under their own keys.
    #[serde(flatten)]
    pub extra: serde_json::Map<String, serde_json::Value>,
    #[serde(default, skip_serializing_if = "Traces::is_empty")]
    pub traces: Traces,
}

impl Run {
    pub fn new(cc: cc::Name, seed: u64) -> Self {
        Self { cc, seed, dilation: 1.0, ..Self::default() }
    }

    pub fn with_settings(self, settings: &[Override]) -> Self {
        Self { settings: settings.iter().map(Override::to_string).collect(), ..self }
    }

    /// Fills `jobs` and `flows` from the records of every rank of every job.
    pub fn with_jobs(self, workloads: &[Workload], records: &[Vec<RankRecord>]) -> Self {
        let jobs =
            workloads.iter().zip(records).map(|(workload, ranks)| JobResult::new(workload, ranks));
        let flows: Vec<FlowRecord> =
            records.iter().flatten().flat_map(|rank| rank.flows.iter().copied()).collect();
        Self { jobs: jobs.collect(), flows: FlowSummary::new(flows), ..self }
    }

    pub fn job(&self, name: &str) -> Option<&JobResult> {
        self.jobs.iter().find(|job| job.name == name)
    }
}

impl Report {
    pub fn new(engine: Engine, scenario: &str, runs: Vec<Run>) -> Self {
        Self { version: VERSION, engine, scenario: scenario.into(), runs }
    }

    /// The result file: everything but the traces, which only the page shows.
    pub fn to_json(&self) -> String {
        let mut report = self.clone();
        report.runs.iter_mut().for_each(|run| run.traces = Traces::default());
        let json = serde_json::to_string_pretty(&report).expect("a report's keys are strings");
        json + "\n"
    }

    pub fn from_json(text: &str) -> serde_json::Result<Self> {
        serde_json::from_str(text)
    }

    /// Elements or bytes that failed their check, over all runs. Any makes the command fail.
    pub fn wrong(&self) -> u64 {
        self.runs.iter().flat_map(|run| &run.jobs).map(|job| job.wrong).sum()
    }
}

/// Element `floor(share * N)` of values in rising order, as the HPCC simulator's scripts take it.
fn percentile(sorted: &[f64], share: f64) -> f64 {
    let index = (share * sorted.len() as f64) as usize;
    sorted.get(index).or(sorted.last()).copied().unwrap_or(0.0)
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_unstable_by(f64::total_cmp);
    values
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len().max(1) as f64
}
