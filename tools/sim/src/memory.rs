//! About how much memory a run takes. The sizes are measured peaks of whole runs, per item.

use crate::fast;
use rocecc_core::units::Bytes;
use rocecc_model::fabric::{self, Topology};
use rocecc_model::scenario::{Arrivals, Endpoint, Job, Kind, Mode, Scenario};

/// Both ends, the flow's congestion state, and the message and packets that it has under way.
const CONNECTION: Bytes = Bytes::new(5500);
/// The same with no pacer and no daemon.
const CONNECTION_IN_NIC: Bytes = Bytes::new(800);
/// What is planned and recorded of a flow, whose connection lives only while it runs.
pub const FLOW: Bytes = Bytes::new(150);
/// The fast mode's record of a transfer, and the most that it takes for the connections of its sample.
const TRANSFER: Bytes = Bytes::new(200);
const SAMPLED_CONNECTIONS: Bytes = Bytes::mib(1024);
/// A member's record of one iteration.
const ITERATION: Bytes = Bytes::new(32);
/// Two ports, with their histograms of the queue.
const LINK: Bytes = Bytes::kib(16);
/// The ports' histories, which are thinned so that they never take more than the second figure.
const HISTORY_OF_LINK: Bytes = Bytes::kib(28);
const ALL_HISTORIES: Bytes = Bytes::mib(120);

/// The connections that stay open throughout.
pub fn connections(scenario: &Scenario) -> usize {
    let of_job = |job: &Job| {
        let members = job.hosts.len();
        let pairs = match &job.kind {
            Kind::Alltoall => members * (members - 1),
            Kind::Collective(_) | Kind::Step if let Some(graph) = &job.graph => graph.pairs(),
            Kind::ParameterServer(keys) => 2 * keys.workers * (members - keys.workers),
            _ => 2 * members,
        };
        // NCCL has a clear-to-send QP for each that carries data.
        pairs * job.qps * (1 + usize::from(scenario.host.program.posts_as_nccl(job)))
    };
    scenario.jobs.iter().map(of_job).sum()
}

/// Over all iterations of the jobs that are graphs.
pub fn fabric_transfers(scenario: &Scenario) -> u64 {
    let of_job = |job: &Job| Some(job.graph.as_ref()?.fabric_transfers() * job.iterations as u64);
    scenario.jobs.iter().filter_map(of_job).sum()
}

pub fn of_fabric(topology: &Topology) -> Bytes {
    let links = topology.links.len() as u64;
    LINK * links + (HISTORY_OF_LINK * links).min(ALL_HISTORIES)
}

/// About how much memory one run of `scenario` takes at its peak.
pub fn memory_needed(scenario: &Scenario) -> Bytes {
    let of_job = |job: &Job| {
        let members = job.hosts.len() as u64;
        let own = match &job.kind {
            Kind::Flows(Arrivals::Listed(flows)) => FLOW * flows.len() as u64,
            Kind::Flows(Arrivals::Random { sizes, load, duration }) => {
                let offered = scenario.fabric.link_rate * (load * members as f64) * *duration;
                FLOW.scale(offered / sizes.mean())
            }
            // These hold real values.
            Kind::ParameterServer(keys) => job.size * (2 * keys.workers as u64),
            Kind::Solver(_) => job.size * (2 * members),
            _ => Bytes::ZERO,
        };
        own + ITERATION * members * job.iterations as u64
    };
    let topology = fabric::Config::for_scenario(scenario, scenario.control.cc, 1).topology;
    let of_jobs: Bytes = scenario.jobs.iter().map(of_job).sum();
    let connection = match scenario.control.endpoint {
        Endpoint::Userspace => CONNECTION,
        Endpoint::Nic => CONNECTION_IN_NIC,
    };
    let connections = connection * connections(scenario) as u64;
    let of_traffic = match fast::mode_of(scenario) {
        Mode::Fast => connections.min(SAMPLED_CONNECTIONS) + TRANSFER * fabric_transfers(scenario),
        _ => connections,
    };
    of_fabric(&topology) + of_traffic + of_jobs
}
