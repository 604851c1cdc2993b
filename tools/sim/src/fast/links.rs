//! Which links a transfer uses, and how heavily.
//!
//! Under ECMP each connection has the path that its packets would take. Where lanes or switches
//! spread traffic, all equal links of a hop count as one.

use crate::jobs::{first_connection, nics};
use crate::scenario::Setting;
use rocecc_core::cc;
use rocecc_core::paths::Mode;
use rocecc_core::units::{Bytes, Rate, Span, wire_bytes};
use rocecc_model::fabric::{self, Damage, NodeId, PortId, Routes, Routing, TopologyError, Tuple};
use rocecc_model::graph::{Collective, Graph, Split, Transfer};
use rocecc_model::scenario::{Endpoint, Job, Program, Scenario};
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

/// Large enough for rounding not to matter.
const NOMINAL_SIZE: Bytes = Bytes::mib(1 << 16);

pub type LinkId = usize;

/// One direction of a link, or of several that share their load.
pub struct Link {
    rate: Rate,
    /// The share of its rate above which queues form.
    pub calm_load: f64,
}

#[derive(Clone, Copy)]
pub struct Use {
    pub link: LinkId,
    /// The share of the link's rate, while the transfer's busiest link is full.
    pub load: f64,
    pub connections: f64,
}

/// The same for every size of one collective in one group.
pub struct Route {
    pub uses: Vec<Use>,
    /// On the busiest link, for each byte of the transfer's size.
    seconds_per_byte: f64,
    /// One way, on the longest path.
    latency: Span,
    pub hops: u8,
    /// Whether it queues or loses packets with no other traffic about.
    pub hinders_itself: bool,
}

/// A transfer that has the fabric to itself.
pub struct Solo {
    pub route: Rc<Route>,
    pub time: Span,
    /// The share of that time in which its busiest link sends.
    pub intensity: f64,
}

pub struct Links<'a> {
    pub scenario: &'a Scenario,
    routes: Routes,
    spreads: bool,
    /// Each port first, and then the sets of ports.
    pub links: Vec<Link>,
    is_lossy: Vec<bool>,
    sets: HashMap<Vec<PortId>, LinkId>,
    /// By the switches of the two ends, the links between those.
    spread_paths: HashMap<[NodeId; 2], Vec<LinkId>>,
    known: HashMap<(usize, usize, Collective, Split), Rc<Route>>,
}

impl<'a> Links<'a> {
    pub fn new(Setting { scenario, cc, seed, .. }: Setting<'a>) -> Result<Self, TopologyError> {
        let fabric::Config { mut topology, path_seed, .. } =
            fabric::Config::for_scenario(scenario, cc, seed);
        let mut are_down = vec![false; topology.links.len()];
        for fault in &scenario.faults {
            let links = topology.links.iter_mut().zip(&mut are_down);
            for (link, is_down) in links.filter(|(link, _)| fault.strikes(link.ends)) {
                match fault.damage {
                    Damage::Rate(rate) => link.cable.rate = link.cable.rate.min(rate),
                    Damage::Loss(loss) => link.cable.loss = link.cable.loss.max(loss),
                    Damage::Down => *is_down = true,
                }
            }
        }
        let has_lanes = scenario.host.program == Program::Unmodified
            && scenario.control.endpoint == Endpoint::Userspace
            && scenario.paths.mode == Mode::Move
            && scenario.jobs.iter().any(|job| job.paced && job.cc.unwrap_or(cc) != cc::Name::None);
        let cables = || topology.links.iter().flat_map(|link| [link.cable; 2]);
        Ok(Self {
            scenario,
            routes: Routes::avoiding(&topology, path_seed, &are_down)?,
            spreads: has_lanes || scenario.routing != Routing::Ecmp,
            links: cables().map(|cable| Link { rate: cable.rate, calm_load: 1.05 }).collect(),
            is_lossy: cables().map(|cable| cable.loss > 0.0).collect(),
            sets: HashMap::new(),
            spread_paths: HashMap::new(),
            known: HashMap::new(),
        })
    }

    pub fn solo(&mut self, job: usize, graph: &Graph, group: usize, transfer: Transfer) -> Solo {
        let name = (job, group, transfer.collective, transfer.split);
        let route = self.known.get(&name).cloned().unwrap_or_else(|| {
            let nominal = Transfer { size: NOMINAL_SIZE, share: 1.0, ..transfer };
            let route = Rc::new(self.route(job, graph, group, nominal));
            self.known.entry(name).or_insert(route).clone()
        });
        let traffic = graph.traffic(group, transfer);
        let sending = |share: f64| {
            Span::from_secs_f64(transfer.size.as_f64() * share * route.seconds_per_byte)
        };
        let (sending, waiting) = if transfer.collective.is_ring() {
            let channels = self.scenario.jobs[job].qps;
            let slices = traffic.slices(channels);
            let whole = graph.traffic(group, Transfer { share: 1.0, ..transfer }).slices(channels);
            // A slice cannot be passed on before it has arrived.
            let one = sending(1.0 / whole.count as f64);
            let in_turn = (one + route.latency) * slices.count.div_ceil(slices.lead);
            (one * slices.count, in_turn + route.latency)
        } else {
            (sending(transfer.share.into()), Span::ZERO)
        };
        let time = (sending + route.latency * 2)
            .max(waiting)
            .max(traffic.nvlink_time())
            .max(Span::nanos(1));
        Solo { intensity: sending / time, time, route }
    }

