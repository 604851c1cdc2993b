//! Jobs' iterations wrapped around one circle, and the rotations that keep their phases apart.
//!
//! All links are scored together, so a job has one offset however many links it crosses, and jobs
//! and links may form a cycle.

use std::collections::BTreeMap;

use super::MAX_ARCS;
use super::contention::Bottleneck;
use rocecc_core::units::Span;

/// A period may be stretched by this share, so that a whole number of them makes up the circle.
const PADDING: f64 = 0.05;
/// The circle holds at most this many of the longest period.
const MAX_LAPS: u64 = 24;
/// At most this many offsets are tried for a job in one round.
const MAX_CANDIDATES: usize = 512;
const ROUNDS: usize = 4;
/// Overlaps under this share of the circle are rounding.
const ROUNDING: f64 = 1e-6;

/// A job alone: how often its phases come, and how long each keeps the links busy.
#[derive(Clone, Copy, Debug)]
pub struct Beat {
    pub period: Span,
    pub length: Span,
}

/// Inside, positions and lengths are shares of the circle.
pub struct Circle {
    pub length: Span,
    /// How many iterations of each job it holds.
    pub turns: Vec<usize>,
    arcs: Vec<f64>,
}

pub fn is_compatible(score: f64) -> bool {
    score >= 1.0 - ROUNDING
}

impl Circle {
    /// The shortest circle that needs little padding, or else the one that needs least. `None` if
    /// the periods are too far apart.
    pub fn new(beats: &[Beat]) -> Option<Self> {
        let longest = beats.iter().map(|beat| beat.period).max()?;
        let turns = |length: Span| {
            (beats.iter()).map(move |beat| (length.ticks() / beat.period.ticks()) as usize)
        };
        let padding = |length: Span| {
            let stretch = |(beat, turns): (&Beat, usize)| {
                length.as_secs_f64() / (beat.period * turns as u64).as_secs_f64() - 1.0
            };
            let stretches = beats.iter().zip(turns(length)).map(stretch);
            stretches.fold(PADDING, f64::max)
        };
        // The best length is a whole number of some job's periods.
        let whole = |least: Span| {
            let periods = beats.iter().map(|beat| beat.period);
            periods.map(move |period| period * least.ticks().div_ceil(period.ticks()))
        };
        let length = (1..=MAX_LAPS)
            .flat_map(|laps| whole(longest * laps))
            .filter(|&length| turns(length).sum::<usize>() <= MAX_ARCS)
            .min_by(|&a, &b| padding(a).total_cmp(&padding(b)).then(a.cmp(&b)))?;
        let arc = |beat: &Beat| beat.length.as_secs_f64() / length.as_secs_f64();
        Some(Self { length, turns: turns(length).collect(), arcs: beats.iter().map(arc).collect() })
    }

    /// 1 less the mean excess demand on the worst link.
    pub fn score(&self, links: &[Bottleneck], offsets: &[Span]) -> f64 {
        let share = |offset: &Span| Some(offset.as_secs_f64() / self.length.as_secs_f64());
        let offsets: Vec<_> = offsets.iter().map(share).collect();
        let excess = |link| Integral::of(&self.demand(link, &offsets), excess).up_to(1.0);
        1.0 - links.iter().map(excess).fold(0.0, f64::max)
    }

    /// Places the jobs one by one, then moves each while that helps. The most frequent go first,
    /// since they have the least room.
    pub fn best_offsets(&self, links: &[Bottleneck]) -> Vec<Span> {
        let mut order = Vec::from_iter(0..self.turns.len());
        order.sort_by_key(|&job| std::cmp::Reverse(self.turns[job]));
        let mut offsets = vec![None; order.len()];
        for _ in 0..ROUNDS {
            let before = offsets.clone();
            for &job in &order {
                let present = offsets[job].take().unwrap_or(0.0);
                offsets[job] = Some(self.best_offset(job, present, links, &offsets));
            }
            if offsets == before {
                break;
            }
        }
        let span = |offset: Option<f64>| self.length.scale(offset.unwrap_or(0.0));
        offsets.into_iter().map(span).collect()
    }

