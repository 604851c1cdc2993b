//! The daemon's config file. `docs/configure.md` describes each key.

mod drop_ins;
mod full;
mod keys;
mod policy;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::memory::MAX_FLOWS;
use super::settings::{Cap, Rule, Settings};
pub use full::{Exposure, FullConfig, Polling};
use rocecc_core::cc::{self, Signal};
use rocecc_core::control::{Interleave, Signals};
use rocecc_core::document::{Document, Error, Invalid, within};
use rocecc_core::keyword_enum;
use rocecc_core::units::{Bytes, Rate};

/// Where the package puts the file.
pub const DEFAULT_PATH: &str = "/etc/rocecc/roceccd.toml";
const DEFAULT_METRICS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 14791);
const MAX_ADDRESSES: usize = 16_384;

keyword_enum! {
    /// Whether the control loop always spins. [`Polling`] tells the other ways apart.
    pub enum Poll {
        Event = "event",
        Busy = "busy",
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(remote = "Self", default, deny_unknown_fields)]
pub struct Config {
    /// Empty means every RoCE device.
    #[serde(deserialize_with = "read_device_names")]
    pub devices: Vec<String>,
    pub cc: cc::Name,
    pub observe_only: bool,
    pub max_rate: Cap,
    pub policy: Vec<Rule>,
    pub jobs_choose_cc: bool,
    pub interleave: Interleave,
    /// The lossless traffic classes that `interleave = "priority"` hands out.
    pub classes: Option<Vec<u8>>,
    pub link_rate: Option<Rate>,
    pub chunk: Option<Bytes>,
    /// Replaces even a class that the program chose.
    pub traffic_class: Option<u8>,
    pub signals: Signals,
    /// Switches that stamp probes and may send notices.
    pub switches: Vec<IpAddr>,
    /// The daemons that hear this one's announcements, and may send theirs.
    pub peers: Vec<IpAddr>,
    pub port_loop: bool,
    pub poll: Poll,
    pub realtime_priority: u8,
    pub dilation: f64,
    #[serde(deserialize_with = "read_listening_address")]
    pub metrics: SocketAddr,
    pub max_workload_labels: usize,
    pub admin_group: String,
    pub max_flows_per_user: usize,
    pub max_connections_per_user: usize,
    pub state_dir: Option<PathBuf>,
    /// The tables named after algorithms.
    #[serde(skip)]
    pub params: cc::Params,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            devices: Vec::new(),
            cc: cc::Name::default(),
            observe_only: false,
            max_rate: Cap::NONE,
            policy: Vec::new(),
            jobs_choose_cc: true,
            interleave: Interleave::default(),
            classes: None,
            link_rate: None,
            chunk: None,
            traffic_class: None,
            signals: Signals::default(),
            switches: Vec::new(),
            peers: Vec::new(),
            port_loop: false,
            poll: Poll::Event,
            realtime_priority: 0,
            dilation: 1.0,
            metrics: DEFAULT_METRICS,
            max_workload_labels: 32,
            admin_group: "rocecc".into(),
            max_flows_per_user: MAX_FLOWS as usize,
            max_connections_per_user: 512,
            state_dir: None,
            params: cc::Params::default(),
        }
    }
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, Error> {
        Self::from_document(&Document::read(path)?)
    }

    pub fn from_document(document: &Document) -> Result<Self, Error> {
        FullConfig::from_document(document).map(|full| full.base)
    }

    /// The part that `rocecc set` can override.
    pub fn settings(&self) -> Settings {
        let Self { cc, max_rate, observe_only, .. } = *self;
        Settings { cc, max_rate, observe_only, policy: self.policy.clone() }
    }

    /// Why no device can have `signal` under this config, if that is so.
    pub fn rules_out(&self, signal: Signal) -> Option<&'static str> {
        let from_switch = matches!(signal, Signal::Int | Signal::Pint | Signal::Notice);
        (from_switch && self.switches.is_empty())
            .then_some("`switches` in the config names no switch that gives it")
    }

    /// Refuses an algorithm that would run blind.
    pub fn check_cc(&self, cc: cc::Name) -> Result<(), String> {
        match cc.signal().and_then(|signal| Some((signal, self.rules_out(signal)?))) {
            Some((signal, reason)) => {
                Err(format!("{cc} needs the signal `{signal}`, but {reason}"))
            }
            None => Ok(()),
        }
    }

    /// Checks each key by itself.
    fn check_ranges(&self) -> Result<(), Invalid> {
        if let Some(rate) = self.link_rate {
            within("link_rate", rate, Rate::mbps(1.0)..=Rate::gbps(12_800.0))?;
        }
        if let Some(chunk) = self.chunk {
            within("chunk", chunk, Bytes::new(256)..=Bytes::mib(1024))?;
        }
        if let Some(classes) = &self.classes {
            within("classes", classes.len(), 1..=8)?;
        }
        within("realtime_priority", self.realtime_priority, 0..=99)?;
        within("dilation", self.dilation, 1.0..=1e6)?;
        within("max_workload_labels", self.max_workload_labels, 0..=1000)?;
        within("max_flows_per_user", self.max_flows_per_user, 1..=1 << 20)?;
        within("max_connections_per_user", self.max_connections_per_user, 1..=16_384)?;
        for (key, len, most) in [
            ("switches", self.switches.len(), MAX_ADDRESSES),
            ("peers", self.peers.len(), MAX_ADDRESSES),
        ] {
            if len > most {
                return Err(Invalid::new(key, format!("has {len} entries; allowed: up to {most}")));
            }
        }
        Ok(())
    }
}

/// Reads any file that the daemon reads, and leaves out what only [`FullConfig`] holds.
impl<'de> Deserialize<'de> for Config {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        FullConfig::deserialize(deserializer).map(|full| full.base)
    }
}

/// Reads `ADDRESS:PORT`. The one name allowed is `localhost`, so that no start waits on DNS.
pub fn listening_address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    let numeric = match text.rsplit_once(':') {
        Some((host, port)) if host.eq_ignore_ascii_case("localhost") => format!("127.0.0.1:{port}"),
        _ => text.into(),
    };
    numeric.parse().map_err(|_| {
        format!(
            "{text:?} is not an IP address and a port: write localhost:14791, 0.0.0.0:14791 for \
             every interface, or [::1]:14791"
        )
    })
}

fn read_listening_address<'de, D: Deserializer<'de>>(from: D) -> Result<SocketAddr, D::Error> {
    listening_address(&String::deserialize(from)?).map_err(D::Error::custom)
}

/// No device's name has a comma or a space, so an entry with one is a list, as `--device` takes.
fn read_device_names<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let entries = Vec::<String>::deserialize(from)?;
    let names = entries.iter().flat_map(|entry| entry.split([',', ' ']));
    let names: Vec<_> = names.filter(|name| !name.is_empty()).map(String::from).collect();
    // An empty list would mean every device.
    Ok(if names.is_empty() { entries } else { names })
}
