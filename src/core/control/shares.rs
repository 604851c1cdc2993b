//! Divides a receiver's port among jobs, however many flows and hosts each sends from.
//!
//! Congestion control shares a port among flows, by weight, and only the receiver can count a job's
//! flows. So senders claim, and the receiver allots each flow a weight. A weight wastes nothing when
//! its job is silent, so none of this needs to be prompt, and all of it lapses unless it is repeated.
//!
//! Where no job has a share, flows keep their own weights, and the receiver only corrects those.

use super::caps;
use crate::units::{Rate, Time};
use crate::wire::shares::{Allotment, Claim, Priority};
use std::collections::BTreeMap;
use std::net::IpAddr;

/// A background job's share against a normal one's. It must keep some, to notice a free port.
pub const BACKGROUND_WEIGHT: f64 = 0.05;
/// Algorithms tell small weights apart poorly, so all are raised until each job's add up to this.
const LEAST_JOB_WEIGHT: f64 = 0.25;
/// The queue grows with the sum of the weights, so they are not raised beyond this for that.
const MOST_RAISED_WEIGHT: f64 = 8.0;
/// What other jobs' payload may take of a port that a latency job uses.
const BESIDE_LATENCY: f64 = 0.85;
/// Of that, a job without a backlog is kept this many times its mean rate, for its bursts.
const BURST_ALLOWANCE: f64 = 2.0;
/// A flow that carries under this share of its job's busiest, such as NCCL's control QP, is not counted.
const LEAST_PART: f64 = 0.125;
/// Algorithms keep to weights only roughly, so the receiver corrects them by what it is told. It
/// does so while the claims fill this much of its link.
const FULL: f64 = 0.8;
/// The part of an error that one step corrects. A step takes about four more to show.
const CORRECTION_GAIN: f64 = 0.12;
/// After a change of jobs or shares, the rates of so many steps are still those from before it.
const SETTLING_STEPS: u32 = 6;
/// One step heeds no larger error, since it may be a passing one.
const LARGEST_ERROR: f64 = 1.25;
/// A job that is held elsewhere never reaches its share, so corrections end at this factor.
const LARGEST_CORRECTION: f64 = 1.5;
/// No peer can give a flow a weight outside these, or hold it below this share of its link.
const WEIGHTS: (f64, f64) = (0.001, 1_000.0);
const LEAST_CEILING: f64 = 0.001;

/// The last message of each peer, until it lapses.
#[derive(Debug)]
pub struct Heard<T>(BTreeMap<IpAddr, (Time, Vec<T>)>);

impl<T> Default for Heard<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Heard<T> {
    pub fn replace(&mut self, peer: IpAddr, entries: Vec<T>, until: Time) {
        self.0.insert(peer, (until, entries));
    }

    pub fn expire(&mut self, now: Time) {
        self.0.retain(|_, (until, _)| *until > now);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn from(&self, peer: IpAddr) -> Option<&[T]> {
        self.0.get(&peer).map(|(_, entries)| &entries[..])
    }

    fn all(&self) -> impl Iterator<Item = &T> {
        self.0.values().flat_map(|(_, entries)| entries)
    }
}

/// Whether the job's port must be divided for its sake.
pub fn asks_for_division(claim: &Claim) -> bool {
    claim.share.is_some() || claim.priority != Priority::Normal
}

/// Whether the job needs a division, or its weights corrected.
pub fn asks_for_allotment(claim: &Claim) -> bool {
    asks_for_division(claim) || claim.weight != 1.0
}

/// One claim for each job, from one for each of a sender's flows to a peer and what it lately sent.
pub fn combine(flows: &[(Claim, f64)]) -> Vec<Claim> {
    let mut by_job = BTreeMap::<u64, (Claim, Vec<(f64, f64)>)>::new();
    for &(claim, sent) in flows {
        let unmeasured = Claim::new(claim.job, claim.share, claim.priority);
        let (sum, each) = by_job.entry(claim.job).or_insert((unmeasured, Vec::new()));
        sum.rate = sum.rate + claim.rate;
        sum.is_backlogged |= claim.is_backlogged;
        each.push((sent, claim.weight));
    }
    let count = |(claim, mut each): (Claim, Vec<(f64, f64)>)| {
        let least = each.iter().map(|&(sent, _)| sent).fold(0.0, f64::max) * LEAST_PART;
        each.retain(|&(sent, _)| sent >= least);
        let weight = each.iter().map(|&(_, weight)| weight).sum::<f64>() / each.len() as f64;
        Claim { flows: each.len().try_into().unwrap_or(u16::MAX), weight, ..claim }
    };
    by_job.into_values().map(count).collect()
}

/// One job at the receiver's port.
#[derive(Default)]
struct Part {
    flows: f64,
    share: f64,
    priority: Priority,
    rate: Rate,
    /// Some host of the job ran out of work, so its rate says nothing of its weights.
    has_paused: bool,
}

/// Divides what a latency job leaves of a port. A ceiling, unlike a weight, wastes what its job does
/// not use, so each claim counts for no more than its demand.
struct Ceilings {
    /// The rate for one unit of share.
    level: Rate,
    /// What no claim asks for.
    spare: Rate,
}

impl Ceilings {
    fn new<'a>(
        claims: impl Iterator<Item = &'a Claim>,
        parts: &BTreeMap<u64, Part>,
        link_rate: Rate,
    ) -> Self {
        let demands: Vec<_> =
            claims.filter_map(|claim| Some(Self::demand(claim, parts.get(&claim.job)?))).collect();
        let room = link_rate * BESIDE_LATENCY;
        let wanted: Rate = demands.iter().map(|it| it.demand.min(room)).sum();
        Self { level: caps::level(room, demands), spare: room - wanted.min(room) }
    }

