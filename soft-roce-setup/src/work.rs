//! What a user asks of the lab, wherever the lab runs: in a fresh virtual machine, or here.

use crate::lab::protocol::{self, Request};
use crate::lab::service::Service;
use crate::process::{self, Tied};
use crate::setup::Setup;
use crate::{run, switch, vm};
use anyhow::{Context, Result};
use rocecc_client::clock::DILATION_VARIABLE;
use rocecc_model::report::Run;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::io::{ErrorKind, IsTerminal};
use std::path::Path;
use std::process::Command;

#[derive(Debug, Serialize, Deserialize)]
pub enum Work {
    Exec {
        setup: Setup,
        command: Vec<OsString>,
    },
    /// As `Exec`, once systemd has started as process 1.
    Systemd {
        setup: Setup,
        command: Vec<OsString>,
    },
    Shell {
        setup: Setup,
    },
    /// Each setup's jobs, one setup after the other.
    Run {
        setups: Vec<Setup>,
    },
}

/// News from `Work::Run`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// The payload that the current run has delivered so far.
    Delivered(u64),
    Finished(Box<Run>),
}

impl Work {
    pub fn is_interactive(&self) -> bool {
        matches!(self, Self::Shell { .. })
    }

    /// Whether it runs the user's own programs, which may write to the current folder.
    pub fn writes_files(&self) -> bool {
        !matches!(self, Self::Run { .. })
    }

    /// Uses the lab that is up, if there is one, else a virtual machine.
    pub fn perform(
        self,
        shape: vm::Shape,
        pcap: Option<&Path>,
        on_event: &mut dyn FnMut(Event),
    ) -> Result<u8> {
        let create = |path: &Path| {
            switch::create_capture(path).map_err(|error| crate::failure::cannot_write(path, error))
        };
        let capture = pcap.map(create).transpose()?;
        if protocol::is_up() && !matches!(self, Self::Systemd { .. }) {
            return self
                .perform_here(pcap.map(std::path::absolute).transpose()?.as_deref(), on_event);
        }
        vm::perform(self, shape, capture, on_event)
    }

    pub fn perform_in_guest(
        &self,
        capture: Option<&Path>,
        on_event: &mut dyn FnMut(Event),
    ) -> Result<u8> {
        let service = Service::new()?;
        std::thread::spawn(move || crate::failure::status(service.run().map(|()| 0)));
        self.perform_here(capture, on_event)
    }

    fn perform_here(&self, capture: Option<&Path>, on_event: &mut dyn FnMut(Event)) -> Result<u8> {
        let status = match self {
            Self::Exec { setup, command } => exec(setup, capture, command),
            Self::Systemd { setup, command } => {
                await_systemd().and_then(|()| exec(setup, capture, command))
            }
            Self::Shell { setup } => exec(setup, capture, &shell()),
            Self::Run { setups } => run::perform(setups, capture, on_event).map(|()| 0),
        };
        // The command may have taken the lab down, which also completes the capture.
        let ended = if capture.is_some() && protocol::is_up() {
            protocol::ask(&Request::EndCapture)
        } else {
            Ok(())
        };
        status.and_then(|status| ended.map(|()| status))
    }
}

pub fn configure(setup: &Setup, capture: Option<&Path>) -> Result<()> {
    protocol::ask(&Request::Configure {
        setup: setup.clone(),
        capture: capture.map(Path::to_owned),
    })
}

fn exec(setup: &Setup, capture: Option<&Path>, command: &[OsString]) -> Result<u8> {
    configure(setup, capture)?;
    let (program, arguments) = command.split_first().context("no command")?;
    let mut command = Command::new(program);
    command.args(arguments).env(DILATION_VARIABLE, setup.dilation.to_string());
    match Tied::spawn(&mut command) {
        Ok(mut child) => Ok(process::exit_code(child.0.wait()?)),
        // The statuses of a shell that cannot run a command.
        Err(error) => {
            let cause = error.downcast::<std::io::Error>()?;
            eprintln!("rocecc-lab: cannot run {}: {cause}", program.display());
            Ok(if cause.kind() == ErrorKind::NotFound { 127 } else { 126 })
        }
    }
}

fn shell() -> Vec<OsString> {
    // The guest's terminal is nobody's controlling terminal yet, and job control needs that.
    let takes_terminal =
        std::io::stdin().is_terminal() && nix::unistd::tcgetpgrp(std::io::stdin()).is_err();
    let words: &[&str] = if takes_terminal { &["setsid", "--ctty", "bash"] } else { &["bash"] };
    words.iter().map(OsString::from).collect()
}

fn await_systemd() -> Result<()> {
    while !Path::new("/run/systemd/private").exists() {
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    process::output(process::tool("systemctl").args(["start", "basic.target"]), b"").map(drop)
}
