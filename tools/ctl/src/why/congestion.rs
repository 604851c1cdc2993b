//! Queues: at a receiver's port, at the job's own, or in the fabric between them.
//!
//! No switch is asked. A flow's round trips say that it queues, and the hosts' rates say whether
//! either end of its path is full. If neither is, the queue is in between.

use std::collections::{BTreeMap, HashMap};

use rocecc_core::units::{Rate, Span};

use super::finding::{Culprit, Finding, Place, quoted};
use super::traffic::{Direction, Load, Port, Traffic, Transfer, goodput};
use crate::fleet::listed;

/// Flows behind one queue see delays within this factor of each other.
const SAME_QUEUE: u64 = 2;
/// One host's count of the same traffic may exceed another's by this factor.
const SAME_TRAFFIC: f64 = 1.25;

/// A job's own bursts always queue a little. With nobody beside it, that is a finding only if it gets
/// no more of its link than two flows on one trunk do.
const SLOWED_ALONE: f64 = 0.52;

enum Bottleneck {
    Contested(Port),
    /// The flow's own job fills one end of its path.
    OwnTraffic,
    Fabric,
}

/// Keeps each port's load, since a port may have thousands of flows.
struct Locator<'a> {
    traffic: &'a Traffic<'a>,
    loads: HashMap<(Port, &'a str), Load>,
}

impl<'a> Locator<'a> {
    fn locate(&mut self, transfer: &'a Transfer<'a>) -> Bottleneck {
        let job = transfer.flow.job.as_str();
        let ends = Direction::BOTH.map(|direction| {
            let port = (transfer.end(direction)?, direction);
            Some((
                port,
                *self.loads.entry((port, job)).or_insert_with(|| self.traffic.load(port, job)),
            ))
        });
        let mut ends = ends.iter().flatten();
        match ends.clone().find(|(_, load)| load.is_contested()) {
            Some(&(port, _)) => Bottleneck::Contested(port),
            None if ends.any(|(_, load)| load.is_full()) => Bottleneck::OwnTraffic,
            None => Bottleneck::Fabric,
        }
    }
}

pub fn find<'a>(traffic: &'a Traffic<'a>, job: &[&'a Transfer<'a>]) -> Vec<Finding> {
    let mut locator = Locator { traffic, loads: HashMap::new() };
    let (mut by_port, mut in_fabric) = (BTreeMap::<Port, Vec<_>>::new(), Vec::new());
    for &transfer in job.iter().filter(|transfer| transfer.is_slowed_by_congestion()) {
        match locator.locate(transfer) {
            Bottleneck::Contested(port) => by_port.entry(port).or_default().push(transfer),
            Bottleneck::OwnTraffic => {}
            Bottleneck::Fabric => in_fabric.push(transfer),
        }
    }
    let unpaced: Vec<_> = (0..traffic.devices.len())
        .filter_map(|device| Some((device, traffic.unpaced((device, Direction::Out))?)))
        .collect();
    let mut findings: Vec<_> =
        by_port.iter().map(|(&port, waiting)| at_port(traffic, port, waiting, &unpaced)).collect();
    if !in_fabric.is_empty() {
        let finding = between_hosts(&mut locator, &in_fabric, &unpaced);
        // One transfer for each device, since they share its port.
        in_fabric.dedup_by_key(|transfer| transfer.flow.device);
        let is_slowed = in_fabric.iter().any(|it| traffic.efficiency(it) <= SLOWED_ALONE);
        findings.extend((is_slowed || !finding.culprits.is_empty()).then_some(finding));
    }
    findings
}

