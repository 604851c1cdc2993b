//! `--scenario`: a scenario's jobs on real verbs, with rank N as host N and a thread for each job.

pub mod convergence;
mod mailbox;
mod member;
mod placement;
mod relay;
mod slots;
mod start;
mod vectors;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rocecc::communicator::{Error, Group, Options};
use rocecc_client::clock::DILATION_VARIABLE;
use rocecc_client::verbs::{Device, Mtu, Retry};
use rocecc_core::cc;
use rocecc_core::units::{Bytes, Span, Time};
use rocecc_model::report::{Engine, Provenance, Report, Run, check_outputs};
use rocecc_model::scenario::{Invalid, Override, Scenario};
use rocecc_model::workload::{RankRecord, Workload};
use serde::{Deserialize, Serialize};

use crate::host::Host;
use member::Member;
use placement::Placement;
use relay::Relays;

/// What a member may hold so that its data is checked after the run rather than during it.
const CHECK_LATER: Bytes = Bytes::mib(256);
/// A rank that waits for other jobs to end cannot know how long they take. A rank that dies, or a
/// link that stalls, ends the wait at once.
const UNTIL_JOBS_END: Duration = Duration::from_secs(30 * 86_400);

#[derive(Clone, Debug, clap::Args)]
#[group(id = "scenario-flags")]
#[command(next_help_heading = "Scenarios")]
pub struct Args {
    /// Runs this scenario's jobs in place of the benchmark, with rank N as host N
    #[arg(long, value_name = "FILE")]
    pub scenario: Option<PathBuf>,
    /// Overrides a key of the scenario, such as job.train.size=8MiB
    #[arg(long, value_name = "KEY=VALUE", requires = "scenario")]
    pub set: Vec<Override>,
    /// Writes the results as a web page
    #[arg(long, value_name = "FILE", requires = "scenario")]
    pub html: Option<PathBuf>,
    /// For the lab: each member of each job is a rank, which `rocecc run` may pace
    #[arg(long, hide = true, requires = "scenario", requires = "unpaced")]
    pub rank_per_member: bool,
}

impl Args {
    fn placement(&self, scenario: &Scenario) -> Placement {
        let place = if self.rank_per_member { Placement::by_member } else { Placement::by_host };
        place(&scenario.jobs)
    }

    /// The scenario, if one is named, checked against the number of ranks that will run it.
    pub fn load(&self, ranks: usize) -> Result<Option<Scenario>, Error> {
        let load = |path: &Path| {
            let scenario = Scenario::load(path, &self.set)?;
            scenario.require_jobs()?;
            let needed = self.placement(&scenario).ranks_needed();
            if ranks < needed {
                let message = format!(
                    "the jobs use hosts 0 to {}, so start {needed} ranks, not {ranks}",
                    needed - 1
                );
                return Err(scenario.explain(Invalid::new("fabric.hosts", message)));
            }
            Ok(scenario)
        };
        self.scenario
            .as_deref()
            .map(load)
            .transpose()
            .map_err(|error| Error::Usage(error.to_string()))
    }
}

/// What all ranks must agree on. Each reads its own copy of the scenario, and ranks that differed
/// would wait for each other for ever.
pub fn settings(args: &crate::Args, scenario: &Scenario) -> [(&'static str, String); 3] {
    let digest = crc32fast::hash(format!("{:?}", scenario.jobs).as_bytes());
    [
        ("--scenario", format!("jobs with checksum {digest:08x}")),
        ("--cc", format!("{:?}", args.cc)),
        ("--seed", args.seed.to_string()),
    ]
}

/// One rank's part in all the runs. Rank 0 prints the table and writes the files.
pub fn run(args: &crate::Args, scenario: &Scenario, host: Host) -> Result<(), Error> {
    let Host { group: world, ref device, options, .. } = host;
    let outputs =
        [&args.json, &args.jobs.html].map(|path| path.as_deref().filter(|_| world.rank() == 0));
    let mut provenance = Provenance::of_this_command();
    if world.rank() == 0 {
        provenance.add_scenario(scenario);
        provenance.warnings.iter().for_each(|it| eprintln!("rocecc-allreduce: warning: {it}"));
        check_outputs(&[("--json", outputs[0]), ("--html", outputs[1])], &provenance.inputs())
            .map_err(|error| world.abort(&Error::Usage(error.to_string())))?;
    }
    let options = Options {
        chunk: scenario.control.chunk.or(options.chunk),
        mtu: options.mtu.or(Mtu::try_from(scenario.fabric.mtu).ok()),
        // The lab's paths are sound, and its switch would count the checks as the jobs' traffic.
        checks_paths: options.checks_paths && std::env::var_os(DILATION_VARIABLE).is_none(),
        retry: Retry {
            timeout: scenario.host.qp_timeout.map_or(options.retry.timeout, timeout_code),
            ..options.retry
        },
        ..options
    };
    let workloads = Workload::all(scenario, options.seed);
    let (placement, is_unmodified) = (args.jobs.placement(scenario), args.jobs.rank_per_member);
    let mut runner = Runner { scenario, workloads, placement, is_unmodified, world, device };
    let algorithms: Vec<_> =
        if args.cc.is_empty() { vec![None] } else { args.cc.iter().copied().map(Some).collect() };
    let mut runs = Vec::new();
    for (number, &cc) in algorithms.iter().enumerate() {
        if let (0, Some(cc)) = (runner.world.rank(), cc) {
            eprintln!("run {} of {}: {cc}", number + 1, algorithms.len());
        }
        runs.push(
            runner.run(number, &Options { cc, ..options.clone() })?.with_ideal_times(scenario),
        );
    }
    let report = Report::new(Engine::Verbs, scenario.document().name(), runs);
    if runner.world.rank() == 0 {
        publish(&report, &provenance, outputs).map_err(|error| runner.world.abort(&error))?;
    }
    runner.world.barrier()
}

/// The least code of a QP's timeout that waits as long. Code N waits 4.096 µs times 2^N.
fn timeout_code(wait: Span) -> u8 {
    (wait / Span::nanos(4096)).log2().ceil().clamp(1.0, 31.0) as u8
}

fn write_output(path: &Path, text: &str) -> Result<(), Error> {
    std::fs::write(path, text)
        .map_err(|error| Error::Failed(format!("cannot write {}: {error}", path.display())))
}

fn publish(
    report: &Report,
    provenance: &Provenance,
    [json, html]: [Option<&Path>; 2],
) -> Result<(), Error> {
    json.map_or(Ok(()), |path| write_output(path, &report.to_json_with(provenance)))?;
    html.map_or(Ok(()), |path| write_output(path, &report.html_with(provenance)))?;
    print!("{}", report.table());
    match report.wrong() {
        0 => Ok(()),
        wrong => Err(Error::Failed(format!("{wrong} elements or bytes arrived wrong"))),
    }
}

/// What one member sends to rank 0 when a run is over.
#[derive(Serialize, Deserialize)]
struct Outcome {
    job: usize,
    rank: usize,
    record: RankRecord,
    /// The algorithm that paced it, unless the job chose its own.
    cc: Option<cc::Name>,
    warnings: Vec<String>,
}

struct Runner<'a> {
    scenario: &'a Scenario,
    workloads: Vec<Workload>,
    placement: Placement,
    /// Whether this process plays a program that knows nothing of rocecc.
    is_unmodified: bool,
    world: Group,
    device: &'a Device,
}

