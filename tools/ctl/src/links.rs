//! The faulty links that the daemons' surveys point to, in words and as JSON.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use rocecc_core::links::{Fault, FaultyLink, Surveyed, locate};
use rocecc_core::units::Rate;
use serde::Serialize;

use crate::fleet::listed;
use crate::sample::Device;

/// The text gives so many paths as examples.
const PATHS_SHOWN: usize = 3;

#[derive(Clone, Debug, Serialize)]
pub struct Link {
    #[serde(flatten)]
    pub found: FaultyLink,
    /// The device whose own link it is.
    pub hosts: Vec<String>,
    /// The bad paths that cross it.
    pub paths: Vec<Path>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Path {
    pub from: String,
    pub to: String,
    /// `None` for all of them.
    pub source_port: Option<u16>,
}

pub fn find(devices: &[Device]) -> Vec<Link> {
    // A daemon that is too old to survey does not answer path probes either.
    let surveys =
        devices.iter().filter_map(|device| Some((device, device.status.survey.as_ref()?)));
    let (devices, surveyed): (Vec<_>, Vec<_>) = surveys
        .map(|(device, survey)| {
            let busier = [device.port.sent, device.port.received]
                .into_iter()
                .flatten()
                .fold(Rate::ZERO, Rate::max);
            let port_load = (busier.as_bps() / device.status.link_rate_bps) as f32;
            (device, Surveyed { addresses: &device.status.addresses, survey, port_load })
        })
        .unzip();
    let names: HashMap<_, _> = devices
        .iter()
        .flat_map(|it| it.status.addresses.iter().map(|address| (address, &it.name)))
        .collect();
    let name = |found: FaultyLink| Link {
        hosts: found.hosts.iter().map(|&it| devices[it].name.clone()).collect(),
        paths: Vec::from_iter(found.paths.iter().map(|&(from, peer, source_port)| Path {
            from: devices[from].name.clone(),
            to: names.get(&peer).map_or(peer.to_string(), |name| name.to_string()),
            source_port,
        })),
        found,
    };
    locate(&surveyed).into_iter().map(name).collect()
}

impl Link {
    /// Its devices and switches.
    pub fn ends(&self) -> Vec<String> {
        self.hosts
            .iter()
            .cloned()
            .chain(self.found.switches.iter().map(IpAddr::to_string))
            .collect()
    }

    pub fn name(&self) -> String {
        let ends = self.ends();
        match (&self.hosts[..], &ends[..]) {
            ([host], [_, switch]) if self.found.is_certain => {
                format!("the link of {host} to switch {switch}")
            }
            ([host], [_]) if self.found.is_certain => format!("the link of {host}"),
            (_, [a, b]) if self.found.is_certain => {
                format!("the trunk between switches {a} and {b}")
            }
            (_, [switch]) => format!("a link of switch {switch}"),
            (_, []) => {
                let hosts =
                    BTreeSet::from_iter(self.paths.iter().flat_map(|it| [&it.from, &it.to]));
                format!("a trunk between the racks of {}", listed(&Vec::from_iter(hosts)))
            }
            (_, ends) => format!("one of the links between {}", listed(ends)),
        }
    }

    pub fn seen(&self) -> String {
        let FaultyLink { fault, loss, slowdown, .. } = self.found;
        let symptom = match fault {
            Fault::Silent => "it carries nothing, and routing has not noticed".into(),
            Fault::Lossy => format!("it loses {:.1}% of packets", 100.0 * loss.unwrap_or_default()),
            Fault::Slow => format!(
                "it is slow, or full of other traffic: nothing has crossed it at over \
                     {:.0}% of the hosts' rate",
                100.0 / slowdown.unwrap_or(1.0)
            ),
        };
        let example = |path: &Path| {
            let port = path
                .source_port
                .map(|port| format!(" from source port {port}"))
                .unwrap_or_default();
            format!("{} to {}{port}", path.from, path.to)
        };
        let examples = Vec::from_iter(self.paths.iter().take(PATHS_SHOWN).map(example)).join("; ");
        format!("{symptom}. Bad paths: {}, such as {examples}", self.paths.len())
    }

    pub fn remedy(&self) -> String {
        let fix = match self.found.fault {
            Fault::Silent => {
                "Shut the link down at a switch so that routes avoid it, and then check both ports"
            }
            Fault::Lossy => {
                "Read both ports' CRC and FEC counters, and clean or replace the cable \
                     and its transceivers"
            }
            Fault::Slow => "Read both ports' speed and byte counters, and check the cable",
        };
        match self.found.is_certain {
            true => fix.into(),
            false => format!(
                "{fix}. Traffic among three racks or more, with switches that answer \
                     traces, narrows it down"
            ),
        }
    }
}
