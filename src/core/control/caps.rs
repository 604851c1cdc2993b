//! Divides rate caps among the flows under them, by weight, across processes.
//!
//! Each cap has a level: the payload rate that one unit of weight may use. It is set so that flows
//! which use less leave the rest to the others (weighted max-min fairness).

use super::flow::Flow;
use super::{FlowId, Policy};
use crate::units::{Bytes, Rate, Span, Time};
use std::collections::{BTreeMap, BTreeSet};

/// Usage is measured over this many chunks at the cap, and at least this many base RTTs.
const REVIEW_CHUNKS: u64 = 16;
const REVIEW_RTTS: u64 = 8;
/// Keeps the cost of reviews to a fixed share of a core, however many flows there are.
const REVIEW_GAP_PER_FLOW: Span = Span::micros(2);
/// A flow with work that reports nothing for so many reviews, and for the time of so many chunks at
/// its own rate, has stopped: its process may be suspended.
const STOPPED_REVIEWS: u64 = 8;
const STOPPED_CHUNKS: u64 = 8;

/// A flow's counts when its usage was last measured.
#[derive(Debug, Default)]
pub(super) struct Usage {
    listed: bool,
    since: Time,
    sent: Bytes,
    throttled: Span,
    reported_at: Time,
    /// What it used, if that was all it wanted.
    content_with: Option<Rate>,
}

pub(super) struct Caps {
    /// The flows under a cap that have been sending lately.
    active: BTreeSet<FlowId>,
    device_level: Rate,
    group_levels: BTreeMap<usize, Rate>,
    reviewed_at: Time,
    deadline: Time,
}

impl Default for Caps {
    fn default() -> Self {
        Self {
            active: BTreeSet::new(),
            device_level: Rate::UNLIMITED,
            group_levels: BTreeMap::new(),
            reviewed_at: Time::ZERO,
            deadline: Time::NEVER,
        }
    }
}

pub(super) struct Claim {
    pub weight: f64,
    pub demand: Rate,
}

/// The level at which the claims just fill `cap`. If they leave room, the largest may take it.
pub(super) fn level(cap: Rate, mut claims: Vec<Claim>) -> Rate {
    claims
        .sort_by(|a, b| (a.demand.as_bps() / a.weight).total_cmp(&(b.demand.as_bps() / b.weight)));
    let (mut left, mut weight) = (cap, claims.iter().map(|claim| claim.weight).sum::<f64>());
    let mut level = Rate::UNLIMITED;
    for claim in claims {
        level = left / weight;
        if claim.demand >= level * claim.weight {
            break;
        }
        (left, weight) = (left - claim.demand, weight - claim.weight);
    }
    level
}

#[inline]
fn tightest(policy: &Policy, device_cap: Rate) -> Rate {
    policy.cap.map_or(device_cap, |(_, cap)| cap.min(device_cap))
}

fn review_period(flow: &Flow, device_cap: Rate) -> Span {
    let path = flow.path();
    (path.chunk * REVIEW_CHUNKS / tightest(&flow.spec.policy, device_cap))
        .max(path.base_rtt * REVIEW_RTTS)
}

impl Caps {
    /// The payload rate that a flow may use.
    #[inline]
    pub fn share(&self, policy: &Policy, device_cap: Rate) -> Rate {
        let cap = tightest(policy, device_cap);
        if cap == Rate::UNLIMITED {
            return cap;
        }
        cap.min(self.device_level.min(self.group_level(policy)) * policy.weight)
    }

    fn group_level(&self, policy: &Policy) -> Rate {
        let level = policy.cap.and_then(|(group, _)| self.group_levels.get(&group));
        level.copied().unwrap_or(Rate::UNLIMITED)
    }

    pub fn deadline(&self) -> Time {
        self.deadline
    }

    /// The caps changed, so the levels no longer hold.
    pub fn reset(&mut self, now: Time) {
        self.device_level = Rate::UNLIMITED;
        self.group_levels.clear();
        self.review_soon(now);
    }

    pub fn review_soon(&mut self, now: Time) {
        if !self.active.is_empty() {
            let earliest = self.reviewed_at + REVIEW_GAP_PER_FLOW * self.active.len() as u64;
            self.deadline = self.deadline.min(earliest.max(now));
        }
    }

    pub fn forget(&mut self, id: FlowId) {
        self.active.remove(&id);
    }

