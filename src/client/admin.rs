//! Asking a running daemon for its status, and changing its settings.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::connection::connect_without_waiting;
use super::protocol::{Answer, Greeting, Request, line, socket_path};
use super::settings::Change;
use super::status::DeviceStatus;

const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no daemon answers at {}: {cause}", socket.display())]
    Unreachable { socket: PathBuf, cause: io::Error },
    /// The daemon's own words.
    #[error("{0}")]
    Refused(String),
}

/// The devices that have a socket in `run_dir`, in order.
pub fn devices(run_dir: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(run_dir).into_iter().flatten().flatten();
    let mut devices: Vec<String> = entries
        .filter_map(|entry| Some(entry.file_name().to_str()?.strip_suffix(".sock")?.to_owned()))
        .collect();
    devices.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
    devices
}

pub fn status(run_dir: &Path, device: &str) -> Result<DeviceStatus, Error> {
    ask(run_dir, device, Request::Status)
}

/// Returns the status after the change.
pub fn set(run_dir: &Path, device: &str, change: &Change) -> Result<DeviceStatus, Error> {
    ask(run_dir, device, Request::Set(change.clone()))
}

pub fn ask(run_dir: &Path, device: &str, request: Request) -> Result<DeviceStatus, Error> {
    let socket = socket_path(run_dir, device);
    let cause = match connect_without_waiting(&socket).and_then(|to| exchange(to, request)) {
        Ok(Answer::Status(status)) => return Ok(*status),
        Ok(Answer::Refused(reason)) => return Err(Error::Refused(reason)),
        Ok(Answer::Welcome { .. }) => io::ErrorKind::InvalidData.into(),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
        Err(error) => error,
    };
    Err(Error::Unreachable { socket, cause })
}

fn exchange(mut stream: UnixStream, request: Request) -> io::Result<Answer> {
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    stream.write_all(&line(&Greeting::new(request)))?;
    let mut answer = Vec::new();
    BufReader::new(stream).read_until(b'\n', &mut answer)?;
    Ok(serde_json::from_slice(&answer)?)
}
