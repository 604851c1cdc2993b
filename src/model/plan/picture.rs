//! The circles as one SVG picture: for each group, its jobs in phase and then rotated.

use super::{Arcs, Group, Plan};
use rocecc_core::units::Span;

const WIDTH: f64 = 920.0;
const HEADING: f64 = 56.0;
const OUTER: f64 = 125.0;
const INNER: f64 = 45.0;
const LEGEND_LINE: f64 = 22.0;
/// Told apart with any kind of colour vision (Okabe and Ito).
const COLOURS: [&str; 7] =
    ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#5a5a5a"];

impl Plan {
    pub fn svg(&self) -> String {
        let (mut body, mut top) = (String::new(), 0.0);
        for group in &self.groups {
            body += &format!("<g transform=\"translate(0 {top})\">{}</g>\n", row(group));
            top += HEADING + (2.0 * OUTER + 50.0).max(LEGEND_LINE * (group.jobs.len() + 3) as f64);
        }
        if self.groups.is_empty() {
            body = text(20.0, 30.0, "", "No two periodic jobs compete for a link.");
            top = 50.0;
        }
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {top}\" \
             width=\"{WIDTH}\" font-family=\"sans-serif\" font-size=\"14\">\n\
             <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n{body}</svg>\n"
        )
    }

    /// A page with `summary` above the picture.
    pub fn html(&self, summary: &str) -> String {
        let title = escaped(&format!("Plan for {}", self.scenario));
        format!(
            "<!doctype html>\n<html lang=en><meta charset=utf-8><title>{title}</title>\n\
             <body style=\"font-family:sans-serif;margin:2rem\"><h1>{title}</h1>\n\
             <pre>{}</pre>\n{}</html>\n",
            escaped(summary),
            self.svg()
        )
    }
}

fn row(group: &Group) -> String {
    let mut svg = text(20.0, 30.0, "font-weight=\"bold\"", &group.verdict());
    svg += &dial(group, 20.0 + OUTER, "in phase", |_| 0.0);
    svg += &dial(group, 60.0 + 3.0 * OUTER, "with offsets", |job| job.offset_us);
    let left = 100.0 + 4.0 * OUTER;
    let line = |number: usize| HEADING + LEGEND_LINE * (number + 1) as f64;
    svg += &text(left, line(0), "", "Arcs are communication, clockwise.");
    for (index, job) in group.jobs.iter().enumerate() {
        let (y, colour) = (line(index + 1), COLOURS[index % COLOURS.len()]);
        svg += &format!(
            "<rect x=\"{left}\" y=\"{}\" width=\"14\" height=\"14\" fill=\"{colour}\"/>",
            y - 12.0
        );
        let label = format!("{}: offset {}", job.name, time(job.offset_us));
        svg += &text(left + 22.0, y, "", &label);
    }
    svg
}

/// One ring for each job, the first outermost.
fn dial(group: &Group, x: f64, caption: &str, offset: impl Fn(&Arcs) -> f64) -> String {
    const CENTRED: &str = "text-anchor=\"middle\"";
    let y = HEADING + OUTER;
    let pitch = ((OUTER - INNER) / group.jobs.len() as f64).min(26.0);
    let mut svg = String::new();
    for (index, job) in group.jobs.iter().enumerate() {
        let radius = OUTER - pitch * (index as f64 + 0.5);
        let along = |micros: f64| micros / group.circle_us * std::f64::consts::TAU * radius;
        let (arc, period) = (along(job.length_us), along(group.circle_us) / job.count as f64);
        let ring = format!(
            "<circle cx=\"{x}\" cy=\"{y}\" r=\"{radius}\" fill=\"none\" stroke-width=\"{}\"",
            pitch * 0.85
        );
        // The dashes of the ring's outline are the arcs.
        svg += &format!(
            "{ring} stroke=\"#e8e8e8\"/>\n{ring} stroke=\"{}\" stroke-dasharray=\"{arc} {}\" \
             stroke-dashoffset=\"{}\" transform=\"rotate(-90 {x} {y})\"/>\n",
            COLOURS[index % COLOURS.len()],
            period - arc,
            period - along(offset(job)),
        );
    }
    svg + &text(x, y + 5.0, CENTRED, &time(group.circle_us))
        + &text(x, y + OUTER + 24.0, CENTRED, caption)
}

fn text(x: f64, y: f64, attributes: &str, words: &str) -> String {
    format!("<text x=\"{x}\" y=\"{y}\" {attributes}>{}</text>\n", escaped(words))
}

/// One of the plan's times, as text.
pub fn time(micros: f64) -> String {
    match Span::from_secs_f64(micros / 1e6) {
        Span::ZERO => "0".into(),
        span => format!("{span:.1}"),
    }
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
