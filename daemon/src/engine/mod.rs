//! A device's control loop: a plain thread that turns reports and feedback into grants.

mod clients;
pub mod flows;
mod handle;
mod membership;
mod mending;
mod observe;
mod outputs;
mod setup;
pub mod stats;
mod turn;
mod waiting;
pub mod workloads;

use std::sync::Arc;
use std::time::Duration;

use nix::sys::eventfd::EventFd;
use rocecc::clock::Clock;
use rocecc::control::{Controller, FlowId};
use rocecc::pacer::{Progress, Timers};
use rocecc::scenario::Signals;
use rocecc::units::Time;
use rocecc::verbs::Sysfs;
use tokio::sync::mpsc;

use crate::feedback::Sources;
use crate::net::{Arrival, SiteId, Sites};
use clients::Clients;
use flows::Flows;
pub use handle::{ClientId, Command, Handle, Newcomer, spawn};
pub use observe::{Available, Snapshot};
pub use setup::Setup;
use stats::Stats;
pub use waiting::Token;
use waiting::Waiter;
use workloads::Workloads;

struct Engine {
    device: String,
    setup: Arc<Setup>,
    clock: Clock,
    controller: Controller,
    clients: Clients,
    flows: Flows,
    sites: Sites,
    /// When each flow's held CNP or echo is due.
    held: Timers,
    workloads: Workloads,
    stats: Stats,
    waiter: Waiter,
    commands: mpsc::Receiver<Command>,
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
            controller: Controller::new(rocecc::control::Settings::new(setup.link_rate)),
            clients: Clients::default(),
            flows: Flows::default(),
            sites: Sites::new(device, sysfs, setup.config.signals == Signals::All),
            held: Timers::default(),
            workloads: Workloads::default(),
            stats: Stats::default(),
            waiter: Waiter::new(bell)?,
            commands,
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
            flows: &mut self.flows,
            controller: &mut self.controller,
            held: &mut self.held,
            stats: &mut self.stats,
            config: &self.setup.config,
            clock: self.clock,
        })
    }
}