    fn demand(claim: &Claim, part: &Part) -> caps::Claim {
        let demand =
            if claim.is_backlogged { Rate::UNLIMITED } else { claim.rate * BURST_ALLOWANCE };
        caps::Claim { weight: part.share * f64::from(claim.flows) / part.flows, demand }
    }

    fn per_flow(&self, claim: &Claim, part: &Part) -> Rate {
        (self.level * Self::demand(claim, part).weight).max(self.spare) / f64::from(claim.flows)
    }
}

/// The factor on each job's share that makes its rate come out as the share says.
#[derive(Debug, Default)]
pub struct Corrections {
    factors: BTreeMap<u64, f64>,
    /// Each job and its share, and for how many steps they have been so.
    shares: Vec<(u64, f64)>,
    steady_steps: u32,
}

impl Corrections {
    /// Call it about as often as claims come.
    pub fn update(&mut self, claims: &Heard<Claim>, link_rate: Rate) {
        let mut parts = claims.parts();
        self.factors.retain(|job, _| parts.contains_key(job));
        let shares: Vec<_> = parts.iter().map(|(&job, part)| (job, part.share)).collect();
        if shares != self.shares {
            (self.shares, self.steady_steps) = (shares, 0);
        }
        if self.steady_steps < SETTLING_STEPS {
            self.steady_steps += 1;
            return;
        }
        if parts.values().map(|part| part.rate).sum::<Rate>() < link_rate * FULL {
            return;
        }
        parts.retain(|_, part| {
            !part.has_paused && part.rate > Rate::ZERO && part.priority != Priority::Latency
        });
        let shares: f64 = parts.values().map(|part| part.share).sum();
        let rate: Rate = parts.values().map(|part| part.rate).sum();
        let within = |factor: f64, most: f64| factor.clamp(1.0 / most, most);
        for (job, part) in parts {
            let error = within(rate * (part.share / shares) / part.rate, LARGEST_ERROR);
            let correction = self.factors.entry(job).or_insert(1.0);
            *correction = within(*correction * error.powf(CORRECTION_GAIN), LARGEST_CORRECTION);
        }
    }

    fn of(&self, job: u64) -> f64 {
        self.factors.get(&job).copied().unwrap_or(1.0)
    }

    /// The same, raised so that none is below 1: some algorithms keep only to weights from 1 up.
    fn raised(&self, job: u64) -> f64 {
        self.of(job) / self.factors.values().copied().fold(1.0, f64::min)
    }
}

/// The receiver's side.
impl Heard<Claim> {
    pub fn is_divided(&self) -> bool {
        self.all().any(asks_for_division)
    }

    pub fn wants_allotments(&self) -> bool {
        self.all().any(asks_for_allotment)
    }

    fn parts(&self) -> BTreeMap<u64, Part> {
        let (mut parts, is_divided) = (BTreeMap::<u64, Part>::new(), self.is_divided());
        for claim in self.all() {
            let part = parts.entry(claim.job).or_default();
            part.flows += f64::from(claim.flows);
            part.rate = part.rate + claim.rate;
            part.has_paused |= !claim.is_backlogged;
            if !is_divided {
                part.share += f64::from(claim.flows) * claim.weight;
            } else if asks_for_division(claim) || part.share == 0.0 {
                // Where its hosts disagree, one that has a rule for the job counts.
                let factor =
                    if claim.priority == Priority::Background { BACKGROUND_WEIGHT } else { 1.0 };
                (part.share, part.priority) = (claim.share.unwrap_or(1.0) * factor, claim.priority);
            }
        }
        parts
    }

