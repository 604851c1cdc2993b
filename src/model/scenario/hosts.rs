//! Lists of hosts: `[0, 1, 2]`, `"0-63"`, `["0-3", 8]` or a lone number.

use std::fmt;
use std::ops::RangeInclusive;

use serde::de::{self, Deserialize, Deserializer, SeqAccess, Visitor};

use super::{Fabric, Invalid, MAX_HOSTS};

#[derive(Clone, Debug, Default)]
pub(super) struct HostList(Vec<RangeInclusive<usize>>);

impl HostList {
    pub fn all(hosts: usize) -> Self {
        Self(vec![0..=hosts - 1])
    }

    pub fn joined(lists: &[Self]) -> Self {
        Self(lists.iter().flat_map(|list| list.0.iter().cloned()).collect())
    }

    /// Every NIC of the servers in the order written: at least one, each in the fabric, none twice.
    pub fn resolve(&self, key: &str, fabric: &Fabric) -> Result<Vec<usize>, Invalid> {
        let (hosts, gpus) = (fabric.servers(), fabric.gpus);
        let mut seen = vec![false; hosts];
        let mut list = Vec::new();
        for host in self.0.iter().cloned().flatten() {
            let problem = match seen.get_mut(host).map(|seen| std::mem::replace(seen, true)) {
                None => format!("there is no host {host}; allowed: 0 to {}", hosts - 1),
                Some(true) => format!("host {host} is listed twice"),
                Some(false) => {
                    list.extend(host * gpus..(host + 1) * gpus);
                    continue;
                }
            };
            return Err(Invalid::new(key, problem));
        }
        if list.is_empty() {
            return Err(Invalid::new(key, "the list is empty; name at least one host"));
        }
        Ok(list)
    }
}

fn range(text: &str) -> Option<RangeInclusive<usize>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
    (first <= last).then_some(first..=last)
}

struct HostVisitor;

impl<'de> Visitor<'de> for HostVisitor {
    type Value = HostList;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "host numbers from 0 to {}, such as [0, 1, 2] or \"0-7\"", MAX_HOSTS - 1)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<HostList, E> {
        let host = usize::try_from(number)
            .map_err(|_| E::invalid_value(de::Unexpected::Signed(number), &self))?;
        Ok(HostList(vec![host..=host]))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<HostList, E> {
        let ranges: Option<_> = text.split(',').map(range).collect();
        ranges.map(HostList).ok_or_else(|| E::invalid_value(de::Unexpected::Str(text), &self))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<HostList, A::Error> {
        let mut ranges = Vec::new();
        while let Some(HostList(item)) = items.next_element()? {
            ranges.extend(item);
        }
        Ok(HostList(ranges))
    }
}

impl<'de> Deserialize<'de> for HostList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(HostVisitor)
    }
}
