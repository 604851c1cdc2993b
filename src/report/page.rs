//! The report as one HTML page, which needs no script and no other file.

use super::chart::{Axes, Axis, MAX_LINES, Series, colour};
use super::table::{Table, size, time};
use super::{Line, Report, Run, SizeBin, Traces};
use crate::units::{Bytes, Span};

/// The tables hold every run and job; the plots hold this many.
const MAX_PLOTTED: usize = 16;
const MAX_ITERATION_POINTS: usize = 600;

const TIME: Axis =
    Axis { title: "fabric time", tick: |us| Span::from_secs_f64(us / 1e6).to_string() };
const QUEUE: Axis = Axis { title: "queue", tick: decimal_bytes };
const RATE: Axis = Axis { title: "Gb/s", tick: plain };
const RTT: Axis = Axis { title: "RTT", ..TIME };
const ITERATION: Axis = Axis {
    title: "iteration",
    tick: |n| {
        if n.fract() == 0.0 { plain(n) } else { String::new() }
    },
};
const DURATION: Axis = Axis { title: "duration", ..TIME };
const FLOW_SIZE: Axis = Axis { title: "flow size", tick: decimal_bytes };
const SLOWDOWN: Axis = Axis { title: "slowdown", tick: plain };

fn plain(value: f64) -> String {
    ((value * 1e6).round() / 1e6).to_string()
}

