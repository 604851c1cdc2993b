//! Chooses what runs as packets.
//!
//! A stretch is a few transfers of one group in a row, or part of a long one, together with all that
//! shares links with them. It keeps its place in the run, so idle times stay as they were. First each
//! kind of transfer gets a stretch. What is left of the budget goes to the groups that meet queues,
//! since their paths differ.

use super::flow::Logged;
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
const MOST_STRETCHES: usize = 4_096;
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

/// A kind's or case's time in all, and the place and start of its longest phase.
#[derive(Clone, Copy, Default)]
struct Weight {
    time: Span,
    longest: Span,
    at: (usize, Time),
}

/// Those that have at least the share `least` of their family's time, the heaviest first.
fn weighty<K: Copy + Ord + Hash, F: Eq + Hash>(
    log: &[Logged],
    key: impl Fn(Case) -> K,
    family: impl Fn(K) -> F,
    least: f64,
) -> Vec<(K, Weight)> {
    let (mut weights, mut totals) = (HashMap::<K, Weight>::new(), HashMap::<F, Span>::new());
    for (place, logged) in log.iter().enumerate() {
        for phase in &logged.phases {
            let weight = weights.entry(key(logged.case_under(phase.contention))).or_default();
            weight.time += phase.time;
            // Of phases that are about as long, the earliest.
            if phase.time > weight.longest.scale(1.05) {
                (weight.longest, weight.at) = (phase.time, (place, phase.since));
            }
        }
    }
    weights.iter().for_each(|(&key, it)| *totals.entry(family(key)).or_default() += it.time);
    let share = |(key, weight): &(K, Weight)| weight.time / totals[&family(*key)];
    let mut weights: Vec<_> = weights.into_iter().filter(|it| share(it) >= least).collect();
    weights.sort_by_key(|&(key, weight)| (std::cmp::Reverse(weight.time), key));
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
        let enough = |weight: Weight| weight.time.min(chooser.durations.start) / 2;
        let kinds: Vec<_> = kinds.into_iter().map(|(kind, it)| (kind, it.at, enough(it))).collect();
        let cases = weighty(log, |case| case, |case| (case.kind.job, case.group), LEAST_CASE);
        let cases = cases.into_iter().filter(|(case, _)| case.kind.contention.has_queues);
        let cases: Vec<_> = cases.map(|(case, it)| (case, it.at, enough(it))).collect();
        for (kind, at, enough) in kinds {
            if chooser.kinds.get(&kind) < Some(&enough) && chooser.bytes < BUDGET.scale(1.5) {
                chooser.add_stretch(at);
            }
        }
        for (case, at, enough) in cases.into_iter().take(MOST_STRETCHES) {
            if chooser.cases.get(&case) < Some(&enough) && chooser.bytes < BUDGET {
                chooser.add_stretch(at);
            }
        }
        let workloads =
            workloads.iter().enumerate().map(|(job, it)| it.running(chooser.graph(job)));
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
    fn add_stretch(&mut self, (place, since): (usize, Time)) {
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

    /// The job's groups, each with its chosen transfers at their times. One that follows a slower
    /// one than predicted still gets its pause before it, as it would compute for that long.
    fn graph(&self, job: usize) -> Graph {
        let whole = self.graphs[job];
        let mut builders: Vec<_> = whole.ranks.iter().map(|_| Builder::default()).collect();
        let mut last_ends = HashMap::new();
        let own = self.chosen.iter().filter(|(place, _)| self.log[**place].case.kind.job == job);
        for (place, part) in own.flat_map(|(&place, parts)| parts.iter().map(move |it| (place, it)))
        {
            let group = self.log[place].case.group;
            let pause =
                last_ends.insert(group, part.end).map_or(Span::ZERO, |end| part.start - end);
            let pause = Op::Compute(pause.min(self.durations.end));
            for &rank in &whole.groups[group].ranks {
                for seat in whole.ranks[rank].seats.iter().filter(|seat| seat.group == group) {
                    for op in
                        [pause, Op::Until(part.start), Op::Transfer(self.transfer(place, part))]
                    {
                        builders[rank].push(seat.stream, op, []);
                    }
                }
            }
        }
        whole.sample(builders.into_iter().map(Builder::finish))
    }
}
