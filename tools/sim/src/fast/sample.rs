//! Chooses what runs as packets.
//!
//! A stretch is a few transfers of one group in a row, or part of a long one, together with all that
//! shares links with them. It keeps its place in the run, and its idle times. First each
//! kind of transfer gets a stretch. What is left of the budget goes to the groups that meet queues,
//! since their paths differ, and then to a second stretch of each, since queues make times vary.

use super::flow::{Logged, Phase};
use super::kind::{Case, Kind};
use super::links::Links;
use rocecc_core::units::{Bytes, Span, Time};
use rocecc_model::graph::{Builder, Graph, Op, Transfer};
use rocecc_model::scenario::Scenario;
use rocecc_model::workload::Workload;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::Hash;
use std::ops::Range;

/// The payload of all stretches. Kinds that have none yet may take half as much again.
pub const BUDGET: Bytes = Bytes::mib(64 << 10);
/// That of one.
const STRETCH_BUDGET: Bytes = Bytes::mib(6 << 10);
/// A stretch lasts as long as a link takes for this, if its budget allows, and at least for the second.
const LONGEST_STRETCH: Bytes = Bytes::mib(256);
const SHORTEST_STRETCH: Bytes = Bytes::mib(16);
const MOST_IN_A_ROW: usize = 16;
const MOST_CASES: usize = 4_096;
/// Where in a kind's time its first and its second stretch begin.
const QUANTILES: [f64; 2] = [0.2, 0.6];
/// The sample shortens silences to this, in which congestion control returns to its start.
const LONGEST_SILENCE: Span = Span::millis(200);
/// A kind or case gets no stretch of its own below this share of its role's or group's time.
const LEAST_KIND: f64 = 0.005;
const LEAST_CASE: f64 = 0.1;

/// Transfers that take so long alone are all alike.
pub fn long_transfer(scenario: &Scenario) -> Span {
    LONGEST_STRETCH / scenario.fabric.link_rate
}

pub struct Sample {
    /// Each job, with a graph of its chosen transfers.
    pub workloads: Vec<Workload>,
    pub bytes: Bytes,
}

struct Chooser<'a> {
    log: &'a [Logged],
    graphs: Vec<&'a Graph>,
    /// By job and group, places in the log.
    of_group: HashMap<(usize, usize), Vec<usize>>,
    groups_on_link: Vec<Vec<(usize, usize)>>,
    durations: Range<Span>,
    /// The parts of each logged transfer that are chosen. They do not overlap.
    chosen: BTreeMap<usize, Vec<Range<Time>>>,
    bytes: Bytes,
    /// For how long each is in the sample.
    kinds: HashMap<Kind, Span>,
    cases: HashMap<Case, Span>,
}

/// A place in the log, and a time during that transfer.
type Moment = (usize, Time);

/// A kind's or case's time in all, and the moments by which each of [`QUANTILES`] of it had passed.
#[derive(Clone, Default)]
struct Weight {
    time: Span,
    passed: Span,
    moments: Vec<Moment>,
}

/// Those that have at least the share `least` of their family's time, the heaviest first.
fn weighty<K: Copy + Ord + Hash, F: Eq + Hash>(
    log: &[Logged],
    key: impl Fn(Case) -> K,
    family: impl Fn(K) -> F,
    least: f64,
) -> Vec<(K, Weight)> {
    let (mut weights, mut totals) = (HashMap::<K, Weight>::new(), HashMap::<F, Span>::new());
    let phases = || {
        let places = log.iter().enumerate();
        places.flat_map(|(place, it)| it.phases.iter().map(move |phase| (place, phase)))
    };
    let key = |place: usize, phase: &Phase| key(log[place].case_under(phase.contention));
    phases().for_each(|(place, it)| weights.entry(key(place, it)).or_default().time += it.time);
    weights.iter().for_each(|(&key, it)| *totals.entry(family(key)).or_default() += it.time);
    weights.retain(|&key, weight| weight.time / totals[&family(key)] >= least);
    for (place, phase) in phases() {
        let Some(Weight { time, passed, moments }) = weights.get_mut(&key(place, phase)) else {
            continue;
        };
        while let Some(due) = QUANTILES.get(moments.len()).map(|&share| time.scale(share))
            && due <= *passed + phase.time
        {
            moments.push((place, phase.since + (due - *passed)));
        }
        *passed += phase.time;
    }
    let mut weights: Vec<_> = weights.into_iter().collect();
    weights.sort_by_key(|(key, weight)| (std::cmp::Reverse(weight.time), *key));
    weights
}

