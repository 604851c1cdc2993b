//! A bar on a terminal, and a line per run anywhere.

use super::Plan;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rocecc_model::scenario::Scenario;
use rocecc_model::workload::Workload;
use std::collections::HashMap;
use std::time::{Duration, Instant};

const STYLE: &str = "{spinner} {wide_bar} {bytes}/{total_bytes} {elapsed}";

pub struct Progress<'a> {
    plans: &'a [Plan],
    /// For each run under way, when it started and how much of it the bar shows.
    running: HashMap<usize, (Instant, u64)>,
    bar: ProgressBar,
}

impl<'a> Progress<'a> {
    pub fn new(plans: &'a [Plan]) -> Self {
        let style =
            ProgressStyle::with_template(STYLE).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(plans.iter().map(|plan| plan.payload).sum());
        Self {
            plans,
            running: HashMap::new(),
            bar: bar.with_style(style).with_finish(ProgressFinish::AndClear),
        }
    }

    pub fn advance(&mut self, position: usize, delivered: u64) {
        let plan = &self.plans[position];
        if !self.running.contains_key(&position) {
            self.bar.suspend(|| {
                eprintln!(
                    "{}, {} times slower than real",
                    self.label(position),
                    plan.setup.dilation
                )
            });
            self.bar.enable_steady_tick(Duration::from_millis(200));
        }
        let (_, shown) = self.running.entry(position).or_insert((Instant::now(), 0));
        let more = delivered.min(plan.payload).saturating_sub(*shown);
        *shown += more;
        self.bar.inc(more);
    }

    /// Returns the run's wall time in seconds.
    pub fn finish(&mut self, position: usize) -> f64 {
        self.advance(position, u64::MAX);
        let wall_s =
            self.running.remove(&position).map_or(0.0, |(start, _)| start.elapsed().as_secs_f64());
        self.bar.suspend(|| eprintln!("{}: done in {wall_s:.1} s", self.label(position)));
        wall_s
    }

    fn label(&self, position: usize) -> String {
        let Plan { scenario, setup, settings, .. } = &self.plans[position];
        let settings = settings.iter().filter(|setting| !setting.starts_with("scenario="));
        let mut label =
            format!("[{}/{}] {scenario} under {}", position + 1, self.plans.len(), setup.cc);
        label.extend(settings.map(|setting| format!(", {setting}")));
        if self.plans.iter().any(|other| other.setup.seed != setup.seed) {
            label += &format!(", seed {}", setup.seed);
        }
        label
    }
}

/// The bytes that the scenario's jobs send.
pub fn payload(scenario: &Scenario, seed: u64) -> u64 {
    Workload::all(scenario, seed).iter().map(|workload| workload.total_bytes().get()).sum()
}
