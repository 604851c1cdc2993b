//! Which charts a report has, and what each shows.

use super::bars::{self, Bar};
use super::joined;
use super::lines::{Axes, Quantity, Scale, Series};
use super::svg::{BLACK, COLOURS, Colour};
use crate::report::seeds::{Group, Measure};
use crate::report::unit::{COUNTS, RATES, SIZES, TIMES, Unit, Units};
use crate::report::{
    FCT_PERCENTILES, IDEAL_FCT_MEAN, IDEAL_FCT_PERCENTILES, Line, PAUSE_HISTORY, Report, Run,
    SizeBin, Traces, mean,
};

/// The tables hold every run and job; the plots hold this many.
pub const MAX_PLOTTED: usize = COLOURS.len();
const MAX_LINES: usize = 8;
const MAX_ITERATION_POINTS: usize = 600;

const fn linear(name: &'static str, units: Units) -> Quantity {
    Quantity { name, units, scale: Scale::Linear }
}

const TIME: Quantity = linear("fabric time", TIMES);
const QUEUE: Quantity = linear("queue", SIZES);
const RATE: Quantity = linear("goodput", RATES);
const RTT: Quantity = linear("RTT", TIMES);
const DURATION: Quantity = linear("duration", TIMES);
const SHARE: Quantity = linear("flows that ended", &[Unit::new(1.0, "%", 0)]);
const ITERATION: Quantity = Quantity { name: "iteration", units: COUNTS, scale: Scale::Counted };
const PAUSES: Quantity = Quantity { name: "pauses so far", ..ITERATION };
const FLOW_SIZE: Quantity = Quantity { name: "flow size", units: SIZES, scale: Scale::Logarithmic };
const SLOWDOWN: Quantity = Quantity { name: "slowdown", units: COUNTS, ..FLOW_SIZE };
const FCT: Quantity = Quantity { name: "completion time", units: TIMES, ..FLOW_SIZE };

type Points = Vec<(f64, f64)>;

pub struct Plots<'a> {
    report: &'a Report,
    /// Bars show all of a group's runs, and lines its first.
    groups: Vec<(Group<'a>, Colour)>,
}

impl<'a> Plots<'a> {
    pub fn new(report: &'a Report) -> Self {
        // An algorithm has the same colour on every page, unless a sweep repeats it.
        let is_sweep = report.runs.iter().any(|run| !run.settings.is_empty());
        let groups =
            report.groups().into_iter().take(MAX_PLOTTED).enumerate().map(|(place, group)| {
                let colour = if is_sweep { place } else { group.runs[0].cc as usize };
                (group, COLOURS[colour % COLOURS.len()])
            });
        Self { report, groups: groups.collect() }
    }

    pub fn bars(&self) -> String {
        let (of_jobs, of_runs): (Vec<_>, Vec<_>) =
            self.report.measures().into_iter().partition(|measure| measure.job.is_some());
        joined(of_jobs.iter().take(MAX_PLOTTED).chain(&of_runs), |measure| self.bar_chart(measure))
    }

    fn bar_chart(&self, measure: &Measure<'_>) -> String {
        let bars = self.groups.iter().filter_map(|(group, colour)| {
            Some(Bar {
                label: group.label.clone(),
                colour: *colour,
                value: group.spread(&measure.read)?,
            })
        });
        let ideal = self.common(|group| {
            group.spread(|run| match measure.job {
                Some(job) => run.ideal_us(job),
                None if measure.key == "fct_mean_us" => run.extra.get(IDEAL_FCT_MEAN)?.as_f64(),
                None => None,
            })
        });
        let ideal = ideal.map(|value| Bar { label: "ideal".into(), colour: BLACK, value });
        bars::chart(&measure.title, measure.units, &bars.chain(ideal).collect::<Vec<_>>())
    }

