//! What a paced process says of its QPs.

use std::net::{IpAddr, Ipv6Addr};

use serde::{Deserialize, Serialize};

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

/// What its probes must know to meet the queues that its data meets, and what operators are shown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traits {
    pub service_level: u8,
    /// Its bulk requests are READs, so its data comes from the peer.
    pub reads: bool,
    pub lanes: u8,
    /// A bit for each lane that is avoided.
    pub avoided: u16,
    /// How often one of its QPs has been given another path, up to [`Traits::MOVES_WRAP`].
    pub moves: u8,
    /// Its driver cannot do that.
    pub cannot_move: bool,
}

impl Traits {
    pub const MOVES_WRAP: u8 = 16;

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
