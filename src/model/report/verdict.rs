//! A cluster as it runs today, at its best tuning, on hardware that sprays packets, and with rocecc.

use super::seeds::{Group, Spread};
use super::table::Table;
use super::unit::{COUNTS, RATIOS, TIMES, Unit, Units};
use super::{Report, Run, mean, step};
use rocecc_core::cc::Name;

const SCENARIO_KEY: &str = "scenario=";
const TUNING_KEY: &str = "tuning=";
const SPRAYING: &str = "fabric.routing=packet";
/// The figures of a random cluster: their keys in [`Run::extra`], and their names.
const HEADLINE: [(&str, &str); 2] = [("training_us", "training"), ("other_us", "other load")];
/// The columns without rocecc. One for each algorithm follows them.
const BASELINES: [&str; 3] = ["firmware", "tuned", "spraying"];
/// A figure within this share of a baseline's is a tie.
const TIE: f64 = 0.03;

/// How a run without rocecc departs from its scenario.
#[derive(Clone, Copy)]
pub enum Alternative {
    Tuning(&'static str),
    Spraying,
}

/// A view of a report whose runs have each been through [`Verdict::label`].
pub struct Verdict<'a> {
    pub(super) report: &'a Report,
    algorithms: Vec<Name>,
    pub(super) rows: Vec<Row>,
}

/// One figure of one scenario. Less is better.
pub(super) struct Row {
    pub scenario: String,
    pub figure: String,
    pub units: Units,
    pub ideal: Option<f64>,
    /// By column. A run that failed or was interrupted leaves a gap.
    pub values: Vec<Option<Spread>>,
    /// The tuning that does best on this figure, if any beats the stock settings.
    tuning: String,
}

impl Row {
    fn ratio(&self, column: usize, baseline: usize) -> Option<f64> {
        Some(self.values[column]?.mean / self.values[baseline]?.mean).filter(|it| it.is_finite())
    }
}

impl<'a> Verdict<'a> {
    pub fn label(run: Run, scenario: &str, alternative: Option<Alternative>) -> Run {
        let alternative = alternative.map(|alternative| match alternative {
            Alternative::Tuning(name) => format!("{TUNING_KEY}{name}"),
            Alternative::Spraying => SPRAYING.into(),
        });
        let settings = [format!("{SCENARIO_KEY}{scenario}")].into_iter().chain(alternative);
        Run { settings: settings.collect(), ..run }
    }

    /// Gives a run two figures that stand for all of its others, and are averaged over scenarios.
    pub fn with_headline(mut run: Run, training_us: f64, other_us: Option<f64>) -> Run {
        for ((key, _), time) in HEADLINE.into_iter().zip([Some(training_us), other_us]) {
            run.extra.extend(time.map(|time| (key.to_owned(), time.into())));
        }
        run
    }

    pub fn new(report: &'a Report) -> Self {
        let mut algorithms = Vec::new();
        for run in &report.runs {
            if run.cc != Name::None && !algorithms.contains(&run.cc) {
                algorithms.push(run.cc);
            }
        }
        let groups = report.groups();
        let scenarios =
            groups.chunk_by(|a, b| a.runs[0].settings.first() == b.runs[0].settings.first());
        let rows = scenarios.flat_map(|groups| rows(groups, &algorithms)).collect();
        Self { report, algorithms, rows }
    }

