//! `rocecc-sim study`: a folder of scenarios under every algorithm, in one report. Where all hosts
//! have firmware, the report is a verdict: rocecc beside what a site can do without it.

mod alternatives;
mod random;

use super::batch::Batch;
use super::seeds::Seeds;
use rocecc_core::cc;
use rocecc_model::report::{Run, Verdict};
use rocecc_model::scenario::{Error, Firmware, Override, Scenario};
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct Study {
    /// A scenario, or the folder whose .toml files are run in order of their names. scenarios/cluster sets
    /// rocecc beside the firmware alone, its best tuning and hardware that sprays packets
    #[arg(default_value = "scenarios/study")]
    folder: PathBuf,
    /// In place of a folder, draws the training clusters with these numbers, such as 1-70
    #[arg(long, value_name = "NUMBERS", conflicts_with = "folder")]
    random: Option<Seeds>,
    /// How many iterations those clusters train for, up to 1000. Slow firmware needs a hundred to show its effect
    #[arg(long, value_name = "N", requires = "random", default_value_t = random::ITERATIONS)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1000))]
    iterations: u16,
    /// Algorithms to compare [default: all; on hosts with firmware, swift]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    cc: Vec<cc::Name>,
    /// Overrides a key of every scenario, such as control.endpoint=userspace
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<Override>,
    #[command(flatten)]
    batch: Batch,
}

impl Study {
    pub fn execute(self) -> anyhow::Result<()> {
        let files = if self.random.is_some() { Vec::new() } else { scenario_files(&self.folder)? };
        let mut scenarios = Vec::new();
        for path in &files {
            let name = path.file_stem().unwrap_or_default().display().to_string();
            scenarios.push((name, Scenario::load(path, &self.set)?));
        }
        for &number in self.random.iter().flat_map(|numbers| &numbers.0) {
            let (name, text) = random::draw(number, self.iterations.into());
            let scenario = Scenario::from_text(&format!("cluster {number}"), &text, &self.set)?;
            scenarios.push((name, scenario));
        }
        let is_cluster = self.random.is_some()
            || scenarios.iter().all(|(_, it)| it.host.firmware != Firmware::None);
        let algorithms = self.algorithms(is_cluster);
        let (mut variants, mut cases) = (Vec::new(), Vec::new());
        for (name, stock) in &scenarios {
            self.batch.add_scenario(&mut cases, variants.len(), &algorithms, stock)?;
            variants.push((name, None, stock.clone()));
            for (alternative, it) in
                is_cluster.then(|| alternatives::of(stock)).into_iter().flatten()
            {
                self.batch.add_variant(&mut cases, variants.len(), &[cc::Name::None], &it)?;
                variants.push((name, Some(alternative), it));
            }
        }
        self.batch.prepare_outputs(&files.iter().map(PathBuf::as_path).collect::<Vec<_>>())?;
        let input = if self.random.is_some() { Path::new("random clusters") } else { &self.folder };
        let mut results = self.batch.run(input, &cases, |case, watch| {
            let (name, alternative, scenario) = &variants[case.variant];
            watch.name_jobs(
                scenario.jobs.iter().map(|job| format!("{name}: {}", job.name)).collect(),
            );
            let mut run = rocecc_sim::simulate(scenario, case.cc, case.seed, watch)?;
            if self.random.is_some() {
                run = random::with_figures(run, scenario);
            }
            Ok(if is_cluster {
                Verdict::label(run.with_ideal_times(scenario), name, *alternative)
            } else {
                as_part(name, run)
            })
        })?;
        results.as_verdict = is_cluster;
        if !is_cluster {
            results.report.runs = merged(results.report.runs);
        }
        self.batch.conclude(results)
    }

    /// A cluster's always begin with `none`, which leaves the firmware alone.
    fn algorithms(&self, is_cluster: bool) -> Vec<cc::Name> {
        let default = [cc::Name::default()];
        let chosen = match &self.cc[..] {
            [] if is_cluster => &default,
            [] => cc::Name::ALL,
            given => given,
        };
        let mut algorithms = chosen.to_vec();
        if is_cluster {
            algorithms.retain(|&name| name != cc::Name::None);
            algorithms.insert(0, cc::Name::None);
        }
        algorithms
    }
}

fn scenario_files(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    if folder.is_file() {
        return Ok(vec![folder.into()]);
    }
    let list = || {
        std::fs::read_dir(folder)?
            .map(|entry| Ok(entry?.path()))
            .collect::<std::io::Result<Vec<_>>>()
    };
    let mut files = list().map_err(|error| Error::new(folder.display(), error))?;
    files.retain(|path| {
        path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml"))
    });
    files.sort();
    if files.is_empty() {
        return Err(Error::new(folder.display(), "the folder holds no .toml file"));
    }
    Ok(files)
}

/// Names a run's jobs after its scenario, and gives the first of them the fabric's figures.
fn as_part(scenario: &str, mut run: Run) -> Run {
    let several = run.jobs.len() > 1;
    for job in &mut run.jobs {
        job.name = if several { format!("{scenario}: {}", job.name) } else { scenario.to_owned() };
    }
    let figures = [("pfc_pauses", run.pfc_pauses), ("queue_p99_bytes", run.queue_p99_bytes.take())];
    if let Some(first) = run.jobs.first_mut() {
        first
            .counters
            .extend(figures.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))));
    }
    run.warnings.iter_mut().for_each(|warning| *warning = format!("{scenario}: {warning}"));
    run.extra.retain(|key, _| key == "mode");
    Run { utilisation: None, ..run }
}

/// One run for each algorithm and seed, with the jobs of every scenario and the first one's traces.
fn merged(parts: Vec<Run>) -> Vec<Run> {
    let mut runs: Vec<Run> = Vec::new();
    for part in parts {
        let Some(run) = runs.iter_mut().find(|run| (run.cc, run.seed) == (part.cc, part.seed))
        else {
            runs.push(part);
            continue;
        };
        let add =
            |sum: &mut Option<u64>, more: Option<u64>| *sum = sum.zip(more).map(|(a, b)| a + b);
        add(&mut run.pfc_pauses, part.pfc_pauses);
        add(&mut run.drops, part.drops);
        add(&mut run.retransmits, part.retransmits);
        run.wall_s += part.wall_s;
        if part.is_sampled() {
            run.extra = part.extra;
        }
        run.jobs.extend(part.jobs);
        run.warnings.extend(part.warnings);
        run.flows = run.flows.take().or(part.flows);
    }
    runs
}
