//! The `[fabric]` table.

use serde::Deserialize;

use super::document::within;
use super::{Invalid, MAX_HOSTS};
use rocecc_core::keyword_enum;
use rocecc_core::units::{Bytes, Rate, Span, wire_bytes};

const MTUS: [u64; 5] = [256, 512, 1024, 2048, 4096];
const MAX_TRUNKS: usize = 65_536;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topology {
    Star,
    /// Two switches and a trunk, with the first half of the hosts on the left.
    Dumbbell,
    /// Every top-of-rack switch has one trunk to every spine. Hosts fill the racks in order.
    Clos {
        tors: usize,
        spines: usize,
    },
}

/// RED marking. What is left out follows the link's rate and the algorithm.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ecn {
    pub kmin: Option<Bytes>,
    pub kmax: Option<Bytes>,
    pub pmax: Option<f64>,
}

/// When a switch pauses the sender on one of its ports, and when it lets it resume.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pause {
    /// The share of the free pool that a port at a host's rate may hold: a power of two.
    pub alpha: f64,
    /// The most that a port may hold of the pool, however much of it is free.
    pub xoff: Option<Bytes>,
    /// How far below its threshold a paused port must drain.
    pub xon_offset: Bytes,
}

impl Default for Pause {
    fn default() -> Self {
        Self { alpha: 0.125, xoff: None, xon_offset: Bytes::kib(3) }
    }
}

impl Pause {
    pub(super) fn check(&self) -> Result<(), Invalid> {
        if !(0..=7).any(|halvings| self.alpha == 0.5f64.powi(halvings)) {
            let message = "allowed: 1, 0.5, 0.25, 0.125 and so on, down to 0.0078125";
            return Err(Invalid::new("alpha", message));
        }
        if let Some(xoff) = self.xoff {
            within("xoff", xoff, Bytes::kib(1)..=Bytes::mib(2048))?;
        }
        within("xon_offset", self.xon_offset, Bytes::ZERO..=Bytes::mib(2048)).map(drop)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Fabric {
    pub topology: Topology,
    pub hosts: usize,
    pub link_rate: Rate,
    pub link_delay: Span,
    pub trunk_rate: Rate,
    pub trunk_delay: Span,
    /// RoCE payload bytes per packet.
    pub mtu: u32,
    pub pfc: bool,
    /// Shared by the ports of one switch.
    pub buffer: Bytes,
    /// The chance that a packet is lost at random.
    pub loss: f64,
    pub ecn: Ecn,
}

impl Fabric {
    /// The switch, counted from 0, that `host` is cabled to.
    pub fn edge_switch(&self, host: usize) -> usize {
        match self.topology {
            Topology::Star => 0,
            Topology::Dumbbell => host / self.hosts.div_ceil(2),
            Topology::Clos { tors, .. } => host / self.hosts.div_ceil(tors),
        }
    }

    /// How long `size` bytes take on an idle fabric, until the last acknowledgement.
    pub fn ideal_completion(&self, from: usize, to: usize, size: Bytes) -> Span {
        let trunks = match self.topology {
            _ if self.edge_switch(from) == self.edge_switch(to) => 0,
            Topology::Clos { .. } => 2,
            _ => 1,
        };
        let mtu = Bytes::new(self.mtu.into());
        let packet = wire_bytes(size.min(mtu), mtu);
        let slowest =
            if trunks == 0 { self.link_rate } else { self.link_rate.min(self.trunk_rate) };
        let propagation = (self.link_delay * 2 + self.trunk_delay * trunks) * 2;
        let first_packet = (packet / self.link_rate) * 2 + (packet / self.trunk_rate) * trunks;
        propagation + first_packet + (wire_bytes(size, mtu) - packet) / slowest
    }
}

keyword_enum! {
    enum Shape {
        Star = "star",
        Dumbbell = "dumbbell",
        Clos = "clos",
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Keys {
    topology: Option<Shape>,
    hosts: usize,
    tors: Option<usize>,
    spines: Option<usize>,
    link_rate: Rate,
    link_delay: Option<Span>,
    trunk_rate: Option<Rate>,
    trunk_delay: Option<Span>,
    mtu: Option<Bytes>,
    pfc: Option<bool>,
    buffer: Option<Bytes>,
    loss: Option<f64>,
    #[serde(default)]
    ecn: Ecn,
    #[serde(default)]
    pub(super) pause: Pause,
    #[serde(default)]
    pub(super) routing: crate::fabric::Routing,
}

impl Keys {
    pub fn check(self) -> Result<Fabric, Invalid> {
        let rate = |key, rate| within(key, rate, Rate::mbps(1.0)..=Rate::gbps(12_800.0));
        let delay = |key, delay| within(key, delay, Span::ZERO..=Span::secs(1));
        let link_delay = self.link_delay.unwrap_or(Span::micros(1));
        let mtu = self.mtu.unwrap_or(Bytes::kib(4));
        if !MTUS.contains(&mtu.get()) {
            let message =
                format!("{} is not a RoCE MTU; allowed: 256, 512, 1024, 2048, 4096", mtu.get());
            return Err(Invalid::new("mtu", message));
        }
        Ok(Fabric {
            hosts: within("hosts", self.hosts, 2..=MAX_HOSTS)?,
            topology: self.topology()?,
            link_rate: rate("link_rate", self.link_rate)?,
            link_delay: delay("link_delay", link_delay)?,
            trunk_rate: rate("trunk_rate", self.trunk_rate.unwrap_or(self.link_rate))?,
            trunk_delay: delay("trunk_delay", self.trunk_delay.unwrap_or(link_delay))?,
            mtu: mtu.get() as u32,
            pfc: self.pfc.unwrap_or(true),
            buffer: within(
                "buffer",
                self.buffer.unwrap_or(Bytes::mib(12)),
                mtu * 4..=Bytes::mib(64 << 10),
            )?,
            loss: within("loss", self.loss.unwrap_or(0.0), 0.0..=0.5)?,
            ecn: self.ecn.check().map_err(|invalid| invalid.under("ecn"))?,
        })
    }

    fn topology(&self) -> Result<Topology, Invalid> {
        let needed = |key, count: Option<usize>, most| {
            let count = count.ok_or_else(|| Invalid::new(key, "a clos topology needs this key"))?;
            within(key, count, 1..=most)
        };
        match self.topology.unwrap_or(Shape::Star) {
            Shape::Star => Ok(Topology::Star),
            Shape::Dumbbell => Ok(Topology::Dumbbell),
            Shape::Clos => {
                let tors = needed("tors", self.tors, self.hosts)?;
                let spines = needed("spines", self.spines, (MAX_TRUNKS / tors).min(1024))?;
                Ok(Topology::Clos { tors, spines })
            }
        }
    }
}

impl Ecn {
    fn check(self) -> Result<Self, Invalid> {
        if let Some(pmax) = self.pmax {
            within("pmax", pmax, 0.0..=1.0)?;
        }
        match self.kmin.zip(self.kmax) {
            Some((kmin, kmax)) if kmin > kmax => {
                Err(Invalid::new("kmin", format!("{kmin} is above kmax; allowed: 0B to {kmax}")))
            }
            _ => Ok(self),
        }
    }
}
