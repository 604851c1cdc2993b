//! `--devices`: a rank on each, as a process of its own on this host.

use crate::{args::Args, site::Site};
use anyhow::Context;
use nix::sys::signal::Signal;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use rocecc::communicator::{Launch, Meeting, Variables};
use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

/// Tells a started process its rank and the meeting's port.
const RANK_VARIABLE: &str = "ROCECC_STARTED_AS";

/// How long the other ranks get to report, once one has failed.
const TIME_TO_REPORT: Duration = Duration::from_secs(5);

pub fn start_ranks(args: &Args, variables: &Variables) -> anyhow::Result<ExitCode> {
    // One message for a bad device, rather than one from each rank.
    for rank in 0..args.devices.len() {
        Site::read(args, variables, rank)?.open(rank)?;
    }
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, args.port.unwrap_or(0)));
    let listener = listener.context("cannot listen on the loopback interface")?;
    let port = listener.local_addr()?.port();
    let token = RandomState::new().hash_one(port).to_string();
    // Rank 0 inherits the socket, so that nobody can take its port in between.
    let mut input = Some(Stdio::from(OwnedFd::from(listener)));
    let start = |rank| {
        Command::new(std::env::current_exe()?)
            .args(std::env::args_os().skip(1))
            .env(RANK_VARIABLE, format!("{rank}:{port}"))
            .env("ROCECC_TOKEN", &token)
            .stdin(input.take().unwrap_or_else(Stdio::null))
            .spawn()
    };
    let ranks: Result<_, _> = (0..args.devices.len()).map(start).collect();
    await_ranks(ranks.context("cannot start a rank")?)
}

fn await_ranks(mut ranks: Vec<Child>) -> anyhow::Result<ExitCode> {
    let (mut worst, mut failed_at) = (0, None::<Instant>);
    while !ranks.is_empty() {
        match failed_at {
            None => drop(waitid(Id::All, WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT)),
            Some(time) if time.elapsed() > TIME_TO_REPORT => {
                ranks.iter_mut().try_for_each(|rank| rank.kill().and(rank.wait().map(drop)))?;
            }
            Some(_) => std::thread::sleep(Duration::from_millis(20)),
        }
        ranks.retain_mut(|rank| {
            let Ok(Some(status)) = rank.try_wait() else {
                return true;
            };
            if !status.success() {
                worst = worst.max(if status.code() == Some(2) { 2 } else { 1 });
                failed_at.get_or_insert_with(Instant::now);
            }
            false
        });
    }
    Ok(ExitCode::from(worst))
}

fn started_as(args: &Args, variables: &Variables) -> Option<(usize, u16)> {
    let (rank, port) = variables.get(RANK_VARIABLE)?.split_once(':')?;
    Some((rank.parse().ok().filter(|&rank| rank < args.devices.len())?, port.parse().ok()?))
}

/// This process's place, if [`start_ranks`] started it.
pub fn launch(args: &Args, variables: &Variables) -> Option<Launch> {
    let (rank, _) = started_as(args, variables)?;
    // A rank must not outlive the process that the user knows of.
    let _ = nix::sys::prctl::set_pdeathsig(Signal::SIGKILL);
    let launch = Launch::given(rank, args.devices.len(), "--devices", variables);
    Some(Launch { local_rank: rank, master: Some(Ipv4Addr::LOCALHOST.to_string()), ..launch })
}

/// Points a started rank at the socket that was opened for it.
pub fn adopt(meeting: &mut Meeting, args: &Args, variables: &Variables) {
    if let Some((rank, port)) = started_as(args, variables) {
        meeting.port = port;
        let inherited = (rank == 0).then(|| std::io::stdin().as_fd().try_clone_to_owned().ok());
        meeting.listener = inherited.flatten().map(TcpListener::from);
    }
}
