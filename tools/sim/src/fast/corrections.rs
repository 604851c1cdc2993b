//! By how much the packets of each sampled transfer were slower than steady rates predict.

use super::flow::Logged;
use super::kind::{Case, Kind};
use rocecc_core::units::Span;
use rocecc_model::workload::{RankRecord, Timed};
use std::collections::{BTreeMap, HashMap};

#[derive(Clone, Default)]
struct Ratios {
    /// Measured time over predicted time, each with the sum of the weights up to it.
    each: Vec<(f64, f64)>,
    total_weight: f64,
    weighted_sum: f64,
    /// From 0 to 1: where the next draw falls.
    phase: f64,
}

pub struct Corrections {
    cases: HashMap<Case, Ratios>,
    kinds: BTreeMap<Kind, Ratios>,
    /// For a kind that has no sample, the nearest that has.
    stand_ins: HashMap<Kind, Option<Kind>>,
}

impl Ratios {
    fn add(&mut self, ratio: f64, weight: Span) {
        self.total_weight += weight.as_secs_f64();
        self.weighted_sum += ratio * weight.as_secs_f64();
        self.each.push((ratio, self.total_weight));
    }

    fn mean(&self) -> f64 {
        self.weighted_sum / self.total_weight
    }

    /// A step waits for its slowest transfers, so they must vary as the samples did. Steps of the
    /// golden ratio visit those evenly.
    fn draw(&mut self) -> f64 {
        self.phase = (self.phase + 0.618_033_988_749_895).fract();
        let place = self.each.partition_point(|it| it.1 < self.phase * self.total_weight);
        self.each[place.min(self.each.len() - 1)].0
    }
}

impl Corrections {
    /// Both are of the sample's run: at steady rates, and as packets by job and rank.
    pub fn new(predicted: &[Logged], measured: &[Vec<RankRecord>]) -> Self {
        let mut times = durations(measured);
        let mut corrections =
            Self { cases: HashMap::new(), kinds: BTreeMap::new(), stand_ins: HashMap::new() };
        let mut samples = Vec::new();
        for logged in predicted {
            let times = times.get_mut(&(logged.case.kind.job, logged.case.group));
            let time = times.and_then(Iterator::next).expect("both runs have the same transfers");
            samples.push((logged, time));
        }
        // Those that never met other kinds come first, as they explain part of the others' time.
        samples.sort_by_key(|(logged, _)| logged.phases.iter().any(|it| it.contention.is_mixed));
        for (logged, mut time) in samples {
            let mut phases: Vec<_> = logged.phases.iter().filter(|it| !it.time.is_zero()).collect();
            if phases.iter().any(|phase| phase.contention.is_mixed) {
                let ratio = time / (logged.end - logged.start);
                for plain in phases.extract_if(.., |phase| !phase.contention.is_mixed) {
                    let known = corrections.kinds.get(&logged.case_under(plain.contention).kind);
                    time -= plain.time.scale(known.map_or(1.0, Ratios::mean).min(ratio));
                }
            }
            let ratio = time / phases.iter().map(|phase| phase.time).sum::<Span>();
            for phase in phases {
                let case = logged.case_under(phase.contention);
                corrections.cases.entry(case).or_default().add(ratio, phase.time);
                corrections.kinds.entry(case.kind).or_default().add(ratio, phase.time);
            }
        }
        corrections
    }

    /// From the group's own samples, or else from those of groups like it.
    pub fn of(&mut self, case: Case) -> f64 {
        if let Some(own) = self.cases.get_mut(&case) {
            return own.draw();
        }
        let nearest = self.stand_ins.entry(case.kind).or_insert_with(|| {
            self.kinds.keys().copied().min_by_key(|&kind| case.kind.distance(kind))
        });
        nearest.and_then(|kind| self.kinds.get_mut(&kind)).map_or(1.0, Ratios::draw)
    }
}

/// By job and group, each transfer's time from its last member's start to its last member's end.
fn durations(records: &[Vec<RankRecord>]) -> HashMap<(usize, usize), impl Iterator<Item = Span>> {
    let mut spans = HashMap::<_, Vec<(Span, Span)>>::new();
    for (job, ranks) in records.iter().enumerate() {
        for step in ranks.iter().filter_map(|rank| rank.step.as_ref()) {
            let mut counts = HashMap::<usize, usize>::new();
            for &Timed { what: group, from, to } in &step.transfers {
                let (all, nth) =
                    (spans.entry((job, group)).or_default(), counts.entry(group).or_default());
                all.resize(all.len().max(*nth + 1), Default::default());
                all[*nth] = (all[*nth].0.max(from), all[*nth].1.max(to));
                *nth += 1;
            }
        }
    }
    spans
        .into_iter()
        .map(|(group, all)| (group, all.into_iter().map(|(from, to)| to - from)))
        .collect()
}
