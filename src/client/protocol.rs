//! What crosses the daemon's socket: one JSON value a line.
//!
//! A connection opens with a [`Greeting`] and gets one [`Answer`]. A paced process then sends
//! [`Update`]s, and hears only empty lines, which ring its doorbell.

use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::settings::{Adjustment, Change};
use super::status::{DeviceStatus, FullStatus};
use rocecc_core::cc;
use rocecc_core::paths::Label;
use rocecc_core::units::Bytes;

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
        read_greeting(line)
    }
}

fn read_greeting<R: DeserializeOwned>(line: &[u8]) -> Result<R, String> {
    let unreadable = |error| format!("unreadable request: {error}");
    let Greeting { version, request } = serde_json::from_slice(line).map_err(unreadable)?;
    if version != VERSION {
        return Err(format!("the daemon speaks protocol version {VERSION}, not {version}"));
    }
    serde_json::from_value(request).map_err(unreadable)
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Join(Join),
    Status,
    Set(Change),
}

/// Every [`Request`], spelt alike, and those that an older daemon refuses.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AnyRequest {
    Join(Join),
    Status,
    Set(Change),
    Adjust(Adjustment),
}

impl AnyRequest {
    /// The request in a greeting's `line`, or the reason to refuse it.
    pub fn read(line: &[u8]) -> Result<Self, String> {
        read_greeting(line)
    }
}

/// What an operator's request gets. It also reads as an [`Answer`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FullAnswer {
    Status(Box<FullStatus>),
    Refused(String),
}

/// A process asks to be paced. Its user comes from the socket.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Join {
    pub job: String,
    /// An algorithm for this connection's flows, in place of the device's.
    pub cc: Option<cc::Name>,
    /// Reports carry times, so both sides must count alike.
    pub dilation: f64,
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

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Update {
    Register(FlowId, Registration),
    /// A flow that is older than this connection, and so has counts from before it.
    Resume(FlowId, Registration),
    Deregister(FlowId),
}

/// A flow's place in its connection's memory. The generation tells it from the slot's past users.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FlowId {
    pub slot: u32,
    /// Never zero, which is what an unused slot holds.
    pub generation: u32,
}

/// A connected QP, as its move to RTR described it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Registration {
    pub port: u8,
    pub gid: [u8; 16],
    pub peer_gid: [u8; 16],
    pub qpn: u32,
    pub peer_qpn: u32,
    pub mtu: Bytes,
    pub traffic_class: u8,
    pub flow_label: u32,
}

/// What else a flow's probes must know to meet the queues that its data meets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traits {
    pub service_level: u8,
    /// Its bulk requests are READs, so its data comes from the peer.
    pub reads: bool,
    pub path: PathState,
    /// The daemon's label that it has, in place of the registration's.
    pub label: Option<Label>,
    /// Its library undoes the offsets that a peer's library puts into immediates.
    pub decodes_offsets: bool,
}

/// What the daemon may do about a flow's path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PathState {
    /// Nothing: the program chose it, or the library is an older one.
    #[default]
    Own,
    /// It waits for a label to connect with.
    Placing,
    Movable,
    /// Its driver cannot move a connected QP.
    Immovable,
}

impl Traits {
    pub fn new(service_level: u8, reads: bool) -> Self {
        Self { service_level: service_level & 0xf, reads, ..Self::default() }
    }
}

impl Registration {
    pub fn address(&self) -> IpAddr {
        Ipv6Addr::from(self.gid).to_canonical()
    }

    pub fn peer_address(&self) -> IpAddr {
        Ipv6Addr::from(self.peer_gid).to_canonical()
    }
}
