//! The daemon's config file. `docs/daemon.md` describes each key.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use serde::de::{self, DeserializeSeed, IntoDeserializer, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::memory::MAX_FLOWS;
use super::settings::{Cap, MAX_RULES, Rule, Settings};
use crate::cc::{self, Signal};
use crate::keyword_enum;
use crate::scenario::document::{Document, Error, Invalid, within};
use crate::scenario::{Interleave, Signals};
use crate::units::{Bytes, Rate};

/// Where the package puts the file.
pub const DEFAULT_PATH: &str = "/etc/rocecc/roceccd.toml";
const DEFAULT_METRICS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 14791);
const MAX_ADDRESSES: usize = 16_384;

keyword_enum! {
    /// How the control loop waits.
    pub enum Poll {
        Event = "event",
        Busy = "busy",
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(remote = "Self", default, deny_unknown_fields)]
pub struct Config {
    /// Empty means every RoCE device.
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
        let config: Self = document.parse()?;
        config.check().map_err(|invalid| document.explain(invalid))?;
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

    fn check(&self) -> Result<(), Invalid> {
        self.check_cc(self.cc).map_err(|reason| Invalid::new("cc", reason))?;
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
        for (index, rule) in self.policy.iter().enumerate() {
            rule.check().map_err(|problem| Invalid::new(format!("policy.{index}"), problem))?;
        }
        Ok(())
    }
}

/// Serde's `flatten` could gather the algorithms' tables, but forgets on which line a value stood.
impl<'de> Deserialize<'de> for Config {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct File;

        impl<'de> Visitor<'de> for File {
            type Value = Config;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a table")
            }

            fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<Config, A::Error> {
                let mut params = cc::Params::default();
                let own = OwnKeys { entries, params: &mut params };
                let config = Config::deserialize(de::value::MapAccessDeserializer::new(own))?;
                Ok(Config { params, ..config })
            }
        }

        deserializer.deserialize_map(File)
    }
}

/// The file's entries, less the algorithms' tables, which go to `params` on the way.
struct OwnKeys<'a, A> {
    entries: A,
    params: &'a mut cc::Params,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for OwnKeys<'_, A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, A::Error> {
        let mut seed = Some(seed);
        loop {
            match self.entries.next_key_seed(KeySeed(&mut seed))? {
                Some(Key::Algorithm(name)) => self.params.read_table(name, &mut self.entries)?,
                Some(Key::Own(key)) => return Ok(Some(key)),
                None => return Ok(None),
            }
        }
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        self.entries.next_value_seed(seed)
    }
}

enum Key<T> {
    Algorithm(cc::Name),
    Own(T),
}

struct KeySeed<'a, K>(&'a mut Option<K>);

impl<'de, K: DeserializeSeed<'de>> DeserializeSeed<'de> for KeySeed<'_, K> {
    type Value = Key<K::Value>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        let key = String::deserialize(deserializer)?;
        if let Ok(name) = key.parse() {
            return Ok(Key::Algorithm(name));
        }
        let seed = self.0.take().ok_or_else(|| de::Error::custom("a key was read twice"))?;
        seed.deserialize(key.into_deserializer()).map(Key::Own)
    }
}
