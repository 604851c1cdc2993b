//! Runs many cases on all cores, and writes their results.

use super::headroom::{Headroom, THREAD_RESERVE};
use super::interrupt::{self, Interrupted};
use super::seeds::Seeds;
use super::watch::Watch;
use anyhow::Context;
use indicatif::{ProgressBar, ProgressStyle};
use rayon::prelude::*;
use rocecc_core::cc;
use rocecc_core::units::Bytes;
use rocecc_model::report::{Engine, Provenance, Report, Run, Verdict, check_outputs};
use rocecc_model::scenario::{Error, Scenario};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};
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
    /// How many runs go at a time [default: one per core], if memory allows
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Gathered as the cases are added.
    #[arg(skip = Mutex::new(Provenance::of_this_command()))]
    provenance: Mutex<Provenance>,
}

/// One run to do.
pub struct Case {
    /// Which point of a sweep, or scenario of a study.
    pub variant: usize,
    pub cc: cc::Name,
    pub seed: u64,
    cost: Cost,
}

/// Estimates for one run.
#[derive(Clone, Copy)]
pub struct Cost {
    pub payload: Bytes,
    pub memory: Bytes,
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
    /// Whether table and page set firmware alone beside firmware with rocecc.
    pub as_verdict: bool,
    failures: Vec<String>,
    /// By what, and how many runs had finished.
    interruption: Option<(Interrupted, String)>,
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
        self.add_variant(cases, variant, algorithms, scenario)?;
        self.provenance().add_scenario(scenario);
        self.provenance().add_algorithms(scenario, algorithms);
        Ok(())
    }

    /// The same for one that was derived from another, and so is no input of its own.
    pub fn add_variant(
        &self,
        cases: &mut Vec<Case>,
        variant: usize,
        algorithms: &[cc::Name],
        scenario: &Scenario,
    ) -> Result<(), Error> {
        let memory = rocecc_sim::memory_needed(scenario);
        check_memory(scenario.document().name(), memory)?;
        rocecc_sim::check(scenario)?;
        let payload = rocecc_sim::work(scenario);
        self.add_cases(cases, variant, algorithms, Cost { payload, memory })
    }

    pub fn provenance(&self) -> MutexGuard<'_, Provenance> {
        self.provenance.lock().expect("only the main thread holds it")
    }

    /// Adds a case for each algorithm and seed.
    pub fn add_cases(
        &self,
        cases: &mut Vec<Case>,
        variant: usize,
        algorithms: &[cc::Name],
        cost: Cost,
    ) -> Result<(), Error> {
        if cases.len() + algorithms.len() * self.seed.0.len() > MAX_RUNS {
            return Err(Error::new(
                "--seed, --cc and --sweep",
                format!("at most {MAX_RUNS} runs are allowed"),
            ));
        }
        for &cc in algorithms {
            cases.extend(self.seed.0.iter().map(|&seed| Case { variant, cc, seed, cost }));
        }
        Ok(())
    }

    /// Runs every case of the file `input`. Neither one that fails nor Ctrl-C loses the others' results.
    pub fn run(
        &self,
        input: &Path,
        cases: &[Case],
        simulate: impl Fn(&Case, &mut Watch<'_>) -> anyhow::Result<Run> + Sync,
    ) -> anyhow::Result<Results> {
        self.provenance()
            .warnings
            .iter()
            .for_each(|warning| eprintln!("rocecc-sim: warning: {warning}"));
        let threads = self.threads_for(cases);
        interrupt::listen()?;
        let progress = progress_bar(cases.iter().map(|case| case.cost.payload).sum());
        let run_one = |case: &Case| {
            let trace = self.trace.as_ref().map(|folder| folder.join(case.name(cases)));
            let mut watch = Watch::new(&progress, self.html.is_some(), trace)?;
            let began = Instant::now();
            let run = simulate(case, &mut watch).with_context(|| case.name(cases));
            let wall_s = began.elapsed().as_secs_f64();
            watch.finish_traces()?;
            Ok(watch.add_plots(Run { wall_s, ..run? }))
        };
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build()?;
        let results: Vec<anyhow::Result<Run>> = pool.install(|| {
            let each = cases.par_iter().with_max_len(1);
            each.filter_map(|case| interrupt::unless_interrupted(|| run_one(case))).collect()
        });
        progress.finish_and_clear();

        let ended = results.len();
        let (mut runs, mut failures) = (Vec::new(), Vec::new());
        for result in results {
            match result {
                Ok(run) => runs.push(run),
                Err(error) => failures.push(format!("{error:#}")),
            }
        }
        let kept = format!("only {} of {} runs had finished", runs.len(), cases.len());
        let interruption =
            interrupt::received().filter(|_| ended < cases.len()).map(|by| (by, kept));
        let report = Report::new(Engine::Sim, &input.display().to_string(), runs);
        Ok(Results { report, as_verdict: false, failures, interruption })
    }

    fn threads_for(&self, cases: &[Case]) -> usize {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let wanted = self.threads.map_or(cores, usize::from).min(cases.len());
        let headroom = Headroom::now();
        let fitting = headroom.runs_at_once(cases.iter().map(|case| case.cost.memory));
        if fitting < wanted {
            let Headroom { bytes, limit } = headroom;
            eprintln!(
                "rocecc-sim: runs go {fitting} at a time, not {wanted}, as only {bytes:.1} of memory is {limit}"
            );
        }
        wanted.min(fitting)
    }

    /// Writes what there is, and then fails if any run did.
    pub fn conclude(
        &self,
        Results { report, as_verdict, failures, interruption }: Results,
    ) -> anyhow::Result<()> {
        let missing = interruption.iter().map(|(by, kept)| format!("{by}: {kept}"));
        self.provenance().warnings.extend(missing.chain(failures.iter().cloned()));
        if !report.runs.is_empty() {
            self.publish(&report, as_verdict)?;
        }
        if let Some((by, kept)) = interruption {
            failures.iter().for_each(|failure| eprintln!("rocecc-sim: {failure}"));
            return Err(anyhow::Error::new(by).context(kept));
        }
        anyhow::ensure!(failures.is_empty(), "{}", failures.join("\n"));
        anyhow::ensure!(report.wrong() == 0, "{} values were wrong", report.wrong());
        Ok(())
    }

    /// Refuses outputs that cannot be written or that are among `inputs`, and makes the folder.
    pub fn prepare_outputs(&self, inputs: &[&Path]) -> Result<(), Error> {
        self.prepare_outputs_with(inputs, &[])
    }

    /// The same, for a command with `more` outputs, each after its flag.
    pub fn prepare_outputs_with(
        &self,
        inputs: &[&Path],
        more: &[(&str, Option<&Path>)],
    ) -> Result<(), Error> {
        inputs.iter().for_each(|path| self.provenance().add_file(path));
        self.trace.as_ref().map_or(Ok(()), |folder| {
            std::fs::create_dir_all(folder)
                .map_err(|error| Error::new("--trace", format!("{}: {error}", folder.display())))
        })?;
        let own = [("--json", self.json.as_deref()), ("--html", self.html.as_deref())];
        check_outputs(&[&own, more].concat(), &self.provenance().inputs())
    }

    fn publish(&self, report: &Report, as_verdict: bool) -> anyhow::Result<()> {
        let verdict = as_verdict.then(|| Verdict::new(report));
        let write = |path: &PathBuf, text: String| {
            std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
        };
        if let Some(path) = &self.json {
            write(path, report.to_json_with(&self.provenance()))?;
        }
        if let Some(path) = &self.html {
            let provenance = self.provenance();
            let page = verdict.as_ref().map(|verdict| verdict.html(&provenance));
            write(path, page.unwrap_or_else(|| report.html_with(&provenance)))?;
        }
        let table = verdict.map_or_else(|| report.table(), |verdict| verdict.table());
        Ok(std::io::stdout().write_all(table.as_bytes())?)
    }
}

/// Refuses at once a run of `input` that would otherwise be killed when it is under way.
pub fn check_memory(input: &str, needed: Bytes) -> Result<(), Error> {
    let (needed, Headroom { bytes, limit }) = (needed + THREAD_RESERVE, Headroom::now());
    if needed <= bytes {
        return Ok(());
    }
    let message = format!(
        "a run needs about {needed:.1} of memory, and only {bytes:.1} is {limit}. Use fewer hosts, QPs \
         or flows, or allow more memory"
    );
    Err(Error::new(input, message))
}

fn progress_bar(bytes: Bytes) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes} simulated, {eta} left");
    ProgressBar::new(bytes.get()).with_style(style.expect("the template is valid"))
}
