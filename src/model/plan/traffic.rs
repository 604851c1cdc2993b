//! What one job asks of each link in an iteration, and how long that takes with nothing in its way.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};

use super::circle::Beat;
use crate::fabric::{ACK_SIZE, NodeId, Path, PortId, Routes, Tuple};
use crate::scenario::{Clos, Fabric, Job, Kind, Scenario, Topology};
use rocecc_core::collective::{self, Action, Run, Schedule};
use rocecc_core::control::interleave::SILENT_RTTS;
use rocecc_core::units::{Bytes, Span, wire_bytes};

/// The most hosts in one job.
const MAX_HOSTS: usize = 2_048;
/// The most bytes that one iteration of an allreduce may move, since every piece is followed.
const MAX_ALLREDUCE_TRAFFIC: Bytes = Bytes::mib(16 << 20);
/// Allreduces are of 32-bit floats.
const ELEMENT: usize = 4;

/// A job's use of one port in an iteration.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub busy: Span,
    pub connections: usize,
}

#[derive(Clone, Debug)]
pub struct Traffic {
    pub name: String,
    pub start: Span,
    pub iterations: usize,
    /// With the jitter of the slowest member.
    pub compute: Span,
    /// How long a phase keeps the links busy.
    pub length: Span,
    /// From then until the last acknowledgement.
    pub tail: Span,
    pub loads: BTreeMap<PortId, Load>,
    /// Why the daemon would not schedule it.
    pub aperiodic: Option<&'static str>,
}

/// Why the job's traffic cannot be told in advance.
pub fn unmodelled(job: &Job) -> Option<&'static str> {
    match job.kind {
        _ if job.after.is_some() => Some("its iterations follow another job's"),
        Kind::Allreduce(_) | Kind::Incast | Kind::Alltoall => None,
        Kind::Collective(_) | Kind::Step => Some("a plan does not follow its graph of transfers"),
        _ => Some("it does not send the same in every iteration"),
    }
}

fn aperiodic(job: &Job, round_trip: Span) -> Option<&'static str> {
    if !job.paced {
        Some("it bypasses rocecc")
    } else if job.iterations == 1 {
        Some("it has one iteration")
    } else if job.compute < round_trip * SILENT_RTTS {
        Some("its compute lasts too few round trips for a daemon to tell its phases apart")
    } else {
        None
    }
}

impl Traffic {
    /// For a job that is not [`unmodelled`]. Fails with the limit that it is beyond.
    pub fn new(scenario: &Scenario, index: usize, routes: &Routes) -> Result<Self, String> {
        let job = &scenario.jobs[index];
        let ranks = job.hosts.len();
        check_limits(job)?;
        let mut network = Network {
            job,
            index,
            routes,
            mtu: Bytes::new(scenario.fabric.mtu.into()),
            loads: BTreeMap::new(),
            round_trip: Span::ZERO,
        };
        let mut end = Span::ZERO;
        match &job.kind {
            Kind::Allreduce(allreduce) => end = network.allreduce(&allreduce.schedule),
            Kind::Incast => (0..ranks - 1).for_each(|from| network.add(from, ranks - 1, job.size)),
            _ => network.alltoall(),
        }
        let busiest = network.loads.values().map(|load| load.busy).max();
        let length = busiest.unwrap_or_default().max(end - network.round_trip);
        Ok(Self {
            name: job.name.clone(),
            start: job.start,
            iterations: job.iterations,
            // The largest of n uniform draws has this mean.
            compute: job.compute + job.jitter.scale(ranks as f64 / (ranks + 1) as f64),
            length: length.max(Span::nanos(1)),
            tail: network.round_trip,
            loads: network.loads,
            aperiodic: aperiodic(job, network.round_trip),
        })
    }

    pub fn beat(&self) -> Beat {
        Beat { period: self.compute + self.length + self.tail, length: self.length }
    }
}

fn check_limits(job: &Job) -> Result<(), String> {
    let (name, ranks) = (&job.name, job.hosts.len());
    let moved = job.size * (2 * (ranks as u64 - 1));
    if ranks > MAX_HOSTS {
        Err(format!("`{name}` has {ranks} hosts; allowed in a plan: up to {MAX_HOSTS}"))
    } else if matches!(job.kind, Kind::Allreduce(_)) && moved > MAX_ALLREDUCE_TRAFFIC {
        Err(format!(
            "`{name}` moves {moved:.1} in an iteration; allowed in a plan: up to {MAX_ALLREDUCE_TRAFFIC}"
        ))
    } else {
        Ok(())
    }
}

/// The fabric, with one job on it.
struct Network<'a> {
    job: &'a Job,
    index: usize,
    routes: &'a Routes,
    mtu: Bytes,
    loads: BTreeMap<PortId, Load>,
    round_trip: Span,
}

