//! Choosing a port and a GID for the user.

use super::{Error, GidEntry, Port, Sysfs};
use std::{fmt, net::IpAddr, str::FromStr};

/// Which ports may be used, in the notation of `NCCL_IB_HCA`: a comma list of `name[:port]`.
/// Names are prefixes; a leading `^` excludes them, and then `=` makes them exact.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct DeviceFilter {
    excludes: bool,
    exact: bool,
    names: Vec<(String, Option<u8>)>,
}

impl DeviceFilter {
    /// One device, and one of its ports or any.
    pub fn exactly(device: &str, port: Option<u8>) -> Self {
        Self { excludes: false, exact: true, names: vec![(device.to_owned(), port)] }
    }

    pub fn allows(&self, port: &Port) -> bool {
        self.allows_named(&port.device, port.number)
    }

    /// The entries that name none of `ports`, and so have no effect.
    pub fn unmatched(&self, ports: &[Port]) -> Vec<&str> {
        let matches_none = |entry: &&(String, Option<u8>)| {
            let alone = Self { excludes: false, exact: self.exact, names: vec![(*entry).clone()] };
            !ports.iter().any(|port| alone.allows(port))
        };
        self.names.iter().filter(matches_none).map(|(name, _)| name.as_str()).collect()
    }

    fn allows_named(&self, device: &str, port: u8) -> bool {
        let names_it = |(name, number): &(String, Option<u8>)| {
            let named = if self.exact { device == name } else { device.starts_with(name) };
            named && number.is_none_or(|number| number == port)
        };
        self.names.is_empty() || self.names.iter().any(names_it) != self.excludes
    }
}

impl FromStr for DeviceFilter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let list = text.strip_prefix('^').unwrap_or(text);
        let mut filter =
            Self { excludes: text.starts_with('^'), exact: list.starts_with('='), names: vec![] };
        let items = list.trim_start_matches('=').split(',').map(str::trim);
        for item in items.filter(|item| !item.is_empty()) {
            let mut fields = item.split(':');
            let name = fields.next().unwrap_or_default().to_owned();
            let port = fields.next().filter(|port| !port.is_empty()).map(str::parse).transpose();
            let port = port.map_err(|_| format!("write {item:?} as NAME or NAME:PORT"))?;
            filter.names.push((name, port));
        }
        Ok(filter)
    }
}

impl fmt::Display for DeviceFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.names.iter().map(|(name, port)| {
            let port = port.map(|port| format!(":{port}")).unwrap_or_default();
            format!("{name}{}{port}", if self.exact { "" } else { "*" })
        });
        write!(f, "{}{}", if self.excludes { "all but " } else { "" }, listed(names))
    }
}

/// Addresses in CIDR notation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AddressRange {
    base: IpAddr,
    prefix: u32,
}

impl AddressRange {
    pub fn contains(self, ip: IpAddr) -> bool {
        let shared = match (self.base, ip) {
            (IpAddr::V4(base), IpAddr::V4(ip)) => (base.to_bits() ^ ip.to_bits()).leading_zeros(),
            (IpAddr::V6(base), IpAddr::V6(ip)) => (base.to_bits() ^ ip.to_bits()).leading_zeros(),
            _ => return false,
        };
        shared >= self.prefix
    }
}

impl FromStr for AddressRange {
    type Err = &'static str;

    /// Of a comma list, the first counts, as it does for NCCL.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (base, prefix) = text.split(',').next()?.trim().split_once('/')?;
            let range = Self { base: base.parse().ok()?, prefix: prefix.parse().ok()? };
            range.contains(range.base).then_some(range)
        };
        parse().ok_or("write a range such as 10.1.0.0/16")
    }
}

/// Which GID to use. The default is a routable RoCE v2 one, IPv4 first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct GidPreference {
    /// This slot and no other.
    pub index: Option<u8>,
    pub prefers_ipv6: bool,
    /// Only addresses in this range.
    pub range: Option<AddressRange>,
}

impl Sysfs {
    /// The active RoCE ports that `filter` allows: at least one, or an error that says why not. Those
    /// that this process cannot open are left out, unless it can open none.
    pub fn usable_ports(&self, filter: &DeviceFilter) -> Result<Vec<Port>, Error> {
        let allowed = self.ports_where(|device, port| filter.allows_named(device, port));
        let is_usable = |port: &&Port| port.is_roce() && port.is_active();
        let mut usable: Vec<Port> = allowed.iter().filter(is_usable).cloned().collect();
        if usable.iter().any(|port| port.access_error().is_none()) {
            usable.retain(|port| port.access_error().is_none());
        }
        if !usable.is_empty() {
            return Ok(usable);
        }
        let all = self.ports();
        let active = listed(all.iter().filter(is_usable));
        Err(match allowed.iter().min_by_key(|port| !port.is_roce()) {
            None if all.is_empty() => Error::NoDevice,
            None => Error::NoMatch { wanted: filter.to_string(), ports: listed(&all) },
            Some(port @ Port { other_kind: Some(kind), .. }) => {
                Error::NotRoce { port: port.to_string(), kind, active }
            }
            Some(port) => {
                Error::PortDown { port: port.to_string(), state: port.state.clone(), active }
            }
        })
    }
}

impl Port {
    /// A link-local GID is the last resort, since it works within one subnet only.
    pub fn choose_gid(&self, wish: &GidPreference) -> Result<&GidEntry, Error> {
        let chosen = match wish.index {
            Some(index) => match self.gids.iter().find(|entry| entry.index == index) {
                Some(entry) if entry.is_v2 => Ok(entry),
                Some(_) => Err(format!(
                    "GID index {index} is RoCE v1, which has no ECN and is not routed: choose a \
                     v2 entry, or leave the index unset"
                )),
                None => Err(format!(
                    "GID index {index} is empty: choose a v2 entry, or leave the index unset"
                )),
            },
            None => self.best_gid(wish).ok_or_else(|| {
                let range = wish.range.map(|it| format!(" in {}/{}", it.base, it.prefix));
                let range = range.unwrap_or_default();
                format!("it has no RoCE v2 GID{range}: give its interface an IP address there")
            }),
        };
        chosen.map_err(|problem| Error::Gid {
            port: self.to_string(),
            problem,
            table: self.gids.iter().map(|entry| format!("\n  {entry}")).collect(),
        })
    }

    fn best_gid(&self, wish: &GidPreference) -> Option<&GidEntry> {
        let in_range = |entry: &GidEntry| wish.range.is_none_or(|it| it.contains(entry.gid.ip()));
        let fitting = self.gids.iter().filter(|entry| entry.is_v2 && in_range(entry));
        fitting.min_by_key(|entry| {
            (entry.gid.is_link_local(), entry.gid.ip().is_ipv6() != wish.prefers_ipv6)
        })
    }
}

fn listed(items: impl IntoIterator<Item: fmt::Display>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "none".to_owned() } else { items.join(", ") }
}
