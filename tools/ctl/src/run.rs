//! `rocecc run`: an unmodified verbs program, paced.
#![allow(unsafe_code)]

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitCode, ExitStatus};

use anyhow::{Result, bail};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use crate::{BadInput, library};

/// What launchers and schedulers send to end or warn a job.
const PASSED_ON: [Signal; 7] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
];

#[derive(clap::Args)]
pub struct Args {
    /// Splits every WRITE with immediate, not only NCCL's. The receiver's byte_len is then that of
    /// the last piece
    #[arg(long)]
    split_imm: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Returns the program's exit status, or 128 plus the signal that ended it.
pub fn run(args: &Args) -> Result<ExitCode> {
    let program = Path::new(&args.command[0]);
    // The library writes to it when a QP connects, in the program or in any child.
    let witness = File::from(memfd_create("rocecc-witness", MFdFlags::MFD_CLOEXEC)?);
    let witness_path = format!("/proc/{}/fd/{}", std::process::id(), witness.as_raw_fd());
    let mut command = Command::new(program);
    command
        .args(&args.command[1..])
        .env("LD_PRELOAD", preloads(&library::find()?)?)
        .env("ROCECC_WITNESS", witness_path);
    if args.split_imm {
        command.env("ROCECC_SPLIT_IMM", "1");
    }

    let (child, signals) = spawn(command)
        .map_err(|error| BadInput(format!("cannot run {}: {error}", program.display())))?;
    let status = wait(child, &signals)?;
    if witness.metadata()?.len() == 0 {
        let _ = writeln!(
            io::stderr(),
            "rocecc: not paced: {}: it connected no RC QP through libibverbs on this host",
            program.display()
        );
    }
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(ExitCode::from(code.unwrap_or(1) as u8))
}

/// The library comes after the user's own, because a sanitizer insists on being first.
fn preloads(library: &Path) -> Result<OsString> {
    if library.to_string_lossy().contains([' ', ':']) {
        bail!(
            "LD_PRELOAD cannot name {}: move it to a path with no space or colon",
            library.display()
        );
    }
    let own = std::env::var_os("LD_PRELOAD").filter(|own| !own.is_empty());
    let all: Vec<OsString> = own.into_iter().chain([library.into()]).collect();
    Ok(all.join(OsStr::new(":")))
}

fn spawn(mut command: Command) -> io::Result<(Child, SignalFd)> {
    let watched: SigSet = PASSED_ON.into_iter().chain([Signal::SIGCHLD]).collect();
    let mask = watched.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let signals = SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC)?;
    // SAFETY: both calls are plain system calls, which are allowed between fork and exec.
    unsafe {
        command.pre_exec(move || {
            // SIGKILL cannot be passed on in any other way.
            set_pdeathsig(Signal::SIGKILL)?;
            Ok(mask.thread_set_mask()?)
        });
    }
    Ok((command.spawn()?, signals))
}

fn wait(mut child: Child, signals: &SignalFd) -> Result<ExitStatus> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        // One from the terminal, which has a positive code, has reached the program already.
        if let Ok(Some(info)) = signals.read_signal()
            && info.ssi_code <= 0
        {
            let signal = Signal::try_from(info.ssi_signo as i32)?;
            let _ = kill(Pid::from_raw(child.id() as i32), signal);
        }
    }
}
