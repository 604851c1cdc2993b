//! What an engine runs with, and taking up a change of it.
#![allow(unsafe_code)]

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use nix::unistd::Gid;
use rocecc_client::clock::Clock;
use rocecc_client::config::{Config, Poll};
use rocecc_client::settings::{DefaultClass, Settings};
use rocecc_client::verbs::Port;
use rocecc_core::control::{self, rule::Rules};
use rocecc_core::host;
use rocecc_core::paths::Paths;
use rocecc_core::units::Rate;
use tracing::warn;

use super::Engine;
use crate::net::Endpoint;

/// How long a peer's daemon may be kept from its CPU before its silence means anything.
const SCHEDULING_DELAY: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub struct Setup {
    pub config: Arc<Config>,
    /// The config's settings, with what `rocecc set` changed.
    pub settings: Settings,
    pub default_traffic_class: DefaultClass,
    pub paths: Paths,
    /// These two are in words, for the operator.
    pub overrides: Vec<String>,
    pub warnings: Vec<String>,
    /// When the next temporary change ends.
    pub reverts_at: Option<SystemTime>,
    pub rules: Rules,
    pub ports: Vec<Port>,
    pub link_rate: Rate,
    pub admin_group: Option<Gid>,
}

impl Setup {
    /// The first active port, or else the first.
    pub fn main_port(&self) -> Option<&Port> {
        self.ports.iter().find(|port| port.is_active()).or(self.ports.first())
    }

    pub(super) fn for_host(&self, clock: Clock, best: Option<&Endpoint>) -> host::Settings {
        let Self { config, settings, .. } = self;
        let defaults = control::Settings::new(self.link_rate);
        let control = control::Settings {
            cc: settings.cc,
            params: config.params.clone(),
            chunk: config.chunk.unwrap_or(defaults.chunk),
            max_rate: settings.max_rate.0,
            observe_only: settings.observe_only,
            sees_packets: sees_packets(best),
            port_loop: config.port_loop,
            patience: defaults.patience.max(clock.to_fabric(SCHEDULING_DELAY)),
            interleave: config.interleave,
            classes: config.classes.clone().unwrap_or(defaults.classes),
            seed: RandomState::new().hash_one(()),
            ..defaults
        };
        host::Settings {
            control,
            rules: self.rules.clone(),
            paths: self.paths,
            traffic_class: config.traffic_class,
            default_traffic_class: self.default_traffic_class.get(),
            switches: config.switches.as_slice().into(),
            peers: config.peers.as_slice().into(),
            probe_cpu: config.probe_cpu,
            max_flows_per_user: config.max_flows_per_user,
            dilation: clock.dilation(),
        }
    }
}

impl Engine {
    pub(super) fn configure(&mut self, setup: Arc<Setup>) {
        (self.setup, self.is_reconfigured) = (setup, true);
        self.addresses.set_ports(&self.setup.ports, &self.waiter.poller);
        self.addresses.tell(&mut self.host);
        self.configure_host();
    }

    fn configure_host(&mut self) {
        let settings = self.setup.for_host(self.clock, self.addresses.best().ok());
        self.host.configure(settings, self.clock.now());
        self.space_probes();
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
        self.setup.config.poll == Poll::Auto
            && self.clock.dilation() == 1.0
            && ![libc::SCHED_FIFO, libc::SCHED_RR].contains(&policy)
    }

    /// Tells the host if that changed what it can see.
    pub(super) fn reopen_endpoints(&mut self) {
        self.addresses.reopen(&self.waiter.poller);
        self.addresses.tell(&mut self.host);
        if sees_packets(self.addresses.best().ok()) != self.host.settings().control.sees_packets {
            self.configure_host();
        }
    }
}

fn sees_packets(best: Option<&Endpoint>) -> bool {
    best.is_some_and(|endpoint| endpoint.sees_packets().is_ok())
}

/// Puts this thread under `SCHED_FIFO`, or with 0 back under the usual policy.
fn schedule(priority: u8) -> std::io::Result<()> {
    let policy = if priority > 0 { libc::SCHED_FIFO } else { libc::SCHED_OTHER };
    let parameters = libc::sched_param { sched_priority: priority.into() };
    // SAFETY: the parameters outlive the call, and 0 names the calling thread.
    let result = unsafe { libc::sched_setscheduler(0, policy, &parameters) };
    if result == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()) }
}
