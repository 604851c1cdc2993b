//! The guest's side: its first process, and the one that does the job.

use super::channel::{self, Sender, Stream};
use super::streams::Streams;
use super::{Job, system};
use crate::work::Work;
use anyhow::{Context, Result, ensure};
use nix::unistd::{getpid, getppid};
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;

/// Process 1. It starts [`serve`] and reaps orphans, or leaves that to systemd.
pub fn init() -> Result<u8> {
    ensure!(getpid().as_raw() == 1, "this command is only for the lab's virtual machine");
    let mut port = File::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let job: Job = serde_json::from_slice(&channel::receive(&mut port)?.1)?;
    system::set_up(&job)?;
    let program = std::env::current_exe()?;
    let mut path = program.with_file_name("").components().as_path().as_os_str().to_owned();
    let inherited = job.environment.iter().find(|(name, _)| name == "PATH");
    path.push(":");
    path.push(inherited.map_or("/usr/bin".as_ref(), |(_, value)| value.as_os_str()));
    path.push(":/usr/sbin:/sbin");
    std::fs::write(JOB_FILE, serde_json::to_vec(&job)?)?;
    let mut guest = Command::new(program);
    guest.arg("guest").env_clear().envs(job.environment).env("PATH", path).current_dir(&job.folder);
    let guest = guest.spawn()?.id();
    if matches!(job.work, Work::Systemd { .. }) {
        system::prepare_systemd()?;
        let error =
            Command::new(system::SYSTEMD).arg("--unit=basic.target").stdin(Stdio::null()).exec();
        return Err(error).context("cannot start systemd");
    }
    while nix::sys::wait::wait()?.pid().is_none_or(|pid| pid.as_raw() as u32 != guest) {}
    anyhow::bail!("the guest's main process has ended")
}

const JOB_FILE: &str = "/run/rocecc-lab-job.json";

/// Does the job, with its streams connected to the host's. The host then ends the machine.
pub fn serve() -> Result<u8> {
    ensure!(getppid().as_raw() == 1, "this command is only for the lab's virtual machine");
    let job: Job = serde_json::from_slice(&std::fs::read(JOB_FILE)?)?;
    std::fs::remove_file(JOB_FILE)?;
    let port = File::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let sender = Arc::new(Sender::new(port.try_clone()?));
    let streams = Streams::connect(port, &sender, job.terminal, job.capture)?;
    let mut on_event = |event| {
        let _ = serde_json::to_vec(&event).map(|event| sender.send(Stream::Event, &event));
    };
    let status =
        crate::failure::status(job.work.perform_in_guest(streams.capture(), &mut on_event));
    nix::unistd::sync();
    streams.drain();
    sender.send(Stream::Exit, &[status])?;
    loop {
        std::thread::park();
    }
}
