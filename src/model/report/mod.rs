//! What a run measured, as JSON, as a table and as a page. `docs/result-files.md` defines each figure.

mod changes;
mod flows;
mod ideal;
mod job;
mod outputs;
#[cfg(feature = "plots")]
mod page;
mod ports;
mod provenance;
mod seeds;
mod step;
mod table;
#[cfg(test)]
mod tests;
mod traces;
mod unit;
mod verdict;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use flows::{FlowSummary, SizeBin};
pub use job::JobResult;
pub use outputs::check_outputs;
pub use ports::PortNames;
pub use provenance::{InputFile, Provenance, Setup};
pub use step::Timeline;
pub use traces::{Line, Traces};
pub use verdict::{Alternative, Verdict};

use crate::scenario::{Firmware, Override, Scenario};
use crate::workload::{FlowRecord, RankRecord, Workload};
use rocecc_core::units::{Span, Time};
use rocecc_core::{cc, keyword_enum};

// Keys of `Run::extra` that every engine may have.
const FIRMWARE: &str = "firmware";
const IDEAL_TIMES: &str = "ideal_us";
const FCT_PERCENTILES: &str = "fct_percentiles_us";
const IDEAL_FCT_PERCENTILES: &str = "ideal_fct_percentiles_us";
const IDEAL_FCT_MEAN: &str = "ideal_fct_mean_us";
/// Like the traces, it is for the page only.
const PAUSE_HISTORY: &str = "pause_history";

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
        Self { jobs: jobs.collect(), ..self }.with_flows(flows)
    }

    /// Fills `flows`, and adds the distributions of their times and of their ideal ones.
    pub fn with_flows(mut self, flows: Vec<FlowRecord>) -> Self {
        if !flows.is_empty() {
            let times = |of: fn(&FlowRecord) -> Span| {
                sorted(flows.iter().map(|flow| of(flow).as_micros_f64()))
            };
            let percentiles = |times: &[f64]| -> Value {
                (0..=100).map(|percent| percentile(times, f64::from(percent) / 100.0)).collect()
            };
            let ideal = times(|flow| flow.ideal);
            self.extra.insert(IDEAL_FCT_MEAN.into(), mean(&ideal).into());
            self.extra.insert(FCT_PERCENTILES.into(), percentiles(&times(|flow| flow.completion)));
            self.extra.insert(IDEAL_FCT_PERCENTILES.into(), percentiles(&ideal));
        }
        Self { flows: FlowSummary::new(flows), ..self }
    }

    /// Adds the ideal time of an iteration of each job of `scenario` that has one.
    pub fn with_ideal_times(mut self, scenario: &Scenario) -> Self {
        let times = scenario.jobs.iter().filter_map(|job| {
            Some((
                job.name.clone(),
                ideal::iteration(&scenario.fabric, job)?.as_micros_f64().into(),
            ))
        });
        let times: Map<String, Value> = times.collect();
        if !times.is_empty() {
            self.extra.insert(IDEAL_TIMES.into(), times.into());
        }
        self
    }

    /// Adds, for the page, how many pauses the switches had sent by each time of the run.
    pub fn with_pause_history(mut self, history: &[(Time, u64)]) -> Self {
        if !history.is_empty() {
            let points = history
                .iter()
                .map(|&(at, count)| vec![at.since_zero().as_micros_f64(), count as f64]);
            self.extra.insert(PAUSE_HISTORY.into(), points.collect());
        }
        self
    }

    /// What [`Self::with_ideal_times`] found for a job.
    pub fn ideal_us(&self, job: &str) -> Option<f64> {
        self.extra.get(IDEAL_TIMES)?.get(job)?.as_f64()
    }

    /// Notes the hosts' firmware, if they have one.
    pub fn with_firmware(mut self, scenario: &Scenario) -> Self {
        if scenario.host.firmware != Firmware::None {
            self.extra.insert(FIRMWARE.into(), scenario.host.firmware.to_string().into());
        }
        self
    }

    /// What controlled congestion: the algorithm, or else the firmware alone.
    fn control(&self) -> &'static str {
        let is_firmware = self.cc == cc::Name::None && self.extra.contains_key(FIRMWARE);
        if is_firmware { "firmware" } else { self.cc.as_str() }
    }

    /// That, and the swept values.
    fn label(&self) -> String {
        [&[self.control().to_owned()], &self.settings[..]].concat().join(", ")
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
        self.json(None)
    }

    /// The result file, with what a reader needs to repeat the runs.
    pub fn to_json_with(&self, provenance: &Provenance) -> String {
        self.json(Some(provenance))
    }

    fn json(&self, provenance: Option<&Provenance>) -> String {
        #[derive(Serialize)]
        struct File<'a> {
            version: u32,
            engine: Engine,
            scenario: &'a str,
            #[serde(flatten)]
            provenance: Option<&'a Provenance>,
            seeds: &'a [u64],
            #[serde(skip_serializing_if = "Vec::is_empty")]
            summary: Vec<Value>,
            runs: Vec<Run>,
        }
        let Self { version, engine, ref scenario, mut runs } = self.clone();
        for run in &mut runs {
            run.traces = Traces::default();
            run.extra.shift_remove(PAUSE_HISTORY);
        }
        let seeds = &self.seeds();
        let summary = if seeds.len() > 1 { self.summary() } else { Vec::new() };
        let file = File { version, engine, scenario, provenance, seeds, summary, runs };
        serde_json::to_string_pretty(&file).expect("a report's keys are strings") + "\n"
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
