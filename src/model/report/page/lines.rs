//! Line charts.

use std::ops::Range;

use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;

use super::svg::{self, Colour, Image, WIDTH};
use crate::report::unit::{Unit, Units};

const HEIGHT: u32 = 270;
/// A line of more points has no markers.
const MAX_MARKERS: usize = 24;

pub struct Series {
    pub label: String,
    pub colour: Colour,
    pub points: Vec<(f64, f64)>,
}

#[derive(Clone, Copy)]
pub enum Scale {
    /// From zero.
    Linear,
    /// The same, with ticks at whole numbers only.
    Counted,
    Logarithmic,
}

#[derive(Clone, Copy)]
pub struct Quantity {
    pub name: &'static str,
    pub units: Units,
    pub scale: Scale,
}

/// All its ticks are in one unit, which its title names.
struct Axis {
    quantity: Quantity,
    unit: Unit,
    range: Range<f64>,
}

impl Axis {
    fn new(quantity: Quantity, values: impl Iterator<Item = f64>) -> Self {
        let (least, most) =
            (values.filter(|&value| value > 0.0))
                .fold(None, |seen: Option<(f64, f64)>, value| {
                    Some(seen.map_or((value, value), |(least, most)| {
                        (least.min(value), most.max(value))
                    }))
                })
                .unwrap_or((1.0, 1.0));
        let (unit, range) = match quantity.scale {
            Scale::Logarithmic => {
                let decade = 10f64.powf(least.log10().floor());
                (quantity.units[0], decade..(most * 1.2).max(decade * 10.5))
            }
            _ => (Unit::fitting(quantity.units, [most]), 0.0..most * 1.05),
        };
        Self { quantity, unit, range: range.start / unit.worth..range.end / unit.worth }
    }

    fn title(&self) -> String {
        match self.unit.name {
            "" => self.quantity.name.into(),
            unit => format!("{} ({unit})", self.quantity.name),
        }
    }

    fn tick(&self, value: f64) -> String {
        let value = (value * 1e6).round() / 1e6;
        match self.quantity.scale {
            Scale::Counted if value.fract() != 0.0 => String::new(),
            Scale::Logarithmic if self.range.end > 1e6 => format!("{value:e}"),
            _ => value.to_string(),
        }
    }
}

pub struct Axes {
    x: Axis,
    y: Axis,
}

impl Axes {
    /// To just beyond all of `series`, so that several charts can share them.
    pub fn new<'a>(x: Quantity, y: Quantity, series: impl IntoIterator<Item = &'a Series>) -> Self {
        let points: Vec<_> = series.into_iter().flat_map(|series| &series.points).collect();
        let x = Axis::new(x, points.iter().map(|point| point.0));
        Self { x, y: Axis::new(y, points.iter().map(|point| point.1)) }
    }

    /// Nothing if there is no series.
    pub fn chart(&self, title: &str, series: &[Series]) -> String {
        if series.is_empty() {
            return String::new();
        }
        let (x, y) = (self.x.range.clone(), self.y.range.clone());
        let svg = match (self.x.quantity.scale, self.y.quantity.scale) {
            (Scale::Logarithmic, Scale::Logarithmic) => {
                self.draw(x.log_scale(), y.log_scale(), series)
            }
            (Scale::Logarithmic, _) => self.draw(x.log_scale(), y, series),
            _ => self.draw(x, y, series),
        };
        let svg = svg.expect("drawing into a string does not fail");
        let elements = svg.split_once('>').and_then(|(_, rest)| rest.rsplit_once("</svg>"));
        Image {
            title: title.into(),
            drawing: elements.unwrap_or_default().0.into(),
            height: HEIGHT,
            legend: series.iter().map(|series| (series.label.clone(), series.colour)).collect(),
        }
        .figure()
    }

    fn draw<X, Y>(
        &self,
        x: X,
        y: Y,
        series: &[Series],
    ) -> Result<String, Box<dyn std::error::Error>>
    where
        X: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
        Y: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
    {
        let mut svg = String::new();
        {
            let area = SVGBackend::with_string(&mut svg, (WIDTH, HEIGHT)).into_drawing_area();
            let mut chart = ChartBuilder::on(&area)
                .margin(6)
                .margin_right(20)
                .x_label_area_size(42)
                .y_label_area_size(62)
                .build_cartesian_2d(x, y)?;
            chart
                .configure_mesh()
                .x_labels(8)
                .y_labels(7)
                .max_light_lines(0)
                .bold_line_style(BLACK.mix(0.08))
                .label_style(("sans-serif", 15))
                .x_desc(self.x.title())
                .y_desc(self.y.title())
                .x_label_formatter(&|&value| self.x.tick(value))
                .y_label_formatter(&|&value| self.y.tick(value))
                .draw()?;
            for Series { colour, points, .. } in series {
                let style = RGBColor(colour.0, colour.1, colour.2).filled().stroke_width(2);
                let scaled =
                    points.iter().map(|(x, y)| (x / self.x.unit.worth, y / self.y.unit.worth));
                if *colour == svg::BLACK {
                    chart.draw_series(DashedLineSeries::new(
                        scaled,
                        5,
                        3,
                        style.stroke_width(1),
                    ))?;
                } else {
                    let marker = if points.len() <= MAX_MARKERS { 3 } else { 0 };
                    chart.draw_series(LineSeries::new(scaled, style).point_size(marker))?;
                }
            }
        }
        Ok(svg)
    }
}