    /// What all groups agree on. A sweep may give each an ideal of its own, which the tables hold.
    fn common<T: PartialEq>(&self, read: impl Fn(&Group<'_>) -> Option<T>) -> Option<T> {
        let mut values = self.groups.iter().map(|(group, _)| read(group));
        let first = values.next()?;
        if values.all(|value| value == first) { first } else { None }
    }

    /// A line for each group that has points, and then the ideal's.
    fn overlay(
        &self,
        (title, x, y): (&str, Quantity, Quantity),
        points: impl Fn(&Run) -> Option<Points>,
        ideal: impl Fn(&Run) -> Option<Points>,
    ) -> String {
        let lines = self.groups.iter().filter_map(|(group, colour)| {
            let run = group.runs[0];
            Some(Series { label: self.report.label(run), colour: *colour, points: points(run)? })
        });
        let ideal = self.common(|group| points(group.runs[0]).and(ideal(group.runs[0])));
        let ideal = ideal.map(|points| Series { label: "ideal".into(), colour: BLACK, points });
        let series: Vec<_> = lines.chain(ideal).collect();
        Axes::new(x, y, &series).chart(title, &series)
    }

    pub fn iterations(&self) -> String {
        joined(self.report.job_names().into_iter().take(MAX_PLOTTED), |name| {
            let points = |run: &Run| {
                let times = Some(&run.job(name)?.iterations_us).filter(|times| times.len() > 1)?;
                let step = times.len().div_ceil(MAX_ITERATION_POINTS);
                let means = times.chunks(step).enumerate();
                Some(means.map(|(index, times)| ((index * step + 1) as f64, mean(times))).collect())
            };
            let ideal = |run: &Run| {
                let (time, count) = (run.ideal_us(name)?, run.job(name)?.iterations_us.len());
                Some(vec![(1.0, time), (count as f64, time)])
            };
            self.overlay(
                (&format!("{name}: time per iteration"), ITERATION, DURATION),
                points,
                ideal,
            )
        })
    }

    pub fn flows(&self) -> String {
        let distribution = |key: &'static str| {
            move |run: &Run| {
                let times = run.extra.get(key)?.as_array()?.iter().zip(0..);
                times.map(|(time, percent)| Some((time.as_f64()?, f64::from(percent)))).collect()
            }
        };
        let slowdown = |title, value: fn(&SizeBin) -> f64| {
            let points = |run: &Run| {
                let bins = run.flows.as_ref()?.by_size.iter();
                Some(bins.map(|bin| (bin.max_bytes as f64, value(bin))).collect())
            };
            self.overlay((title, FLOW_SIZE, SLOWDOWN), points, |_| None)
        };
        [
            self.overlay(
                ("CDF of flow completion times", FCT, SHARE),
                distribution(FCT_PERCENTILES),
                distribution(IDEAL_FCT_PERCENTILES),
            ),
            slowdown("Median slowdown by flow size", |bin| bin.slowdown_p50),
            slowdown("p99 slowdown by flow size", |bin| bin.slowdown_p99),
        ]
        .concat()
    }

    /// Nothing if no run paused.
    pub fn pauses(&self) -> String {
        if self.groups.iter().all(|(group, _)| group.runs[0].pfc_pauses.unwrap_or(0) == 0) {
            return String::new();
        }
        let points = |run: &Run| serde_json::from_value(run.extra.get(PAUSE_HISTORY)?.clone()).ok();
        self.overlay(("PFC pauses of all switches", TIME, PAUSES), points, |_| None)
    }

    pub fn queues(&self) -> String {
        self.traces(QUEUE, |traces| &traces.queue)
    }

    pub fn rates(&self) -> String {
        self.traces(RATE, |traces| &traces.rate)
    }

    pub fn rtts(&self) -> String {
        self.traces(RTT, |traces| &traces.rtt)
    }

    /// A chart for each group, all on the same axes. A port or flow has one colour in all of them.
    fn traces(&self, y: Quantity, lines: fn(&Traces) -> &Vec<Line>) -> String {
        let runs: Vec<&Run> = self.groups.iter().map(|(group, _)| group.runs[0]).collect();
        // Every run's first line gets a colour before any run's second.
        let mut labels: Vec<&str> = Vec::new();
        for line in (0..MAX_LINES)
            .flat_map(|rank| runs.iter().filter_map(move |run| lines(&run.traces).get(rank)))
        {
            if labels.len() < COLOURS.len() && !labels.contains(&line.label.as_str()) {
                labels.push(&line.label);
            }
        }
        // Grey, which stands for `none` elsewhere, is the last of the clearest eight.
        let colour =
            |place: usize| COLOURS[if place < MAX_LINES { MAX_LINES - 1 - place } else { place }];
        let series = |line: &Line| {
            let place = labels.iter().position(|label| *label == line.label)?;
            Some(Series {
                label: line.label.clone(),
                colour: colour(place),
                points: line.points().collect(),
            })
        };
        let charts: Vec<Vec<_>> = runs
            .iter()
            .map(|run| lines(&run.traces).iter().take(MAX_LINES).filter_map(series).collect())
            .collect();
        let axes = Axes::new(TIME, y, charts.iter().flatten());
        joined(runs.iter().zip(&charts), |(run, series)| {
            axes.chart(&format!("{}: {}", self.report.label(run), y.name), series)
        })
    }
}
