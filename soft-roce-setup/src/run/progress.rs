//! A bar on a terminal, and a line per run anywhere.

use super::Plan;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rocecc::scenario::Scenario;
use rocecc::workload::Workload;
use std::time::Duration;

const STYLE: &str = "{spinner} {msg} {wide_bar} {bytes}/{total_bytes} {elapsed}";

pub struct Progress<'a> {
    plans: &'a [Plan],
    current: usize,
    bar: ProgressBar,
}

impl<'a> Progress<'a> {
    pub fn new(plans: &'a [Plan]) -> Self {
        let style =
            ProgressStyle::with_template(STYLE).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(0)
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);
        Self {
            plans,
            current: 0,
            bar,
        }
    }

    pub fn advance(&mut self, delivered: u64) {
        let Some(plan) = self.plans.get(self.current) else {
            return;
        };
        if self.bar.message().is_empty() {
            self.bar.set_message(self.label(plan));
            self.bar.enable_steady_tick(Duration::from_millis(200));
            if self.bar.is_hidden() {
                eprintln!(
                    "{}, {} times slower than real",
                    self.label(plan),
                    plan.setup.dilation
                );
            }
        }
        self.bar.set_length(plan.payload.max(delivered));
        self.bar.set_position(delivered);
    }

    pub fn finish_run(&mut self, wall_s: f64) {
        if let Some(plan) = self.plans.get(self.current) {
            self.bar
                .suspend(|| eprintln!("{}: done in {wall_s:.1} s", self.label(plan)));
        }
        self.current += 1;
        self.bar.set_message("");
        self.bar.reset();
    }

    fn label(&self, plan: &Plan) -> String {
        let Plan {
            scenario,
            setup,
            settings,
            ..
        } = plan;
        let settings = settings
            .iter()
            .filter(|setting| !setting.starts_with("scenario="));
        let mut label = format!(
            "[{}/{}] {scenario} under {}",
            self.current + 1,
            self.plans.len(),
            setup.cc
        );
        label.extend(settings.map(|setting| format!(", {setting}")));
        if self
            .plans
            .iter()
            .any(|other| other.setup.seed != setup.seed)
        {
            label += &format!(", seed {}", setup.seed);
        }
        label
    }
}

/// The bytes that the scenario's jobs send.
pub fn payload(scenario: &Scenario, seed: u64) -> u64 {
    Workload::all(scenario, seed)
        .iter()
        .map(|workload| workload.total_bytes().get())
        .sum()
}
