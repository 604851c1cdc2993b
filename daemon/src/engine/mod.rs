//! A device's control loop: a plain thread that turns reports and feedback into grants.

pub mod clients;
pub mod flows;
mod handle;
mod membership;
mod mending;
mod observe;
mod outputs;
mod pace;
mod paths;
mod probe_time;
mod run;
mod setup;
pub mod shares;
pub mod stats;
mod waiting;
pub mod workloads;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::eventfd::EventFd;
use rocecc_client::clock::Clock;
use rocecc_client::verbs::Sysfs;
use rocecc_core::control::Signals;
use rocecc_core::control::{Controller, FlowId};
use rocecc_core::pacer::{Progress, Timers};
use rocecc_core::paths::Steering;
use rocecc_core::units::Time;
use tokio::sync::mpsc;

use crate::feedback::Sources;
use crate::net::{Arrival, SiteId, Sites};
use clients::Clients;
use flows::Flows;
pub use handle::{ClientId, Command, Handle, Newcomer, Spinners, spawn, spinners};
pub use observe::{Available, Jobs, Snapshot};
use pace::{Demand, Leisure, TypicalDelay};
use probe_time::ProbeCost;
pub use setup::Setup;
use shares::Shares;
use stats::Stats;
pub use waiting::Token;
use waiting::Waiter;
use workloads::Workloads;

pub struct Engine {
    device: String,
    setup: Arc<Setup>,
    clock: Clock,
    controller: Controller,
    steering: Steering,
    /// The flows that were last told to take a path, and have yet to say that they did.
    ordered: Vec<FlowId>,
    clients: Clients,
    flows: Flows,
    sites: Sites,
    /// When each flow's held CNP or echo is due.
    held: Timers,
    shares: Shares,
    workloads: Workloads,
    stats: Stats,
    waiter: Waiter,
    commands: mpsc::Receiver<Command>,
    commands_wait: bool,
    is_stopped: bool,
    /// Its thread has yet to take up the new setup.
    is_reconfigured: bool,
    demand: Demand,
    leisure: Leisure,
    typical_delay: TypicalDelay,
    probe_cost: ProbeCost,
    /// When its next timer is.
    due: Time,
    /// These two are kept for their room.
    reports: Vec<(FlowId, Progress)>,
    arrivals: Vec<Arrival>,
    beats: u64,
    beat_at: Time,
    /// Fallbacks are logged again from this time, on the wall clock.
    quiet_until: [Duration; 2],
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
            controller: Controller::new(rocecc_core::control::Settings::new(setup.link_rate)),
            steering: Steering::new(
                setup.paths,
                setup.link_rate,
                clock.to_fabric(paths::TRACE_WAIT),
                RandomState::new().hash_one(device),
            ),
            ordered: Vec::new(),
            clients: Clients::default(),
            flows: Flows::default(),
            sites: Sites::new(device, sysfs, setup.config.signals == Signals::All),
            held: Timers::default(),
            shares: Shares::default(),
            workloads: Workloads::default(),
            stats: Stats::default(),
            waiter: Waiter::new(bell)?,
            commands,
            commands_wait: true,
            is_stopped: false,
            is_reconfigured: false,
            demand: Demand::default(),
            leisure: Leisure::default(),
            typical_delay: TypicalDelay::default(),
            probe_cost: ProbeCost::new(),
            due: Time::NEVER,
            reports: Vec::new(),
            arrivals: Vec::new(),
            beats: 0,
            beat_at: Time::NEVER,
            quiet_until: Default::default(),
            setup,
        })
    }

    /// The feedback sources at one local address, while its endpoint is open.
    fn sources(&mut self, site: Option<SiteId>) -> Option<Sources<'_>> {
        let (endpoint, peers) = self.sites.get(site?)?;
        Some(Sources {
            endpoint,
            peers,
            clients: &mut self.clients,
            flows: &mut self.flows,
            controller: &mut self.controller,
            steering: &mut self.steering,
            held: &mut self.held,
            shares: &mut self.shares,
            stats: &mut self.stats,
            config: &self.setup.config,
            clock: self.clock,
        })
    }

    fn announce_pairing(&mut self, id: FlowId) {
        if let Some(mut sources) = self.sources(self.flows[id].site) {
            sources.announce_pairing(id);
        }
    }
}
