//! A device's control loop: a plain thread that does the I/O of a [`Host`].

mod clients;
mod handle;
mod membership;
mod mending;
mod observe;
mod outputs;
mod pace;
mod probe_time;
mod run;
mod setup;
pub mod stats;
mod trials;
mod waiting;
pub mod workloads;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::eventfd::EventFd;
use rocecc_client::clock::Clock;
use rocecc_client::verbs::Sysfs;
use rocecc_core::control::{FlowId, Signals};
use rocecc_core::host::{Arrival, Host};
use rocecc_core::pacer::Progress;
use rocecc_core::units::Time;
use tokio::sync::mpsc;

use crate::history::JobSummary;
use crate::net::Addresses;
use clients::{Clients, FlowName};
pub use handle::{ClientId, Command, Handle, Newcomer, Signs, Spinners, spawn, spinners};
pub use observe::{Available, Jobs, Selection, Snapshot};
use pace::{BatchPolling, Demand, TypicalDelay};
use probe_time::ProbeCost;
pub use setup::Setup;
use stats::Stats;
pub use trials::calendar;
pub use waiting::Token;
use waiting::Waiter;
use workloads::Workloads;

pub struct Engine {
    device: String,
    setup: Arc<Setup>,
    clock: Clock,
    host: Host<FlowName>,
    clients: Clients,
    addresses: Addresses,
    workloads: Workloads,
    /// For the history, by job: the last process that has ended.
    departures: BTreeMap<u64, JobSummary>,
    stats: Stats,
    waiter: Waiter,
    commands: mpsc::Receiver<Command>,
    signs: Arc<Signs>,
    commands_wait: bool,
    is_stopped: bool,
    /// Its thread has yet to take up the new setup.
    is_reconfigured: bool,
    demand: Demand,
    batch_polling: BatchPolling,
    typical_delay: TypicalDelay,
    probe_cost: ProbeCost,
    /// When its next timer is.
    due: Time,
    /// These two are kept for their room.
    reports: Vec<(FlowId, Progress)>,
    arrivals: Vec<(IpAddr, Arrival)>,
    /// The last of the host's heartbeats that the clients were shown.
    heartbeats: u64,
    /// Fallbacks, stalls and their ends are each logged again from this time, on the wall clock.
    quiet_until: [Duration; 4],
}

impl Engine {
    fn new(
        device: &str,
        sysfs: Sysfs,
        setup: Arc<Setup>,
        commands: mpsc::Receiver<Command>,
        bell: &EventFd,
    ) -> anyhow::Result<Self> {
        let clock = Clock::dilated(setup.config.dilation)?;
        Ok(Self {
            device: device.to_owned(),
            clock,
            host: Host::new(setup.for_host(clock, None)),
            clients: Clients::default(),
            addresses: Addresses::new(device, sysfs, setup.config.signals == Signals::All),
            workloads: Workloads::default(),
            departures: BTreeMap::new(),
            stats: Stats::default(),
            waiter: Waiter::new(bell)?,
            commands,
            signs: Arc::default(),
            commands_wait: true,
            is_stopped: false,
            is_reconfigured: false,
            demand: Demand::default(),
            batch_polling: BatchPolling::default(),
            typical_delay: TypicalDelay::default(),
            probe_cost: ProbeCost::new(),
            due: Time::NEVER,
            reports: Vec::new(),
            arrivals: Vec::new(),
            heartbeats: 0,
            quiet_until: Default::default(),
            setup,
        })
    }
}
