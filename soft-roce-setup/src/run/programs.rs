//! Starts the programs that play a scenario's jobs, as `[host] program` asks.

use crate::failure::bad_input;
use crate::lab::{STATE_FOLDER, network};
use crate::process::{self, Tied};
use crate::setup::{Setup, Source};
use anyhow::Result;
use rocecc_client::clock::DILATION_VARIABLE;
use rocecc_core::cc;
use rocecc_model::scenario::{Invalid, Job, Program, Scenario};
use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// Each is a process of its own.
const MAX_MEMBERS: usize = 128;

/// Refuses jobs that unmodified programs cannot play under the algorithm `cc`.
pub fn ensure_playable(scenario: &Scenario, cc: cc::Name) -> Result<()> {
    if scenario.host.program != Program::Unmodified {
        return Ok(());
    }
    let refuse = |key: &str, message| Err(bad_input(scenario.explain(Invalid::new(key, message))));
    let has_own_cc = |job: &&Job| is_paced(job, cc) && job.cc.is_some_and(|own| own != cc);
    if let Some(job) = scenario.jobs.iter().find(has_own_cc) {
        let message = format!(
            "an unmodified program runs its host's algorithm, here {cc}; remove this key, or set host.program=rocecc"
        );
        return refuse(&format!("job.{}.cc", job.name), message);
    }
    match members(scenario).count() {
        ..=MAX_MEMBERS => Ok(()),
        count => refuse(
            "host.program",
            format!(
                "the jobs have {count} members in all; allowed in the lab: up to {MAX_MEMBERS}"
            ),
        ),
    }
}

/// Fails at once if `rocecc run` has no library to preload.
pub fn ensure_library() -> Result<()> {
    process::output(rocecc_run()?.args(["--", "/bin/true"]), b"").map(drop)
}

fn rocecc_run() -> Result<Command> {
    // Where one from `cargo install` unpacks its library.
    const CACHE: &str = "XDG_CACHE_HOME";
    let mut command = isolated(&process::sibling("rocecc")?);
    command.arg("run").envs(std::env::var_os(CACHE).map(|folder| (CACHE, folder)));
    Ok(command)
}

/// The first of them writes `result`, and all write their errors to `log`.
pub fn start(setup: &Setup, result: &Path, log: &File) -> Result<Vec<Tied>> {
    let (scenario, file) = (setup.source.load()?, file_of(&setup.source)?);
    let allreduce = process::sibling("rocecc-allreduce")?;
    let spawn = |command: &mut Command| {
        command.arg("--scenario").arg(&file).arg("--json").arg(result);
        command.args(setup.source.overrides.iter().map(|setting| format!("--set={setting}")));
        command.args(["--seed", &setup.seed.to_string()]);
        command.env(DILATION_VARIABLE, setup.dilation.to_string());
        Tied::spawn(command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log.try_clone()?))
    };
    if scenario.host.program != Program::Unmodified {
        let devices: Vec<_> = (0..scenario.fabric.hosts).map(network::device).collect();
        return Ok(vec![spawn(isolated(&allreduce).args(["--devices", &devices.join(",")]))?]);
    }
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
    let ranks = members(&scenario).count();
    let start_member = |(rank, (job, host)): (usize, (&Job, usize))| {
        let mut command = isolated(&allreduce);
        if is_paced(job, setup.cc) {
            command = rocecc_run()?;
            // It never reads an immediate's `byte_len`, so its writes may be split as NCCL's are.
            command.args(["--split-imm", "--"]).arg(&allreduce);
        }
        command.env("ROCECC_JOB", &job.name).args(["--rank-per-member", "--unpaced"]).args([
            format!("--rank={rank}"),
            format!("--nranks={ranks}"),
            format!("--master={}", Ipv4Addr::LOCALHOST),
            format!("--port={port}"),
            format!("--ib-dev={}", network::device(host)),
        ]);
        spawn(&mut command)
    };
    members(&scenario).enumerate().map(start_member).collect()
}

/// Each job with each of its hosts, in the order of `--rank-per-member`.
fn members(scenario: &Scenario) -> impl Iterator<Item = (&Job, usize)> {
    scenario.jobs.iter().flat_map(|job| job.hosts.iter().map(move |&host| (job, host)))
}

fn is_paced(job: &Job, cc: cc::Name) -> bool {
    job.paced && job.cc.unwrap_or(cc) != cc::Name::None
}

/// The user's own settings for real devices, or a launcher's, must not reach the lab's.
fn isolated(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear();
    command
}

/// The user's own file if we can see it, since the scenario may name files beside it.
fn file_of(source: &Source) -> Result<PathBuf> {
    let is_same = |text: String| text.trim_start_matches('\u{feff}') == source.text;
    if Path::new(&source.name).is_file() && fs::read_to_string(&source.name).is_ok_and(is_same) {
        return Ok(source.name.clone().into());
    }
    let copy = Path::new(STATE_FOLDER).join("scenario.toml");
    fs::write(&copy, &source.text)?;
    Ok(copy)
}
