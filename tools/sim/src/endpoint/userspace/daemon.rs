//! One host's `roceccd`: the daemon's own [`Host`], on a clock of its own.

use super::clock::Clock;
use super::packets::address;
use crate::endpoint::Wakeup;
use rand::SeedableRng;
use rand_pcg::Pcg64;
use rocecc_core::cc;
use rocecc_core::control::{self, rule::Rules};
use rocecc_core::host::{self, DEFAULT_PROBE_CPU, Host, LocalAddress, ProcessId};
use rocecc_core::units::Span;
use rocecc_model::fabric::NodeId;
use rocecc_model::scenario::{Scenario, Signals, Transport};
use std::collections::{BTreeMap, BTreeSet};

/// Every daemon's UD queue pair.
pub const DAEMON_QPN: u32 = 1;
/// Where notices come from.
pub const SWITCHES: NodeId = NodeId::MAX >> 16;
/// About what the lab slows a 25 Gb/s fabric by. The daemons' own times shrink with it.
const LAB_DILATION: f64 = 1000.0;

pub struct Daemon {
    /// It knows a flow by the number that the connection's packets bear.
    pub host: Host<u32>,
    pub clock: Clock,
    pub wakeup: Wakeup,
    /// The process of each of the scenario's jobs that runs here.
    pub processes: BTreeMap<usize, ProcessId>,
}

/// A daemon for each host, which the jobs' processes have joined.
pub fn start_all(scenario: &Scenario, cc: cc::Name, loop_delay: Span, seed: u64) -> Vec<Daemon> {
    let (control, link_rate) = (&scenario.control, scenario.fabric.link_rate);
    let paced = || scenario.jobs.iter().enumerate().filter(|(_, job)| job.paced);
    let in_use: BTreeSet<_> = paced().flat_map(|(_, job)| &job.hosts).collect();
    let (defaults, sees_packets) =
        (control::Settings::new(link_rate), control.signals == Signals::All);
    let mut settings = host::Settings {
        control: control::Settings {
            cc,
            params: control.params.clone(),
            chunk: control.chunk.unwrap_or(defaults.chunk),
            sees_packets,
            patience: defaults.patience + loop_delay * 2,
            interleave: control.interleave,
            ..defaults
        },
        rules: Rules(scenario.policy.iter().map(|rule| (rule.clone(), None)).collect()),
        paths: scenario.paths,
        switches: [address(SWITCHES)].into(),
        peers: in_use.into_iter().map(|&host| address(host as NodeId)).collect(),
        probe_cpu: control.probe_cpu.unwrap_or(DEFAULT_PROBE_CPU),
        dilation: if control.transport == Transport::Rxe { LAB_DILATION } else { 1.0 },
        ..host::Settings::new(link_rate)
    };
    let mut random = Pcg64::seed_from_u64(seed);
    let start = |index: usize| {
        settings.control.seed = seed << 16 ^ index as u64;
        let (mut host, ip) = (Host::new(settings.clone()), address(index as NodeId));
        let mtu = scenario.fabric.mtu as u16;
        let local = LocalAddress { ip, qpn: DAEMON_QPN, mtu, sees_packets, is_privileged: true };
        host.set_address(0, Some(local));
        host.set_loop_delay(loop_delay);
        Daemon {
            host,
            clock: Clock::random(&mut random),
            wakeup: Wakeup::UNSET,
            processes: BTreeMap::new(),
        }
    };
    let mut daemons: Vec<Daemon> = (0..scenario.fabric.hosts).map(start).collect();
    for (index, job) in paced() {
        for &member in &job.hosts {
            let Daemon { host, clock, processes, .. } = &mut daemons[member];
            processes.entry(index).or_insert_with(|| host.join(0, &job.name, job.cc, clock.origin));
        }
    }
    daemons
}
