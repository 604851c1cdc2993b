//! A rank's step as rows of time: compute, and each kind of communication.

use super::joined;
use super::svg::{CHARACTER, COLOURS, Image, WIDTH, text};
use crate::report::unit::{TIMES, Unit};
use crate::report::{Report, Timeline};

const MAX_CHARTS: usize = 16;
const TRACKS: [&str; 5] = ["compute", "tensor", "expert", "pipeline", "data"];
const ROW: u32 = 22;
const BAR: f64 = 18.0;
const LEFT: f64 = 64.0;

impl Report {
    /// Of the first seed. The charts of one job in one scenario share their scale.
    pub(super) fn timelines(&self) -> String {
        let runs = self.runs.iter().filter(|run| run.seed == self.runs[0].seed);
        let runs = runs.filter(|run| !run.settings.iter().any(|it| it.starts_with("tuning=")));
        let jobs = runs.flat_map(|run| run.jobs.iter().map(move |job| (run, job)));
        let all = jobs.filter_map(|(run, job)| Some((run, &job.name, job.timeline.as_ref()?)));
        let all: Vec<_> = all.take(MAX_CHARTS).collect();
        joined(&all, |&(run, name, timeline)| {
            let alike = all
                .iter()
                .filter(|it| (it.1, it.0.settings.first()) == (name, run.settings.first()));
            let longest = alike.map(|it| it.2.length_us).fold(0.0, f64::max);
            chart(format!("{name}: {}", run.label()), timeline, longest)
        })
    }
}

/// A bar's height is the share of that moment in which its row was busy.
fn chart(title: String, timeline: &Timeline, longest_us: f64) -> String {
    let width = (f64::from(WIDTH) - LEFT - 4.0) * timeline.length_us / longest_us;
    let tracks = TRACKS.into_iter().zip(COLOURS);
    let tracks: Vec<_> = tracks
        .filter_map(|(name, colour)| Some((name, colour, timeline.tracks.get(name)?)))
        .collect();
    let rows = joined(tracks.iter().zip(1..), |((name, colour, digits), row)| {
        let (bottom, interval) = (row * ROW, width / digits.len() as f64);
        let mut drawn = 0;
        let outline = joined(digits.as_bytes().chunk_by(|a, b| a == b), |run| {
            drawn += run.len();
            let top = f64::from(bottom) - BAR * f64::from(run[0].saturating_sub(b'0')) / 9.0;
            format!("V{top:.0}H{:.1}", LEFT + interval * drawn as f64)
        });
        format!(
            "{}<path d=\"M{LEFT} {bottom}h{width:.1}\" stroke=\"#ccc\"/>\
             <path d=\"M{LEFT} {bottom}{outline}V{bottom}z\" fill=\"rgb{colour:?}\"/>",
            text(4.0, bottom - 4, "", name, CHARACTER, LEFT)
        )
    });
    let (axis, unit) = (ROW * tracks.len() as u32 + 16, Unit::fitting(TIMES, [timeline.length_us]));
    let ticks = joined([(0.0, "start"), (0.5, "middle"), (1.0, "end")], |(share, anchor)| {
        let (anchor, time) =
            (format!("text-anchor=\"{anchor}\""), unit.show(timeline.length_us * share));
        text(LEFT + width * share, axis, &anchor, &time, CHARACTER, f64::from(WIDTH))
    });
    Image { title, drawing: rows + &ticks, height: axis + 6, legend: Vec::new() }.figure()
}