impl Sample {
    /// `log` is of the `workloads`' run at steady rates.
    pub fn choose(workloads: &[Workload], log: &[Logged], links: &Links<'_>) -> Self {
        let mut chooser = Chooser::new(workloads, log, links);
        let mut kinds = weighty(log, |case| case.kind, |kind| (kind.job, kind.role), LEAST_KIND);
        // Every role's heaviest kind comes before any role's second.
        let mut places = HashMap::new();
        kinds.sort_by_cached_key(|(kind, _)| {
            *places.entry((kind.job, kind.role)).and_modify(|it| *it += 1).or_insert(0)
        });
        let mut cases = weighty(log, |case| case, |case| (case.kind.job, case.group), LEAST_CASE);
        cases.retain(|(case, _)| case.kind.contention.has_queues);
        cases.truncate(MOST_CASES);
        let Range { start: shortest, end: longest } = chooser.durations;
        for (kind, Weight { time, moments, .. }) in &kinds {
            let is_covered = chooser.kinds.get(kind) >= Some(&(shortest.min(*time) / 2));
            if !is_covered && chooser.bytes < BUDGET.scale(1.5) {
                chooser.add_stretch(moments[0]);
            }
        }
        for round in 0..QUANTILES.len() {
            for (case, Weight { time, moments, .. }) in &cases {
                let enough = [shortest.min(*time) / 2, (longest * 2).min(*time / 3)][round];
                if chooser.cases.get(case) < Some(&enough) && chooser.bytes < BUDGET {
                    chooser.add_stretch(moments[round]);
                }
            }
        }
        let workloads = workloads.iter().zip(chooser.graphs()).map(|(it, graph)| it.running(graph));
        Self { workloads: workloads.collect(), bytes: chooser.bytes }
    }
}

impl<'a> Chooser<'a> {
    fn new(workloads: &'a [Workload], log: &'a [Logged], links: &Links<'_>) -> Self {
        let (mut of_group, mut routes) = (HashMap::<_, Vec<_>>::new(), HashSet::new());
        let mut groups_on_link = vec![Vec::new(); links.links.len()];
        for (place, Logged { case, route, .. }) in log.iter().enumerate() {
            let group = (case.kind.job, case.group);
            of_group.entry(group).or_default().push(place);
            if routes.insert(std::rc::Rc::as_ptr(route)) {
                route.uses.iter().for_each(|it| groups_on_link[it.link].push(group));
            }
        }
        for groups in &mut groups_on_link {
            groups.sort_unstable();
            groups.dedup();
        }
        Self {
            log,
            graphs: workloads.iter().filter_map(|it| it.job().graph.as_deref()).collect(),
            of_group,
            groups_on_link,
            durations: SHORTEST_STRETCH / links.scenario.fabric.link_rate
                ..long_transfer(links.scenario),
            chosen: BTreeMap::new(),
            bytes: Bytes::ZERO,
            kinds: HashMap::new(),
            cases: HashMap::new(),
        }
    }

    /// Around the transfer at `place` in the log, from the time `since` on.
    fn add_stretch(&mut self, (place, since): Moment) {
        let Logged { case, .. } = &self.log[place];
        let places = self.of_group[&(case.kind.job, case.group)].clone();
        let nth = places.partition_point(|&it| it < place);
        // The transfer before leaves its connections as a real one would find them.
        if let Some(&before) = places[..nth].last().filter(|_| !self.chosen.contains_key(&place)) {
            let Logged { start, end, .. } = self.log[before];
            self.add_with_rivals(
                before,
                start.max(end - self.durations.start),
                self.durations.start,
            );
        }
        let (mut left, limit) = (self.durations.end, self.bytes + STRETCH_BUDGET);
        for &next in places[nth..].iter().take(MOST_IN_A_ROW) {
            left -= self.add_with_rivals(next, since.max(self.log[next].start), left);
            if left < self.durations.start || self.bytes >= limit {
                break;
            }
        }
    }

    /// Adds up to the time `most` of a transfer, and all that shares links with it. Returns how much.
    fn add_with_rivals(&mut self, place: usize, from: Time, most: Span) -> Span {
        let Logged { start, end, .. } = self.log[place];
        let from = if end - start <= most {
            start
        } else {
            from.min(end - self.durations.start).max(start)
        };
        let window = from..end.min(from + most);
        let rivals = self.rivals(place, &window);
        let bytes: Bytes = rivals.iter().map(|&rival| self.bytes_of(rival, &window)).sum();
        let affordable = (window.end - from).scale((STRETCH_BUDGET / bytes).min(1.0));
        let window = from..window.end.min(from + affordable.max(self.durations.start));
        rivals.into_iter().for_each(|rival| self.add(rival, &window));
        window.end - from
    }

