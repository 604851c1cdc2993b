//! Bar charts: a bar for each mean, and a whisker from the least to the most.

use super::joined;
use super::svg::{BLACK, CHARACTER, Colour, Image, WIDTH, text};
use crate::report::seeds::Spread;
use crate::report::unit::{Unit, Units};

const ROW: u32 = 21;
const GAP: f64 = 8.0;
const MAX_LABEL_WIDTH: f64 = 250.0;

pub struct Bar {
    pub label: String,
    pub colour: Colour,
    pub value: Spread,
}

impl Spread {
    /// `mean ± sd`, or the one value that all had.
    fn show(self, unit: Unit) -> String {
        if self.min == self.max {
            return unit.show(self.mean);
        }
        format!("{} ± {}", unit.number(self.mean), unit.show(self.sd))
    }
}

/// Nothing if no bar is above zero.
pub fn chart(title: &str, units: Units, bars: &[Bar]) -> String {
    let longest = bars.iter().map(|bar| bar.value.max).fold(0.0, f64::max);
    if longest == 0.0 {
        return String::new();
    }
    let unit = Unit::fitting(units, bars.iter().map(|bar| bar.value.mean));
    let widest = |text: &dyn Fn(&Bar) -> String| {
        CHARACTER * bars.iter().map(|bar| text(bar).chars().count()).max().unwrap_or(0) as f64
    };
    let label_width = widest(&|bar| bar.label.clone()).min(MAX_LABEL_WIDTH);
    let (left, right) = (4.0 + label_width + GAP, f64::from(WIDTH - 4));
    let scale = (right - widest(&|bar| bar.value.show(unit)) - GAP - left) / longest;
    let drawing = joined(bars.iter().zip(0..), |(Bar { label, colour, value }, row)| {
        let (top, length) = (row * ROW + 3, (value.mean * scale).max(1.0));
        let paint = if *colour == BLACK {
            "fill=\"none\" stroke=\"black\" stroke-dasharray=\"5 3\"".into()
        } else {
            format!("fill=\"rgb{colour:?}\"")
        };
        let whisker = if value.min < value.max {
            let (from, span) = (left + value.min * scale, (value.max - value.min) * scale);
            format!(
                "<path d=\"M{from:.1} {}v8m0 -4h{span:.1}m0 -4v8\" stroke=\"black\" fill=\"none\"/>",
                top + 3
            )
        } else {
            String::new()
        };
        format!(
            "{}<rect x=\"{left:.0}\" y=\"{top}\" width=\"{length:.1}\" height=\"14\" {paint}/>{whisker}{}",
            text(4.0, top + 11, "", label, CHARACTER, label_width),
            text(right, top + 11, "text-anchor=\"end\"", &value.show(unit), CHARACTER, right),
        )
    });
    Image { title: title.into(), drawing, height: ROW * bars.len() as u32 + 4, legend: Vec::new() }
        .figure()
}