impl Runner<'_> {
    /// The run is complete only on rank 0.
    fn run(&mut self, number: usize, options: &Options) -> Result<Run, Error> {
        let began = Instant::now();
        let clock = options.clock.map_or_else(rocecc_client::clock::Clock::from_env, Ok);
        let clock = clock.map_err(|error| Error::Usage(error.to_string()))?;
        let everyone: Vec<_> = (0..self.world.ranks()).collect();
        let mut group = self
            .world
            .subgroup(&format!("run {number}"), &everyone)
            .expect("this rank is in the world");
        // Every host connects its jobs in the same order, so none waits for one that waits for it.
        let mut members = Vec::new();
        for (job, workload) in self.workloads.iter().enumerate() {
            let ranks = self.placement.ranks_of(job);
            if let Some(ranks) = group.subgroup(&format!("job {job}"), ranks) {
                let member =
                    Member::connect(job, workload, ranks, self.device, options, self.is_unmodified);
                members.push(member.map_err(|error| group.abort(&error))?);
            }
        }
        group.set_timeout(UNTIL_JOBS_END);
        let relays = Relays::new(&self.scenario.jobs, &self.placement, &group);
        let origin = start::agree(&mut group, clock, &self.scenario.fabric)?;
        work(&mut members, relays, origin)?;
        // Checking takes a core from jobs that are still being timed.
        group.barrier()?;
        let outcomes: Vec<_> = members.into_iter().map(Member::finish).collect();
        let outcomes = group.gather(&outcomes)?.into_iter().flatten().collect();
        group.barrier()?;
        Ok(Run {
            dilation: clock.dilation(),
            wall_s: began.elapsed().as_secs_f64(),
            origin_ticks: Some(origin.ticks()),
            ..self.summarise(outcomes, options)
        })
    }

    fn summarise(&self, mut outcomes: Vec<Outcome>, options: &Options) -> Run {
        outcomes.sort_by_key(|outcome| (outcome.job, outcome.rank));
        let mut algorithms: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.cc).collect();
        algorithms.dedup();
        let mut run = Run::new(
            options.cc.or(algorithms.first().copied()).unwrap_or(cc::Name::None),
            options.seed,
        );
        if algorithms.len() > 1 {
            run.warnings
                .push("the hosts' daemons run different algorithms; choose one with --cc".into());
        }
        let mut records = vec![Vec::new(); self.workloads.len()];
        for outcome in outcomes {
            records[outcome.job].push(outcome.record);
            run.warnings.extend(outcome.warnings);
        }
        run.warnings.sort();
        run.warnings.dedup();
        run.with_jobs(&self.workloads, &records)
    }
}

/// Runs this host's members, and the relays between them, until all are done.
fn work(members: &mut [Member], mut relays: Relays, origin: Time) -> Result<(), Error> {
    std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for member in members {
            let links = relays.links_of(member.job);
            threads.push(scope.spawn(move || member.run(origin, &links)));
        }
        threads.extend(relays.into_tasks().map(|task| scope.spawn(move || task.run())));
        let results: Vec<_> =
            threads.into_iter().map(|thread| thread.join().expect("no thread panics")).collect();
        results.into_iter().collect()
    })
}
