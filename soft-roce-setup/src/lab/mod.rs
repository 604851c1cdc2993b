//! The lab itself: hosts, switch and daemons, in the kernel that this process runs on.

mod daemons;
pub mod network;
pub mod protocol;
pub mod rxe;
pub mod service;

pub use daemons::Action;

use crate::setup::Setup;
use crate::switch::Switch;
use anyhow::{Context, Result, ensure};
use daemons::Daemons;
use network::Network;
use std::path::Path;

/// Holds the control socket, the daemons' config and their logs.
pub const STATE_FOLDER: &str = "/run/rocecc-lab";

pub fn ensure_root(command: &str) -> Result<()> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "`rocecc-lab {command}` changes this machine's network: run it as root"
    );
    Ok(())
}

struct Lab {
    daemons: Option<Daemons>,
    switch: Option<Switch>,
    network: Network,
}

impl Lab {
    fn new() -> Result<Self> {
        Ok(Self { daemons: None, switch: None, network: Network::new()? })
    }

    /// Starts afresh: empty queues, counters at zero, and daemons that remember nothing.
    fn configure(&mut self, setup: &Setup, capture: Option<&Path>) -> Result<()> {
        let scenario = setup.source.load()?;
        (self.daemons, self.switch) = (None, None);
        self.network.arrange(scenario.fabric.hosts, scenario.fabric.mtu)?;
        self.switch = Some(Switch::start(&scenario, setup, self.network.taps(), capture)?);
        let daemons = self.daemons.insert(Daemons::new(&scenario, setup)?);
        if setup.daemons { daemons.start_all() } else { Ok(()) }
    }

    fn switch(&self) -> Result<&Switch> {
        self.switch.as_ref().context(UNCONFIGURED)
    }

    fn daemons(&mut self) -> Result<&mut Daemons> {
        self.daemons.as_mut().context(UNCONFIGURED)
    }

    /// Refuses while a program still uses one of the devices.
    fn prepare_to_stop(&mut self) -> Result<()> {
        self.daemons = None;
        self.network.ensure_unused()
    }

    fn stop(self) -> Result<()> {
        drop((self.daemons, self.switch));
        self.network.remove()
    }
}

const UNCONFIGURED: &str = "the lab is only partly up: run `rocecc-lab up` again";
