//! How commands reach the lab that is up: one line of JSON each way, on a socket that only root can open.

use super::{Action, STATE_FOLDER};
use crate::failure::bad_input;
use crate::setup::Setup;
use crate::switch::Faults;
use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Configure {
        setup: Setup,
        capture: Option<PathBuf>,
    },
    /// Completes the capture, and stops adding to it.
    EndCapture,
    /// Answered with `switch::Counters`.
    Counters,
    /// Answered with `report::Traces`, on the clock of the hosts.
    History,
    Faults(Faults),
    /// Answered with the daemon's process id, if it runs.
    Daemon {
        host: usize,
        action: Action,
    },
    Down,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done(serde_json::Value),
    BadInput(String),
    Failed(String),
}

pub fn socket() -> PathBuf {
    Path::new(STATE_FOLDER).join("control")
}

pub fn is_up() -> bool {
    UnixStream::connect(socket()).is_ok()
}

pub fn ask<T: DeserializeOwned>(request: &Request) -> Result<T> {
    let stream = UnixStream::connect(socket())
        .context("no lab is up for this user: use this inside `rocecc-lab exec` or `shell`, or as root after `up`")?;
    write_line(&stream, request)?;
    match read_line(&stream).context("the lab gave no answer")? {
        Reply::Done(value) => Ok(serde_json::from_value(value)?),
        Reply::BadInput(message) => Err(bad_input(message)),
        Reply::Failed(message) => Err(anyhow!(message)),
    }
}

pub(super) fn write_line(mut stream: &UnixStream, value: &impl Serialize) -> Result<()> {
    Ok(stream.write_all((serde_json::to_string(value)? + "\n").as_bytes())?)
}

pub(super) fn read_line<T: DeserializeOwned>(stream: &UnixStream) -> Result<T> {
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}