fn at_port(
    traffic: &Traffic<'_>,
    port @ (device, direction): Port,
    waiting: &[&Transfer<'_>],
    unpaced_senders: &[(usize, Rate)],
) -> Finding {
    let (job, name) = (&waiting[0].flow.job, &traffic.devices[device].name);
    let mut seen = format!(
        "that {} link is full, and the job gets {:.1} of it{}",
        traffic.link_rate(device),
        goodput(waiting),
        symptoms(traffic, waiting)
    );
    let unpaced = match (traffic.unpaced(port), direction) {
        (None, _) => Vec::new(),
        (Some(rate), Direction::Out) => vec![(name.clone(), rate)],
        (Some(rate), Direction::In) => {
            let (sources, is_certain) = sources_of(traffic, (device, rate), unpaced_senders);
            if !is_certain {
                seen += &format!("; {rate:.1} there is unpaced, from some of the hosts below");
            }
            sources
        }
    };
    let others = traffic.through(port).into_iter().filter(|other| other.flow.job != *job);
    let culprits = traffic.culprits(others, unpaced);
    Finding {
        ago_s: None,
        place: if direction == Direction::In { Place::ReceiverPort } else { Place::OwnHost },
        at: vec![name.clone()],
        flows: waiting.len(),
        seen,
        remedy: remedy(job, if direction == Direction::In { "share" } else { "weight" }, &culprits),
        culprits,
    }
}

/// The hosts that may send the unpaced traffic which `receiver` gets, and whether they must.
/// Port counters do not say where traffic goes, so this goes by the rates alone.
fn sources_of(
    traffic: &Traffic<'_>,
    (receiver, received): (usize, Rate),
    senders: &[(usize, Rate)],
) -> (Vec<(String, Rate)>, bool) {
    let named = |&(device, rate): &(usize, Rate)| (traffic.devices[device].name.clone(), rate);
    let mut sources: Vec<_> = senders.iter().filter(|it| it.0 != receiver).map(named).collect();
    // One that sends far more has other receivers too, and is named only if no other fits.
    let fits = |(_, rate): &(String, Rate)| *rate <= received * SAME_TRAFFIC;
    if sources.iter().any(fits) {
        sources.retain(fits);
    }
    let sent: Rate = sources.iter().map(|(_, rate)| *rate).sum();
    if sent * SAME_TRAFFIC < received {
        sources.push(("hosts that were not asked".into(), received - sent));
    }
    let is_certain = sources.len() == 1 || sent <= received * SAME_TRAFFIC;
    (sources, is_certain)
}

fn between_hosts<'a>(
    locator: &mut Locator<'a>,
    waiting: &[&Transfer<'_>],
    unpaced_senders: &[(usize, Rate)],
) -> Finding {
    let (traffic, job) = (locator.traffic, &waiting[0].flow.job);
    let queues = || waiting.iter().filter_map(|transfer| transfer.rates.queue);
    let (shortest, longest) =
        (queues().min().unwrap_or_default(), queues().max().unwrap_or(Span::MAX));
    let may_share = |other: &&'a Transfer<'a>| {
        let is_alike =
            |queue: Span| queue * SAME_QUEUE >= shortest && queue <= longest * SAME_QUEUE;
        other.flow.job != *job
            && other.is_active()
            && other.meets_congestion()
            && other.rates.queue.is_none_or(is_alike)
            && matches!(locator.locate(other), Bottleneck::Fabric)
    };
    // Their round trips are unknown, so any of them may be behind the same queue.
    let unpaced = (unpaced_senders.iter())
        .map(|&(device, rate)| (traffic.devices[device].name.clone(), rate));
    let culprits = traffic.culprits(traffic.transfers.iter().filter(may_share), unpaced);

    let at = traffic.routes(waiting);
    let mut unknown: Vec<_> =
        waiting.iter().filter(|it| it.peer.is_none()).map(|it| it.flow.status.peer).collect();
    unknown.sort();
    unknown.dedup();
    let mut seen = format!(
        "the job gets {:.1} there, and fills no port{}",
        goodput(waiting),
        symptoms(traffic, waiting)
    );
    if !unknown.is_empty() {
        let addresses = listed(&Vec::from_iter(unknown.iter().map(ToString::to_string)));
        seen += &format!("; the place may also be the port of {addresses}, which was not read");
    }
    let remedy = match &culprits[..] {
        [] if waiting.iter().any(|it| it.flow.health.lanes > 0 && !it.flow.health.observe_only) => {
            "All of its paths queue: add the other hosts to --hosts, or keep the \
                 job within fewer racks".into()
        }
        [] => "Its own flows may collide on a trunk: give each connection more QPs \
               (NCCL_IB_QPS_PER_CONNECTION). Otherwise add the other hosts to --hosts, or look for a slow link"
            .into(),
        culprits => remedy(job, "weight", culprits) + ", or keep each job within a rack",
    };
    Finding { ago_s: None, place: Place::Fabric, at, flows: waiting.len(), seen, culprits, remedy }
}

/// What the waiting flows and their ports show, to follow a sentence.
fn symptoms(traffic: &Traffic<'_>, waiting: &[&Transfer<'_>]) -> String {
    let queued = waiting.iter().filter_map(|it| Some((it.rates.queue?, it.base_rtt()?))).max();
    let senders =
        || waiting.iter().filter_map(|it| Some(traffic.devices[it.end(Direction::Out)?].port));
    let most = |rates: Vec<Option<f64>>| {
        rates.into_iter().flatten().reduce(f64::max).filter(|&it| it >= 1.0)
    };
    let pauses = most(senders().map(|port| port.pauses_received_per_second).collect());
    let retransmits = most(senders().map(|port| port.retransmits_per_second).collect());
    let parts = [
        queued.map(|(queue, base)| {
            format!(", with {queue:.1} of queueing on a base RTT of {base:.1}")
        }),
        pauses.map(|rate| format!("; a sender is paused {rate:.0} times a second")),
        retransmits.map(|rate| format!("; a sender retransmits {rate:.0} times a second")),
    ];
    parts.into_iter().flatten().collect()
}

/// What to do about the fastest culprit. A share works only at a receiver's port, a weight anywhere.
fn remedy(job: &str, lever: &str, culprits: &[Culprit]) -> String {
    match culprits.first().and_then(|culprit| culprit.job.as_deref()) {
        Some(other) => format!(
            "On the sending hosts, run `rocecc set --job {} --{lever} 2` or `rocecc \
                 set --job {} --max-rate RATE`",
            quoted(job),
            quoted(other)
        ),
        None => "Start that traffic under `rocecc run`, or give it another class".into(),
    }
}
