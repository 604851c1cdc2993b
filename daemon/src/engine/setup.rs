//! What an engine runs with, and taking up a change of it.
#![allow(unsafe_code)]

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use nix::unistd::Gid;
use rocecc_client::config::{FullConfig, Polling};
use rocecc_client::job_rule::JobRule;
use rocecc_client::settings::{DefaultClass, Settings};
use rocecc_client::verbs::Port;
use rocecc_core::control;
use rocecc_core::paths::Paths;
use rocecc_core::units::Rate;
use tracing::warn;

use super::Engine;
use crate::policy::Policy;

/// How long a peer's daemon may be kept from its CPU before its silence means anything.
const SCHEDULING_DELAY: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub struct Setup {
    pub config: Arc<FullConfig>,
    /// The config's settings, with what `rocecc set` changed.
    pub settings: Settings,
    pub default_traffic_class: DefaultClass,
    pub paths: Paths,
    pub job_rules: Vec<JobRule>,
    /// These two are in words, for the operator.
    pub overrides: Vec<String>,
    pub warnings: Vec<String>,
    /// When the next temporary change ends.
    pub reverts_at: Option<SystemTime>,
    pub policy: Policy,
    pub ports: Vec<Port>,
    pub link_rate: Rate,
    pub admin_group: Option<Gid>,
}

impl Setup {
    /// The first active port, or else the first.
    pub fn main_port(&self) -> Option<&Port> {
        self.ports.iter().find(|port| port.is_active()).or(self.ports.first())
    }
}

impl Engine {
    pub(super) fn configure(&mut self, setup: Arc<Setup>) {
        (self.setup, self.is_reconfigured) = (setup, true);
        self.sites.set_ports(&self.setup.ports, &self.waiter.poller);
        self.controller.configure(self.controller_settings(), self.clock.now());
        self.steering.configure(self.setup.paths, self.setup.link_rate);
        self.space_probes();
        self.refresh_clients();
    }

    /// Gives this thread the configured priority, and returns that.
    pub(super) fn set_priority(&self, before: u8) -> u8 {
        let priority = self.setup.config.realtime_priority;
        if priority != before {
            schedule(priority).unwrap_or_else(|error| {
                warn!("{}: cannot run at real-time priority {priority}: {error}", self.device);
            });
        }
        priority
    }

    /// Whether this thread may spin when reports come fast. A slowed fabric has no need of it. A
    /// real-time thread wakes promptly anyway, and by spinning would starve its CPU's other work.
    pub(super) fn may_spin(&self) -> bool {
        // SAFETY: it takes no pointer, and 0 names the calling thread.
        let policy = unsafe { libc::sched_getscheduler(0) } & !libc::SCHED_RESET_ON_FORK;
        self.setup.config.polling == Polling::Auto
            && self.clock.dilation() == 1.0
            && ![libc::SCHED_FIFO, libc::SCHED_RR].contains(&policy)
    }

    /// Reopens endpoints, and tells the controller if that changed what it can see.
    pub(super) fn mend_sites(&mut self) {
        self.sites.mend(&self.waiter.poller);
        if self.sees_packets() != self.controller.settings().sees_packets {
            self.controller.configure(self.controller_settings(), self.clock.now());
        }
    }

    fn sees_packets(&self) -> bool {
        self.sites.best().is_ok_and(|endpoint| endpoint.sees_packets().is_ok())
    }

    fn controller_settings(&self) -> control::Settings {
        let Setup { config, settings, link_rate, .. } = &*self.setup;
        let defaults = control::Settings::new(*link_rate);
        let mut seed = DefaultHasher::new();
        self.sites.best().map(|endpoint| endpoint.address()).hash(&mut seed);
        control::Settings {
            cc: settings.cc,
            params: config.params.clone(),
            chunk: config.chunk.unwrap_or(defaults.chunk),
            max_rate: settings.max_rate.0,
            observe_only: settings.observe_only,
            sees_packets: self.sees_packets(),
            patience: defaults.patience.max(self.clock.to_fabric(SCHEDULING_DELAY)),
            interleave: config.interleave,
            classes: config.classes.clone().unwrap_or(defaults.classes),
            seed: seed.finish(),
            ..defaults
        }
    }
}

/// Puts this thread under `SCHED_FIFO`, or with 0 back under the usual policy.
fn schedule(priority: u8) -> std::io::Result<()> {
    let policy = if priority > 0 { libc::SCHED_FIFO } else { libc::SCHED_OTHER };
    let parameters = libc::sched_param { sched_priority: priority.into() };
    // SAFETY: the parameters outlive the call, and 0 names the calling thread.
    let result = unsafe { libc::sched_setscheduler(0, policy, &parameters) };
    if result == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()) }
}
