//! The `[control]` table.

use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::Invalid;
use rocecc_core::control::{Interleave, Signals};
use rocecc_core::document::within;
use rocecc_core::units::{Bytes, Span};
use rocecc_core::{cc, keyword_enum};

keyword_enum! {
    /// Where the simulator runs the algorithm.
    #[derive(Default)]
    pub enum Endpoint {
        /// As rocecc does: in chunks, behind a loop delay.
        #[default]
        Userspace = "userspace",
        /// As the papers do: per packet, with no delay.
        Nic = "nic",
    }
}

keyword_enum! {
    /// Whose window and acknowledgement rule the simulator's hosts follow.
    #[derive(Default)]
    pub enum Transport {
        #[default]
        Hardware = "hardware",
        Rxe = "rxe",
    }
}

keyword_enum! {
    /// How much of the traffic the simulator runs as packets.
    #[derive(Default)]
    pub enum Mode {
        /// `fast` for training steps with much traffic, and otherwise `exact`.
        #[default]
        Auto = "auto",
        Exact = "exact",
        /// Samples, which calibrate a model of whole transfers.
        Fast = "fast",
    }
}

#[derive(Clone, Debug, Default)]
pub struct Control {
    pub cc: cc::Name,
    pub interleave: Interleave,
    pub chunk: Option<Bytes>,
    pub signals: Signals,
    pub endpoint: Endpoint,
    pub transport: Transport,
    pub mode: Mode,
    pub loop_delay: Option<Span>,
    /// The share of one core that each daemon may spend on probes.
    pub probe_cpu: Option<f64>,
    /// The `[control.<algorithm>]` tables.
    pub params: cc::Params,
}

impl Control {
    pub(super) fn check(&self) -> Result<(), Invalid> {
        if let Some(chunk) = self.chunk {
            within("chunk", chunk, Bytes::new(256)..=Bytes::mib(1024))?;
        }
        if let Some(share) = self.probe_cpu {
            within("probe_cpu", share, 0.001..=1.0)?;
        }
        if let Some(delay) = self.loop_delay {
            within("loop_delay", delay, Span::ZERO..=Span::secs(1))?;
        }
        Ok(())
    }
}

const OWN_KEYS: [&str; 9] = [
    "cc",
    "interleave",
    "chunk",
    "signals",
    "endpoint",
    "transport",
    "mode",
    "loop_delay",
    "probe_cpu",
];

/// A key of `[control]`. Serde's `flatten` would forget on which line each value stood.
#[derive(Deserialize)]
#[serde(try_from = "String")]
enum Key {
    Own(String),
    Table(cc::Name),
}

impl TryFrom<String> for Key {
    type Error = String;

    fn try_from(key: String) -> Result<Self, String> {
        if OWN_KEYS.contains(&key.as_str()) {
            return Ok(Self::Own(key));
        }
        key.parse().map(Self::Table).map_err(|_| {
            let (keys, tables) = (OWN_KEYS.join(", "), cc::Name::NAMES.join(", "));
            format!("unknown key; allowed: {keys}, or a table for one of {tables}")
        })
    }
}

struct ControlVisitor;

impl<'de> Visitor<'de> for ControlVisitor {
    type Value = Control;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a [control] table")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Control, A::Error> {
        let mut control = Control::default();
        while let Some(key) = entries.next_key()? {
            match key {
                Key::Table(name) => control.params.read_table(name, &mut entries)?,
                Key::Own(key) => match key.as_str() {
                    "cc" => control.cc = entries.next_value()?,
                    "interleave" => control.interleave = entries.next_value()?,
                    "chunk" => control.chunk = entries.next_value()?,
                    "signals" => control.signals = entries.next_value()?,
                    "endpoint" => control.endpoint = entries.next_value()?,
                    "transport" => control.transport = entries.next_value()?,
                    "mode" => control.mode = entries.next_value()?,
                    "probe_cpu" => control.probe_cpu = entries.next_value()?,
                    _ => control.loop_delay = entries.next_value()?,
                },
            }
        }
        Ok(control)
    }
}

impl<'de> Deserialize<'de> for Control {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(ControlVisitor)
    }
}
