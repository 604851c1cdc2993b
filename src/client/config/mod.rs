//! The daemon's config file. `docs/configure.md` describes each key.

mod drop_ins;
mod keys;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::memory::MAX_FLOWS;
use super::settings::{Cap, DefaultClass, MAX_RULES, Rule, Settings};
use rocecc_core::cc::{self, Signal};
use rocecc_core::control::{Interleave, Signals};
use rocecc_core::document::{Document, Error, Invalid, within};
use rocecc_core::host::DEFAULT_PROBE_CPU;
use rocecc_core::keyword_enum;
use rocecc_core::paths::Paths;
use rocecc_core::units::{Bytes, Rate};

/// Where the package puts the file.
pub const DEFAULT_PATH: &str = "/etc/rocecc/roceccd.toml";
const DEFAULT_METRICS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 14791);
const MAX_ADDRESSES: usize = 16_384;

keyword_enum! {
    /// How a control loop waits for reports.
    #[derive(Default)]
    pub enum Poll {
        /// It spins while reports are frequent, and otherwise sleeps.
        #[default]
        Auto = "auto",
        /// It always sleeps.
        Event = "event",
        /// It spins on a core of its own while it has a client.
        Busy = "busy",
    }
}

keyword_enum! {
    /// What the page `/status` shows to whoever can reach the metrics.
    #[derive(Default)]
    pub enum Exposure {
        #[default]
        None = "none",
        /// Settings, jobs and their flows, but no user and no process.
        Flows = "flows",
        /// All that root sees on the host.
        All = "all",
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
    pub default_traffic_class: DefaultClass,
    pub paths: Paths,
    pub signals: Signals,
    /// Switches that stamp probes and may send notices.
    pub switches: Vec<IpAddr>,
    /// The daemons that hear this one's announcements, and may send theirs.
    pub peers: Vec<IpAddr>,
    pub port_loop: bool,
    pub poll: Poll,
    /// The share of one core that sending and answering probes may take.
    pub probe_cpu: f64,
    pub expose: Exposure,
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
            poll: Poll::default(),
            default_traffic_class: DefaultClass::default(),
            paths: Paths::default(),
            probe_cpu: DEFAULT_PROBE_CPU,
            expose: Exposure::default(),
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
    /// Reads the file, and then its drop-ins: each `.toml` in the folder of its name plus `.d`.
    pub fn load(path: &Path) -> Result<Self, Error> {
        drop_ins::merge(Document::read(path)?, &drop_ins::read(path)?)
    }

    /// As [`load`](Self::load), but a file that does not exist counts as empty.
    pub fn load_optional(path: &Path) -> Result<Self, Error> {
        if path.exists() {
            return Self::load(path);
        }
        drop_ins::merge(Document::new(path.display(), ""), &drop_ins::read(path)?)
    }

    pub fn from_document(document: &Document) -> Result<Self, Error> {
        let config = Self::from_part(document)?;
        let of_rules = config.policy.iter().enumerate();
        let of_rules =
            of_rules.filter_map(|(index, rule)| Some((format!("policy.{index}.cc"), rule.cc?)));
        for (key, cc) in [("cc".into(), config.cc)].into_iter().chain(of_rules) {
            config.check_cc(cc).map_err(|reason| document.explain(Invalid::new(key, reason)))?;
        }
        Ok(config)
    }

    /// Makes the checks that no other file could satisfy.
    fn from_part(document: &Document) -> Result<Self, Error> {
        let config: Self = document.parse()?;
        config.check_ranges().map_err(|invalid| document.explain(invalid))?;
        Ok(config)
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
            ("policy", self.policy.len(), MAX_RULES),
        ] {
            if len > most {
                return Err(Invalid::new(key, format!("has {len} entries; allowed: up to {most}")));
            }
        }
        within("probe_cpu", self.probe_cpu, 0.001..=1.0)?;
        self.policy.iter().enumerate().try_for_each(|(index, rule)| {
            rule.check().map_err(|problem| Invalid::new(format!("policy.{index}"), problem))
        })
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
