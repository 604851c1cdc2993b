//! The fast mode, which runs only samples of the traffic as packets.
//!
//! 1. The jobs run at the level of whole transfers, which share links at steady rates ([`flow`]).
//! 2. Stretches of that run are chosen, in which each kind of transfer meets each degree of
//!    contention ([`sample`]). They run again as packets, under the real congestion control.
//! 3. The jobs run as in 1, but each transfer is slowed by as much as the packets of its kind were
//!    slower than the steady rates ([`corrections`]).

mod corrections;
mod flow;
mod kind;
mod links;
mod sample;

use crate::scenario::{Setting, run_packets};
use crate::trace::Observer;
use corrections::Corrections;
use links::Links;
use rocecc_core::units::{Bytes, Time};
use rocecc_model::fabric::Fault;
use rocecc_model::report::Run;
use rocecc_model::scenario::{Interleave, Invalid, Job, Kind, Mode, Scenario};
use rocecc_model::workload::Workload;
use sample::Sample;

/// The mode in which `scenario` runs, which is never `auto`.
pub fn mode_of(scenario: &Scenario) -> Mode {
    let is_step = |job: &Job| matches!(job.kind, Kind::Step);
    match scenario.control.mode {
        Mode::Auto
            if scenario.jobs.iter().any(is_step)
                && obstacle(scenario).is_none()
                && fabric_bytes(scenario) > sample::BUDGET =>
        {
            Mode::Fast
        }
        Mode::Fast => Mode::Fast,
        _ => Mode::Exact,
    }
}

/// Of the jobs that are graphs.
pub fn fabric_bytes(scenario: &Scenario) -> Bytes {
    let of_job = |job: &Job| Some(job.graph.as_ref()?.fabric_bytes() * job.iterations as u64);
    scenario.jobs.iter().filter_map(of_job).sum()
}

/// About how much progress a run reports.
pub fn work(scenario: &Scenario) -> Bytes {
    let nodes = |job: &Job| Some(job.graph.as_ref()?.nodes() * job.iterations as u64);
    let one_run = flow::NODE_AS_PAYLOAD * scenario.jobs.iter().filter_map(nodes).sum::<u64>();
    one_run * 2 + fabric_bytes(scenario).min(sample::BUDGET)
}

/// What keeps `scenario` from running in the fast mode.
pub fn obstacle(scenario: &Scenario) -> Option<Invalid> {
    let is_lasting = |fault: &Fault| fault.during == (Time::ZERO..Time::NEVER);
    let (key, what) = if let Some(job) = scenario.jobs.iter().find(|job| job.graph.is_none()) {
        (
            format!("job.{}.kind", job.name),
            "flows, parameter servers, solvers or hierarchical allreduces",
        )
    } else if let Some(fault) = scenario.faults.iter().position(|fault| !is_lasting(fault)) {
        (format!("fault.{fault}.link"), "faults that begin or end during the run")
    } else if scenario.control.interleave != Interleave::Off {
        ("control.interleave".into(), "interleaving")
    } else if !scenario.policy.is_empty() {
        ("policy".into(), "rules")
    } else {
        return None;
    };
    Some(Invalid::new(key, format!("the fast mode does not model {what}")))
}

pub fn simulate(setting: Setting<'_>, observer: &mut dyn Observer) -> anyhow::Result<Run> {
    if let Some(obstacle) = obstacle(setting.scenario) {
        return Err(setting.scenario.explain(obstacle).into());
    }
    let workloads = Workload::all(setting.scenario, setting.seed);
    let mut links = Links::new(setting)?;
    let draft = flow::run(&workloads, &mut links, None, observer)?.log;
    let sample = Sample::choose(&workloads, &draft, &links);
    drop(draft);
    let predicted = flow::run(&sample.workloads, &mut links, None, observer)?.log;
    let (run, measured) = run_packets(setting, &sample.workloads, observer)?;
    // These are averages over time, most of which a sample leaves idle.
    let mut run = Run { utilisation: None, queue_p99_bytes: None, ..run };
    let mut corrections = Corrections::new(&predicted, &measured);
    let records = flow::run(&workloads, &mut links, Some(&mut corrections), observer)?.records;
    run.extra.insert("sampled_bytes".into(), sample.bytes.get().into());
    run.extra.insert("fabric_bytes".into(), fabric_bytes(setting.scenario).get().into());
    Ok(run.with_jobs(&workloads, &records))
}
