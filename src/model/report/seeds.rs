//! Runs that differ only in their seed, taken together.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::unit::{COUNTS, RATIOS, SIZES, TIMES, Units};
use super::{Report, Run, mean};

/// The runs of one algorithm at one point of a sweep.
pub(super) struct Group<'a> {
    pub label: String,
    /// Never empty.
    pub runs: Vec<&'a Run>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Spread {
    pub mean: f64,
    /// The sample's standard deviation; 0 for one value.
    pub sd: f64,
    pub min: f64,
    pub max: f64,
}

type Reader<'a> = Box<dyn Fn(&Run) -> Option<f64> + 'a>;

/// One of the figures by which runs are compared.
pub(super) struct Measure<'a> {
    /// The job that it is of, if it is not of the whole run.
    pub job: Option<&'a str>,
    /// As in a run's JSON.
    pub key: &'static str,
    pub title: String,
    pub units: Units,
    pub read: Reader<'a>,
}

impl Spread {
    fn of(values: &[f64]) -> Option<Self> {
        let (min, mean) = (values.iter().copied().reduce(f64::min)?, mean(values));
        let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
        let sd = (squares / (values.len() - 1).max(1) as f64).sqrt();
        Some(Self { mean, sd, min, max: values.iter().copied().fold(min, f64::max) })
    }
}

impl Group<'_> {
    pub fn spread(&self, read: impl Fn(&Run) -> Option<f64>) -> Option<Spread> {
        Spread::of(&self.runs.iter().filter_map(|run| read(run)).collect::<Vec<_>>())
    }
}

impl Report {
    /// In the order of their first runs.
    pub(super) fn groups(&self) -> Vec<Group<'_>> {
        let (mut groups, mut places) = (Vec::new(), HashMap::new());
        for run in &self.runs {
            let place = *places.entry(run.label()).or_insert_with(|| {
                groups.push(Group { label: run.label(), runs: Vec::new() });
                groups.len() - 1
            });
            groups[place].runs.push(run);
        }
        groups
    }

    pub(super) fn seeds(&self) -> Vec<u64> {
        let seeds: std::collections::BTreeSet<_> = self.runs.iter().map(|run| run.seed).collect();
        seeds.into_iter().collect()
    }

    /// Of every run, in the order in which they first appear.
    pub(super) fn job_names(&self) -> Vec<&str> {
        let mut seen = std::collections::HashSet::new();
        let names = self.runs.iter().flat_map(|run| &run.jobs).map(|job| job.name.as_str());
        names.filter(|name| seen.insert(*name)).collect()
    }

    pub(super) fn measures(&self) -> Vec<Measure<'_>> {
        let of_jobs = self.job_names().into_iter().map(|name| Measure {
            job: Some(name),
            key: "mean_us",
            title: format!("{name}: mean iteration"),
            units: TIMES,
            read: Box::new(move |run| Some(run.job(name)?.mean_us)),
        });
        let of_run = |key, title: &str, units, read: fn(&Run) -> Option<f64>| Measure {
            job: None,
            key,
            title: title.into(),
            units,
            read: Box::new(read),
        };
        let of_runs = [
            of_run("fct_mean_us", "Mean flow completion time", TIMES, |run| {
                Some(run.flows.as_ref()?.fct_mean_us)
            }),
            of_run("slowdown_p99", "p99 slowdown", RATIOS, |run| {
                Some(run.flows.as_ref()?.slowdown_p99)
            }),
            of_run("queue_p99_bytes", "p99 queue of the busiest port", SIZES, |run| {
                Some(run.queue_p99_bytes? as f64)
            }),
            of_run("pfc_pauses", "PFC pauses", COUNTS, |run| Some(run.pfc_pauses? as f64)),
            of_run("drops", "Drops", COUNTS, |run| Some(run.drops? as f64)),
        ];
        of_jobs.chain(of_runs).collect()
    }

    /// The JSON's `summary`: an entry for each group and figure.
    pub(super) fn summary(&self) -> Vec<Value> {
        let measures = self.measures();
        let entry = |group: &Group<'_>, measure: &Measure<'_>| {
            let (Spread { mean, sd, min, max }, first) =
                (group.spread(&measure.read)?, group.runs[0]);
            Some(json!({
                "cc": first.cc, "settings": first.settings, "job": measure.job, "figure": measure.key,
                "seeds": group.runs.len(), "mean": mean, "sd": sd, "min": min, "max": max,
            }))
        };
        let groups = self.groups();
        groups.iter().flat_map(|group| measures.iter().filter_map(|it| entry(group, it))).collect()
    }
}
