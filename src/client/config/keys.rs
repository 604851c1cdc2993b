//! Sorts a file's keys between [`Config`] and the algorithms' tables. Serde's
//! `flatten` could, but forgets on which line a value stood.

use std::fmt;

use serde::de::{self, DeserializeSeed, IntoDeserializer, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::Config;
use rocecc_core::cc;

impl<'de> Deserialize<'de> for Config {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(File)
    }
}

struct File;

impl<'de> Visitor<'de> for File {
    type Value = Config;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table")
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<Config, A::Error> {
        let mut params = cc::Params::default();
        let own = BaseKeys { entries, params: &mut params };
        let config = Config::deserialize(de::value::MapAccessDeserializer::new(own))?;
        Ok(Config { params, ..config })
    }
}

/// The entries that are [`Config`]'s plain fields. The algorithms' tables go to `params` on the way.
struct BaseKeys<'a, A> {
    entries: A,
    params: &'a mut cc::Params,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for BaseKeys<'_, A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, A::Error> {
        let (Self { entries, params }, mut seed) = (self, Some(seed));
        while let Some(key) = entries.next_key_seed(KeySeed(&mut seed))? {
            match key {
                Key::Algorithm(name) => params.read_table(name, entries)?,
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
    Base(T),
}

struct KeySeed<'a, K>(&'a mut Option<K>);

impl<'de, K: DeserializeSeed<'de>> DeserializeSeed<'de> for KeySeed<'_, K> {
    type Value = Key<K::Value>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        let key = String::deserialize(deserializer)?;
        if let Ok(name) = key.parse() {
            return Ok(Key::Algorithm(name));
        }
        let seed = self.0.take().ok_or_else(|| de::Error::custom("a key came twice"))?;
        seed.deserialize(key.into_deserializer()).map(Key::Base)
    }
}
