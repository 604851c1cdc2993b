//! The keys of allreduce and parameter-server jobs.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use super::{Algorithm, Keys, MAX_ITERATIONS, MAX_SPAN, needed};
use crate::scenario::document::within;
use crate::scenario::hosts::HostList;
use crate::scenario::{Allreduce, Fabric, Invalid, Kind, ParameterServer, Partition, Solver};
use rocecc_core::collective::Schedule;
use rocecc_core::units::{Bytes, Span};

/// These jobs compute real values, which the simulator too must hold.
const MAX_VALUES: Bytes = Bytes::mib(2048);
const MAX_BLOCKS: usize = 4_096;
const MAX_SERVERS: usize = 256;
const MAX_CLUSTERS: usize = 256;
const SPEEDS: RangeInclusive<f64> = 0.001..=1000.0;

/// The sizes allowed for a job that holds real values.
pub(super) fn sizes(kind: &Kind, members: usize) -> Option<RangeInclusive<Bytes>> {
    match kind {
        Kind::Solver(_) => Some(Bytes::new(8)..=MAX_VALUES / members as u64),
        Kind::ParameterServer(keys) => {
            Some(Bytes::new(4 * keys.blocks as u64)..=MAX_VALUES / keys.workers as u64)
        }
        _ => None,
    }
}

impl Keys {
    pub(super) fn allreduce(&mut self, fabric: &Fabric) -> Result<(Kind, Vec<usize>), Invalid> {
        let listed = self.clusters.take();
        if self.hosts.is_none() {
            self.hosts = listed.as_deref().map(HostList::joined);
        }
        let hosts = self.members(fabric, usize::MAX)?;
        let clusters = clusters(listed.as_deref(), &hosts, fabric)?;
        let hierarchical = Schedule::hierarchical(clusters.clone()).ok_or_else(|| {
            Invalid::new("clusters", "each of the job's hosts must be in exactly one cluster")
        })?;
        let kind = match (self.algorithm.take().unwrap_or(Algorithm::Ring), self.tolerance.take()) {
            (Algorithm::Ring, None) => Kind::Allreduce(Allreduce { schedule: Schedule::Ring }),
            (Algorithm::Hierarchical, None) => {
                Kind::Allreduce(Allreduce { schedule: hierarchical })
            }
            (Algorithm::Ring, Some(_)) => {
                let message = "a job with a `tolerance` tests for convergence; allowed: hierarchical, conditional";
                return Err(Invalid::new("algorithm", message));
            }
            (algorithm, tolerance) => {
                within("clusters", clusters.len(), 1..=MAX_CLUSTERS)?;
                let message = "a conditional allreduce is a solver's test for convergence, and needs this key";
                let tolerance = tolerance.ok_or_else(|| Invalid::new("tolerance", message))?;
                Kind::Solver(Solver {
                    clusters: clusters.into(),
                    tolerance: within("tolerance", tolerance, 0.0..=1e9)?,
                    conditional: algorithm == Algorithm::Conditional,
                    bounded: self.bounded.take().unwrap_or(true),
                })
            }
        };
        Ok((kind, hosts))
    }

    pub(super) fn parameter_server(
        &mut self,
        fabric: &Fabric,
    ) -> Result<(Kind, Vec<usize>), Invalid> {
        let workers =
            needed("workers", self.workers.take(), self.kind)?.resolve("workers", fabric)?;
        let servers =
            needed("servers", self.servers.take(), self.kind)?.resolve("servers", fabric)?;
        if servers.len() > MAX_SERVERS {
            return Err(Invalid::new(
                "servers",
                format!("{} listed; allowed: 1 to {MAX_SERVERS} hosts", servers.len()),
            ));
        }
        if let Some(host) = servers.iter().find(|host| workers.contains(host)) {
            return Err(Invalid::new(
                "servers",
                format!("host {host} is also in `workers`; a host has one role"),
            ));
        }
        let speeds = self.speeds.take().unwrap_or_else(|| vec![1.0; servers.len()]);
        if speeds.len() != servers.len() {
            return Err(Invalid::new(
                "speeds",
                format!(
                    "{} listed; allowed: one for each of the {} servers",
                    speeds.len(),
                    servers.len()
                ),
            ));
        }
        let mut changes = self.change.take().unwrap_or_default();
        for (index, change) in changes.iter().enumerate() {
            within(&format!("change.{index}.speed"), change.speed, SPEEDS)?;
            within(&format!("change.{index}.iteration"), change.iteration, 0..=MAX_ITERATIONS)?;
            if !servers.contains(&change.server) {
                let message =
                    format!("host {} is not a server; allowed: {servers:?}", change.server);
                return Err(Invalid::new(format_args!("change.{index}.server"), message));
            }
        }
        changes.sort_by_key(|change| change.iteration);
        let keys = ParameterServer {
            workers: workers.len(),
            partition: self.partition.take().unwrap_or(Partition::Hash),
            blocks: within(
                "blocks",
                self.blocks.take().unwrap_or(16 * servers.len()),
                servers.len()..=MAX_BLOCKS,
            )?,
            zipf: within("zipf", self.zipf.take().unwrap_or(0.0), 0.0..=4.0)?,
            update: within(
                "update",
                self.update.take().unwrap_or_default(),
                Span::ZERO..=MAX_SPAN,
            )?,
            exponent: within("exponent", self.exponent.take().unwrap_or(1.0), 0.5..=3.0)?,
            speeds: speeds
                .into_iter()
                .map(|speed| within("speeds", speed, SPEEDS))
                .collect::<Result<_, _>>()?,
            changes,
        };
        Ok((Kind::ParameterServer(keys), [workers, servers].concat()))
    }
}

/// Clusters of ranks: as listed, or else the members that share a switch.
fn clusters(
    listed: Option<&[HostList]>,
    hosts: &[usize],
    fabric: &Fabric,
) -> Result<Vec<Vec<usize>>, Invalid> {
    let Some(listed) = listed else {
        let mut ranks: Vec<_> = (0..hosts.len()).collect();
        let switch = |rank: &usize| fabric.edge_switch(hosts[*rank]);
        ranks.sort_by_key(switch);
        return Ok(ranks.chunk_by(|a, b| switch(a) == switch(b)).map(Vec::from).collect());
    };
    let ranks: HashMap<_, _> = hosts.iter().copied().zip(0..).collect();
    let rank_of = |host: usize| {
        ranks.get(&host).copied().ok_or_else(|| {
            Invalid::new("clusters", format!("host {host} is not in the job's `hosts`"))
        })
    };
    let cluster =
        |list: &HostList| list.resolve("clusters", fabric)?.into_iter().map(rank_of).collect();
    listed.iter().map(cluster).collect()
}