    /// For the jobs that `peer` has claimed for. A latency job needs none.
    pub fn allotments(
        &self,
        peer: IpAddr,
        link_rate: Rate,
        corrections: &Corrections,
    ) -> Vec<Allotment> {
        let claims = self.from(peer).unwrap_or_default().iter();
        if !self.is_divided() {
            let correct = |&Claim { job, .. }| {
                let weight = corrections.raised(job);
                Allotment { job, weight, is_factor: true, ceiling: Rate::UNLIMITED }
            };
            return claims.map(correct).collect();
        }
        let mut parts = self.parts();
        let has_latency_job = parts.values().any(|part| part.priority == Priority::Latency);
        parts.retain(|_, part| part.priority != Priority::Latency);
        let shares: f64 = parts.values().map(|part| part.share).sum();
        let flows: f64 = parts.values().map(|part| part.flows).sum();
        let least = parts.values().map(|part| part.share / shares).fold(1.0, f64::min);
        // The weights add up to the number of flows, as with no shares, so the queue is as long.
        let mut total = flows.max((LEAST_JOB_WEIGHT / least).min(MOST_RAISED_WEIGHT));
        if parts.values().all(|part| part.priority == Priority::Background) {
            // They still give way elsewhere on their paths.
            total *= BACKGROUND_WEIGHT;
        }
        let ceilings = has_latency_job.then(|| Ceilings::new(self.all(), &parts, link_rate));
        let allot = |claim: &Claim| {
            let part = parts.get(&claim.job)?;
            let fraction = part.share / shares / part.flows;
            let ceiling = ceilings.as_ref().map_or(Rate::UNLIMITED, |it| it.per_flow(claim, part));
            Some(Allotment {
                job: claim.job,
                weight: total * fraction * corrections.of(claim.job),
                is_factor: false,
                ceiling,
            })
        };
        claims.filter_map(allot).collect()
    }
}

impl Allotment {
    /// As a sender takes it, which does not trust its peer.
    pub fn bounded(&self, link_rate: Rate) -> Self {
        let weight = self.weight.clamp(WEIGHTS.0, WEIGHTS.1);
        Self { weight, ceiling: self.ceiling.max(link_rate * LEAST_CEILING), ..*self }
    }

    /// What a flow runs with in place of its `own` weight. One that `is_capped` takes no correction,
    /// since its own weight also divides that cap.
    pub fn weight_for(&self, own: f64, is_capped: bool) -> f64 {
        match self.is_factor {
            true if is_capped => own,
            true => (own * self.weight).clamp(WEIGHTS.0, WEIGHTS.1),
            false => self.weight,
        }
    }
}

