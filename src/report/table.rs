//! The report as text: tables of the runs, then what each algorithm changed against `none`.

use super::{Engine, JobResult, Report, Run};
use crate::cc;
use crate::units::{Bytes, Rate, Span};

/// Changes smaller than this share are not worth a reader's attention.
const NOISE: f64 = 0.005;

/// Rows of cells under a header. The first `labels` columns are text; the others are figures.
pub(super) struct Table {
    pub labels: usize,
    pub header: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

impl Table {
    /// Leaves out the columns in which no row has anything to say.
    fn new(labels: &[&str], figures: &[&str], rows: Vec<Vec<String>>) -> Option<Self> {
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

    fn text(&self) -> String {
        let lines = || std::iter::once(&self.header).chain(&self.rows);
        let widths: Vec<_> = (0..self.header.len())
            .map(|column| lines().map(|row| row[column].chars().count()).max().unwrap_or(0))
            .collect();
        let line = |row: &Vec<String>| {
            let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, &width))| {
                if column < self.labels {
                    format!("{cell:<width$}")
                } else {
                    format!("{cell:>width$}")
                }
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
        [self.job_table(), self.flow_table(), self.fabric_table()].into_iter().flatten().collect()
    }

    pub(super) fn warnings(&self) -> impl Iterator<Item = String> {
        self.runs.iter().flat_map(|run| {
            run.warnings.iter().map(|warning| format!("{}: {warning}", self.label(run)))
        })
    }

    /// The algorithm, and whatever else tells this run from the others.
    pub(super) fn label(&self, run: &Run) -> String {
        let mut parts = vec![run.cc.to_string()];
        parts.extend(run.settings.iter().cloned());
        if self.runs.iter().any(|other| other.seed != run.seed) {
            parts.push(format!("seed {}", run.seed));
        }
        parts.join(", ")
    }

    fn job_table(&self) -> Option<Table> {
        let mut jobs: Vec<_> = (self.runs.iter())
            .flat_map(|run| {
                run.jobs.iter().enumerate().map(move |(position, job)| (position, run, job))
            })
            .collect();
        jobs.sort_by_key(|(position, ..)| *position);
        let row = |&(_, run, job): &(usize, &Run, &JobResult)| {
            let repeated = |text: String| {
                if job.iterations_us.len() > 1 { text } else { String::new() }
            };
            vec![
                job.name.clone(),
                self.label(run),
                repeated(job.iterations_us.len().to_string()),
                repeated(time(job.mean_us)),
                repeated(time(job.p99_us)),
                time(job.total_us),
                cell(job.busbw_gbps, |rate| format!("{:.2}", Rate::gbps(rate))),
                cell(Some(job.jain).filter(|&jain| jain < 1.0), |jain| format!("{jain:.3}")),
                job.wrong.to_string(),
            ]
        };
        let figures = ["iterations", "mean", "p99", "total", "bus bandwidth", "Jain", "wrong"];
        Table::new(&["job", "cc"], &figures, jobs.iter().map(row).collect())
    }

    fn flow_table(&self) -> Option<Table> {
        let row = |run: &Run| {
            let flows = run.flows.as_ref()?;
            let slowdowns = [flows.slowdown_p50, flows.slowdown_p95, flows.slowdown_p99]
                .map(|value| format!("{value:.2}"));
            let times = [
                self.label(run),
                flows.count.to_string(),
                time(flows.fct_mean_us),
                time(flows.fct_max_us),
            ];
            Some(times.into_iter().chain(slowdowns).collect())
        };
        let figures = ["flows", "mean FCT", "max FCT", "slowdown p50", "p95", "p99"];
        Table::new(&["cc"], &figures, self.runs.iter().filter_map(row).collect())
    }

    fn fabric_table(&self) -> Option<Table> {
        let row = |run: &Run| {
            let counts = [run.pfc_pauses, run.drops, run.retransmits]
                .map(|count| cell(count, |count| count.to_string()));
            let port = [
                self.label(run),
                cell(run.utilisation, |share| format!("{:.1}%", 100.0 * share)),
                cell(run.queue_p99_bytes, size),
            ];
            port.into_iter().chain(counts).collect()
        };
        let figures = ["busiest port", "its p99 queue", "PFC pauses", "drops", "retransmits"];
        Table::new(&["cc"], &figures, self.runs.iter().map(row).collect())
    }

    /// For each run that has a twin under `none`: a heading, and the changes in words.
    pub(super) fn comparisons(&self) -> Vec<(String, Vec<String>)> {
        let compare = |run: &Run| {
            let twin = |other: &&Run| {
                other.cc == cc::Name::None
                    && other.seed == run.seed
                    && other.settings == run.settings
            };
            let baseline = self.runs.iter().find(twin)?;
            Some((format!("{} against none (PFC alone):", self.label(run)), changes(baseline, run)))
        };
        self.runs.iter().filter(|run| run.cc != cc::Name::None).filter_map(compare).collect()
    }
}

fn changes(before: &Run, after: &Run) -> Vec<String> {
    const MAX_JOBS: usize = 8;
    let mut lines: Vec<_> = before
        .jobs
        .iter()
        .zip(&after.jobs)
        .take(MAX_JOBS)
        .map(|(old, new)| job_change(old, new))
        .collect();
    if let Some((old, new)) = before.flows.as_ref().zip(after.flows.as_ref()) {
        lines.push(format!(
            "flows finish {} on average ({} -> {})",
            pace(old.fct_mean_us, new.fct_mean_us),
            time(old.fct_mean_us),
            time(new.fct_mean_us)
        ));
        lines.push(format!(
            "their p99 slowdown goes from {:.1} to {:.1}",
            old.slowdown_p99, new.slowdown_p99
        ));
    }
    if let Some((old, new)) =
        before.queue_p99_bytes.zip(after.queue_p99_bytes).filter(|(old, new)| old != new)
    {
        lines.push(format!(
            "the busiest port's p99 queue goes from {} to {}",
            size(old),
            size(new)
        ));
    }
    for (what, old, new) in
        [("PFC pauses", before.pfc_pauses, after.pfc_pauses), ("drops", before.drops, after.drops)]
    {
        if let Some((old, new)) = old.zip(new).filter(|(old, new)| old != new) {
            lines.push(format!("{what} go from {old} to {new}"));
        }
    }
    lines
}

fn job_change(old: &JobResult, new: &JobResult) -> String {
    let verb = if new.iterations_us.len() > 1 { "iterates" } else { "finishes" };
    format!(
        "{} {verb} {} ({} -> {})",
        new.name,
        pace(old.mean_us, new.mean_us),
        time(old.mean_us),
        time(new.mean_us)
    )
}

/// How a time of `new` compares with one of `old`.
fn pace(old: f64, new: f64) -> String {
    match new / old {
        ratio if ratio <= 1.0 / 1.5 => format!("{:.1} times as fast", 1.0 / ratio),
        ratio if ratio < 1.0 - NOISE => format!("in {:.1}% less time", 100.0 * (1.0 - ratio)),
        ratio if ratio >= 2.0 => format!("in {ratio:.1} times the time"),
        ratio if ratio > 1.0 + NOISE => format!("in {:.1}% more time", 100.0 * (ratio - 1.0)),
        _ => "in the same time".into(),
    }
}

fn cell<T>(value: Option<T>, show: impl Fn(T) -> String) -> String {
    value.map(show).unwrap_or_default()
}

pub(super) fn time(micros: f64) -> String {
    format!("{:.2}", Span::from_secs_f64(micros / 1e6))
}

pub(super) fn size(bytes: u64) -> String {
    format!("{:.*}", usize::from(bytes >= 1024), Bytes::new(bytes))
}
