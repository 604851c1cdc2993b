//! What each algorithm changed against `none`, in words.

use super::seeds::Group;
use super::unit::{SIZES, TIMES, Unit, Units};
use super::{Report, Run};
use rocecc_core::cc;

/// Changes smaller than this share are not worth a reader's attention.
const NOISE: f64 = 0.005;
const MAX_JOBS: usize = 8;

impl Report {
    /// For each group of runs that has a twin under `none`: a heading, and the changes.
    pub(super) fn comparisons(&self) -> Vec<(String, Vec<String>)> {
        let (baselines, others): (Vec<_>, Vec<_>) =
            self.groups().into_iter().partition(|group| group.runs[0].cc == cc::Name::None);
        let compare = |group: &Group<'_>| {
            let baseline =
                baselines.iter().find(|it| it.runs[0].settings == group.runs[0].settings)?;
            // An interrupted sweep may hold a seed under one algorithm only.
            let [before, after] = [(baseline, group), (group, baseline)].map(|(own, other)| {
                let has_twin = |run: &&Run| other.runs.iter().any(|twin| twin.seed == run.seed);
                Group {
                    label: String::new(),
                    runs: own.runs.iter().copied().filter(has_twin).collect(),
                }
            });
            let over = match after.runs.len() {
                0 => return None,
                1 => String::new(),
                seeds => format!(", means of {seeds} seeds"),
            };
            let heading = format!("{} against {}{over}:", group.label, baseline.runs[0].control());
            Some((heading, changes(&before, &after)))
        };
        others.iter().filter_map(compare).collect()
    }
}

fn changes(before: &Group<'_>, after: &Group<'_>) -> Vec<String> {
    let means = |read: &dyn Fn(&Run) -> Option<f64>| {
        Some((before.spread(read)?.mean, after.spread(read)?.mean))
    };
    let counts = |read: fn(&Run) -> Option<u64>| {
        let (old, new) = means(&|run| Some(read(run)? as f64))?;
        // In the fast mode each run has its own samples, so their counts do not compare.
        let counts = Some((old.round() as u64, new.round() as u64));
        counts.filter(|(old, new)| old != new && !after.runs[0].is_sampled())
    };
    let mut lines = Vec::new();
    for job in after.runs[0].jobs.iter().take(MAX_JOBS) {
        let verb = if job.iterations_us.len() > 1 { "iterates" } else { "finishes" };
        lines.extend(means(&|run| Some(run.job(&job.name)?.mean_us)).map(|(old, new)| {
            let [from, to] = in_one_unit(TIMES, [old, new]);
            format!("{} {verb} {} ({from} -> {to})", job.name, pace(old, new))
        }));
    }
    lines.extend(means(&|run| Some(run.flows.as_ref()?.fct_mean_us)).map(|(old, new)| {
        let [from, to] = in_one_unit(TIMES, [old, new]);
        format!("flows finish {} on average ({from} -> {to})", pace(old, new))
    }));
    lines.extend(
        means(&|run| Some(run.flows.as_ref()?.slowdown_p99))
            .map(|(old, new)| format!("their p99 slowdown goes from {old:.1} to {new:.1}")),
    );
    lines.extend(counts(|run| run.queue_p99_bytes).map(|(old, new)| {
        let [from, to] = in_one_unit(SIZES, [old as f64, new as f64]);
        format!("the busiest port's p99 queue goes from {from} to {to}")
    }));
    for (what, change) in
        [("PFC pauses", counts(|run| run.pfc_pauses)), ("drops", counts(|run| run.drops))]
    {
        lines.extend(change.map(|(old, new)| format!("{what} go from {old} to {new}")));
    }
    lines
}

/// How a time of `new` compares with one of `old`.
fn pace(old: f64, new: f64) -> String {
    match new / old {
        ratio if ratio <= 1.0 / 1.5 => format!("{:.1} times as fast", 1.0 / ratio),
        ratio if ratio < 1.0 - NOISE => format!("in {:.1}% less time", 100.0 * (1.0 - ratio)),
        ratio if ratio >= 2.0 => format!("in {ratio:.1} times the time"),
        ratio if ratio > 1.0 + NOISE => format!("in {:.1}% more time", 100.0 * (ratio - 1.0)),
        _ => "in the same time".into(),
    }
}

fn in_one_unit(units: Units, values: [f64; 2]) -> [String; 2] {
    let unit = Unit::fitting(units, values);
    values.map(|value| unit.show(value))
}
