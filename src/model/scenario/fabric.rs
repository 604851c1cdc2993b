//! The `[fabric]` table.

use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;

use super::document::within;
use super::{Invalid, Listed, MAX_HOSTS};
use rocecc_core::keyword_enum;
use rocecc_core::units::{Bytes, Rate, Span, wire_bytes};

const MTUS: [u64; 5] = [256, 512, 1024, 2048, 4096];
const MAX_TRUNKS: usize = 65_536;
const MAX_GPUS: usize = 1_024;
const USUAL_GPUS: usize = 8;
/// Half the ports of a 64-port switch.
const USUAL_SERVERS_PER_TOR: usize = 32;
/// An H100's, in each direction.
const USUAL_NVLINK_RATE: Rate = Rate::gbps(3_600.0);

#[derive(Clone, Debug, PartialEq)]
pub enum Topology {
    Star,
    /// Two switches and a trunk, with the first half of the hosts on the left.
    Dumbbell,
    Clos(Clos),
    Listed(Arc<Listed>),
}

/// Every top-of-rack switch has one trunk to every spine of its pod. Servers fill the racks in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Clos {
    /// Over all pods.
    pub tors: usize,
    /// In each pod.
    pub spines: usize,
    pub pods: usize,
    /// How many core switches join the n-th spines of all pods. None if there is one pod.
    pub cores: usize,
    /// How many ToRs share a server's NICs, one each. It is 1 unless the fabric is rail-optimised.
    pub rails: usize,
}

impl Clos {
    pub fn pod_of(&self, tor: usize) -> usize {
        tor / (self.tors / self.pods)
    }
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
    /// The NICs, each of which is a host to the switches. A server's are numbered in a row.
    pub hosts: usize,
    /// In each server. Every GPU has a NIC.
    pub gpus: usize,
    /// Of each GPU, in each direction.
    pub nvlink_rate: Rate,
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
    pub fn servers(&self) -> usize {
        self.hosts / self.gpus
    }

    /// The switch, counted from 0, that `host` is cabled to.
    pub fn edge_switch(&self, host: usize) -> usize {
        let (server, servers) = (host / self.gpus, self.servers());
        match &self.topology {
            Topology::Star => 0,
            Topology::Dumbbell => server / servers.div_ceil(2),
            Topology::Clos(Clos { tors, rails, .. }) => {
                server / servers.div_ceil(tors / rails) * rails + host % rails
            }
            Topology::Listed(listed) => listed.edge_switch(host),
        }
    }

    /// Whether a server's NICs are on different switches.
    pub fn has_rails(&self) -> bool {
        self.gpus > 1 && self.edge_switch(0) != self.edge_switch(1)
    }

    /// The NIC by which NCCL sends from GPU `from` to GPU `to` of another server. On rails the data
    /// first crosses NVLink to the receiver's rail, which NCCL calls PXN.
    pub fn nic_towards(&self, from: usize, to: usize) -> usize {
        if self.has_rails() { from - from % self.gpus + to % self.gpus } else { from }
    }