    /// The transfer, those that meet it in queues during `window`, their rivals, and so on while the
    /// shortest stretch of them all fits the budget.
    fn rivals(&self, place: usize, window: &Range<Time>) -> Vec<usize> {
        let shortest = window.start..window.end.min(window.start + self.durations.start);
        let has_queues =
            |place: usize| self.log[place].phases.iter().any(|it| it.contention.has_queues);
        let (mut found, mut bytes) = (vec![place], Bytes::ZERO);
        let (mut seen_links, mut seen_groups) = (HashSet::new(), HashSet::new());
        let mut next = 0;
        while let Some(&rival) =
            found.get(next).filter(|_| bytes < STRETCH_BUDGET && has_queues(place))
        {
            next += 1;
            let links = self.log[rival].route.uses.iter().filter(|it| seen_links.insert(it.link));
            for group in links
                .flat_map(|it| &self.groups_on_link[it.link])
                .filter(|&it| seen_groups.insert(it))
            {
                let places = &self.of_group[group];
                let later =
                    &places[places.partition_point(|&it| self.log[it].end <= window.start)..];
                let during = later.iter().take_while(|&&it| self.log[it].start < window.end);
                for &other in during.filter(|&&it| it != place && has_queues(it)) {
                    bytes += self.bytes_of(other, &shortest);
                    found.push(other);
                }
            }
        }
        found
    }

    /// The part of a transfer that a stretch in `window` takes: all of it if it is short.
    fn part(&self, place: usize, window: &Range<Time>) -> Range<Time> {
        let Logged { start, end, .. } = self.log[place];
        let (from, to) = (start.max(window.start), end.min(window.end));
        if end - start <= self.durations.start * 2 && from < to {
            return start..end;
        }
        from..to.max(from)
    }

    fn transfer(&self, place: usize, part: &Range<Time>) -> Transfer {
        let Logged { transfer, start, end, .. } = self.log[place];
        Transfer { share: ((part.end - part.start) / (end - start)) as f32, ..transfer }
    }

    fn bytes_of(&self, place: usize, window: &Range<Time>) -> Bytes {
        let (Case { kind, group, .. }, part) = (self.log[place].case, self.part(place, window));
        let traffic = self.graphs[kind.job].traffic(group, self.transfer(place, &part));
        if part.is_empty() { Bytes::ZERO } else { traffic.fabric_bytes() }
    }

    fn add(&mut self, place: usize, window: &Range<Time>) {
        let (logged, mut part) = (&self.log[place], self.part(place, window));
        // A scrap of a long transfer would show only how that starts and ends.
        if part.end - part.start < (logged.end - logged.start).min(self.durations.start / 2) {
            return;
        }
        let known = self.chosen.remove(&place).unwrap_or_default();
        let (joined, mut parts): (Vec<_>, Vec<_>) =
            known.into_iter().partition(|it| it.start <= part.end && part.start <= it.end);
        let mut had = Span::ZERO;
        for old in joined {
            had += old.end - old.start;
            part = part.start.min(old.start)..part.end.max(old.end);
        }
        let share = (part.end - part.start - had) / (logged.end - logged.start);
        self.bytes += self.bytes_of(place, &(logged.start..logged.end)).scale(share);
        for phase in &logged.phases {
            let case = logged.case_under(phase.contention);
            *self.kinds.entry(case.kind).or_default() += phase.time.scale(share);
            *self.cases.entry(case).or_default() += phase.time.scale(share);
        }
        parts.push(part);
        parts.sort_by_key(|part| part.start);
        self.chosen.insert(place, parts);
    }

    /// Each job's groups, with their chosen transfers at their times. One that follows a slower one
    /// than predicted still gets its pause before it, as it would compute for that long.
    fn graphs(&self) -> impl Iterator<Item = Graph> {
        let builders = |graph: &&Graph| graph.ranks.iter().map(|_| Builder::default()).collect();
        let mut builders: Vec<Vec<_>> = self.graphs.iter().map(builders).collect();
        let parts = self.chosen.iter().flat_map(|(&at, all)| all.iter().map(move |it| (at, it)));
        let mut parts: Vec<_> = parts.collect();
        parts.sort_by_key(|&(place, part)| (part.start, place));
        let (mut last_ends, mut last_end, mut skipped) = (HashMap::new(), Time::ZERO, Span::ZERO);
        for (place, part) in parts {
            skipped += part.start - last_end - LONGEST_SILENCE;
            last_end = last_end.max(part.end);
            let Case { kind: Kind { job, .. }, group, .. } = self.log[place].case;
            let before = last_ends.insert((job, group), part.end).unwrap_or(part.start);
            let ops = [
                Op::Compute((part.start - before).min(self.durations.end)),
                Op::Until(part.start - skipped),
                Op::Transfer(self.transfer(place, part)),
            ];
            for &rank in &self.graphs[job].groups[group].ranks {
                let seats = self.graphs[job].ranks[rank].seats.iter();
                for seat in seats.filter(|seat| seat.group == group) {
                    ops.into_iter()
                        .for_each(|op| _ = builders[job][rank].push(seat.stream, op, []));
                }
            }
        }
        let programs = builders.into_iter().map(|job| job.into_iter().map(Builder::finish));
        self.graphs.iter().zip(programs).map(|(whole, programs)| whole.sample(programs))
    }
}