    #[inline]
    pub fn on_activity(&mut self, id: FlowId, flow: &mut Flow, device_cap: Rate, now: Time) {
        flow.usage.reported_at = now;
        if !flow.usage.listed && tightest(&flow.spec.policy, device_cap) < Rate::UNLIMITED {
            let (sent, throttled) = (flow.progress().sent, flow.progress().throttled);
            let (since, reported_at, content_with) = (now, now, None);
            flow.usage = Usage { listed: true, since, sent, throttled, reported_at, content_with };
            self.active.insert(id);
            self.review_soon(now);
        }
    }

    /// Sets new levels if a review is due, and returns the flows that they apply to.
    pub fn review(
        &mut self,
        flows: &mut [Option<Flow>],
        device_cap: Rate,
        now: Time,
    ) -> Vec<FlowId> {
        if now < self.deadline {
            return Vec::new();
        }
        let reviewed: Vec<FlowId> = self.active.iter().copied().collect();
        self.active
            .retain(|&id| flows[id].as_mut().is_some_and(|flow| measure(flow, device_cap, now)));
        let active = || self.active.iter().filter_map(|&id| flows[id].as_ref());
        let claim = |flow: &Flow, level: Rate| {
            let weight = flow.spec.policy.weight;
            let demand = flow.usage.content_with.unwrap_or(flow.desired_rate());
            Claim { weight, demand: demand.min(level * weight) }
        };

        let mut groups: BTreeMap<usize, (Rate, Vec<Claim>)> = BTreeMap::new();
        for flow in active() {
            if let Some((group, cap)) = flow.spec.policy.cap {
                groups
                    .entry(group)
                    .or_insert((cap, Vec::new()))
                    .1
                    .push(claim(flow, Rate::UNLIMITED));
            }
        }
        self.group_levels =
            groups.into_iter().map(|(group, (cap, claims))| (group, level(cap, claims))).collect();
        let claims = active().map(|flow| claim(flow, self.group_level(&flow.spec.policy)));
        self.device_level = level(device_cap, claims.collect());

        let period = active().map(|flow| review_period(flow, device_cap)).min();
        let least = REVIEW_GAP_PER_FLOW * self.active.len() as u64;
        (self.reviewed_at, self.deadline) =
            (now, period.map_or(Time::NEVER, |period| now + period.max(least)));
        reviewed
    }
}

/// Updates the flow's usage once a period has passed. False if it is idle, or no longer capped.
fn measure(flow: &mut Flow, device_cap: Rate, now: Time) -> bool {
    let (progress, elapsed) = (*flow.progress(), now - flow.usage.since);
    if tightest(&flow.spec.policy, device_cap) == Rate::UNLIMITED
        || has_stopped(flow, device_cap, now)
    {
        flow.usage.listed = false;
    } else if elapsed >= review_period(flow, device_cap) {
        let sent = progress.sent - flow.usage.sent;
        let waited = progress.throttled - flow.usage.throttled;
        let held_back = waited * 8 > elapsed || !progress.backlog.is_zero();
        flow.usage = Usage {
            listed: held_back || !sent.is_zero(),
            since: now,
            sent: progress.sent,
            throttled: progress.throttled,
            reported_at: flow.usage.reported_at,
            content_with: (!held_back).then(|| sent / elapsed),
        };
    }
    flow.usage.listed
}

fn has_stopped(flow: &Flow, device_cap: Rate, now: Time) -> bool {
    let Some(grant) = flow.published else {
        return false;
    };
    let silence = now - flow.usage.reported_at.max(grant.not_before);
    silence > review_period(flow, device_cap) * STOPPED_REVIEWS
        && silence > flow.path().chunk * STOPPED_CHUNKS / grant.rate
}

#[cfg(test)]
mod tests {
    use super::super::tests::Rig;
    use super::super::{Policy, Settings};
    use crate::cc::Name;
    use crate::units::{Bytes, Rate, Span};

    #[test]
    fn a_stopped_flow_leaves_its_part_of_a_cap_until_it_goes_on() {
        let (cc, max_rate) = (Name::None, Rate::gbps(10.0));
        let mut rig = Rig::new(Settings { cc, max_rate, ..Settings::new(Rate::gbps(25.0)) });
        let flows = ["running", "stopped"].map(|job| rig.add(job, Policy::default()));
        let mut share_after = |running: &[usize]| {
            for _ in 0..400 {
                rig.wait(Span::micros(10));
                for &id in running {
                    rig.deliver(id, Bytes::kib(4), Span::micros(10), Bytes::mib(1));
                }
            }
            let rate = rig.controller.granted(flows[0]).unwrap().rate;
            (rate / max_rate * 10.0).round()
        };
        assert_eq!([&flows[..], &flows[..1], &flows[..]].map(&mut share_after), [5.0, 10.0, 5.0]);
    }
}
