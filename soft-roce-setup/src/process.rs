//! Child processes: ones that cannot outlive us, and tools that run to their end.

#![allow(unsafe_code)]

use anyhow::{Context, Result, bail};
use nix::sys::{prctl, signal::Signal};
use std::io::{self, Write};
use std::os::fd::RawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

/// A child that is killed when this value is dropped, or when the thread that spawned it ends in
/// any way, SIGKILL included.
pub struct Tied(pub Child);

impl Tied {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let parent = nix::unistd::getpid();
        // SAFETY: the closure makes two system calls, and neither allocates nor takes a lock.
        unsafe {
            command.pre_exec(move || {
                prctl::set_pdeathsig(Signal::SIGKILL)?;
                let orphaned = nix::unistd::getppid() != parent;
                if orphaned { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) }
            });
        }
        Ok(Self(command.spawn().with_context(|| cannot_start(command))?))
    }
}

impl Drop for Tied {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Lets the child keep `descriptors` under the same numbers.
pub fn pass_descriptors(command: &mut Command, descriptors: Vec<RawFd>) {
    // SAFETY: `fcntl` is async-signal-safe, and with F_SETFD it touches no memory.
    unsafe {
        command.pre_exec(move || {
            for &descriptor in &descriptors {
                nix::errno::Errno::result(libc::fcntl(descriptor, libc::F_SETFD, 0))?;
            }
            Ok(())
        });
    }
}

/// Moves the calling thread to SCHED_FIFO.
pub fn run_in_real_time(priority: i32) -> io::Result<()> {
    let parameters = libc::sched_param { sched_priority: priority };
    // SAFETY: the pointer is to a live value of the type that the call reads.
    let result = unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO, &parameters) };
    Ok(nix::errno::Errno::result(result).map(drop)?)
}

/// Starts the child under SCHED_FIFO, where that is permitted.
pub fn start_in_real_time(command: &mut Command, priority: i32) {
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    unsafe {
        command.pre_exec(move || {
            let _ = run_in_real_time(priority);
            Ok(())
        });
    }
}

/// A system program, also where PATH leaves out the `sbin` folders.
pub fn tool(name: &str) -> Command {
    let mut command = Command::new(name);
    command.env("PATH", search_path()).env("LC_ALL", "C");
    command
}

/// One of rocecc's own programs: the one beside this one, else the one on PATH.
pub fn sibling(name: &str) -> Result<PathBuf> {
    let beside = std::env::current_exe()?.with_file_name(name);
    let path = search_path();
    let on_path = std::env::split_paths(&path).map(|folder| folder.join(name));
    std::iter::once(beside).chain(on_path).find(|file| file.is_file()).with_context(|| {
        format!("{name} is neither beside rocecc-lab nor on PATH: build or install it")
    })
}

/// Runs `command` to its end on `input`, and returns its output.
pub fn output(command: &mut Command, input: &[u8]) -> Result<Vec<u8>> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().with_context(|| cannot_start(command))?;
    let stdin = child.stdin.take();
    let result = std::thread::scope(|scope| {
        scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input)));
        child.wait_with_output()
    })?;
    if !result.status.success() {
        let message = String::from_utf8_lossy(&result.stderr);
        bail!("{} failed: {}", command.get_program().display(), message.trim());
    }
    Ok(result.stdout)
}

/// The status as a shell reports it.
pub fn exit_code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

fn search_path() -> String {
    let own = std::env::var("PATH").map(|path| path + ":").unwrap_or_default();
    own + "/usr/sbin:/usr/bin:/sbin:/bin"
}

fn cannot_start(command: &Command) -> String {
    format!(
        "cannot start {} (docs/lab.md lists what the lab needs)",
        command.get_program().display()
    )
}