/// The sender's side.
impl Heard<Allotment> {
    /// What the job's flows to `peer` run with.
    pub fn allotment(&self, peer: IpAddr, job: u64, link_rate: Rate) -> Option<Allotment> {
        let allotment = self.from(peer)?.iter().find(|allotment| allotment.job == job)?;
        Some(allotment.bounded(link_rate))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::Span;

    const LINK: Rate = Rate::gbps(100.0);

    fn host(number: usize) -> IpAddr {
        [192, 0, 2, number as u8].into()
    }

    fn claim(job: u64, flows: u16, share: Option<f64>, priority: Priority) -> Claim {
        Claim { flows, is_backlogged: true, ..Claim::new(job, share, priority) }
    }

    /// Each claim is one host's. Returns each one's weight and its ceiling in Gb/s.
    fn divide(claims: &[Claim]) -> Vec<Option<(f64, f64)>> {
        let mut heard = Heard::default();
        (claims.iter().enumerate())
            .for_each(|(at, it)| heard.replace(host(at), vec![*it], Time::NEVER));
        let round = |figure: f64| (figure * 1e3).round() / 1e3;
        let first = |at| heard.allotments(host(at), LINK, &Corrections::default()).pop();
        (0..claims.len())
            .map(|at| first(at).map(|it| (round(it.weight), round(it.ceiling.as_gbps()))))
            .collect()
    }

    fn weights(claims: &[Claim]) -> Vec<f64> {
        divide(claims).into_iter().map(|allotted| allotted.unwrap().0).collect()
    }

    #[test]
    fn a_jobs_weights_add_up_to_its_share_however_it_is_spread() {
        let job = |job, flows, share| claim(job, flows, share, Priority::Normal);
        assert_eq!(weights(&[job(1, 1, Some(2.0)), job(2, 8, None)]), [6.0, 0.375]);
        assert_eq!(weights(&[job(1, 1, Some(50.0)), job(2, 8, Some(25.0))]), [6.0, 0.375]);
        let spread = job(2, 1, None);
        assert_eq!(
            weights(&[job(1, 1, Some(5.0)), spread, spread, spread]),
            [3.333, 0.222, 0.222, 0.222]
        );
        assert_eq!(weights(&[job(1, 4, Some(5.0)), job(1, 4, None)]), [1.0, 1.0]);
    }

    #[test]
    fn a_background_job_gets_a_twentieth_and_a_latency_job_room() {
        let background = claim(1, 2, None, Priority::Background);
        let normal = claim(2, 1, None, Priority::Normal);
        assert_eq!(weights(&[background, normal]), [0.125, 5.0]);
        assert_eq!(weights(&[background]), [BACKGROUND_WEIGHT]);
        let bulk = Some((1.0, 42.5));
        assert_eq!(
            divide(&[claim(3, 1, None, Priority::Latency), normal, normal]),
            [None, bulk, bulk]
        );
    }

    #[test]
    fn beside_a_latency_job_a_busy_job_gets_what_the_others_leave() {
        let job = |job, gbps: Option<f64>| Claim {
            rate: Rate::gbps(gbps.unwrap_or(1.0)),
            is_backlogged: gbps.is_none(),
            ..claim(job, 1, None, Priority::Normal)
        };
        let ceiling_beside = |own: Claim, gbps: Option<f64>| {
            let mut claims = vec![own, claim(1, 1, None, Priority::Latency)];
            claims.extend((2..10).map(|other| job(other, gbps)));
            divide(&claims)[0].unwrap().1
        };
        let busy = job(0, None);
        assert_eq!(
            [Some(0.0), Some(1.0), None].map(|it| ceiling_beside(busy, it)),
            [85.0, 69.0, 9.444]
        );
        let idle_and_small = Claim { share: Some(0.01), ..job(0, Some(0.0)) };
        assert_eq!(ceiling_beside(idle_and_small, Some(1.0)), 69.0);
    }

    /// The rates' ratio after 60 rounds, for claims of 2:1 under an algorithm that gives the second
    /// job `bias` times what its weight says, four rounds late.
    fn ratio_reached(claim: fn(u64, f64) -> Claim, bias: f64, is_backlogged: bool) -> f64 {
        let (mut heard, mut corrections) = (Heard::default(), Corrections::default());
        let mut ratios = vec![1.0; 4];
        for round in 0..60 {
            let first = LINK * (ratios[round] / (1.0 + ratios[round]));
            for (at, share, rate) in [(0, 2.0, first), (1, 1.0, LINK - first)] {
                let claim = claim(at as u64, share);
                heard.replace(host(at), vec![Claim { rate, is_backlogged, ..claim }], Time::NEVER);
            }
            corrections.update(&heard, LINK);
            let weight =
                |at, own| heard.allotments(host(at), LINK, &corrections)[0].weight_for(own, false);
            ratios.push(weight(0, 2.0) / (weight(1, 1.0) * bias));
        }
        let ceiling = 2.1_f64.max(2.0 / bias);
        assert!(ratios.iter().all(|&ratio| ratio < ceiling + 0.01), "it overshoots: {ratios:.2?}");
        (ratios[ratios.len() - 1] * 100.0).round() / 100.0
    }

    #[test]
    fn an_algorithms_bias_is_corrected_within_bounds_and_only_under_a_backlog() {
        let by_share = |job, share| Claim::new(job, Some(share), Priority::Normal);
        let by_weight = |job, weight| Claim { weight, ..Claim::new(job, None, Priority::Normal) };
        for claim in [by_share as fn(u64, f64) -> Claim, by_weight] {
            assert_eq!([0.8, 1.25].map(|bias| ratio_reached(claim, bias, true)), [2.0; 2]);
            assert_eq!(ratio_reached(claim, 1.25, false), 1.6);
            assert_eq!(ratio_reached(claim, 9.0, true), 0.5);
        }
    }

    #[test]
    fn a_correction_scales_a_flows_own_weight_unless_that_divides_a_cap() {
        let factor = Allotment { job: 1, weight: 1.5, is_factor: true, ceiling: Rate::UNLIMITED };
        assert_eq!([false, true].map(|is_capped| factor.weight_for(2.0, is_capped)), [3.0, 2.0]);
    }

    #[test]
    fn only_flows_that_carry_a_real_part_are_counted() {
        let flow = |job, sent| (claim(job, 1, None, Priority::Normal), sent);
        let claims = combine(&[flow(1, 900.0), flow(2, 0.0), flow(1, 400.0), flow(1, 3.0)]);
        assert_eq!(Vec::from_iter(claims.iter().map(|it| (it.job, it.flows))), [(1, 2), (2, 1)]);
    }

    #[test]
    fn an_allotment_cannot_stop_a_flow_and_lapses() {
        let (mut heard, until) = (Heard::default(), Time::ZERO + Span::secs(1));
        let nothing = Allotment { job: 1, weight: 0.0, is_factor: false, ceiling: Rate::ZERO };
        heard.replace(host(1), vec![nothing], until);
        let bounded = Allotment { weight: 0.001, ceiling: LINK * 0.001, ..nothing };
        assert_eq!([1, 2].map(|job| heard.allotment(host(1), job, LINK)), [Some(bounded), None]);
        heard.expire(until);
        assert!(heard.is_empty());
    }
}
