//! A cluster as it runs today beside the same cluster with rocecc, scenario by scenario.

use super::seeds::{Group, Spread};
use super::table::Table;
use super::unit::{COUNTS, RATIOS, TIMES, Unit, Units};
use super::{Report, Run};
use rocecc_core::cc::Name;

const SCENARIO_KEY: &str = "scenario=";
/// A figure within this share of the firmware's is a tie.
const TIE: f64 = 0.005;

/// A view of a report whose runs have each been through [`Verdict::label`].
pub struct Verdict<'a> {
    pub(super) report: &'a Report,
    /// `none` stands for the firmware alone.
    pub(super) algorithms: Vec<Name>,
    pub(super) rows: Vec<Row>,
}

/// One figure of one scenario. Less is better.
pub(super) struct Row {
    pub scenario: String,
    pub figure: String,
    pub units: Units,
    pub ideal: Option<f64>,
    /// By algorithm. A run that failed or was interrupted leaves a gap.
    pub values: Vec<Option<Spread>>,
}

impl Row {
    /// Each later algorithm's mean over the first's.
    fn ratios(&self) -> impl Iterator<Item = Option<f64>> {
        let baseline = self.values[0].map(|it| it.mean).filter(|&mean| mean > 0.0);
        self.values[1..].iter().map(move |value| Some(value.as_ref()?.mean / baseline?))
    }
}

impl<'a> Verdict<'a> {
    pub fn label(run: Run, scenario: &str) -> Run {
        Run { settings: vec![format!("{SCENARIO_KEY}{scenario}")], ..run }
    }

    pub fn new(report: &'a Report) -> Self {
        let mut algorithms = vec![Name::None];
        for run in &report.runs {
            if !algorithms.contains(&run.cc) {
                algorithms.push(run.cc);
            }
        }
        let groups = report.groups();
        let scenarios = groups.chunk_by(|a, b| a.runs[0].settings == b.runs[0].settings);
        let rows = scenarios.flat_map(|groups| rows(groups, &algorithms)).collect();
        Self { report, algorithms, rows }
    }

    pub fn table(&self) -> String {
        let mut sections = vec![self.title() + "\n", self.figures().text(), self.losses() + "\n"];
        sections.extend(self.report.warnings().map(|warning| format!("warning: {warning}\n")));
        sections.join("\n")
    }

    pub(super) fn title(&self) -> String {
        let seeds = match self.report.seeds().len() {
            1 => "one seed".into(),
            count => format!("means of {count} seeds"),
        };
        format!("{}, {seeds}", self.report.title())
    }

    pub(super) fn heading(algorithm: Name) -> String {
        if algorithm == Name::None { "firmware".into() } else { format!("with {algorithm}") }
    }

    pub(super) fn figures(&self) -> Table {
        let mut header = ["scenario", "figure", "ideal"].map(String::from).to_vec();
        header.extend(self.algorithms.iter().copied().map(Self::heading));
        header.extend(self.algorithms[1..].iter().map(|name| format!("{name} / firmware")));
        let cells = |row: &Row| {
            let means = row.values.iter().map(|value| value.map(|it| it.mean));
            let values: Vec<_> = std::iter::once(row.ideal).chain(means).collect();
            let unit = Unit::fitting(row.units, values.iter().flatten().copied());
            let values = values.into_iter().map(|value| value.map(|value| unit.show(value)));
            let ratios = row.ratios().map(|ratio| ratio.map(|ratio| format!("{ratio:.2}")));
            let figures = values.chain(ratios).map(Option::unwrap_or_default);
            [row.scenario.clone(), row.figure.clone()].into_iter().chain(figures).collect()
        };
        Table { labels: 2, header, rows: self.rows.iter().map(cells).collect() }
    }

    /// Names every figure that rocecc makes worse.
    pub(super) fn losses(&self) -> String {
        let mut losses = Vec::new();
        for row in &self.rows {
            let Some(baseline) = row.values[0] else { continue };
            let others = self.algorithms.iter().zip(&row.values).skip(1).zip(row.ratios());
            for ((name, value), ratio) in others {
                if value.is_some_and(|value| value.mean > baseline.mean * (1.0 + TIE)) {
                    let by = ratio.map(|ratio| format!(" by {:.1}%", (ratio - 1.0) * 100.0));
                    let (Row { scenario, figure, .. }, by) = (row, by.unwrap_or_default());
                    losses.push(format!("{scenario}, {figure}, under {name}{by}"));
                }
            }
        }
        let losses = if losses.is_empty() { "nothing".into() } else { losses.join("; ") };
        format!("More than {}% worse than the firmware alone: {losses}.", TIE * 100.0)
    }
}

/// `groups` are those of one scenario.
fn rows(groups: &[Group<'_>], algorithms: &[Name]) -> Vec<Row> {
    let first = groups[0].runs[0];
    let scenario = first.settings.first().and_then(|it| it.strip_prefix(SCENARIO_KEY));
    let row = |figure: String, units, ideal, read: &dyn Fn(&Run) -> Option<f64>| {
        let of = |&name| groups.iter().find(|group| group.runs[0].cc == name)?.spread(read);
        let values = algorithms.iter().map(of).collect();
        Row { scenario: scenario.unwrap_or_default().into(), figure, units, ideal, values }
    };
    let mut rows = Vec::new();
    // A lone job of flows lasts as long as its arrivals do, whatever controls them.
    for job in first.jobs.iter().filter(|_| first.flows.is_none() || first.jobs.len() > 1) {
        let figure = if job.iterations_us.len() > 1 { "iteration" } else { "time" };
        let figure = match first.jobs.len() {
            1 => figure.into(),
            _ => format!("{}: {figure}", job.name),
        };
        let read = |run: &Run| Some(run.job(&job.name)?.mean_us);
        rows.push(row(figure, TIMES, first.ideal_us(&job.name), &read));
    }
    let slowdown = |run: &Run| Some(run.flows.as_ref()?.slowdown_p99);
    rows.push(row("p99 slowdown".into(), RATIOS, Some(1.0), &slowdown));
    rows.push(row("pauses".into(), COUNTS, Some(0.0), &|run| Some(run.pfc_pauses? as f64)));
    rows.push(row("drops".into(), COUNTS, Some(0.0), &|run| Some(run.drops? as f64)));
    rows.retain(|row| row.values.iter().flatten().any(|value| value.max > 0.0));
    rows
}
