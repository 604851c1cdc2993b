//! One run of a scenario.

use crate::endpoint::Endpoint;
use crate::endpoint::nic::{Model, Nic};
use crate::endpoint::userspace::Userspace;
use crate::jobs::Jobs;
use crate::network::{Network, Rules};
use crate::trace::Observer;
use rocecc_core::cc;
use rocecc_core::units::Bytes;
use rocecc_model::fabric::{self, PINT_BASE};
use rocecc_model::report::Run;
use rocecc_model::scenario::{self, Error, Invalid, Scenario};
use rocecc_model::workload::Workload;

const MAX_CONNECTIONS: usize = 1 << 22;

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
    Ok(())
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
    let control = &scenario.control;
    let fabric = fabric::Config::for_scenario(scenario, cc, seed);
    let rules = Rules::roce(control.transport, scenario.fabric.mtu);
    let (workloads, run) =
        (Workload::all(scenario, seed), Run::new(cc, seed).with_firmware(scenario));
    match control.endpoint {
        scenario::Endpoint::Userspace => drive(
            Network::new(&fabric, rules, Userspace::new(scenario, send_sizes, cc, seed), observer)?,
            (scenario, &fabric),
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
            drive(
                Network::new(&fabric, rules, nic, observer)?,
                (scenario, &fabric),
                &workloads,
                run,
            )
        }
    }
}

fn drive(
    network: Network<'_, impl Endpoint>,
    (scenario, fabric): (&Scenario, &fabric::Config),
    workloads: &[Workload],
    run: Run,
) -> anyhow::Result<Run> {
    let mut network = network.equip(scenario, fabric, run.seed);
    let records = Jobs::new(&mut network, workloads, run.cc, scenario.host.program).run()?;
    Ok(network.finish(run.with_jobs(workloads, &records)))
}