    /// The excess that a job adds is linear in its offset, except where an end of one of its arcs
    /// meets an end of another's. So only those offsets are tried.
    fn best_offset(
        &self,
        job: usize,
        present: f64,
        links: &[Bottleneck],
        others: &[Option<f64>],
    ) -> f64 {
        let (period, arc) = (1.0 / self.turns[job] as f64, self.arcs[job]);
        let (mut costs, mut candidates) = (Vec::new(), Vec::new());
        for link in links {
            let Some(user) = link.users.iter().find(|user| user.job == job) else {
                continue;
            };
            let demand = self.demand(link, others);
            let meetings = demand.iter().flat_map(|&(at, _)| [at, at - arc]);
            candidates.extend(meetings.map(|at| at.rem_euclid(period)));
            let added = |load: f64| excess(load + user.demand) - excess(load);
            costs.push(Integral::of(&demand, added));
        }
        candidates.sort_by(f64::total_cmp);
        candidates.dedup_by(|a, b| *a - *b < ROUNDING * period);
        let cost = |offset: f64| -> f64 {
            let on_link = |cost: &Integral| -> f64 {
                let arcs = self.arcs_of(job, offset);
                arcs.map(|(from, to)| cost.up_to(to) - cost.up_to(from)).sum()
            };
            costs.iter().map(on_link).sum()
        };
        let stride = candidates.len().div_ceil(MAX_CANDIDATES).max(1);
        let mut best = (present, cost(present));
        for offset in candidates.into_iter().step_by(stride) {
            let cost = cost(offset);
            if cost < best.1 - ROUNDING / 16.0 {
                best = (offset, cost);
            }
        }
        best.0
    }

    /// An arc that passes the top of the circle comes in two parts.
    fn arcs_of(&self, job: usize, offset: f64) -> impl Iterator<Item = (f64, f64)> {
        let (turns, arc) = (self.turns[job], self.arcs[job]);
        (0..turns)
            .map(move |turn| (offset + turn as f64 / turns as f64).fract())
            .flat_map(move |from| [(from, (from + arc).min(1.0)), (0.0, from + arc - 1.0)])
            .filter(|(from, to)| to > from)
    }

    /// Where the demand of the jobs that have an offset changes, and to what.
    fn demand(&self, link: &Bottleneck, offsets: &[Option<f64>]) -> Vec<(f64, f64)> {
        let mut steps = vec![(0.0, 0.0)];
        for user in &link.users {
            let arcs = offsets[user.job].map(|offset| self.arcs_of(user.job, offset));
            for (from, to) in arcs.into_iter().flatten() {
                steps.extend([(from, user.demand), (to, -user.demand)]);
            }
        }
        steps.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut level = 0.0;
        for (_, change) in &mut steps {
            level += *change;
            *change = level;
        }
        steps
    }
}

fn excess(demand: f64) -> f64 {
    (demand - 1.0).max(0.0)
}

/// The integral of a step function, from the top of the circle.
struct Integral(Vec<Step>);

struct Step {
    at: f64,
    height: f64,
    area_before: f64,
}

impl Integral {
    fn of(demand: &[(f64, f64)], height: impl Fn(f64) -> f64) -> Self {
        let mut steps: Vec<Step> = Vec::with_capacity(demand.len());
        for &(at, level) in demand {
            steps.push(Step {
                at,
                height: height(level),
                area_before: steps.last().map_or(0.0, |last| last.area_up_to(at)),
            });
        }
        Self(steps)
    }

    fn up_to(&self, at: f64) -> f64 {
        self.0[self.0.partition_point(|step| step.at <= at) - 1].area_up_to(at)
    }
}

impl Step {
    fn area_up_to(&self, at: f64) -> f64 {
        self.area_before + self.height * (at - self.at)
    }
}

/// The pairs of jobs that would clash even with no other job there.
pub fn incompatible_pairs(beats: &[Beat], links: &[Bottleneck]) -> Vec<[usize; 2]> {
    // Any link that two jobs overload together asks the same of them: never to overlap.
    let mut rivals = BTreeMap::new();
    for link in links {
        for (index, first) in link.users.iter().enumerate() {
            for second in &link.users[index + 1..] {
                let pair = [first.job, second.job];
                if !rivals.contains_key(&pair)
                    && let Some(link) = link.among(|job| pair.iter().position(|&it| it == job))
                {
                    rivals.insert(pair, [link]);
                }
            }
        }
    }
    rivals.retain(|pair, link| {
        let fits = |circle: Circle| is_compatible(circle.score(link, &circle.best_offsets(link)));
        !Circle::new(&pair.map(|job| beats[job])).is_some_and(fits)
    });
    rivals.into_keys().collect()
}
