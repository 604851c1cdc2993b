//! The virtual machine, for hosts whose kernel has no Soft-RoCE. This file is the host's side.

mod channel;
pub mod guest;
mod kernel;
mod qemu;
mod streams;
mod system;

pub use qemu::{DEFAULT_CPU_MODEL, Shape};

use crate::interrupt;
use crate::work::{Event, Work};
use anyhow::{Context, Result, bail};
use channel::{BLOCK, Sender, Stream};
use nix::sys::termios::{self, SetArg, Termios};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, IsTerminal, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::SystemTime;

/// All that the guest is told.
#[derive(Debug, Serialize, Deserialize)]
struct Job {
    work: Work,
    folder: PathBuf,
    environment: Vec<(OsString, OsString)>,
    date: SystemTime,
    capture: bool,
    /// Rows and columns, if the work gets a terminal.
    terminal: Option<(u16, u16)>,
}

/// Does `work` in a fresh machine, passes its output on, and returns its exit status.
pub fn perform(
    work: Work,
    shape: Shape,
    capture: Option<File>,
    on_event: &mut dyn FnMut(Event),
) -> Result<u8> {
    let interactive = work.is_interactive() && io::stdin().is_terminal();
    let job = Job {
        folder: std::env::current_dir()?,
        environment: std::env::vars_os().collect(),
        date: SystemTime::now(),
        capture: capture.is_some(),
        terminal: interactive.then(|| console::Term::stdout().size()),
        work,
    };
    let mut machine = qemu::Machine::start(&shape, job.work.writes_files().then_some(&job.folder))?;
    let program = [std::env::current_exe()?.as_os_str().as_bytes(), b"\n"].concat();
    machine.port.write_all(&program)?;
    let sender = Sender::new(machine.port.try_clone()?);
    sender.send(Stream::Job, &serde_json::to_vec(&job)?)?;
    // Reading a terminal that the command may not want would stop a background job.
    if interactive || (job.work.writes_files() && !io::stdin().is_terminal()) {
        std::thread::spawn(move || forward_input(&sender));
    } else {
        sender.send(Stream::Stdin, &[])?;
    }
    let _raw = interactive.then(RawTerminal::enter).transpose()?;
    relay(&machine.port, capture, on_event)?
        .ok_or_else(|| machine.explain(anyhow::anyhow!("the guest stopped before its work ended")))
}

/// Hands out what the guest sends until its exit status comes, or the guest is gone.
fn relay(
    port: &UnixStream,
    mut capture: Option<File>,
    on_event: &mut dyn FnMut(Event),
) -> Result<Option<u8>> {
    let mut port = BufReader::with_capacity(BLOCK, port);
    while let Ok((stream, payload)) = channel::receive(&mut port) {
        match (stream, &mut capture) {
            (Stream::Stdout, _) => {
                io::stdout().write_all(&payload).and_then(|()| io::stdout().flush())?
            }
            (Stream::Stderr, _) => io::stderr().write_all(&payload)?,
            (Stream::Capture, Some(file)) => {
                file.write_all(&payload).context("cannot write the capture")?
            }
            (Stream::Event, _) => on_event(serde_json::from_slice(&payload)?),
            (Stream::Exit, _) => return Ok(payload.first().copied()),
            _ => bail!("the guest sent an unexpected {stream:?} frame"),
        }
        interrupt::check()?;
    }
    Ok(None)
}

fn forward_input(sender: &Sender<UnixStream>) {
    let mut block = vec![0; BLOCK];
    loop {
        let length = io::stdin().read(&mut block).unwrap_or(0);
        if sender.send(Stream::Stdin, &block[..length]).is_err() || length == 0 {
            return;
        }
    }
}

/// While it lives, every key goes to the guest, Ctrl-C included.
struct RawTerminal(Termios);

impl RawTerminal {
    fn enter() -> nix::Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        termios::cfmakeraw(&mut raw);
        termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &self.0);
    }
}
