//! Where the time of a training step went.

use std::collections::BTreeMap;

use super::table::Table;
use super::unit::{TIMES, Unit};
use super::{JobResult, Report, Run};
use crate::graph::{Graph, Role};
use crate::scenario::{Job, Mode};
use crate::workload::{RankRecord, Track};
use rocecc_core::units::Span;

/// Of [`Run::extra`]: whether every packet was simulated.
pub(super) const MODE: &str = "mode";
const COMPUTE: &str = "compute_us";
const BUBBLE: &str = "bubble_us";
const EXPOSED: &str = "exposed_us";
/// A timeline divides a step into so many intervals.
const INTERVALS: usize = 500;

fn exposed_key(role: Role) -> String {
    format!("exposed_{role}_us")
}

/// The parts of a step that a table shows: each one's heading and counter.
pub(super) fn parts() -> Vec<(String, String)> {
    let sums = [("compute", COMPUTE), ("bubble", BUBBLE), ("exposed", EXPOSED)];
    let sums = sums.map(|(heading, key)| (heading.into(), key.into()));
    sums.into_iter()
        .chain(Role::ALL.map(|role| (format!("exposed {role}"), exposed_key(role))))
        .collect()
}

impl JobResult {
    /// Adds the counters of a step, as means over ranks and steps, and rank 0's timeline.
    pub(super) fn with_step(mut self, job: &Job, graph: &Graph, ranks: &[RankRecord]) -> Self {
        let steps: usize = ranks.iter().map(|rank| rank.iterations.len()).sum();
        let mean = |track| {
            let records = ranks.iter().filter_map(|rank| rank.step.as_ref());
            records.map(|it| it.spent(track).as_micros_f64()).sum::<f64>() / steps.max(1) as f64
        };
        let by_role = Role::ALL.map(|role| (exposed_key(role), mean(Track::Transfer(role))));
        let exposed: f64 = by_role.iter().map(|(_, time)| time).sum();
        let compute = mean(Track::Compute) + job.compute.as_micros_f64();
        let (collectives, bytes) = graph.collectives();
        let figures = [
            ("collectives", collectives as f64),
            ("collective_bytes", bytes.as_f64()),
            (COMPUTE, compute),
            (BUBBLE, self.mean_us - compute - exposed),
            (EXPOSED, exposed),
        ];
        let recorded = graph.recorded.map(|time| ("recorded_us", time.as_micros_f64()));
        let figures = figures.into_iter().chain(recorded).map(|(key, value)| (key.into(), value));
        self.counters
            .extend(figures.chain(by_role).map(|(key, value)| (key, value.round() as u64)));
        self.timeline = ranks.first().and_then(Timeline::of_last_step);
        self
    }

    /// Whether it is of a job of kind `llm` or `trace`.
    pub fn is_step(&self) -> bool {
        self.counters.contains_key(EXPOSED)
    }
}

/// What rank 0 did during its last step.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Timeline {
    pub length_us: f64,
    /// For compute and each kind of parallelism, a digit for each equal interval: how many ninths of
    /// it were busy, rounded up.
    pub tracks: BTreeMap<String, String>,
}

impl Timeline {
    fn of_last_step(rank: &RankRecord) -> Option<Self> {
        let &(began, ended) = rank.iterations.last()?;
        let place = |at: Span| (at - began) / (ended - began) * INTERVALS as f64;
        let mut shares = BTreeMap::<String, Vec<f64>>::new();
        for busy in &rank.step.as_ref()?.timeline {
            let name = match busy.what {
                Track::Compute => "compute".into(),
                Track::Transfer(role) => role.to_string(),
            };
            let intervals = shares.entry(name).or_insert_with(|| vec![0.0; INTERVALS]);
            let (from, to) = (place(busy.from), place(busy.to));
            let touched = (0..).zip(intervals).take(to.ceil() as usize).skip(from as usize);
            touched.for_each(|(nth, share)| {
                *share += to.min(f64::from(nth + 1)) - from.max(nth.into())
            });
        }
        let digit =
            |share: f64| char::from(b'0' + (share * 9.0 - 1e-6).ceil().clamp(0.0, 9.0) as u8);
        let tracks =
            shares.into_iter().map(|(name, it)| (name, it.into_iter().map(digit).collect()));
        Some(Self { length_us: (ended - began).as_micros_f64(), tracks: tracks.collect() })
    }
}

impl Run {
    /// `fast` or `exact`, for a simulated run.
    pub fn mode(&self) -> Option<&str> {
        self.extra.get(MODE)?.as_str()
    }

    pub fn is_sampled(&self) -> bool {
        self.mode() == Some("fast")
    }

    pub fn with_mode(mut self, mode: Mode) -> Self {
        self.extra.insert(MODE.into(), mode.to_string().into());
        self
    }
}

impl Report {
    pub(super) fn step_table(&self) -> Option<Table> {
        let (parts, mut rows) = (parts(), Vec::new());
        for name in self.job_names() {
            let results = self.runs.iter().filter_map(|run| Some((run, run.job(name)?)));
            let results: Vec<_> = results.filter(|(_, job)| job.is_step()).collect();
            let unit = Unit::fitting(TIMES, results.iter().map(|(_, job)| job.mean_us / 100.0));
            rows.extend(results.into_iter().map(|(run, job)| {
                let time = |key: &str| {
                    let time = job.counters.get(key).filter(|&&time| time > 0);
                    time.map(|&time| unit.show(time as f64)).unwrap_or_default()
                };
                let labels = [name.into(), self.label(run), run.mode().unwrap_or_default().into()];
                let times = parts.iter().map(|(_, key)| time(key)).chain([time("recorded_us")]);
                labels.into_iter().chain([unit.show(job.mean_us)]).chain(times).collect()
            }));
        }
        let headings = parts.iter().map(|(heading, _)| heading.trim_start_matches("exposed "));
        let figures: Vec<_> =
            ["step"].into_iter().chain(headings).chain(["recorded step"]).collect();
        Table::new(&["job", "cc", "mode"], &figures, rows)
    }

    /// Says how simulated steps ran, and anything else that ran in the fast mode.
    pub(super) fn mode_note(&self) -> Option<&'static str> {
        if self.runs.iter().any(Run::is_sampled) {
            return Some(
                "Fast mode: only samples of the traffic ran as packets, and the figures of queues, \
                 pauses and drops are theirs. --set control.mode=exact simulates every packet.",
            );
        }
        let has_step = |run: &Run| run.mode().is_some() && run.jobs.iter().any(JobResult::is_step);
        self.runs.iter().any(has_step).then_some("Exact mode: every packet was simulated.")
    }
}
