//! `rocecc-lab`: real Soft-RoCE hosts on a modelled switch. `docs/lab.md` is its manual.

mod cli;
mod failure;
mod interrupt;
mod lab;
mod process;
mod run;
mod setup;
mod switch;
mod vm;
mod work;

use anyhow::{Context, Result};
use clap::Parser;
use cli::{Command, LabOptions, MachineOptions};
use lab::protocol::{self, Request};
use lab::{Action, rxe, service};
use rocecc_client::clock::DILATION_VARIABLE;
use rocecc_model::scenario::Document;
use std::path::Path;
use std::process::ExitCode;
use work::Work;

fn main() -> ExitCode {
    rocecc_manual::write_if_asked::<Command>();
    failure::status(dispatch(Command::parse())).into()
}

fn dispatch(command: Command) -> Result<u8> {
    match command {
        Command::Run { scenarios, options } => {
            let documents: Result<Vec<_>, _> =
                scenarios.iter().map(|path| Document::read(path)).collect();
            return run::compare(&documents.map_err(failure::bad_input)?, &options);
        }
        Command::Demo(options) => return run::demo(options),
        Command::Exec { lab, machine, systemd: false, command } => {
            return enter(Work::Exec { setup: lab.setup()?, command }, machine);
        }
        Command::Exec { lab, machine, systemd: true, command } => {
            let setup = setup::Setup { daemons: false, ..lab.setup()? };
            return enter(
                Work::Systemd { setup, command },
                MachineOptions { realtime: true, ..machine },
            );
        }
        Command::Shell { lab, machine } => {
            return enter(
                Work::Shell { setup: lab.setup()? },
                MachineOptions { realtime: true, ..machine },
            );
        }
        Command::Up(options) => up(&options)?,
        Command::Down => lab::ensure_root("down").and_then(|()| service::down())?,
        Command::Attach { interface } => println!("{} is on {interface}", rxe::attach(&interface)?),
        Command::Detach { interface } => println!("{} is removed", rxe::detach(&interface)?),
        Command::Counters => {
            println!("{:#}", protocol::ask::<serde_json::Value>(&Request::Counters)?)
        }
        Command::Daemon { host, action } => {
            let pid: Option<u32> = protocol::ask(&Request::Daemon { host, action })?;
            if matches!(action, Action::Pid) {
                println!(
                    "{}",
                    pid.with_context(|| format!("the daemon of host {host} is not running"))?
                );
            }
        }
        Command::Faults(faults) => protocol::ask(&Request::Faults(faults))?,
        Command::Init => return vm::guest::init(),
        Command::Guest => return vm::guest::serve(),
        Command::Serve => return service::serve_in_background(),
    }
    Ok(0)
}

fn enter(work: Work, machine: MachineOptions) -> Result<u8> {
    if std::env::current_dir()? == Path::new("/") && !protocol::is_up() {
        return Err(failure::bad_input(
            "the guest may write to the current folder: start it from one other than /",
        ));
    }
    work.perform(machine.shape(), machine.pcap.as_deref(), &mut |_| {})
}

fn up(options: &LabOptions) -> Result<()> {
    let setup = options.setup()?;
    lab::ensure_root("up")?;
    let is_new = !protocol::is_up();
    if is_new {
        service::start_in_background()?;
    }
    work::configure(&setup, None).inspect_err(|_| {
        if is_new {
            let _ = service::down();
        }
    })?;
    let last = setup.source.load()?.fabric.hosts - 1;
    eprintln!(
        "The lab is up: rxe0 to rxe{last}, at 10.77.0.1 to {}. Programs need:",
        lab::network::address(last)
    );
    println!("export {DILATION_VARIABLE}={}", setup.dilation);
    Ok(())
}
