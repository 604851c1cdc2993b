//! One run of a scenario.

use crate::endpoint::Endpoint;
use crate::endpoint::nic::{Model, Nic};
use crate::endpoint::userspace::Userspace;
use crate::fast;
use crate::jobs::Jobs;
use crate::network::{Network, Rules};
use crate::trace::Observer;
use rocecc_core::cc;
use rocecc_core::units::Bytes;
use rocecc_model::fabric::{self, PINT_BASE};
use rocecc_model::report::Run;
use rocecc_model::scenario::{self, Error, Invalid, Mode, Scenario};
use rocecc_model::workload::{RankRecord, Workload};

const MAX_CONNECTIONS: usize = 1 << 22;
/// Of training steps in the exact mode: hours of simulation.
const MAX_EXACT_BYTES: Bytes = Bytes::mib(32 << 20);
/// About what one core simulates in an hour.
const BYTES_AN_HOUR: Bytes = Bytes::mib(12 << 20);
/// The fast mode keeps a record of each.
const MAX_FAST_TRANSFERS: u64 = 50_000_000;

/// What tells one run from another.
#[derive(Clone, Copy)]
pub struct Setting<'a> {
    pub scenario: &'a Scenario,
    pub send_sizes: &'a [Bytes],
    pub cc: cc::Name,
    pub seed: u64,
}

/// Refuses what is beyond the simulator.
pub fn check(scenario: &Scenario) -> Result<(), Error> {
    scenario.require_jobs()?;
    if scenario.control.endpoint == scenario::Endpoint::Nic && !scenario.policy.is_empty() {
        let message = "rules need daemons; leave out control.endpoint = \"nic\"";
        return Err(scenario.explain(Invalid::new("policy", message)));
    }
    let total = crate::memory::connections(scenario);
    if total > MAX_CONNECTIONS {
        let message =
            format!("the jobs need {total} connections; allowed: up to {MAX_CONNECTIONS}");
        return Err(scenario.explain(Invalid::new("job", message)));
    }
    check_mode(scenario).map_err(|invalid| scenario.explain(invalid))
}

fn check_mode(scenario: &Scenario) -> Result<(), Invalid> {
    let obstacle = fast::obstacle(scenario);
    if fast::mode_of(scenario) == Mode::Fast {
        let transfers = crate::memory::fabric_transfers(scenario);
        let message = format!(
            "the jobs have {transfers} transfers between servers; allowed: up to {MAX_FAST_TRANSFERS}. Use fewer iterations or hosts"
        );
        let excess = (transfers > MAX_FAST_TRANSFERS).then(|| Invalid::new("job", message));
        return obstacle.or(excess).map_or(Ok(()), Err);
    }
    let bytes = fast::fabric_bytes(scenario);
    if bytes <= MAX_EXACT_BYTES
        || !scenario.jobs.iter().any(|job| matches!(job.kind, scenario::Kind::Step))
    {
        return Ok(());
    }
    let Invalid { key, message } = obstacle.unwrap_or_else(|| {
        Invalid::new("control.mode", "only the fast mode, the default, samples them")
    });
    let message = format!(
        "the jobs send {bytes:.1}, whose packets would take about {:.0} hours; allowed in the exact mode: up to {MAX_EXACT_BYTES}. Use a smaller job: {message}",
        bytes / BYTES_AN_HOUR
    );
    Err(Invalid::new(key, message))
}

/// About how much progress a run reports to its [`Observer`]: the length of a progress bar.
pub fn work(scenario: &Scenario) -> Bytes {
    match fast::mode_of(scenario) {
        Mode::Fast => fast::work(scenario),
        _ => Workload::all(scenario, 1).iter().map(Workload::total_bytes).sum(),
    }
}

/// Runs every job of a scenario that [`check`] passed, under `cc` unless a job names its own.
pub fn simulate(
    scenario: &Scenario,
    cc: cc::Name,
    seed: u64,
    observer: &mut dyn Observer,
) -> anyhow::Result<Run> {
    simulate_sending(scenario, &[], cc, seed, observer)
}

/// [`simulate`], with the first jobs' messages going as SENDs of `send_sizes`.
pub fn simulate_sending(
    scenario: &Scenario,
    send_sizes: &[Bytes],
    cc: cc::Name,
    seed: u64,
    observer: &mut dyn Observer,
) -> anyhow::Result<Run> {
    let (setting, mode) = (Setting { scenario, send_sizes, cc, seed }, fast::mode_of(scenario));
    if mode == Mode::Fast {
        return Ok(fast::simulate(setting, observer)?.with_mode(mode));
    }
    let workloads = Workload::all(scenario, seed);
    let (run, records) = run_packets(setting, &workloads, observer)?;
    Ok(run.with_jobs(&workloads, &records).with_mode(mode))
}

/// Returns the fabric's figures, and the records of each workload's ranks.
pub fn run_packets(
    Setting { scenario, send_sizes, cc, seed }: Setting<'_>,
    workloads: &[Workload],
    observer: &mut dyn Observer,
) -> anyhow::Result<(Run, Vec<Vec<RankRecord>>)> {
    let control = &scenario.control;
    let fabric = fabric::Config::for_scenario(scenario, cc, seed);
    let rules = Rules::roce(control.transport, scenario.fabric.mtu);
    let run = Run::new(cc, seed).with_firmware(scenario);
    match control.endpoint {
        scenario::Endpoint::Userspace => drive(
            Network::new(&fabric, rules, Userspace::new(scenario, send_sizes, cc, seed), observer)?,
            (scenario, &fabric),
            workloads,
            run,
        ),
        scenario::Endpoint::Nic => {
            let params = control.params.clone();
            let nic = Nic::new(Model {
                params,
                base_rtt: None,
                pint_base: PINT_BASE,
                hpcc_simulator: None,
            });
            let rules = Rules { ack_every: 1, ..rules };
            drive(Network::new(&fabric, rules, nic, observer)?, (scenario, &fabric), workloads, run)
        }
    }
}

fn drive(
    network: Network<'_, impl Endpoint>,
    (scenario, fabric): (&Scenario, &fabric::Config),
    workloads: &[Workload],
    run: Run,
) -> anyhow::Result<(Run, Vec<Vec<RankRecord>>)> {
    let mut network = network.equip(scenario, fabric, run.seed);
    let records = Jobs::new(&mut network, workloads, run.cc, scenario).run()?;
    Ok((network.finish(run), records))
}
