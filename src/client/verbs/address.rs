//! The values that say where packets go and how they travel.

use rocecc_core::units::Bytes;
use rocecc_core::wire::TrafficClass;
use serde::{Deserialize, Serialize};
use std::{fmt, net::IpAddr, net::Ipv6Addr, str::FromStr};

/// A RoCE v2 address: an IPv6 address, or an IPv4 address mapped into one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Gid(pub Ipv6Addr);

impl Gid {
    pub fn ip(self) -> IpAddr {
        self.0.to_canonical()
    }

    /// Routers do not forward such an address.
    pub fn is_link_local(self) -> bool {
        match self.ip() {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        }
    }
}

impl From<IpAddr> for Gid {
    fn from(ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => Self(ip.to_ipv6_mapped()),
            IpAddr::V6(ip) => Self(ip),
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ip().fmt(f)
    }
}

/// The largest payload of one packet.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "u32", into = "u32")]
pub struct Mtu(u32);

impl Mtu {
    pub const MIN: Self = Self(256);
    pub const MAX: Self = Self(4096);
    /// What the kernel sets aside for headers when it derives a port's MTU from its interface's.
    pub const HEADERS: u32 = 96;

    pub fn bytes(self) -> Bytes {
        Bytes::new(self.0.into())
    }

    pub fn get(self) -> usize {
        self.0 as usize
    }

    /// The next smaller MTU.
    pub fn halved(self) -> Option<Self> {
        Self::try_from(self.0 / 2).ok()
    }

    pub(super) fn from_code(code: u32) -> Self {
        Self(128 << code.clamp(1, 5))
    }

    pub(super) fn code(self) -> u32 {
        self.0.ilog2() - 7
    }
}

impl TryFrom<u32> for Mtu {
    type Error = &'static str;

    fn try_from(bytes: u32) -> Result<Self, Self::Error> {
        if bytes.is_power_of_two() && (Self::MIN.0..=Self::MAX.0).contains(&bytes) {
            Ok(Self(bytes))
        } else {
            Err("a RoCE MTU is 256, 512, 1024, 2048 or 4096")
        }
    }
}

impl From<Mtu> for u32 {
    fn from(mtu: Mtu) -> u32 {
        mtu.0
    }
}

impl FromStr for Mtu {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::try_from(text.trim().parse().unwrap_or(0u32))
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The way to a peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Route {
    pub gid: Gid,
    pub class: TrafficClass,
    pub service_level: u8,
    /// 20 bits that choose a connection's UDP source port, and so its ECMP path. With 0 the
    /// kernel derives them from the two QP numbers.
    pub flow_label: u32,
    pub hop_limit: u8,
}

impl Route {
    pub fn new(gid: Gid, class: TrafficClass) -> Self {
        Self { gid, class, service_level: 0, flow_label: 0, hop_limit: 64 }
    }
}