    fn route(&mut self, index: usize, graph: &Graph, group: usize, transfer: Transfer) -> Route {
        let (job, fabric) = (&self.scenario.jobs[index], &self.scenario.fabric);
        let (ranks, traffic) = (&graph.groups[group].ranks, graph.traffic(group, transfer));
        let mtu = Bytes::new(fabric.mtu.into());
        let mut loads = BTreeMap::<LinkId, (Bytes, f64)>::new();
        let (mut latency, mut hops, mut has_fan_in) = (Span::ZERO, 0, false);
        for from in 0..ranks.len() {
            has_fan_in |= traffic.senders(from).nth(1).is_some();
            for to in traffic.receivers(from) {
                let [src, dst] = nics(fabric, job, [ranks[from], ranks[to]]);
                let bytes = wire_bytes(traffic.part(from, to) / job.qps as u64, mtu);
                for tuple in tuples(index, job, transfer.collective, [src, dst]) {
                    let path = self.routes.path(&tuple).expect("a scenario's hosts are connected");
                    (latency, hops) = (latency.max(path.latency(mtu)), hops.max(path.ports.len()));
                    for link in self.links_of(&path.ports, tuple) {
                        let (sum, connections) = loads.entry(link).or_default();
                        (*sum, *connections) = (*sum + bytes, *connections + 1.0);
                    }
                }
            }
        }
        let seconds =
            |link: LinkId, bytes: Bytes| bytes.as_f64() / self.links[link].rate.bytes_per_second();
        let longest = loads.iter().map(|(&link, it)| seconds(link, it.0)).fold(0.0, f64::max);
        let uses: Vec<_> = (loads.iter())
            .map(|(&link, &(bytes, connections))| Use {
                link,
                load: seconds(link, bytes) / longest,
                connections,
            })
            .collect();
        let is_host = |port: usize| (self.routes.peer(port as PortId) as usize) < fabric.hosts;
        let is_uplink = |it: &&Use| it.link < self.is_lossy.len() && is_host(it.link ^ 1);
        let fills_a_nic = uses.iter().filter(is_uplink).any(|it| it.load > 0.95);
        let is_lossy = uses.iter().any(|it| self.is_lossy.get(it.link) == Some(&true));
        Route {
            uses,
            seconds_per_byte: longest / NOMINAL_SIZE.as_f64(),
            latency,
            hops: hops as u8,
            hinders_itself: has_fan_in || is_lossy || !fills_a_nic,
        }
    }

    /// Of a connection whose own path has these ports.
    fn links_of(&mut self, ports: &[PortId], Tuple { src, dst, .. }: Tuple) -> Vec<LinkId> {
        let mut links: Vec<_> = ports.iter().map(|&port| port as LinkId).collect();
        let [first, _, .., last] = *ports else { return links };
        if self.spreads {
            let switches = [first, last ^ 1].map(|port| self.routes.peer(port));
            if !self.spread_paths.contains_key(&switches) {
                let hops = self.routes.all_paths(src, dst).into_iter();
                let between =
                    hops.skip(1).take(ports.len() - 2).map(|ports| self.set(ports)).collect();
                self.spread_paths.insert(switches, between);
            }
            links.splice(1..ports.len() - 1, self.spread_paths[&switches].iter().copied());
        }
        links
    }

    fn set(&mut self, ports: Vec<PortId>) -> LinkId {
        if let [only] = ports[..] {
            return only as LinkId;
        }
        let rates = || ports.iter().map(|&port| self.links[port as usize].rate);
        let rate: Rate = rates().sum();
        let is_sound = ports.iter().all(|&port| !self.is_lossy[port as usize])
            && rates().all(|it| it == self.links[ports[0] as usize].rate);
        // Spreading is never quite even, and it meets every faulty link.
        let calm_load = if is_sound { 0.6 } else { 0.0 };
        *self.sets.entry(ports).or_insert_with(|| {
            self.links.push(Link { rate, calm_load });
            self.links.len() - 1
        })
    }
}

fn tuples(
    index: usize,
    job: &Job,
    collective: Collective,
    [src, dst]: [NodeId; 2],
) -> impl Iterator<Item = Tuple> {
    let first = first_connection(job, collective.is_ring());
    (first..first + job.qps).map(move |nth| Tuple::of_connection(index, src, dst, nth))
}
