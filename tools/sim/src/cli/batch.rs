//! Runs many cases on all cores, and writes their results.

use super::seeds::Seeds;
use super::watch::Watch;
use anyhow::Context;
use indicatif::{ProgressBar, ProgressStyle};
use rayon::prelude::*;
use rocecc::cc;
use rocecc::report::{Engine, Report, Run};
use rocecc::scenario::{Error, Scenario};
use rocecc::units::Bytes;
use rocecc::workload::Workload;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Instant;

const MAX_RUNS: usize = 100_000;

/// The flags that the commands share.
#[derive(clap::Args)]
pub struct Batch {
    /// One run for each seed: 7, 1,2,5 or 1-10
    #[arg(long, visible_alias = "seeds", value_name = "N", default_value = "1")]
    seed: Seeds,
    /// Writes the results as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Writes one self-contained page with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Writes each run's flows and queues over time into this folder, as CSV
    #[arg(long, value_name = "DIR")]
    trace: Option<PathBuf>,
    /// How many runs go at a time [default: one per core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
}

/// One run to do.
pub struct Case {
    /// Which point of a sweep, or scenario of a study.
    pub variant: usize,
    pub cc: cc::Name,
    pub seed: u64,
    bytes: Bytes,
}

impl Case {
    /// What tells it apart from the other `cases`, fit for a file's name.
    pub fn name(&self, cases: &[Self]) -> String {
        let mut name = self.cc.to_string();
        if cases.iter().any(|other| other.variant != self.variant) {
            name += &format!("_case{}", self.variant + 1);
        }
        if cases.iter().any(|other| other.seed != self.seed) {
            name += &format!("_seed{}", self.seed);
        }
        name
    }
}

pub struct Results {
    pub report: Report,
    failures: Vec<String>,
}

impl Batch {
    /// Checks a scenario, and adds its cases.
    pub fn add_scenario(
        &self,
        cases: &mut Vec<Case>,
        variant: usize,
        algorithms: &[cc::Name],
        scenario: &Scenario,
    ) -> Result<(), Error> {
        rocecc_sim::check(scenario)?;
        let bytes = Workload::all(scenario, 1).iter().map(Workload::total_bytes).sum();
        self.add_cases(cases, variant, algorithms, bytes)
    }

    /// Adds a case for each algorithm and seed. Each moves about `bytes`.
    pub fn add_cases(
        &self,
        cases: &mut Vec<Case>,
        variant: usize,
        algorithms: &[cc::Name],
        bytes: Bytes,
    ) -> Result<(), Error> {
        if cases.len() + algorithms.len() * self.seed.0.len() > MAX_RUNS {
            return Err(Error::new(
                "--seed, --cc and --sweep",
                format!("at most {MAX_RUNS} runs are allowed"),
            ));
        }
        for &cc in algorithms {
            cases.extend(self.seed.0.iter().map(|&seed| Case { variant, cc, seed, bytes }));
        }
        Ok(())
    }

    /// Runs every case of the file `input`. One that fails does not lose the others' results.
    pub fn run(
        &self,
        input: &Path,
        cases: &[Case],
        simulate: impl Fn(&Case, &mut Watch<'_>) -> anyhow::Result<Run> + Sync,
    ) -> anyhow::Result<Results> {
        let progress = progress_bar(cases.iter().map(|case| case.bytes).sum());
        let run_one = |case: &Case| {
            let trace = self.trace.as_ref().map(|folder| folder.join(case.name(cases)));
            let mut watch = Watch::new(&progress, self.html.is_some(), trace)?;
            let began = Instant::now();
            let run = simulate(case, &mut watch).with_context(|| case.name(cases))?;
            let wall_s = began.elapsed().as_secs_f64();
            Ok(Run { wall_s, traces: watch.finish()?, ..run })
        };
        let threads = self.threads.map_or(0, usize::from);
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build()?;
        let results: Vec<anyhow::Result<Run>> =
            pool.install(|| cases.par_iter().with_max_len(1).map(run_one).collect());
        progress.finish_and_clear();

        let (mut runs, mut failures) = (Vec::new(), Vec::new());
        for result in results {
            match result {
                Ok(run) => runs.push(run),
                Err(error) => failures.push(format!("{error:#}")),
            }
        }
        let report = Report::new(Engine::Sim, &input.display().to_string(), runs);
        Ok(Results { report, failures })
    }

    /// Writes what there is, and then fails if any run did.
    pub fn conclude(&self, Results { report, failures }: Results) -> anyhow::Result<()> {
        if !report.runs.is_empty() {
            self.publish(&report)?;
        }
        anyhow::ensure!(failures.is_empty(), "{}", failures.join("\n"));
        anyhow::ensure!(report.wrong() == 0, "{} values were wrong", report.wrong());
        Ok(())
    }

    /// Refuses outputs that cannot be written or that are among `inputs`, and makes the folder.
    pub fn prepare_outputs(&self, inputs: &[&Path]) -> Result<(), Error> {
        check_output("--json", self.json.as_deref(), inputs)?;
        check_output("--html", self.html.as_deref(), inputs)?;
        self.trace.as_ref().map_or(Ok(()), |folder| {
            std::fs::create_dir_all(folder)
                .map_err(|error| Error::new("--trace", format!("{}: {error}", folder.display())))
        })
    }

    fn publish(&self, report: &Report) -> anyhow::Result<()> {
        let write = |path: &PathBuf, text: String| {
            std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
        };
        if let Some(path) = &self.json {
            write(path, report.to_json())?;
        }
        if let Some(path) = &self.html {
            write(path, report.html())?;
        }
        Ok(std::io::stdout().write_all(report.table().as_bytes())?)
    }
}

/// Refuses, before hours are spent, an output that cannot be written or would destroy an input.
pub fn check_output(flag: &str, path: Option<&Path>, inputs: &[&Path]) -> Result<(), Error> {
    let Some(path) = path else { return Ok(()) };
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    let is_input =
        |real| inputs.iter().any(|input| input.canonicalize().is_ok_and(|it| it == real));
    let problem = if path.is_dir() {
        "is a folder"
    } else if folder.is_some_and(|folder| !folder.is_dir()) {
        "is in a folder that does not exist"
    } else if path.canonicalize().is_ok_and(is_input) {
        "is an input of this run"
    } else {
        return Ok(());
    };
    Err(Error::new(flag, format!("{} {problem}", path.display())))
}

fn progress_bar(bytes: Bytes) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes} simulated, {eta} left");
    ProgressBar::new(bytes.get()).with_style(style.expect("the template is valid"))
}