    pub fn table(&self) -> String {
        let mut sections = vec![self.title() + "\n", self.figures().text()];
        sections.extend(self.means().map(|means| means.text()));
        sections.push(self.losses() + "\n");
        sections.extend(self.report.mode_note().map(|note| format!("{note}\n")));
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

    pub(super) fn headings(&self) -> impl Iterator<Item = String> {
        let ours = self.algorithms.iter().map(|name| format!("with {name}"));
        BASELINES.into_iter().map(String::from).chain(ours)
    }

    /// Each algorithm against each baseline: a heading, and the two columns.
    fn comparisons(&self) -> impl Iterator<Item = (String, usize, usize)> {
        self.algorithms.iter().zip(BASELINES.len()..).flat_map(|(name, column)| {
            let baselines = BASELINES.into_iter().enumerate();
            baselines.map(move |(baseline, title)| (format!("{name} / {title}"), column, baseline))
        })
    }

    pub(super) fn figures(&self) -> Table {
        let mut header = ["scenario", "figure", "best tuning", "ideal"].map(String::from).to_vec();
        header.extend(self.headings().chain(self.comparisons().map(|(heading, ..)| heading)));
        let cells = |row: &Row| {
            let means = row.values.iter().map(|value| value.map(|it| it.mean));
            let values: Vec<_> = std::iter::once(row.ideal).chain(means).collect();
            let unit = Unit::fitting(row.units, values.iter().flatten().copied());
            let values = values.into_iter().map(|value| value.map(|value| unit.show(value)));
            // Compute is most of a step, so its changes are small.
            let decimals = if row.figure.ends_with("step") { 3 } else { 2 };
            let ratios = (self.comparisons())
                .map(|(_, ours, theirs)| Some(format!("{:.decimals$}", row.ratio(ours, theirs)?)));
            let labels = [&row.scenario, &row.figure, &row.tuning].map(String::clone);
            labels.into_iter().chain(values.chain(ratios).map(Option::unwrap_or_default)).collect()
        };
        Table { labels: 3, header, rows: self.rows.iter().map(cells).collect() }
    }

    /// The ratios of the headline's figures over all scenarios, if the runs have them.
    pub(super) fn means(&self) -> Option<Table> {
        let mut rows = Vec::new();
        for (_, figure) in HEADLINE {
            for (heading, ours, theirs) in self.comparisons() {
                let own = self.rows.iter().filter(|row| row.figure == figure);
                let ratios: Vec<_> = own.filter_map(|row| row.ratio(ours, theirs)).collect();
                let Some(worst) = ratios.iter().copied().reduce(f64::max) else { continue };
                let logarithms: Vec<_> = ratios.iter().map(|ratio| ratio.ln()).collect();
                let losses = ratios.iter().filter(|&&ratio| ratio > 1.0 + TIE).count();
                rows.push(vec![
                    figure.into(),
                    heading,
                    format!("{:.2}", mean(&logarithms).exp()),
                    format!("{worst:.2}"),
                    format!("{losses} of {}", ratios.len()),
                ]);
            }
        }
        let losses = format!("over {}", 1.0 + TIE);
        let header = ["figure", "ratio", "geometric mean", "worst", &losses].map(String::from);
        (!rows.is_empty()).then(|| Table { labels: 2, header: header.into(), rows })
    }

    /// Names every figure that rocecc makes worse.
    pub(super) fn losses(&self) -> String {
        let mut losses = Vec::new();
        for row in &self.rows {
            let Some(baseline) = row.values[0] else { continue };
            for (name, column) in self.algorithms.iter().zip(BASELINES.len()..) {
                if row.values[column].is_some_and(|it| it.mean > baseline.mean * (1.0 + TIE)) {
                    let by =
                        row.ratio(column, 0).map(|it| format!(" by {:.0}%", (it - 1.0) * 100.0));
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
        let runs = groups.iter().filter_map(|group| {
            let alternative = group.runs[0].settings.get(1).map_or("", String::as_str);
            Some((group.runs[0].cc, alternative, group.spread(read)?))
        });
        let of = |cc, wanted| runs.clone().find(|it| (it.0, it.1) == (cc, wanted)).map(|it| it.2);
        let tunings = runs.clone().filter(|it| it.0 == Name::None && it.1 != SPRAYING);
        let best = tunings.min_by(|a, b| a.2.mean.total_cmp(&b.2.mean));
        let baselines = [of(Name::None, ""), best.map(|it| it.2), of(Name::None, SPRAYING)];
        let values = baselines.into_iter().chain(algorithms.iter().map(|&cc| of(cc, ""))).collect();
        let tuning = best.and_then(|it| it.1.strip_prefix(TUNING_KEY)).unwrap_or_default().into();
        Row { scenario: scenario.unwrap_or_default().into(), figure, units, ideal, values, tuning }
    };
    let headline = |(key, figure): (&str, &str)| {
        row(figure.into(), TIMES, None, &|run| run.extra.get(key)?.as_f64())
    };
    let mut rows = Vec::from(HEADLINE.map(headline));
    if !first.extra.contains_key(HEADLINE[0].0) {
        // A lone job of flows lasts as long as its arrivals do, whatever controls them.
        for job in first.jobs.iter().filter(|_| first.flows.is_none() || first.jobs.len() > 1) {
            let figure = if job.iterations_us.len() > 1 { "iteration" } else { "time" };
            let named = |figure: &str| match first.jobs.len() {
                1 => figure.into(),
                _ => format!("{}: {figure}", job.name),
            };
            let figure = named(if job.is_step() { "step" } else { figure });
            let read = |run: &Run| Some(run.job(&job.name)?.mean_us);
            rows.push(row(figure, TIMES, first.ideal_us(&job.name), &read));
            for (heading, key) in
                step::parts().into_iter().filter(|(heading, _)| heading != "compute")
            {
                let read = |run: &Run| Some(*run.job(&job.name)?.counters.get(&key)? as f64);
                rows.push(row(named(&heading), TIMES, None, &read));
            }
        }
        let slowdown = |run: &Run| Some(run.flows.as_ref()?.slowdown_p99);
        rows.push(row("p99 slowdown".into(), RATIOS, Some(1.0), &slowdown));
        // Each run has its own samples, so their counts do not compare.
        if !first.is_sampled() {
            rows.push(row("pauses".into(), COUNTS, Some(0.0), &|run| Some(run.pfc_pauses? as f64)));
            rows.push(row("drops".into(), COUNTS, Some(0.0), &|run| Some(run.drops? as f64)));
        }
    }
    rows.retain(|row| row.values.iter().flatten().any(|value| value.max > 0.0));
    rows
}
