//! The report as text: tables of the runs, then what each algorithm changed against `none`.

use super::unit::{RATES, SIZES, TIMES, Unit};
use super::{Engine, Report, Run};
use unicode_width::UnicodeWidthStr;

/// Rows of cells under a header. The first `labels` columns are text; the others are figures.
pub(super) struct Table {
    pub labels: usize,
    pub header: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

impl Table {
    /// Leaves out the columns in which no row has anything to say.
    pub(super) fn new(labels: &[&str], figures: &[&str], rows: Vec<Vec<String>>) -> Option<Self> {
        let header: Vec<String> =
            [labels, figures].concat().into_iter().map(String::from).collect();
        let used: Vec<_> = (0..header.len())
            .filter(|&column| rows.iter().any(|row| !row[column].is_empty()))
            .collect();
        let keep = |row: &Vec<String>| used.iter().map(|&column| row[column].clone()).collect();
        let labels = used.iter().filter(|&&column| column < labels.len()).count();
        (used.len() > labels).then(|| Self {
            labels,
            header: keep(&header),
            rows: rows.iter().map(keep).collect(),
        })
    }

    pub(super) fn text(&self) -> String {
        let lines = || std::iter::once(&self.header).chain(&self.rows);
        let widths: Vec<_> = (0..self.header.len())
            .map(|column| lines().map(|row| row[column].width()).max().unwrap_or(0))
            .collect();
        let line = |row: &Vec<String>| {
            let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, &width))| {
                let padding = " ".repeat(width - cell.width());
                if column < self.labels { format!("{cell}{padding}") } else { padding + cell }
            });
            cells.collect::<Vec<_>>().join("  ").trim_end().to_owned() + "\n"
        };
        lines().map(line).collect()
    }
}

impl Report {
    /// What a command prints when its runs are over.
    pub fn table(&self) -> String {
        let mut sections = vec![self.title() + "\n"];
        sections.extend(self.tables().iter().map(Table::text));
        for (heading, changes) in self.comparisons() {
            sections.push(
                changes.iter().fold(heading + "\n", |text, change| text + "  " + change + "\n"),
            );
        }
        sections.extend(self.mode_note().map(|note| format!("{note}\n")));
        sections.extend(self.warnings().map(|warning| format!("warning: {warning}\n")));
        sections.join("\n")
    }

    pub(super) fn title(&self) -> String {
        let engine = match self.engine {
            Engine::Lab => "Soft-RoCE in the lab, in fabric time",
            Engine::Sim => "simulated",
            Engine::Verbs => "measured on these hosts",
        };
        if self.scenario.is_empty() {
            engine.into()
        } else {
            format!("{}: {engine}", self.scenario)
        }
    }

    pub(super) fn tables(&self) -> Vec<Table> {
        [
            self.job_table(),
            self.step_table(),
            self.flow_table(),
            self.fabric_table(),
            self.seed_table(),
        ]
        .into_iter()
        .flatten()
        .collect()
    }

    pub(super) fn warnings(&self) -> impl Iterator<Item = String> {
        self.runs.iter().flat_map(|run| {
            run.warnings.iter().map(|warning| format!("{}: {warning}", self.label(run)))
        })
    }

    /// The algorithm, and whatever else tells this run from the others.
    pub(super) fn label(&self, run: &Run) -> String {
        if self.runs.iter().any(|other| other.seed != run.seed) {
            return format!("{}, seed {}", run.label(), run.seed);
        }
        run.label()
    }

