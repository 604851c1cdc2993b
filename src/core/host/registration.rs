//! What a paced process says of its QPs.

use std::net::{IpAddr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use crate::paths::Label;
use crate::units::Bytes;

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
