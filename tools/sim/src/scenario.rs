//! One run of a scenario.

use crate::endpoint::Endpoint;
use crate::endpoint::nic::{Model, Nic};
use crate::endpoint::userspace::Userspace;
use crate::jobs::Jobs;
use crate::network::{Network, Rules};
use crate::trace::Observer;
use rocecc::cc;
use rocecc::fabric::{self, PINT_BASE};
use rocecc::report::Run;
use rocecc::scenario::{self, Error, Invalid, Kind, Scenario};
use rocecc::workload::Workload;

/// Each takes about 2 KiB.
const MAX_CONNECTIONS: usize = 1 << 22;

/// Refuses what is beyond the simulator.
pub fn check(scenario: &Scenario) -> Result<(), Error> {
    scenario.require_jobs()?;
    let connections = |job: &scenario::Job| {
        let peers = if matches!(job.kind, Kind::Alltoall) { job.hosts.len() } else { 2 };
        job.hosts.len() * peers * job.qps
    };
    let total: usize = scenario.jobs.iter().map(connections).sum();
    if total > MAX_CONNECTIONS {
        let message =
            format!("the jobs need {total} connections; allowed: up to {MAX_CONNECTIONS}");
        return Err(scenario.explain(Invalid::new("job", message)));
    }
    Ok(())
}

/// Runs every job of a scenario that [`check`] passed, under `cc` unless a job names its own.
pub fn simulate(
    scenario: &Scenario,
    cc: cc::Name,
    seed: u64,
    observer: &mut dyn Observer,
) -> anyhow::Result<Run> {
    let control = &scenario.control;
    let fabric = fabric::Config::for_scenario(scenario, cc, seed);
    let rules = Rules::roce(control.transport, scenario.fabric.mtu);
    let (workloads, run) = (Workload::all(scenario, seed), Run::new(cc, seed));
    match control.endpoint {
        scenario::Endpoint::Userspace => drive(
            Network::new(&fabric, rules, Userspace::new(scenario, seed), observer)?,
            &workloads,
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
            drive(Network::new(&fabric, rules, nic, observer)?, &workloads, run)
        }
    }
}

fn drive(
    mut network: Network<'_, impl Endpoint>,
    workloads: &[Workload],
    run: Run,
) -> anyhow::Result<Run> {
    let records = Jobs::new(&mut network, workloads, run.cc).run()?;
    Ok(network.finish(run.with_jobs(workloads, &records)))
}