    fn job_table(&self) -> Option<Table> {
        let mut rows = Vec::new();
        for name in self.job_names() {
            let results: Vec<_> =
                self.runs.iter().filter_map(|run| Some((run, run.job(name)?))).collect();
            let unit = Unit::fitting(TIMES, results.iter().map(|(_, job)| job.mean_us));
            let rate_unit =
                Unit::fitting(RATES, results.iter().filter_map(|(_, job)| job.busbw_gbps));
            rows.extend(results.into_iter().map(|(run, job)| {
                let repeated = |text: String| {
                    if job.iterations_us.len() > 1 { text } else { String::new() }
                };
                vec![
                    job.name.clone(),
                    self.label(run),
                    repeated(job.iterations_us.len().to_string()),
                    repeated(unit.show(job.mean_us)),
                    repeated(unit.show(job.p99_us)),
                    unit.show(job.total_us),
                    cell(job.busbw_gbps, |rate| rate_unit.show(rate)),
                    cell(Some(job.jain).filter(|&jain| jain < 1.0), |jain| format!("{jain:.3}")),
                    job.wrong.to_string(),
                    cell(run.ideal_us(name), |time| unit.show(time)),
                ]
            }));
        }
        let figures = [
            "iterations",
            "mean",
            "p99",
            "total",
            "bus bandwidth",
            "Jain",
            "wrong",
            "ideal iteration",
        ];
        Table::new(&["job", "cc"], &figures, rows)
    }

    fn flow_table(&self) -> Option<Table> {
        let means = self.runs.iter().filter_map(|run| Some(run.flows.as_ref()?.fct_mean_us));
        let unit = Unit::fitting(TIMES, means);
        let row = |run: &Run| {
            let flows = run.flows.as_ref()?;
            let slowdowns = [flows.slowdown_p50, flows.slowdown_p95, flows.slowdown_p99]
                .map(|value| format!("{value:.2}"));
            let times = [
                self.label(run),
                flows.count.to_string(),
                unit.show(flows.fct_mean_us),
                unit.show(flows.fct_max_us),
            ];
            Some(times.into_iter().chain(slowdowns).collect())
        };
        let figures = ["flows", "mean FCT", "max FCT", "slowdown p50", "p95", "p99"];
        Table::new(&["cc"], &figures, self.runs.iter().filter_map(row).collect())
    }

    fn fabric_table(&self) -> Option<Table> {
        let unit = Unit::fitting(
            SIZES,
            self.runs.iter().filter_map(|run| Some(run.queue_p99_bytes? as f64)),
        );
        let row = |run: &Run| {
            let counts = [run.pfc_pauses, run.drops, run.retransmits]
                .map(|count| cell(count, |count| count.to_string()));
            let port = [
                self.label(run),
                cell(run.utilisation, |share| format!("{:.1}%", 100.0 * share)),
                cell(run.queue_p99_bytes, |bytes| unit.show(bytes as f64)),
            ];
            port.into_iter().chain(counts).collect()
        };
        let figures = ["busiest port", "its p99 queue", "PFC pauses", "drops", "retransmits"];
        Table::new(&["cc"], &figures, self.runs.iter().map(row).collect())
    }

    /// Each figure's mean and spread, if there are several seeds.
    fn seed_table(&self) -> Option<Table> {
        if self.seeds().len() < 2 {
            return None;
        }
        let (groups, mut rows) = (self.groups(), Vec::new());
        for measure in self.measures() {
            let spreads: Vec<_> = groups
                .iter()
                .filter_map(|group| Some((group, group.spread(&measure.read)?)))
                .collect();
            if spreads.iter().all(|(_, spread)| spread.max == 0.0) {
                continue;
            }
            let unit = Unit::fitting(measure.units, spreads.iter().map(|(_, spread)| spread.mean));
            rows.extend(spreads.into_iter().map(|(group, spread)| {
                let labels =
                    [measure.title.clone(), group.label.clone(), group.runs.len().to_string()];
                let figures =
                    [spread.mean, spread.sd, spread.min, spread.max].map(|it| unit.show(it));
                labels.into_iter().chain(figures).collect()
            }));
        }
        Table::new(
            &["over the seeds", "cc"],
            &["seeds", "mean", "std. dev.", "least", "most"],
            rows,
        )
    }
}

fn cell<T>(value: Option<T>, show: impl Fn(T) -> String) -> String {
    value.map(show).unwrap_or_default()
}
