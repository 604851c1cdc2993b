//! Turns what a run shows of itself into a progress bar, the page's lines and CSV files.

use super::interrupt;
use anyhow::Context;
use indicatif::ProgressBar;
use rocecc_core::units::{Bytes, Rate, Time};
use rocecc_model::fabric::PortStats;
use rocecc_model::report::{Line, PortNames, Run, Traces};
use rocecc_sim::{Observer, Sample};
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

/// The page gets the flows that moved the most, of the first few of each job, and the fullest ports.
const LINES: usize = 8;
const CANDIDATES_PER_JOB: usize = 64;

#[derive(Serialize)]
struct FlowRow {
    time_us: f64,
    flow: usize,
    job: usize,
    src: u32,
    dst: u32,
    goodput_gbps: f64,
    rtt_us: f64,
    rate_limit_gbps: Option<f64>,
    window_bytes: Option<u64>,
}

#[derive(Serialize)]
struct QueueRow {
    time_us: f64,
    switch: u32,
    towards: u32,
    queue_bytes: u64,
    sent_bytes: u64,
}

/// A CSV file that keeps its first error for the end, and gets its name only once it is whole.
struct Table {
    path: PathBuf,
    partial: PathBuf,
    writer: csv::Writer<File>,
    status: csv::Result<()>,
}

impl Table {
    fn create(prefix: &Path, suffix: &str) -> anyhow::Result<Self> {
        let mut path = prefix.as_os_str().to_owned();
        path.push(suffix);
        let path = PathBuf::from(path);
        // Two runs of one name may go at the same time.
        let partial =
            path.with_extension(format!("part{}", rayon::current_thread_index().unwrap_or(0)));
        let writer = csv::Writer::from_path(&partial)
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { path, partial, writer, status: Ok(()) })
    }

    fn add(&mut self, row: impl Serialize) {
        if self.status.is_ok() {
            self.status = self.writer.serialize(row);
        }
    }

    fn finish(mut self) -> anyhow::Result<()> {
        let status = std::mem::replace(&mut self.status, Ok(()))
            .and_then(|()| Ok(self.writer.flush()?))
            .and_then(|()| Ok(std::fs::rename(&self.partial, &self.path)?));
        status.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.partial);
    }
}

struct FlowLines {
    bytes: Bytes,
    rate: Line,
    rtt: Line,
}

#[derive(Default)]
struct Plots {
    /// By job, then by flow.
    flows: BTreeMap<usize, BTreeMap<usize, FlowLines>>,
    /// The longest queue first.
    queues: Vec<Line>,
    pauses: Vec<(Time, u64)>,
}

pub struct Watch<'a> {
    progress: &'a ProgressBar,
    jobs: Vec<String>,
    plots: Option<Plots>,
    /// Of flows, and of queues.
    tables: Option<[Table; 2]>,
}

impl<'a> Watch<'a> {
    /// The CSV files' names begin with `trace`.
    pub fn new(
        progress: &'a ProgressBar,
        plots: bool,
        trace: Option<PathBuf>,
    ) -> anyhow::Result<Self> {
        let create = |prefix: PathBuf| {
            anyhow::Ok([
                Table::create(&prefix, "_flows.csv")?,
                Table::create(&prefix, "_queues.csv")?,
            ])
        };
        let tables = trace.map(create).transpose()?;
        Ok(Self { progress, jobs: Vec::new(), plots: plots.then(Plots::default), tables })
    }

    pub fn name_jobs(&mut self, names: Vec<String>) {
        self.jobs = names;
    }

    /// Ends the CSV files. Those of a run that failed are kept too, as they show how it did.
    pub fn finish_traces(&mut self) -> anyhow::Result<()> {
        self.tables.take().into_iter().flatten().try_for_each(Table::finish)
    }

    /// Gives `run` the page's lines.
    pub fn add_plots(self, run: Run) -> Run {
        let Plots { flows, queues, pauses } = self.plots.unwrap_or_default();
        // Every job's largest flow comes before any job's second.
        let mut ranked = Vec::new();
        for job in flows.into_values() {
            let mut lines: Vec<_> = job.into_values().collect();
            lines.sort_by_key(|lines| Reverse(lines.bytes));
            ranked.extend(lines.into_iter().enumerate());
        }
        ranked.sort_by_key(|(rank, _)| *rank);
        let (rate, rtt) =
            ranked.into_iter().take(LINES).map(|(_, lines)| (lines.rate, lines.rtt)).unzip();
        Run { traces: Traces { queue: queues, rate, rtt }, ..run }.with_pause_history(&pauses)
    }

    fn plot(&mut self, sample: &Sample) {
        let Some(plots) = &mut self.plots else { return };
        let flows = plots.flows.entry(sample.job).or_default();
        if flows.len() == CANDIDATES_PER_JOB && !flows.contains_key(&sample.flow) {
            return;
        }
        let lines = flows.entry(sample.flow).or_insert_with(|| {
            let job = self.jobs.get(sample.job).map_or("flow", String::as_str);
            let line = Line::new(format!("{job}: host{} to host{}", sample.src, sample.dst));
            FlowLines { bytes: Bytes::ZERO, rate: line.clone(), rtt: line }
        });
        lines.bytes += sample.bytes;
        lines.rate.push(sample.at, sample.goodput().as_gbps());
        lines.rtt.push(sample.at, sample.rtt.as_micros_f64());
    }
}

impl Observer for Watch<'_> {
    fn progress(&mut self, bytes: Bytes) {
        interrupt::checkpoint();
        self.progress.inc(bytes.get());
    }

    fn wants_flows(&self) -> bool {
        self.plots.is_some() || self.tables.is_some()
    }

    fn flow(&mut self, sample: &Sample) {
        self.plot(sample);
        let Some([flows, _]) = &mut self.tables else {
            return;
        };
        let (rate, window) = (sample.limits.rate, sample.limits.window);
        flows.add(FlowRow {
            time_us: sample.at.since_zero().as_micros_f64(),
            flow: sample.flow,
            job: sample.job,
            src: sample.src,
            dst: sample.dst,
            goodput_gbps: sample.goodput().as_gbps(),
            rtt_us: sample.rtt.as_micros_f64(),
            rate_limit_gbps: (rate < Rate::UNLIMITED).then_some(rate.as_gbps()),
            window_bytes: (window < Bytes::MAX).then_some(window.get()),
        });
    }

    fn port(&mut self, port: &PortStats) {
        if port.sent_packets == 0 {
            return;
        }
        if let Some([_, queues]) = &mut self.tables {
            for sample in &port.series {
                queues.add(QueueRow {
                    time_us: sample.at.since_zero().as_micros_f64(),
                    switch: port.node,
                    towards: port.peer,
                    queue_bytes: sample.queue.get(),
                    sent_bytes: sample.sent.get(),
                });
            }
        }
    }

    fn ports(&mut self, ports: &[&PortStats]) {
        let Some(plots) = &mut self.plots else { return };
        let names =
            PortNames::new(&ports.iter().map(|port| (port.node, port.peer)).collect::<Vec<_>>());
        let mut used: Vec<_> = ports.iter().filter(|port| port.sent_packets > 0).collect();
        used.sort_by_key(|port| Reverse(port.queue_max()));
        let line = |port: &&PortStats| {
            let mut line = Line::new(names.name(port.node, port.peer));
            port.series.iter().for_each(|sample| line.push(sample.at, sample.queue.as_f64()));
            line
        };
        plots.queues = used.into_iter().take(LINES).map(line).collect();
        plots.pauses = PortStats::pause_history(ports.iter().copied());
    }
}
