//! A fabric that a topology file lists link by link.

use std::fmt;
use std::path::Path;

use super::document::read_text;
use super::topology_file::{self, MAX_FILE_BYTES, TopologyFile};
use super::{Error, MAX_HOSTS};
use crate::fabric::{self, Link, NodeId, Routes, Tuple};
use rocecc_core::units::Rate;

pub struct Listed {
    /// Without the NVSwitches. The hosts come first and then the switches, each in the file's order.
    pub wiring: fabric::Topology,
    pub routes: Routes,
    /// The file's number of each node.
    pub numbers: Vec<NodeId>,
    /// How many hosts share an NVSwitch, and the rate of each one's links to them.
    pub nvlink: Option<(usize, Rate)>,
    pub warning: Option<String>,
    /// The far end and the rate of each host's links, in order.
    uplinks: Vec<Vec<(NodeId, Rate)>>,
}

impl Listed {
    pub(super) fn read(path: &Path) -> Result<Self, Error> {
        let name = path.display().to_string();
        let file = topology_file::parse(&name, &read_text(path, MAX_FILE_BYTES)?)?;
        Self::new(file).map_err(|problem| Error::new(&name, problem))
    }

    fn new(file: TopologyFile) -> Result<Self, String> {
        let TopologyFile { topology, nvswitches, gpus_per_server, warning } = file;
        let hosts = topology.hosts().count();
        if hosts > MAX_HOSTS {
            return Err(format!("it has {hosts} hosts; allowed: up to {MAX_HOSTS}"));
        }
        let mut numbers: Vec<_> =
            (0..topology.nodes() as NodeId).filter(|node| !nvswitches.contains(node)).collect();
        numbers.sort_by_key(|&node| !topology.is_host(node));
        let mut places = vec![0; topology.nodes()];
        (0..).zip(&numbers).for_each(|(place, &node)| places[node as usize] = place);
        let (inside, outside): (Vec<&Link>, _) = (topology.links.iter())
            .partition(|link| link.ends.iter().any(|end| nvswitches.contains(end)));
        let renumbered =
            |link: &&Link| Link { ends: link.ends.map(|end| places[end as usize]), ..**link };
        let wiring = fabric::Topology {
            is_switch: (0..numbers.len()).map(|node| node >= hosts).collect(),
            links: outside.iter().map(renumbered).collect(),
        };
        let routes = Routes::new(&wiring, 0).map_err(|error| error.to_string())?;
        let mut uplinks = vec![Vec::new(); numbers.len()];
        for &Link { ends: [a, b], cable } in &wiring.links {
            uplinks[a as usize].push((b, cable.rate));
            uplinks[b as usize].push((a, cable.rate));
        }
        uplinks.truncate(hosts);
        uplinks.iter_mut().for_each(|links| links.sort_by_key(|link| link.0));
        let listed = Self { wiring, routes, numbers, nvlink: None, warning, uplinks };
        listed.check_connected(hosts)?;
        let of_first = inside.iter().filter(|link| link.ends.contains(&listed.numbers[0]));
        let rate: Rate = of_first.map(|link| link.cable.rate).sum();
        if rate > Rate::ZERO && hosts % gpus_per_server != 0 {
            return Err(format!("its {hosts} GPUs do not fill servers of {gpus_per_server}"));
        }
        Ok(Self { nvlink: (rate > Rate::ZERO).then_some((gpus_per_server, rate)), ..listed })
    }

    /// Hosts do not forward, so each must reach every switch that has hosts by itself.
    fn check_connected(&self, hosts: usize) -> Result<(), String> {
        let peers = |host: &usize| Vec::from_iter(self.uplinks[*host].iter().map(|link| link.0));
        let mut ends: Vec<_> = (0..hosts).collect();
        ends.sort_by_cached_key(peers);
        ends.dedup_by_key(|host| peers(host));
        let pairs = ends.iter().flat_map(|&from| ends.iter().map(move |&to| (from, to)));
        let mut pairs = pairs.chain((1..hosts).map(|to| (0, to)));
        match pairs.find(|&(from, to)| self.path(from, to).is_none()) {
            Some((from, to)) => Err(format!(
                "no path joins nodes {} and {}; a scenario needs one between any two hosts",
                self.numbers[from], self.numbers[to]
            )),
            None => Ok(()),
        }
    }

    pub fn path(&self, from: usize, to: usize) -> Option<fabric::Path> {
        self.routes.path(&Tuple { src: from as NodeId, dst: to as NodeId, ..Tuple::default() })
    }

    /// The switch that `host` is cabled to, counted from 0. Of several, the first.
    pub fn edge_switch(&self, host: usize) -> usize {
        (self.uplinks[host][0].0 as usize).saturating_sub(self.uplinks.len())
    }

    /// Of the slowest host, over all of its links.
    pub fn host_rate(&self) -> Rate {
        let rates = self.uplinks.iter().map(|links| links.iter().map(|link| link.1).sum());
        rates.fold(Rate::UNLIMITED, Rate::min)
    }
}

impl PartialEq for Listed {
    fn eq(&self, other: &Self) -> bool {
        (&self.wiring, self.nvlink) == (&other.wiring, other.nvlink)
    }
}

impl fmt::Debug for Listed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.wiring.fmt(f)
    }
}
