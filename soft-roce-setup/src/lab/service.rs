//! The thread or process that owns the lab, and answers requests about it.

use super::protocol::{self, Reply, Request};
use super::{Lab, STATE_FOLDER, network};
use crate::failure::BadInput;
use anyhow::{Context, Result, bail};
use serde_json::{Value, to_value};
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const READY: &str = "ready";

pub struct Service {
    lab: Lab,
    listener: UnixListener,
    _lock: File,
}

impl Service {
    pub fn new() -> Result<Self> {
        let lock = lock()?;
        let lab = Lab::new().inspect_err(|_| drop(clean_up()))?;
        let _ = fs::remove_file(protocol::socket());
        let listener = UnixListener::bind(protocol::socket())?;
        fs::set_permissions(protocol::socket(), fs::Permissions::from_mode(0o600))?;
        Ok(Self { lab, listener, _lock: lock })
    }

    /// Serves until the lab is taken down. The daemons end with the calling thread.
    pub fn run(mut self) -> Result<()> {
        loop {
            let (stream, _) = self.listener.accept()?;
            stream.set_read_timeout(Some(REQUEST_TIMEOUT))?;
            let Ok(request) = protocol::read_line(&stream) else {
                continue;
            };
            let outcome = self.answer(&request);
            if matches!(request, Request::Down) && outcome.is_ok() {
                drop(self.listener);
                let outcome = self.lab.stop().and_then(|()| clean_up());
                return protocol::write_line(&stream, &reply(outcome.map(|()| Value::Null)));
            }
            let _ = protocol::write_line(&stream, &reply(outcome));
        }
    }

    fn answer(&mut self, request: &Request) -> Result<Value> {
        let lab = &mut self.lab;
        Ok(match request {
            Request::Configure { setup, capture } => {
                to_value(lab.configure(setup, capture.as_deref())?)
            }
            Request::EndCapture => to_value(lab.switch()?.end_capture()?),
            Request::Counters => to_value(lab.switch()?.counters()),
            Request::History => to_value(lab.switch()?.history()),
            Request::Faults(faults) => {
                lab.switch()?.stage(*faults);
                Ok(Value::Null)
            }
            Request::Daemon { host, action } => to_value(lab.daemons()?.act(*host, *action)?),
            Request::Down => to_value(lab.prepare_to_stop()?),
        }?)
    }
}

/// The body of the background process behind `up`.
pub fn serve_in_background() -> Result<u8> {
    nix::unistd::setsid()?;
    std::env::set_current_dir("/")?;
    let service = Service::new()?;
    eprintln!("{READY}");
    nix::unistd::dup2_stderr(File::create(Path::new(STATE_FOLDER).join("lab.log"))?)?;
    service.run().map(|()| 0)
}

/// Starts a lab that outlives this process.
pub fn start_in_background() -> Result<()> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("serve").stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
    let stderr = command.spawn()?.stderr.context("no pipe to the lab's process")?;
    let said = BufReader::new(stderr).lines().collect::<Result<Vec<_>, _>>()?.join("\n");
    if said != READY {
        bail!("{}", said.trim_start_matches("rocecc-lab: "));
    }
    Ok(())
}

/// Takes the lab down, or clears up after one that was killed.
pub fn down() -> Result<()> {
    if protocol::is_up() {
        return protocol::ask(&Request::Down);
    }
    let _lock = lock()?;
    clean_up()
}

fn lock() -> Result<File> {
    fs::create_dir_all(STATE_FOLDER)?;
    let folder = File::open(STATE_FOLDER)?;
    folder.try_lock().ok().context("another lab is starting or stopping on this machine")?;
    Ok(folder)
}

fn clean_up() -> Result<()> {
    network::restore()?;
    super::daemons::remove_sockets();
    Ok(fs::remove_dir_all(STATE_FOLDER)?)
}

fn reply(outcome: Result<Value>) -> Reply {
    match outcome {
        Ok(value) => Reply::Done(value),
        Err(error) if error.is::<BadInput>() => Reply::BadInput(format!("{error:#}")),
        Err(error) => Reply::Failed(format!("{error:#}")),
    }
}
