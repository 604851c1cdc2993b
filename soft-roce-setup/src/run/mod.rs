//! `rocecc-lab run`: plans the runs, has the lab perform them, and reports.

mod measure;
mod progress;

pub use measure::perform;

use crate::cli::RunOptions;
use crate::failure::{bad_input, cannot_write};
use crate::setup::{self, Setup, Source};
use crate::work::{Event, Work};
use anyhow::{Context, Result, ensure};
use progress::Progress;
use rocecc::report::{Engine, Report, Run};
use rocecc::scenario::{Document, Invalid, Scenario, Variant};
use rocecc::units::Bytes;
use std::fs::{self, File};
use std::path::Path;
use std::time::Instant;

const MAX_RUNS: usize = 10_000;
/// A third of the guest's memory.
const MAX_JOB_BYTES: Bytes = Bytes::mib(1024);

/// One run, before it happens.
struct Plan {
    /// The file's name, without its folder.
    scenario: String,
    /// What tells this run from others of its algorithm, each as `KEY=VALUE`.
    settings: Vec<String>,
    setup: Setup,
    payload: u64,
}

pub fn compare(documents: &[Document], options: &RunOptions) -> Result<u8> {
    let plans = plan(documents, options)?;
    for path in [&options.json, &options.html].into_iter().flatten() {
        ensure_writable(path).map_err(|error| cannot_write(path, error))?;
    }
    let mut runs = Vec::new();
    let mut progress = Progress::new(&plans);
    let mut started = None;
    let work = Work::Run {
        setups: plans.iter().map(|plan| plan.setup.clone()).collect(),
    };
    let status = work.perform(
        options.machine.shape(),
        options.machine.pcap.as_deref(),
        &mut |event| match event {
            Event::Delivered(bytes) => {
                started.get_or_insert_with(Instant::now);
                progress.advance(bytes);
            }
            Event::Finished(run) => {
                let wall_s = started
                    .take()
                    .map_or(0.0, |start: Instant| start.elapsed().as_secs_f64());
                progress.finish_run(wall_s);
                runs.push(Run {
                    wall_s,
                    settings: plans[runs.len()].settings.clone(),
                    ..*run
                });
            }
        },
    );
    drop(progress);
    // What finished before a failure is still worth having.
    let wrong = if runs.is_empty() {
        0
    } else {
        report(&plans, runs, options)?
    };
    ensure!(wrong == 0, "{wrong} elements or bytes failed their check");
    status
}

fn plan(documents: &[Document], options: &RunOptions) -> Result<Vec<Plan>> {
    let mut plans = Vec::new();
    for document in documents {
        let name = Path::new(document.name())
            .file_name()
            .unwrap_or_default()
            .to_string_lossy();
        let variants =
            Variant::all(document.clone().with(&options.set), &options.sweep).map_err(bad_input)?;
        for Variant { settings, scenario } in variants {
            scenario.require_jobs().map_err(bad_input)?;
            ensure_fits(&scenario)?;
            let source = Source::of(&scenario)?;
            let dilation = options
                .dilation
                .map_or_else(|| setup::dilation_for(&scenario), Ok)?;
            let file = (documents.len() > 1).then(|| format!("scenario={name}"));
            let settings: Vec<_> = file
                .into_iter()
                .chain(settings.iter().map(ToString::to_string))
                .collect();
            let algorithms = if options.cc.is_empty() {
                &[scenario.control.cc][..]
            } else {
                &options.cc
            };
            if plans.len() + algorithms.len() * options.seed.len() > MAX_RUNS {
                return Err(bad_input(format!(
                    "too many runs; allowed: up to {MAX_RUNS}"
                )));
            }
            for &seed in &options.seed {
                let payload = progress::payload(&scenario, seed);
                plans.extend(algorithms.iter().map(|&cc| Plan {
                    scenario: name.to_string(),
                    settings: settings.clone(),
                    setup: Setup {
                        source: source.clone(),
                        cc,
                        seed,
                        dilation,
                        daemons: true,
                        every_signal: false,
                    },
                    payload,
                }));
            }
        }
    }
    Ok(plans)
}

/// Each member of a job holds what it sends, and its peers what they receive.
fn ensure_fits(scenario: &Scenario) -> Result<()> {
    let mut total = Bytes::ZERO;
    for job in &scenario.jobs {
        total += job.size * job.hosts.len() as u64;
        if total > MAX_JOB_BYTES {
            let message = format!(
                "the jobs' members would hold {total} in all; allowed in the lab: up to {MAX_JOB_BYTES}"
            );
            return Err(bad_input(scenario.explain(Invalid::new(
                format_args!("job.{}.size", job.name),
                message,
            ))));
        }
    }
    Ok(())
}

/// Prints a table per scenario, writes the files, and returns how much data was wrong.
fn report(plans: &[Plan], runs: Vec<Run>, options: &RunOptions) -> Result<u64> {
    let named: Vec<_> = plans
        .iter()
        .map(|plan| plan.scenario.as_str())
        .zip(&runs)
        .collect();
    let mut names = Vec::new();
    for group in named.chunk_by(|a, b| a.0 == b.0) {
        let mut runs: Vec<Run> = group.iter().map(|&(_, run)| run.clone()).collect();
        runs.iter_mut().for_each(|run| {
            run.settings
                .retain(|setting| !setting.starts_with("scenario="))
        });
        println!("{}", Report::new(Engine::Lab, group[0].0, runs).table());
        names.push(group[0].0);
    }
    let report = Report::new(Engine::Lab, &names.join(", "), runs);
    let write = |path: &Path, text: String| {
        fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
    };
    options
        .json
        .as_deref()
        .map(|path| write(path, report.to_json()))
        .transpose()?;
    options
        .html
        .as_deref()
        .map(|path| write(path, report.html()))
        .transpose()?;
    Ok(report.wrong())
}

/// Finds out before the runs, without harm to an earlier result.
fn ensure_writable(path: &Path) -> std::io::Result<()> {
    let existed = path.symlink_metadata().is_ok();
    File::options().append(true).create(true).open(path)?;
    if existed {
        Ok(())
    } else {
        fs::remove_file(path)
    }
}