/// Ticks fall on round decimal numbers, which binary units would spoil.
fn decimal_bytes(bytes: f64) -> String {
    let unit =
        [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")].into_iter().find(|(worth, _)| bytes >= *worth);
    let (worth, name) = unit.unwrap_or((1.0, "B"));
    plain(bytes / worth) + name
}

impl Report {
    pub fn html(&self) -> String {
        let title = escaped(&self.title());
        let warnings =
            joined(self.warnings(), |text| format!("<p class=warning>{}</p>", escaped(&text)));
        let changes = joined(self.comparisons(), |(heading, changes)| {
            figure(
                &heading,
                &format!(
                    "<ul>{}</ul>",
                    joined(changes, |text| format!("<li>{}</li>", escaped(&text)))
                ),
            )
        });
        let omitted = self.runs.len() > MAX_PLOTTED
            || self.runs.iter().any(|run| run.jobs.len() > MAX_PLOTTED);
        let note = if omitted {
            format!("<p>The plots show the first {MAX_PLOTTED} runs and jobs.</p>")
        } else {
            String::new()
        };
        let body = [
            warnings,
            note,
            section("Side by side", &self.bars()),
            section("What congestion control changed", &changes),
            format!("<h2>All figures</h2>{}", joined(self.tables(), |table| table.html())),
            section("Iterations", &self.iteration_charts()),
            section("Slowdown by flow size", &self.slowdown_charts()),
            section("Queue over time", &self.trace_charts(QUEUE, |traces| &traces.queue)),
            section("Rate over time", &self.trace_charts(RATE, |traces| &traces.rate)),
            section("RTT over time", &self.trace_charts(RTT, |traces| &traces.rtt)),
        ];
        format!(
            "<!DOCTYPE html>\n<html lang=en><head><meta charset=utf-8>\
             <meta name=viewport content=\"width=device-width, initial-scale=1\">\
             <title>rocecc: {title}</title><style>{}</style></head>\n<body><h1>{title}</h1>\n{}</body></html>\n",
            include_str!("page.css"),
            body.join("\n"),
        )
    }

    /// The runs that are plotted, each with its label and colour.
    fn plotted(&self) -> impl Iterator<Item = (&Run, String, usize)> {
        let one_each =
            self.runs.iter().all(|run| run.seed == self.runs[0].seed && run.settings.is_empty());
        let runs = self.runs.iter().take(MAX_PLOTTED).enumerate();
        runs.map(move |(index, run)| {
            (run, self.label(run), if one_each { run.cc as usize } else { index })
        })
    }

    fn job_names(&self) -> impl Iterator<Item = &str> {
        self.runs
            .iter()
            .take(1)
            .flat_map(|run| &run.jobs)
            .take(MAX_PLOTTED)
            .map(|job| job.name.as_str())
    }

    fn bars(&self) -> String {
        let jobs = joined(self.job_names(), |name| {
            self.bar_chart(&format!("{name}: mean iteration"), time, |run| {
                Some(run.job(name)?.mean_us)
            })
        });
        [
            jobs,
            self.bar_chart("Mean flow completion time", time, |run| {
                Some(run.flows.as_ref()?.fct_mean_us)
            }),
            self.bar_chart(
                "p99 queue of the busiest port",
                |bytes| size(Bytes::from_f64(bytes).get()),
                |run| Some(run.queue_p99_bytes? as f64),
            ),
            self.bar_chart("PFC pauses", plain, |run| Some(run.pfc_pauses? as f64)),
        ]
        .concat()
    }

    /// Nothing if no run has a value above zero.
    fn bar_chart(
        &self,
        caption: &str,
        show: fn(f64) -> String,
        value: impl Fn(&Run) -> Option<f64>,
    ) -> String {
        let bars: Vec<_> = self
            .plotted()
            .filter_map(|(run, label, colour)| Some((label, colour, value(run)?)))
            .collect();
        let longest = bars.iter().map(|bar| bar.2).fold(0.0, f64::max);
        if longest == 0.0 {
            return String::new();
        }
        let bars = joined(bars, |(label, colour, value)| {
            let (label, width) = (escaped(&label), 100.0 * value / longest);
            format!(
                "<span>{label}</span><i style=\"width:{width:.2}%;{}\"></i><b>{}</b>",
                background(colour),
                show(value)
            )
        });
        figure(caption, &format!("<div class=bars>{bars}</div>"))
    }

    /// A line for each run that has points.
    fn overlay(&self, points: impl Fn(&Run) -> Option<Vec<(f64, f64)>>) -> Vec<Series> {
        self.plotted()
            .filter_map(|(run, label, colour)| Some(Series { label, colour, points: points(run)? }))
            .collect()
    }

    fn iteration_charts(&self) -> String {
        joined(self.job_names(), |name| {
            let series = self.overlay(|run| {
                let times = Some(&run.job(name)?.iterations_us).filter(|times| times.len() > 1)?;
                let group = times.len().div_ceil(MAX_ITERATION_POINTS);
                Some(
                    times
                        .chunks(group)
                        .enumerate()
                        .map(|(index, times)| ((index * group + 1) as f64, super::mean(times)))
                        .collect(),
                )
            });
            chart(name, &Axes::linear(ITERATION, DURATION, &series), &series)
        })
    }

    fn slowdown_charts(&self) -> String {
        let percentile = |caption, value: fn(&SizeBin) -> f64| {
            let series = self.overlay(|run| {
                Some(
                    run.flows
                        .as_ref()?
                        .by_size
                        .iter()
                        .map(|bin| (bin.max_bytes as f64, value(bin)))
                        .collect(),
                )
            });
            chart(caption, &Axes::logarithmic(FLOW_SIZE, SLOWDOWN, &series), &series)
        };
        percentile("Median", |bin| bin.slowdown_p50)
            + &percentile("99th percentile", |bin| bin.slowdown_p99)
    }

    /// A chart for each run, all on the same axes.
    fn trace_charts(&self, y: Axis, lines: fn(&Traces) -> &Vec<Line>) -> String {
        let series = |(index, line): (usize, &Line)| Series {
            label: line.label.clone(),
            colour: MAX_LINES - 1 - index,
            points: line.points().collect(),
        };
        let charts: Vec<(_, Vec<_>)> = (self.plotted())
            .map(|(run, label, _)| {
                (label, lines(&run.traces).iter().take(MAX_LINES).enumerate().map(series).collect())
            })
            .collect();
        let axes = Axes::linear(TIME, y, charts.iter().flat_map(|(_, series)| series));
        joined(&charts, |(label, series)| chart(label, &axes, series))
    }
}

impl Table {
    fn html(&self) -> String {
        let row = |tag: &str, cells: &[String]| {
            let cells = joined(cells.iter().enumerate(), |(column, text)| {
                let class = if column < self.labels { " class=label" } else { "" };
                format!("<{tag}{class}>{}</{tag}>", escaped(text))
            });
            format!("<tr>{cells}</tr>\n")
        };
        let rows = joined(&self.rows, |cells| row("td", cells));
        format!("<div class=scroll><table>{}{rows}</table></div>", row("th", &self.header))
    }
}

fn chart(caption: &str, axes: &Axes, series: &[Series]) -> String {
    if series.is_empty() {
        return String::new();
    }
    let legend = joined(series, |series| {
        format!(
            "<span><i style=\"{}\"></i>{}</span>",
            background(series.colour),
            escaped(&series.label)
        )
    });
    figure(caption, &format!("{}<div class=legend>{legend}</div>", axes.draw(series)))
}

fn figure(caption: &str, html: &str) -> String {
    format!("<figure><figcaption>{}</figcaption>{html}</figure>\n", escaped(caption))
}

fn section(heading: &str, figures: &str) -> String {
    if figures.is_empty() {
        String::new()
    } else {
        format!("<h2>{heading}</h2><div class=grid>{figures}</div>")
    }
}

fn background(index: usize) -> String {
    format!("background:rgb{:?}", colour(index))
}

fn joined<T>(items: impl IntoIterator<Item = T>, html: impl Fn(T) -> String) -> String {
    items.into_iter().map(html).collect()
}

/// Users' text goes only between tags, never into an attribute.
fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