    /// How long `size` bytes take on an idle fabric, until the last acknowledgement.
    pub fn ideal_completion(&self, from: usize, to: usize, size: Bytes) -> Span {
        let mtu = Bytes::new(self.mtu.into());
        let packet = wire_bytes(size.min(mtu), mtu);
        let tors = [from, to].map(|host| self.edge_switch(host));
        let trunks = match &self.topology {
            Topology::Listed(listed) => {
                let path = listed.path(from, to).unwrap_or_default();
                let rest = (wire_bytes(size, mtu) - packet) / path.bottleneck();
                return path.round_trip(packet, Bytes::ZERO) + rest;
            }
            _ if tors[0] == tors[1] => 0,
            Topology::Clos(clos) if clos.pod_of(tors[0]) != clos.pod_of(tors[1]) => 4,
            Topology::Clos(_) => 2,
            _ => 1,
        };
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
        Rail = "rail",
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Keys {
    topology: Option<Shape>,
    file: Option<String>,
    hosts: Option<usize>,
    gpus: Option<usize>,
    nvlink_rate: Option<Rate>,
    tors: Option<usize>,
    spines: Option<usize>,
    pods: Option<usize>,
    cores: Option<usize>,
    link_rate: Option<Rate>,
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
    pub fn check(mut self, folder: &Path) -> Result<Fabric, Invalid> {
        let listed = self.read_file(folder)?;
        let rate = |key, rate| within(key, rate, Rate::mbps(1.0)..=Rate::gbps(12_800.0));
        let delay = |key, delay| within(key, delay, Span::ZERO..=Span::secs(1));
        let link_delay = self.link_delay.unwrap_or(Span::micros(1));
        let mtu = self.mtu.unwrap_or(Bytes::kib(4));
        if !MTUS.contains(&mtu.get()) {
            let message =
                format!("{} is not a RoCE MTU; allowed: 256, 512, 1024, 2048, 4096", mtu.get());
            return Err(Invalid::new("mtu", message));
        }
        let needed = |key| Invalid::new(key, "a fabric needs this key, or a topology `file`");
        let link_rate = self.link_rate.ok_or_else(|| needed("link_rate"))?;
        let usual_gpus = if self.topology == Some(Shape::Rail) { USUAL_GPUS } else { 1 };
        let gpus = within("gpus", self.gpus.unwrap_or(usual_gpus), 1..=MAX_GPUS)?;
        let servers = self.hosts.ok_or_else(|| needed("hosts"))?;
        let servers = within("hosts", servers, 2usize.div_ceil(gpus)..=MAX_HOSTS / gpus)?;
        let nvlink_rate = self.nvlink_rate.unwrap_or(USUAL_NVLINK_RATE);
        Ok(Fabric {
            hosts: servers * gpus,
            gpus,
            nvlink_rate: within("nvlink_rate", nvlink_rate, Rate::mbps(1.0)..=Rate::gbps(1e6))?,
            topology: match listed {
                Some(listed) => Topology::Listed(Arc::new(listed)),
                None => self.topology(servers, gpus)?,
            },
            link_rate: rate("link_rate", link_rate)?,
            link_delay: delay("link_delay", link_delay)?,
            trunk_rate: rate("trunk_rate", self.trunk_rate.unwrap_or(link_rate))?,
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

    /// Reads the topology file, if there is one, and fills in the keys that it stands for.
    fn read_file(&mut self, folder: &Path) -> Result<Option<Listed>, Invalid> {
        let Some(file) = &self.file else { return Ok(None) };
        let given = [
            ("topology", self.topology.is_some()),
            ("hosts", self.hosts.is_some()),
            ("link_rate", self.link_rate.is_some()),
        ];
        if let Some((key, _)) = given.into_iter().find(|&(_, is_given)| is_given) {
            return Err(Invalid::new(key, "the topology `file` gives this; remove one of the two"));
        }
        let listed =
            Listed::read(&folder.join(file)).map_err(|error| Invalid::new("file", error))?;
        let (gpus, nvlink_rate) = listed.nvlink.unzip();
        let nics = listed.wiring.hosts().count();
        let gpus = within("gpus", self.gpus.or(gpus).unwrap_or(1), 1..=nics)?;
        if nics % gpus != 0 {
            return Err(Invalid::new("gpus", format!("it must divide the file's {nics} hosts")));
        }
        (self.hosts, self.gpus) = (Some(nics / gpus), Some(gpus));
        self.nvlink_rate = self.nvlink_rate.or(nvlink_rate);
        self.link_rate = Some(listed.host_rate());
        Ok(Some(listed))
    }

    fn topology(&self, servers: usize, gpus: usize) -> Result<Topology, Invalid> {
        let pods = within("pods", self.pods.unwrap_or(1), 1..=servers)?;
        let needed = |key| Invalid::new(key, "a clos topology needs this key");
        let (rails, tors) = match self.topology.unwrap_or(Shape::Star) {
            Shape::Star => return Ok(Topology::Star),
            Shape::Dumbbell => return Ok(Topology::Dumbbell),
            Shape::Clos => (1, self.tors.ok_or_else(|| needed("tors"))?),
            Shape::Rail => {
                let racks = servers.div_ceil(USUAL_SERVERS_PER_TOR).next_multiple_of(pods);
                (gpus, self.tors.unwrap_or(racks * gpus))
            }
        };
        let tors = within("tors", tors, rails..=servers.next_multiple_of(pods) * rails)?;
        if tors % (rails * pods) != 0 {
            let message = format!(
                "{tors} do not divide among {pods} pods and {rails} rails; allowed: a multiple of {}",
                rails * pods
            );
            return Err(Invalid::new("tors", message));
        }
        let spines = match self.spines {
            None if self.topology == Some(Shape::Rail) => servers.div_ceil(tors / rails),
            given => given.ok_or_else(|| needed("spines"))?,
        };
        let spines = within("spines", spines, 1..=(MAX_TRUNKS / tors).min(1024 / pods).max(1))?;
        let most_cores = (MAX_TRUNKS / 8 / spines).min(MAX_TRUNKS / (spines * pods));
        let cores = match pods {
            1 => 0,
            _ => within("cores", self.cores.unwrap_or(tors / pods), 1..=most_cores)?,
        };
        Ok(Topology::Clos(Clos { tors, spines, pods, cores, rails }))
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
