//! `rocecc-lab run`: plans the runs, has the lab perform them, and reports.

mod measure;
mod programs;
mod progress;

pub use measure::perform;

use crate::cli::RunOptions;
use crate::failure::bad_input;
use crate::lab::protocol;
use crate::setup::{self, Setup, Source};
use crate::work::{Event, Work};
use crate::{interrupt, switch};
use anyhow::{Context, Result, ensure};
use progress::Progress;
use rocecc_core::cc;
use rocecc_core::units::Bytes;
use rocecc_model::report::{Engine, Provenance, Report, Run, check_outputs};
use rocecc_model::scenario::{Document, Invalid, Kind, Scenario, Variant};
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

const MAX_RUNS: usize = 10_000;
/// Each may take 3 GiB.
const DEFAULT_GUESTS: usize = 4;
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
    let mut provenance = Provenance::of_this_command();
    carry_out(plan(documents, options, &mut provenance)?, provenance, options)
}

/// An unmodified program's flows that collide: without rocecc, with more QPs, and with rocecc. Flags
/// that choose algorithms or sweeps replace those three runs.
pub fn demo(mut options: RunOptions) -> Result<u8> {
    programs::ensure_library()?;
    let documents = [Document::new("demo.toml", setup::DEMO)];
    if !options.cc.is_empty() || !options.sweep.is_empty() {
        return compare(&documents, &options);
    }
    let (mut plans, mut provenance) = (Vec::new(), Provenance::of_this_command());
    for (cc, qps) in [(cc::Name::None, "1,8"), (cc::Name::default(), "1")] {
        options.cc = vec![cc];
        options.sweep = vec![format!("job.train.qps={qps}").parse().map_err(bad_input)?];
        plans.extend(plan(&documents, &options, &mut provenance)?);
    }
    carry_out(plans, provenance, &options)
}

fn carry_out(plans: Vec<Plan>, mut provenance: Provenance, options: &RunOptions) -> Result<u8> {
    let capture = options.machine.pcap.as_deref();
    let (json, html) = (options.json.as_deref(), options.html.as_deref());
    let outputs = [("--json", json), ("--html", html), ("--pcap", capture)];
    check_outputs(&outputs, &provenance.inputs()).map_err(bad_input)?;
    provenance.warnings.iter().for_each(|warning| eprintln!("rocecc-lab: warning: {warning}"));

    let (finished, status) = perform_all(&plans, options);
    let kept = format!("only {} of {} runs had finished", finished.len(), plans.len());
    provenance.warnings.extend((finished.len() < plans.len()).then(|| kept.clone()));
    // What finished before a failure or Ctrl-C is still worth having.
    if !finished.is_empty() {
        let wrong = report(&plans, finished, &provenance, options)?;
        ensure!(wrong == 0, "{wrong} elements or bytes failed their check");
    }
    match interrupt::exit_status().filter(|_| !matches!(status, Ok(0))) {
        Some(interrupted) => {
            capture.map(switch::trim_capture).transpose()?;
            eprintln!("rocecc-lab: interrupted: {kept}");
            Ok(interrupted)
        }
        None => status,
    }
}

/// Deals the runs out to the guests in turn. Returns those that finished, by position, and the worst outcome.
fn perform_all(plans: &[Plan], options: &RunOptions) -> (BTreeMap<usize, Run>, Result<u8>) {
    let guests = guests(options).min(plans.len());
    let (sender, events) = std::sync::mpsc::channel();
    std::thread::scope(|scope| {
        let start = |first: usize| {
            let sender = sender.clone();
            let setups =
                plans[first..].iter().step_by(guests).map(|plan| plan.setup.clone()).collect();
            scope.spawn(move || {
                let mut position = first;
                Work::Run { setups }.perform(
                    options.machine.shape(),
                    options.machine.pcap.as_deref(),
                    &mut |event| {
                        let step = if matches!(event, Event::Finished(_)) { guests } else { 0 };
                        let _ = sender.send((position, event));
                        position += step;
                    },
                )
            })
        };
        let threads: Vec<_> = (0..guests).map(start).collect();
        drop(sender);
        let (mut finished, mut progress) = (BTreeMap::new(), Progress::new(plans));
        let mut events = events.into_iter().peekable();
        // Until a guest has started there is nothing to keep, and Ctrl-C ends us at once.
        if let Some(Err(error)) = events.peek().map(|_| interrupt::listen()) {
            eprintln!("rocecc-lab: warning: Ctrl-C will lose the finished runs: {error}");
        }
        for (position, event) in events {
            match event {
                Event::Delivered(bytes) => progress.advance(position, bytes),
                Event::Finished(run) => {
                    let (wall_s, settings) =
                        (progress.finish(position), plans[position].settings.clone());
                    finished.insert(position, Run { wall_s, settings, ..*run });
                }
            }
        }
        let mut outcomes = threads.into_iter().map(|thread| thread.join().unwrap_or(Ok(1)));
        (finished, outcomes.try_fold(0, |worst, outcome| Ok(worst.max(outcome?))))
    })
}

