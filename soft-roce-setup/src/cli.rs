//! The command line.

use crate::failure::bad_input;
use crate::lab::Action;
use crate::setup::{self, MAX_DILATION, Setup, Source};
use crate::switch::Faults;
use crate::vm::{DEFAULT_CPU_MODEL, Shape};
use anyhow::Result;
use clap::{Args, Parser};
use rocecc_core::cc;
use rocecc_model::scenario::{Override, Scenario, Sweep};
use std::ffi::OsString;
use std::path::PathBuf;

/// Soft-RoCE hosts, a modelled switch and a roceccd per host, in a virtual machine
///
/// Host N has the device rxeN and the address 10.77.0.<N+1>. Where a lab is up already, as inside
/// `exec` or after `up`, commands use that lab and start no machine.
#[derive(Debug, Parser)]
#[command(name = "rocecc-lab", version)]
pub enum Command {
    /// Run the jobs of scenarios, and compare algorithms
    Run {
        /// Scenarios, as TOML files
        #[arg(value_name = "SCENARIO", required = true)]
        scenarios: Vec<PathBuf>,
        #[command(flatten)]
        options: RunOptions,
    },
    /// Run an allreduce whose flows collide: without rocecc, with more QPs, and with rocecc
    Demo(RunOptions),
    /// Run a command in the lab, as root, and pass on its output and exit status
    ///
    /// The command sees this machine's files, but only what it writes in the current folder lasts.
    Exec {
        #[command(flatten)]
        lab: LabOptions,
        #[command(flatten)]
        machine: MachineOptions,
        /// Start systemd as process 1 first. Implies --realtime and --no-daemons
        #[arg(long)]
        systemd: bool,
        /// The command and its arguments
        #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Open a shell in the lab, on the real-time clock
    Shell {
        #[command(flatten)]
        lab: LabOptions,
        #[command(flatten)]
        machine: MachineOptions,
    },
    /// Bring up a lab that stays, on this machine's own kernel, or reset the one that is up
    Up(LabOptions),
    /// Take that lab down, and undo its changes to the network
    Down,
    /// Put a plain Soft-RoCE device on a network interface
    Attach {
        /// For example eth0
        interface: String,
    },
    /// Remove the Soft-RoCE device of a network interface
    Detach {
        /// For example eth0
        interface: String,
    },
    /// Print the counters of the lab that is up, as JSON
    Counters,
    /// Start, stop or suspend one host's daemon in the lab that is up
    Daemon {
        /// The host, counted from 0
        host: usize,
        /// What to do to its daemon
        action: Action,
    },
    /// Stage faults in the network of the lab that is up; with no flag, end them all
    Faults(Faults),
    #[command(hide = true)]
    Init,
    #[command(hide = true)]
    Guest,
    #[command(hide = true)]
    Serve,
}

#[derive(Debug, Args)]
pub struct RunOptions {
    /// Algorithms to compare, one run each [default: the scenario's control.cc]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub cc: Vec<cc::Name>,
    /// Overrides a key of the scenario, such as fabric.pfc=false or job.train.size=8MiB
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<Override>,
    /// Runs once for each value of a key. Several sweeps give every combination
    #[arg(long, value_name = "KEY=a,b,...")]
    pub sweep: Vec<Sweep>,
    /// Seeds for ECMP, marking, loss and the jobs, one run each
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "1")]
    pub seed: Vec<u64>,
    /// How many times slower than real the fabric runs [default: as slow as the guest needs]
    #[arg(long, value_name = "FACTOR", value_parser = dilation)]
    pub dilation: Option<f64>,
    /// How many guests share the runs [default: one per core, up to 4]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..))]
    pub guests: Option<u8>,
    /// Writes the results as JSON
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Writes the results as a page with plots
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    #[command(flatten)]
    pub machine: MachineOptions,
}

#[derive(Debug, Args)]
pub struct LabOptions {
    /// Takes the fabric and control tables from this file [default: 4 hosts at 20Mbps, undilated]
    #[arg(long, value_name = "FILE")]
    scenario: Option<PathBuf>,
    /// The daemons' algorithm [default: the scenario's control.cc]
    #[arg(long, value_name = "NAME")]
    cc: Option<cc::Name>,
    /// Overrides a key of the scenario, such as fabric.hosts=8
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<Override>,
    /// The seed for ECMP, marking and loss
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// How many times slower than real the fabric runs [default: as a scenario needs, else 1]
    #[arg(long, value_name = "FACTOR", value_parser = dilation)]
    dilation: Option<f64>,
    /// Starts no roceccd
    #[arg(long)]
    no_daemons: bool,
}

#[derive(Debug, Args)]
pub struct MachineOptions {
    /// Captures every frame that leaves a switch, stamped with fabric time
    #[arg(long, value_name = "FILE")]
    pub pcap: Option<PathBuf>,
    /// Lets the guest's clock follow the host's, in place of counting instructions
    #[arg(long)]
    pub realtime: bool,
    /// The guest's processors
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=16))]
    pub cpus: u8,
    /// The processor that QEMU emulates, such as Haswell for programs that need AVX2
    #[arg(long, value_name = "NAME", default_value = DEFAULT_CPU_MODEL)]
    pub cpu_model: String,
}

impl LabOptions {
    pub fn setup(&self) -> Result<Setup> {
        let scenario = match &self.scenario {
            Some(path) => Scenario::load(path, &self.set),
            None => Scenario::from_text("the default fabric", setup::DEFAULT_FABRIC, &self.set),
        };
        let scenario = scenario.map_err(bad_input)?;
        Ok(Setup {
            source: Source::of(&scenario)?,
            cc: self.cc.unwrap_or(scenario.control.cc),
            seed: self.seed,
            dilation: match (self.dilation, &self.scenario) {
                (Some(dilation), _) => dilation,
                (None, Some(_)) => setup::dilation_for(&scenario)?,
                (None, None) => 1.0,
            },
            daemons: !self.no_daemons,
            every_signal: true,
        })
    }
}

impl MachineOptions {
    pub fn shape(&self) -> Shape {
        Shape { cpus: self.cpus, cpu_model: self.cpu_model.clone(), realtime: self.realtime }
    }
}

fn dilation(text: &str) -> Result<f64, String> {
    let allowed = |factor: &f64| (1.0..=MAX_DILATION).contains(factor);
    text.parse().ok().filter(allowed).ok_or(format!("give a number from 1 to {MAX_DILATION}"))
}