/// The connections from one rank to another, which take pieces in turn.
struct Channel {
    paths: Vec<Path>,
    pieces: usize,
    sent: Bytes,
}

impl Network<'_> {
    fn paths(&self, from: usize, to: usize) -> Vec<Path> {
        let [src, dst] = [from, to].map(|rank| self.job.hosts[rank] as NodeId);
        let tuple = |nth| Tuple::of_connection(self.index, src, dst, nth);
        (0..self.job.qps)
            .map(|nth| self.routes.path(&tuple(nth)))
            .collect::<Option<_>>()
            .expect("a scenario's hosts are all connected")
    }

    fn add(&mut self, from: usize, to: usize, size: Bytes) {
        let each = wire_bytes(size, self.mtu) / self.job.qps as u64;
        let packet = wire_bytes(size.min(self.mtu), self.mtu);
        for path in self.paths(from, to) {
            self.round_trip = self.round_trip.max(path.round_trip(packet, ACK_SIZE));
            for (&port, cable) in path.ports.iter().zip(&path.cables) {
                let load = self.loads.entry(port).or_default();
                load.busy += each / cable.rate;
                load.connections += 1;
            }
        }
    }

    fn alltoall(&mut self) {
        let ranks = self.job.hosts.len();
        let part = self.job.size / (ranks as u64 - 1);
        for from in 0..ranks {
            for to in (0..ranks).filter(|&to| to != from) {
                self.add(from, to, part);
            }
        }
    }

    /// Follows every piece, since a step waits for the one before. Returns when the last is
    /// acknowledged.
    fn allreduce(&mut self, schedule: &Schedule) -> Span {
        let (ranks, count) = (self.job.hosts.len(), self.job.size.get() as usize);
        let count = count.div_ceil(ELEMENT);
        let plan = collective::Plan::new(schedule.clone(), ranks, count, ELEMENT, self.job.qps);
        let mut runs: Vec<_> = (0..ranks).map(|rank| Run::new(plan.clone(), rank)).collect();
        let mut arrivals: BinaryHeap<_> =
            (0..ranks).map(|rank| Reverse((Span::ZERO, rank, None))).collect();
        let (mut channels, mut free_at, mut end) = (BTreeMap::new(), HashMap::new(), Span::ZERO);
        while let Some(Reverse((now, rank, label))) = arrivals.pop() {
            if let Some(label) = label {
                runs[rank].arrived(label);
            }
            while let Some(action) = runs[rank].next_action() {
                let Action::Send(piece) = action else {
                    continue;
                };
                let channel = channels.entry((rank, piece.peer)).or_insert_with(|| Channel {
                    paths: self.paths(rank, piece.peer),
                    pieces: 0,
                    sent: Bytes::ZERO,
                });
                let size = Bytes::new(piece.bytes.len() as u64);
                let path = &channel.paths[channel.pieces % channel.paths.len()];
                let arrival = self.cross(path, size, now, &mut free_at);
                end = end.max(arrival + path.latency(ACK_SIZE));
                channel.pieces += 1;
                channel.sent += size;
                arrivals.push(Reverse((arrival, piece.peer, Some(piece.label))));
            }
        }
        for ((from, to), channel) in channels {
            self.add(from, to, channel.sent);
        }
        end
    }

    /// When the last byte of a piece arrives, if every port serves whole pieces in order.
    fn cross(
        &self,
        path: &Path,
        size: Bytes,
        now: Span,
        free_at: &mut HashMap<PortId, Span>,
    ) -> Span {
        let [whole, packet] = [size, size.min(self.mtu)].map(|size| wire_bytes(size, self.mtu));
        let (mut head, mut tail) = (now, now);
        for (&port, cable) in path.ports.iter().zip(&path.cables) {
            let free_at = free_at.entry(port).or_default();
            let begin = head.max(*free_at);
            *free_at = begin + whole / cable.rate;
            head = begin + packet / cable.rate + cable.delay;
            tail = (tail + packet / cable.rate).max(*free_at) + cable.delay;
        }
        tail
    }
}

/// Both ends of a port's link, sender first.
pub fn port_name(fabric: &Fabric, routes: &Routes, port: PortId) -> String {
    let node = |port| {
        let node = routes.peer(port) as usize;
        match (node.checked_sub(fabric.hosts), &fabric.topology) {
            (None, _) => format!("host {node}"),
            (Some(switch), &Topology::Clos(Clos { tors, spines, pods, .. })) => {
                match [tors, tors + spines * pods].map(|first| switch.checked_sub(first)) {
                    [_, Some(core)] => format!("core {core}"),
                    [Some(spine), _] => format!("spine {spine}"),
                    _ => format!("ToR {switch}"),
                }
            }
            (_, Topology::Listed(listed)) => format!("node {}", listed.numbers[node]),
            (Some(switch), _) => format!("switch {switch}"),
        }
    };
    format!("{} to {}", node(port ^ 1), node(port))
}
