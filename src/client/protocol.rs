//! What crosses the daemon's socket: one JSON value a line.
//!
//! A connection opens with a [`Greeting`] and gets one [`Answer`]. A paced process then sends
//! [`Update`]s, and hears [`Relayed`] offers and empty lines, which ring its doorbell.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::settings::Change;
use super::status::DeviceStatus;
use super::topic::Topic;
use rocecc_core::cc;
pub use rocecc_core::host::{Registration, Traits};
use rocecc_core::paths::PathReport;

/// Covers these messages and the layout of shared memory. The two sides must match exactly.
pub const VERSION: u32 = 1;
/// The longest line that the daemon reads.
pub const MAX_LINE: usize = 4096;
/// Moves the folder of the daemon's sockets.
pub const RUN_DIR_VARIABLE: &str = "ROCECC_RUN_DIR";
const DEFAULT_RUN_DIR: &str = "/run/rocecc";

/// The folder of the daemon's sockets.
pub fn run_dir() -> PathBuf {
    let moved = std::env::var_os(RUN_DIR_VARIABLE).filter(|dir| !dir.is_empty());
    moved.map_or_else(|| DEFAULT_RUN_DIR.into(), PathBuf::from)
}

pub fn socket_path(run_dir: &Path, device: &str) -> PathBuf {
    run_dir.join(format!("{device}.sock"))
}

/// A message with its line ending.
pub fn line(message: &impl Serialize) -> Vec<u8> {
    // Only a map whose keys are not strings can fail, and no message holds one.
    let mut line = serde_json::to_vec(message).unwrap_or_default();
    line.push(b'\n');
    line
}

/// Every version keeps `version` where it is, so that a mismatch can always be named.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Greeting<R = Request> {
    pub version: u32,
    pub request: R,
}

impl Greeting {
    pub fn new(request: Request) -> Self {
        Self { version: VERSION, request }
    }

    /// The request in `line`, or the reason to refuse it.
    pub fn read(line: &[u8]) -> Result<Request, String> {
        let unreadable = |error| format!("unreadable request: {error}");
        let Greeting { version, request } = serde_json::from_slice(line).map_err(unreadable)?;
        if version != VERSION {
            return Err(format!("the daemon speaks protocol version {VERSION}, not {version}"));
        }
        serde_json::from_value(request).map_err(unreadable)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Join(Join),
    Status,
    Set(Change),
    /// The status, with more about one job.
    Read(Topic),
}

/// A process asks to be paced. Its user comes from the socket.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Join {
    pub job: String,
    /// An algorithm for this connection's flows, in place of the device's.
    pub cc: Option<cc::Name>,
    /// Reports carry times, so both sides must count alike.
    pub dilation: f64,
    /// The version of the NCCL that the process has loaded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nccl: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    /// Comes with two descriptors: the shared memory, and the daemon's doorbell.
    Welcome {
        cc: cc::Name,
        observe_only: bool,
    },
    Status(Box<DeviceStatus>),
    Refused(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Update {
    Register(FlowId, Registration),
    /// A flow that is older than this connection, and so has counts from before it.
    Resume(FlowId, Registration),
    Deregister(FlowId),
    Offer(Relayed),
    Paths(FlowId, PathReport),
}

/// The bytes of an [`Offer`](rocecc_core::paths::Offer), to or from the other end of a flow.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Relayed(pub FlowId, pub Vec<u8>);

/// A flow's place in its connection's memory. The generation tells it from the slot's past users.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FlowId {
    pub slot: u32,
    /// Never zero, which is what an unused slot holds.
    pub generation: u32,
}
