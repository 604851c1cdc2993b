//! The command line.

mod batch;
mod headroom;
mod interrupt;
mod seeds;
mod study;
mod watch;

pub use interrupt::Interrupted;

use anyhow::Context;
use batch::{Batch, Case, Cost};
use clap::{Args, Parser, Subcommand};
use rocecc_core::cc;
use rocecc_model::scenario::{Options, Sweep};
use rocecc_sim::Replay;
use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

/// Simulates RoCE congestion control packet by packet, with the daemon's own algorithms.
#[derive(Parser)]
#[command(name = "rocecc-sim", version)]
pub struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Runs a scenario, the same file that the lab runs
    Run(RunScenario),
    /// Runs the topology and flow files of the HPCC ns-3 simulator or one of its descendants
    Replay(ReplayFiles),
    /// Runs a folder of scenarios, or clusters drawn at random, and makes one report of them
    Study(study::Study),
}

#[derive(Args)]
struct RunScenario {
    #[command(flatten)]
    options: Options,
    /// One run for each value, such as control.chunk=4KiB,16KiB; several sweeps multiply
    #[arg(long, value_name = "KEY=a,b")]
    sweep: Vec<Sweep>,
    #[command(flatten)]
    batch: Batch,
}

#[derive(Args)]
struct ReplayFiles {
    /// `nodes switches links`, the switches' ids, then `a b rate delay error_rate` per link
    topology: PathBuf,
    /// A count, then `src dst priority port bytes start_seconds` per flow
    flows: PathBuf,
    /// A config file of `KEY value` lines [default: the parameters of that simulator's run script]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Algorithms to compare, one run each [default: the config's CC_MODE, else hpcc]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    cc: Vec<cc::Name>,
    /// Writes each flow's completion time in that simulator's format; with several runs, each
    /// run's name goes before the extension
    #[arg(long, value_name = "FILE")]
    fct: Option<PathBuf>,
    #[command(flatten)]
    batch: Batch,
}

impl Arguments {
    pub fn execute(self) -> anyhow::Result<()> {
        match self.command {
            Command::Run(command) => command.execute(),
            Command::Replay(command) => command.execute(),
            Command::Study(command) => command.execute(),
        }
    }
}

impl RunScenario {
    fn execute(self) -> anyhow::Result<()> {
        let variants = self.options.sweep(&self.sweep)?;
        let mut cases = Vec::new();
        for (index, variant) in variants.iter().enumerate() {
            let algorithms = self.options.algorithms(&variant.scenario);
            self.batch.add_scenario(&mut cases, index, &algorithms, &variant.scenario)?;
        }
        self.batch.prepare_outputs(&[&self.options.scenario])?;
        let results = self.batch.run(&self.options.scenario, &cases, |case, watch| {
            let variant = &variants[case.variant];
            watch.name_jobs(variant.scenario.jobs.iter().map(|job| job.name.clone()).collect());
            let run = rocecc_sim::simulate(&variant.scenario, case.cc, case.seed, watch)?;
            Ok(run.with_settings(&variant.settings).with_ideal_times(&variant.scenario))
        })?;
        self.batch.conclude(results)
    }
}

impl ReplayFiles {
    fn execute(mut self) -> anyhow::Result<()> {
        let replay = Replay::load(&self.topology, &self.flows, self.config.as_deref())?;
        if !replay.ignored_keys().is_empty() {
            eprintln!(
                "rocecc-sim: these config keys are ignored: {}",
                replay.ignored_keys().join(", ")
            );
        }
        if self.cc.is_empty() {
            self.cc.push(replay.default_algorithm()?);
        }
        let mut cases = Vec::new();
        let cost = Cost { payload: replay.total_bytes(), memory: replay.memory_needed() };
        batch::check_memory(&self.flows.display().to_string(), cost.memory)?;
        self.batch.add_cases(&mut cases, 0, &self.cc, cost)?;
        self.batch.provenance().setups.push(replay.setup(&self.topology.display().to_string()));
        self.batch.provenance().warnings.extend_from_slice(replay.warnings());
        let inputs: Vec<&Path> = [&self.topology, &self.flows]
            .into_iter()
            .chain(&self.config)
            .map(PathBuf::as_path)
            .collect();
        let fct_file = |case: &Case| {
            let path = self.fct.as_ref()?;
            Some(if cases.len() > 1 { named_after(path, case, &cases) } else { path.clone() })
        };
        let fct_files: BTreeSet<_> = cases.iter().filter_map(fct_file).collect();
        let outputs: Vec<_> =
            fct_files.iter().map(|path| ("--fct", Some(path.as_path()))).collect();
        self.batch.prepare_outputs_with(&inputs, &outputs)?;
        let results = self.batch.run(&self.flows, &cases, |case, watch| {
            let outcome = replay.run(case.cc, case.seed, watch)?;
            if let Some(path) = fct_file(case) {
                let write = || {
                    let mut out = BufWriter::new(File::create(&path)?);
                    replay.write_fct(&outcome, &mut out)?;
                    out.flush()
                };
                write().with_context(|| format!("cannot write {}", path.display()))?;
            }
            Ok(outcome.run)
        })?;
        self.batch.conclude(results)
    }
}

/// `fct.txt` becomes `fct_hpcc.txt`.
fn named_after(path: &Path, case: &Case, cases: &[Case]) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!("_{}", case.name(cases)));
    if let Some(extension) = path.extension() {
        name.push(".");
        name.push(extension);
    }
    path.with_file_name(name)
}
