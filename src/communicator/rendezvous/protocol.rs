//! What ranks and the hub say to each other: one JSON value to a line.

use super::super::Error;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::TcpStream;
use std::time::Duration;

/// How long ranks have to answer a roll call.
pub const ROLL_CALL: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Hello {
    pub token: String,
    pub rank: usize,
    pub ranks: usize,
    pub place: String,
    pub settings: BTreeMap<String, String>,
    /// Why this rank cannot take part.
    pub fault: Option<Verdict>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToHub {
    Hello(Hello),
    Post {
        to: Vec<usize>,
        key: String,
        value: Value,
    },
    /// Something is wrong, and another rank may be the cause.
    Suspect(String),
    /// This rank is the cause.
    Abort(Verdict),
    /// Answers a roll call. A rank that waits for others is not what holds the job up.
    Here {
        is_waiting: bool,
    },
    Goodbye,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromHub {
    /// Every rank has arrived.
    Welcome,
    Post {
        from: usize,
        key: String,
        value: Value,
    },
    RollCall,
    Verdict(Verdict),
}

/// Why the job ends.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Verdict {
    pub reason: String,
    pub is_bad_input: bool,
}

impl From<&Error> for Verdict {
    fn from(error: &Error) -> Self {
        Self { reason: error.to_string(), is_bad_input: error.is_bad_input() }
    }
}

impl Verdict {
    pub fn failed(reason: String) -> Self {
        Self { reason, is_bad_input: false }
    }

    pub fn bad_input(reason: String) -> Self {
        Self { reason, is_bad_input: true }
    }

    pub fn error(&self) -> Error {
        let reason = self.reason.clone();
        if self.is_bad_input { Error::Usage(reason) } else { Error::Failed(reason) }
    }
}

pub fn line(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}

pub fn send(mut stream: &TcpStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&line(message)?)
}

/// Keeps a peer that does not read from blocking its writer for ever.
pub fn configure(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_write_timeout(Some(5 * ROLL_CALL))
}
