//! Sorts a file's keys among [`Config`], [`FullConfig`] and the algorithms' tables. Serde's
//! `flatten` could, but forgets on which line a value stood.

use std::fmt;

use serde::de::{self, DeserializeSeed, IntoDeserializer, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::policy::PolicyTable;
use super::{Config, FullConfig, Poll, Polling};
use crate::job_rule::JobRule;
use crate::settings::Rule;
use rocecc_core::cc;

impl<'de> Deserialize<'de> for FullConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(File)
    }
}

struct File;

impl<'de> Visitor<'de> for File {
    type Value = FullConfig;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table")
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<FullConfig, A::Error> {
        let mut rest = FullConfig::default();
        let own = BaseKeys { entries, rest: &mut rest };
        let base = Config::deserialize(de::value::MapAccessDeserializer::new(own))?;
        let poll = if rest.polling == Polling::Busy { Poll::Busy } else { Poll::Event };
        let (mut policy, mut job_rules): (Vec<_>, Vec<_>) =
            rest.tables.iter().map(PolicyTable::split).unzip();
        policy.retain(Rule::has_effect);
        job_rules.retain(JobRule::has_effect);
        let base = Config { params: rest.base.params, poll, policy, ..base };
        Ok(FullConfig { base, job_rules, ..rest })
    }
}

/// The entries that are [`Config`]'s plain fields. The others go to `rest` on the way.
struct BaseKeys<'a, A> {
    entries: A,
    rest: &'a mut FullConfig,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for BaseKeys<'_, A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, A::Error> {
        let (Self { entries, rest }, mut seed) = (self, Some(seed));
        while let Some(key) = entries.next_key_seed(KeySeed(&mut seed))? {
            match key {
                Key::Algorithm(name) => rest.base.params.read_table(name, entries)?,
                Key::Poll => rest.polling = entries.next_value()?,
                Key::DefaultTrafficClass => rest.default_traffic_class = entries.next_value()?,
                Key::ProbeCpu => rest.probe_cpu = entries.next_value()?,
                Key::Policy => rest.tables = entries.next_value()?,
                Key::Expose => rest.expose = entries.next_value()?,
                Key::Paths => rest.paths = entries.next_value()?,
                Key::Base(key) => return Ok(Some(key)),
            }
        }
        Ok(None)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        self.entries.next_value_seed(seed)
    }
}

enum Key<T> {
    Algorithm(cc::Name),
    Poll,
    DefaultTrafficClass,
    ProbeCpu,
    Expose,
    Paths,
    Policy,
    Base(T),
}

struct KeySeed<'a, K>(&'a mut Option<K>);

impl<'de, K: DeserializeSeed<'de>> DeserializeSeed<'de> for KeySeed<'_, K> {
    type Value = Key<K::Value>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        let key = String::deserialize(deserializer)?;
        match (key.as_str(), key.parse()) {
            (_, Ok(name)) => Ok(Key::Algorithm(name)),
            ("poll", _) => Ok(Key::Poll),
            ("default_traffic_class", _) => Ok(Key::DefaultTrafficClass),
            ("probe_cpu", _) => Ok(Key::ProbeCpu),
            ("policy", _) => Ok(Key::Policy),
            ("paths", _) => Ok(Key::Paths),
            ("expose", _) => Ok(Key::Expose),
            _ => {
                let seed = self.0.take().ok_or_else(|| de::Error::custom("a key came twice"))?;
                let known: Result<_, de::value::Error> = seed.deserialize(key.into_deserializer());
                known.map(Key::Base).map_err(|unknown| {
                    de::Error::custom(format!(
                        "{unknown}, `default_traffic_class`, `probe_cpu`, `expose`, `paths`"
                    ))
                })
            }
        }
    }
}
