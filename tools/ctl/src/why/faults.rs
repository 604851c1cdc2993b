//! What is broken: a link, a peer, or something unknown that loses packets.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;

use rocecc_core::units::Rate;

use super::finding::{Finding, Place};
use super::traffic::{Direction, Traffic, Transfer, goodput};
use crate::links::Link;

/// Fewer retransmissions than this, a second and for each packet, cost a job nothing.
const LEAST_LOSS: (f64, f64) = (1.0, 1e-4);
const USUAL_MTU: u16 = 4096;

/// The faulty links on whose bad paths the job has a connection.
pub fn links(traffic: &Traffic<'_>, job: &[&Transfer<'_>], links: &[Link]) -> Vec<Finding> {
    let routes = Vec::from_iter(
        job.iter().map(|it| Direction::BOTH.map(|end| traffic.name_of_end(it, end))),
    );
    let finding = |link: &Link| {
        let bad: HashSet<_> = link.paths.iter().map(|path| [&path.to, &path.from]).collect();
        let flows = routes.iter().filter(|route| bad.contains(&route.each_ref())).count();
        (flows > 0).then(|| Finding {
            ago_s: None,
            place: Place::Link,
            at: link.ends(),
            flows,
            seen: format!("{}: {}", link.name(), link.seen()),
            culprits: Vec::new(),
            remedy: link.remedy(),
        })
    };
    links.iter().filter_map(finding).collect()
}

pub fn loss(traffic: &Traffic<'_>, job: &[&Transfer<'_>]) -> Option<Finding> {
    let per_packet = |device: usize| {
        let (port, mtu) = (traffic.devices[device].port, traffic.devices[device].status.mtu);
        let packets = port.sent?.bytes_per_second() / f64::from(mtu.unwrap_or(USUAL_MTU));
        let share =
            port.retransmits_per_second.filter(|&it| it >= LEAST_LOSS.0)? / packets.max(1.0);
        Some(share).filter(|&it| it >= LEAST_LOSS.1)
    };
    let sending = job.iter().filter(|it| it.is_active() && !it.is_stalled());
    let lossy = Vec::from_iter(
        sending.filter_map(|it| Some((it.flow.device, per_packet(it.flow.device)?))),
    );
    let worst = lossy.iter().map(|it| it.1).reduce(f64::max)?;
    Some(Finding {
        ago_s: None,
        place: Place::Loss,
        at: traffic.names(lossy.iter().map(|it| it.0)),
        flows: lossy.len(),
        seen: format!(
            "the NIC must send again up to once in {:.0} packets, and no single \
             link is known to lose them",
            worst.recip()
        ),
        culprits: Vec::new(),
        remedy: "Check with `rocecc doctor` there that the job's class is lossless, and \
             ask again soon for a bad link"
            .into(),
    })
}

/// Peers with which nothing moves, and whose process has gone or whose host does not answer.
pub fn dead_peers(traffic: &Traffic<'_>, job: &[&Transfer<'_>]) -> Vec<Finding> {
    let has_other_end = |it: &Transfer<'_>| {
        it.peer.is_some_and(|peer| traffic.has_qp(peer, it.flow.status.peer_qpn))
    };
    // Without this, the other end may just never have run under the library.
    let is_paced_throughout = 2 * job.iter().filter(|it| has_other_end(it)).count() >= job.len();
    let is_idle = goodput(job) == Rate::ZERO;
    let mut by_peer = BTreeMap::<IpAddr, Vec<&Transfer<'_>>>::new();
    for &transfer in job.iter().filter(|it| !has_other_end(it)) {
        by_peer.entry(transfer.flow.status.peer).or_default().push(transfer);
    }
    let unread = by_peer.values().filter(|it| it[0].peer.is_none()).count();
    let judge = |orphans: &Vec<&Transfer<'_>>| {
        let is_stalled = orphans.iter().any(|it| it.is_stalled());
        let was_paced = is_paced_throughout || orphans.iter().any(|it| it.flow.health.lanes > 0);
        let (device, address) = (orphans[0].flow.device, orphans[0].flow.status.peer);
        let mut paths = traffic.devices[device].status.survey.iter().flat_map(|it| &it.paths);
        let is_reachable = paths.any(|it| it.peer == address && it.has_stalled && !it.is_silent());
        let seen = match orphans[0].peer {
            _ if goodput(orphans) > Rate::ZERO => return None,
            Some(peer) if traffic.devices[peer].status.hidden_flows > 0 => return None,
            Some(_) if (is_stalled || is_idle) && was_paced || is_stalled && is_reachable => {
                "its host answers, but the job's process there has ended or closed its connections"
            }
            None if (is_stalled || is_idle) && unread <= traffic.unanswered => {
                "nothing moves to or from it, and its daemon does not answer"
            }
            _ => return None,
        };
        let others = BTreeSet::from_iter(orphans.iter().map(|it| it.flow.device)).len();
        let name = orphans[0].peer.map(|peer| traffic.devices[peer].name.clone());
        Some(Finding {
            ago_s: None,
            place: Place::Peer,
            at: vec![name.unwrap_or(address.to_string())],
            flows: job.len(),
            seen: format!("{seen}; {others} of the job's devices are still connected to it"),
            culprits: Vec::new(),
            remedy: "Read that rank's output and the host's `dmesg`, and restart the job".into(),
        })
    };
    by_peer.values().filter_map(judge).collect()
}

/// Stalls that neither a dead peer nor a known link explains.
pub fn stalls(traffic: &Traffic<'_>, job: &[&Transfer<'_>]) -> Option<Finding> {
    let stalled = Vec::from_iter(job.iter().copied().filter(|it| it.is_stalled()));
    stalled.first()?;
    Some(Finding {
        ago_s: None,
        place: Place::Fabric,
        at: traffic.routes(&stalled),
        flows: stalled.len(),
        seen: "nothing that it sends there is acknowledged".into(),
        culprits: Vec::new(),
        remedy: "Look for a link that is down or paused with `rocecc doctor --hosts`, \
             or for a peer that posts no receive"
            .into(),
    })
}
