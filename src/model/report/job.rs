//! The figures of one job, from the records of its ranks.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Timeline, mean, percentile, sorted};
use crate::graph::Collective;
use crate::scenario::Kind;
use crate::workload::{RankRecord, Workload};
use rocecc_core::units::Span;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobResult {
    pub name: String,
    /// Over iterations, compute included. An iteration ends when its last member does.
    pub mean_us: f64,
    pub p99_us: f64,
    /// From the start of the first iteration to the end of the last.
    pub total_us: f64,
    /// Jain's index over the mean rates of an incast's senders. Other jobs have 1.
    pub jain: f64,
    pub wrong: u64,
    /// For a collective: its size, scaled as nccl-tests does, over the mean iteration less `compute`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub busbw_gbps: Option<f64>,
    /// Figures particular to the kind of job.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub counters: BTreeMap<String, u64>,
    #[serde(default)]
    pub iterations_us: Vec<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeline: Option<Timeline>,
}

impl JobResult {
    pub fn new(workload: &Workload, ranks: &[RankRecord]) -> Self {
        let job = workload.job();
        let iterations = iterations(ranks);
        let iterations_us: Vec<_> =
            iterations.iter().map(|&(began, ended)| (ended - began).as_micros_f64()).collect();
        let total = iterations.first().zip(iterations.last()).map(|(first, last)| last.1 - first.0);
        let mean_us = mean(&iterations_us);
        let mut counters = BTreeMap::<String, u64>::new();
        for (name, &count) in ranks.iter().flat_map(|rank| &rank.counters) {
            let sum = counters.entry(name.clone()).or_default();
            *sum = sum.saturating_add(count);
        }
        // Members that stop at different iterations took different decisions.
        let disagreement = |rank: &RankRecord| (rank.iterations.len() - iterations.len()) as u64;
        let collective = match job.kind {
            Kind::Allreduce(_) => Some(Collective::Allreduce),
            Kind::Collective(collective) => Some(collective),
            _ => None,
        };
        let bus_bits =
            collective.map(|it| 8.0 * job.size.as_f64() * it.bus_factor(job.hosts.len()));
        let communicating_us = mean_us - job.compute.as_micros_f64();
        let result = Self {
            name: job.name.clone(),
            mean_us,
            p99_us: percentile(&sorted(iterations_us.iter().copied()), 0.99),
            total_us: total.unwrap_or_default().as_micros_f64(),
            jain: jain(ranks.iter().filter_map(|rank| Some(1.0 / rank.sending?.as_micros_f64()))),
            wrong: ranks.iter().map(|rank| rank.wrong + disagreement(rank)).sum(),
            busbw_gbps: bus_bits
                .filter(|_| communicating_us > 0.0)
                .map(|bits| bits / communicating_us / 1e3),
            counters,
            iterations_us,
            timeline: None,
        };
        match (&job.kind, &job.graph) {
            (Kind::Step, Some(graph)) => result.with_step(job, graph, ranks),
            _ => result,
        }
    }
}

/// Each of the job's iterations begins when the one before has ended and a member is free to go on.
fn iterations(ranks: &[RankRecord]) -> Vec<(Span, Span)> {
    let count = ranks.iter().map(|rank| rank.iterations.len()).min().unwrap_or(0);
    let mut iterations = vec![(Span::MAX, Span::ZERO); count];
    for rank in ranks {
        for (job, member) in iterations.iter_mut().zip(&rank.iterations) {
            *job = (job.0.min(member.0), job.1.max(member.1));
        }
    }
    for index in 1..count {
        iterations[index].0 = iterations[index].0.max(iterations[index - 1].1);
    }
    iterations
}

fn jain(rates: impl Iterator<Item = f64>) -> f64 {
    let (count, sum, squares) = rates.fold((0.0, 0.0, 0.0), |(n, sum, squares), rate| {
        (n + 1.0, sum + rate, squares + rate * rate)
    });
    let index = sum * sum / (count * squares);
    if index.is_finite() { index.min(1.0) } else { 1.0 }
}
