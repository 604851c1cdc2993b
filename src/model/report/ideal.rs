//! The time that a job would take with the fabric to itself and no link ever idle.

use crate::scenario::{Allreduce, Clos, Fabric, Job, Kind, Topology};
use rocecc_core::collective::Schedule;
use rocecc_core::units::{Bytes, Span, wire_bytes};

/// What each host's link and each rack's trunks carry, outwards and inwards.
struct Loads<'a> {
    fabric: &'a Fabric,
    hosts: Vec<[Bytes; 2]>,
    racks: Vec<[Bytes; 2]>,
}

impl Loads<'_> {
    fn add(&mut self, from: usize, to: usize, payload: Bytes) {
        let bytes = wire_bytes(payload, Bytes::new(self.fabric.mtu.into()));
        self.hosts[from][0] += bytes;
        self.hosts[to][1] += bytes;
        let [from, to] = [from, to].map(|host| self.fabric.edge_switch(host));
        if from != to {
            self.racks[from][0] += bytes;
            self.racks[to][1] += bytes;
        }
    }

    /// With a rack's traffic spread evenly over the spines.
    fn longest(&self) -> Span {
        let trunks = match self.fabric.topology {
            Topology::Clos(clos) => clos.spines,
            _ => 1,
        };
        let most = |loads: &[[Bytes; 2]]| loads.iter().flatten().copied().max().unwrap_or_default();
        let on_trunks = most(&self.racks) / (self.fabric.trunk_rate * trunks as f64);
        on_trunks.max(most(&self.hosts) / self.fabric.link_rate)
    }
}

/// Of one iteration: `compute`, and the bytes on the busiest link at its rate, headers included.
/// `None` for the kinds of job whose traffic is not fixed beforehand, and beyond two tiers.
pub(super) fn iteration(fabric: &Fabric, job: &Job) -> Option<Span> {
    if matches!(fabric.topology, Topology::Listed(_) | Topology::Clos(Clos { pods: 2.., .. })) {
        return None;
    }
    let empty = vec![[Bytes::ZERO; 2]; fabric.hosts];
    let mut loads = Loads { fabric, hosts: empty.clone(), racks: empty };
    let (hosts, members) = (&job.hosts, job.hosts.len() as u64);
    match &job.kind {
        Kind::Incast => {
            let (&receiver, senders) = hosts.split_last()?;
            senders.iter().for_each(|&sender| loads.add(sender, receiver, job.size));
        }
        Kind::Alltoall => {
            for &from in hosts {
                let peers = hosts.iter().filter(|&&to| to != from);
                peers.for_each(|&to| loads.add(from, to, job.size / (members - 1)));
            }
        }
        Kind::Allreduce(Allreduce { schedule: Schedule::Ring, .. }) => {
            for (&from, &to) in hosts.iter().zip(hosts.iter().cycle().skip(1)) {
                loads.add(from, to, job.size * (2 * (members - 1)) / members);
            }
        }
        _ => return None,
    }
    Some(job.compute + loads.longest())
}