fn guests(options: &RunOptions) -> usize {
    // A capture is one file, a lab that is up is one lab, and guests on the real clock would disturb each other.
    if options.machine.pcap.is_some() || options.machine.realtime || protocol::is_up() {
        return 1;
    }
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    options.guests.map_or(cores.min(DEFAULT_GUESTS), usize::from)
}

fn plan(
    documents: &[Document],
    options: &RunOptions,
    provenance: &mut Provenance,
) -> Result<Vec<Plan>> {
    let mut plans = Vec::new();
    for document in documents {
        let name = Path::new(document.name()).file_name().unwrap_or_default().to_string_lossy();
        let variants =
            Variant::all(document.clone().with(&options.set), &options.sweep).map_err(bad_input)?;
        for Variant { settings, scenario } in variants {
            scenario.require_jobs().map_err(bad_input)?;
            ensure_fits(&scenario)?;
            provenance.add_scenario(&scenario);
            let source = Source::of(&scenario)?;
            let dilation = options.dilation.map_or_else(|| setup::dilation_for(&scenario), Ok)?;
            let file = (documents.len() > 1).then(|| format!("scenario={name}"));
            let settings: Vec<_> =
                file.into_iter().chain(settings.iter().map(ToString::to_string)).collect();
            let algorithms =
                if options.cc.is_empty() { &[scenario.control.cc][..] } else { &options.cc };
            provenance.add_algorithms(&scenario, algorithms);
            algorithms.iter().try_for_each(|&cc| programs::ensure_playable(&scenario, cc))?;
            if plans.len() + algorithms.len() * options.seed.len() > MAX_RUNS {
                return Err(bad_input(format!("too many runs; allowed: up to {MAX_RUNS}")));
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
        let (key, bytes) = match &job.graph {
            Some(graph) if matches!(job.kind, Kind::Step) => ("kind", graph.fabric_bytes()),
            _ => ("size", job.size * job.hosts.len() as u64),
        };
        total += bytes;
        if total > MAX_JOB_BYTES {
            let message = format!(
                "the jobs' members would hold {total} in all; allowed in the lab: up to {MAX_JOB_BYTES}"
            );
            return Err(bad_input(
                scenario.explain(Invalid::new(format_args!("job.{}.{key}", job.name), message)),
            ));
        }
    }
    Ok(())
}

/// Prints a table per scenario, writes the files, and returns how much data was wrong.
fn report(
    plans: &[Plan],
    finished: BTreeMap<usize, Run>,
    provenance: &Provenance,
    options: &RunOptions,
) -> Result<u64> {
    let named: Vec<_> =
        finished.iter().map(|(&position, run)| (plans[position].scenario.as_str(), run)).collect();
    let mut names = Vec::new();
    for group in named.chunk_by(|a, b| a.0 == b.0) {
        let mut runs: Vec<Run> = group.iter().map(|&(_, run)| run.clone()).collect();
        runs.iter_mut()
            .for_each(|run| run.settings.retain(|setting| !setting.starts_with("scenario=")));
        println!("{}", Report::new(Engine::Lab, group[0].0, runs).table());
        names.push(group[0].0);
    }
    let report = Report::new(Engine::Lab, &names.join(", "), finished.into_values().collect());
    let write = |path: &Path, text: String| {
        fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
    };
    options.json.as_deref().map(|path| write(path, report.to_json_with(provenance))).transpose()?;
    options.html.as_deref().map(|path| write(path, report.html_with(provenance))).transpose()?;
    Ok(report.wrong())
}
