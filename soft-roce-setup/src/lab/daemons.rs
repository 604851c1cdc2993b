//! One `roceccd` per host.

use super::STATE_FOLDER;
use super::network::{self, MAX_HOSTS, SWITCH_ADDRESS};
use crate::failure::bad_input;
use crate::process::{self, Tied};
use crate::setup::Setup;
use anyhow::{Result, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rocecc_core::paths::Paths;
use rocecc_model::scenario::{Program, Scenario};
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// Where programs look for daemons by default.
const RUN_FOLDER: &str = "/run/rocecc";

/// Below the switch, above the programs that they pace.
const PRIORITY: i32 = 40;
const START_TIMEOUT: Duration = Duration::from_secs(3_600);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(5);

#[derive(Debug, Clone, Copy, clap::ValueEnum, Serialize, Deserialize)]
pub enum Action {
    /// Print its process id; fail if it does not run
    Pid,
    /// Start it, unless it runs, and wait for its socket
    Start,
    /// End it with SIGTERM
    Stop,
    /// End it with SIGKILL
    Kill,
    /// Stop it and start it
    Restart,
    /// Suspend it with SIGSTOP
    Freeze,
    /// Resume it with SIGCONT
    Thaw,
}

pub struct Daemons(Vec<Option<Tied>>);

impl Daemons {
    /// Writes the config, and forgets what earlier daemons were told.
    pub fn new(scenario: &Scenario, setup: &Setup) -> Result<Self> {
        remove_sockets();
        let _ = fs::remove_dir_all(state_file("settings"));
        fs::create_dir_all(state_file("settings"))?;
        fs::write(state_file("roceccd.toml"), config(scenario, setup)?)?;
        for host in 0..scenario.fabric.hosts {
            File::create(log(host))?;
        }
        Ok(Self((0..scenario.fabric.hosts).map(|_| None).collect()))
    }

    pub fn start_all(&mut self) -> Result<()> {
        (0..self.0.len()).try_for_each(|host| self.spawn(host))?;
        (0..self.0.len()).try_for_each(|host| self.await_socket(host))
    }

    /// Returns the daemon's process id, if it runs afterwards.
    pub fn act(&mut self, host: usize, action: Action) -> Result<Option<u32>> {
        if host >= self.0.len() {
            return Err(bad_input(format!(
                "there is no host {host}; allowed: 0 to {}",
                self.0.len() - 1
            )));
        }
        match action {
            Action::Pid => {}
            Action::Start if self.pid(host).is_some() => {}
            Action::Start | Action::Restart => {
                self.stop(host);
                self.spawn(host)?;
                self.await_socket(host)?;
            }
            Action::Stop => self.stop(host),
            Action::Kill => self.0[host] = None,
            Action::Freeze => self.signal(host, Signal::SIGSTOP),
            Action::Thaw => self.signal(host, Signal::SIGCONT),
        }
        Ok(self.pid(host))
    }

    fn pid(&mut self, host: usize) -> Option<u32> {
        let Tied(child) = self.0[host].as_mut()?;
        matches!(child.try_wait(), Ok(None)).then(|| child.id())
    }

    fn signal(&mut self, host: usize, signal: Signal) {
        if let Some(pid) = self.pid(host) {
            let _ = kill(Pid::from_raw(pid as i32), signal);
        }
    }

    fn stop(&mut self, host: usize) {
        self.signal(host, Signal::SIGTERM);
        self.signal(host, Signal::SIGCONT);
        wait_until(STOP_TIMEOUT, || self.pid(host).is_none());
        self.0[host] = None;
    }

    fn spawn(&mut self, host: usize) -> Result<()> {
        let _ = fs::remove_file(socket(host));
        let log = File::options().append(true).create(true).open(log(host))?;
        let mut command = Command::new(process::sibling("roceccd")?);
        command
            .arg("--config")
            .arg(state_file("roceccd.toml"))
            .args(["--device", &network::device(host)]);
        command.args(["--metrics", &network::metrics_address(host).to_string()]);
        command
            .env_remove("ROCECC_RUN_DIR")
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log);
        process::start_in_real_time(&mut command, PRIORITY);
        self.0[host] = Some(Tied::spawn(&mut command)?);
        Ok(())
    }

    fn await_socket(&mut self, host: usize) -> Result<()> {
        wait_until(START_TIMEOUT, || socket(host).exists() || self.pid(host).is_none());
        if !socket(host).exists() {
            let log = fs::read_to_string(log(host)).unwrap_or_default();
            bail!("the daemon of host {host} did not start: {}", log.trim_end());
        }
        Ok(())
    }
}

/// Clears up after daemons that were killed. A socket that answers is someone else's.
pub fn remove_sockets() {
    let is_dead = |socket: &PathBuf| {
        let attempt = std::os::unix::net::UnixStream::connect(socket);
        attempt.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
    };
    for socket in (0..MAX_HOSTS).map(socket).filter(is_dead) {
        let _ = fs::remove_file(socket);
    }
}

fn config(scenario: &Scenario, setup: &Setup) -> Result<String> {
    let control = &scenario.control;
    let peers: Vec<_> = (0..scenario.fabric.hosts).map(network::address).collect();
    let mut table = toml::Table::try_from(serde_json::json!({
        "cc": setup.cc,
        "link_rate": scenario.fabric.link_rate,
        "observe_only": false,
        "expose": "all",
        "signals": control.signals,
        "interleave": control.interleave,
        "switches": [SWITCH_ADDRESS],
        "peers": peers,
        "state_dir": state_file("settings"),
    }))?;
    table.insert("dilation".into(), setup.dilation.into());
    // The program that plays unmodified jobs takes its flow labels from the seed, and must get lanes.
    let replace_labels =
        scenario.paths.replace_labels || scenario.host.program == Program::Unmodified;
    let paths = Paths { replace_labels, ..scenario.paths };
    if paths != Paths::default() {
        table.insert("paths".into(), toml::Value::try_from(paths)?);
    }
    if !scenario.policy.is_empty() {
        table.insert("policy".into(), toml::Value::try_from(&scenario.policy)?);
    }
    table.extend(control.probe_cpu.map(|share| ("probe_cpu".into(), share.into())));
    if let Some(chunk) = control.chunk {
        table.insert("chunk".into(), toml::Value::try_from(chunk)?);
    }
    table.extend(toml::Table::try_from(&control.params)?);
    Ok(table.to_string())
}

fn wait_until(timeout: Duration, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() && start.elapsed() < timeout {
        std::thread::sleep(POLL);
    }
}

fn state_file(name: &str) -> PathBuf {
    Path::new(STATE_FOLDER).join(name)
}

fn log(host: usize) -> PathBuf {
    state_file(&format!("{}.log", network::device(host)))
}

fn socket(host: usize) -> PathBuf {
    Path::new(RUN_FOLDER).join(format!("{}.sock", network::device(host)))
}
