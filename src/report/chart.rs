//! Line charts as SVG.

use std::ops::Range;

use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;

const SIZE: (u32, u32) = (520, 280);
/// Told apart with any kind of colour vision (Okabe and Ito), and grey first for `none`.
const COLOURS: [(u8, u8, u8); 8] = [
    (90, 90, 90),
    (213, 94, 0),
    (0, 158, 115),
    (204, 121, 167),
    (230, 159, 0),
    (86, 180, 233),
    (140, 110, 20),
    (0, 114, 178),
];
pub(super) const MAX_LINES: usize = COLOURS.len();

pub(super) fn colour(index: usize) -> (u8, u8, u8) {
    COLOURS[index % COLOURS.len()]
}

pub(super) struct Series {
    pub label: String,
    pub colour: usize,
    pub points: Vec<(f64, f64)>,
}

#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub title: &'static str,
    pub tick: fn(f64) -> String,
}

#[derive(Clone)]
pub(super) struct Axes {
    x: Axis,
    y: Axis,
    logarithmic: bool,
    x_range: Range<f64>,
    y_range: Range<f64>,
}

impl Axes {
    /// From zero to just beyond all of `series`, so that several charts can share them.
    pub fn linear<'a>(x: Axis, y: Axis, series: impl IntoIterator<Item = &'a Series>) -> Self {
        let points = series.into_iter().flat_map(|series| &series.points);
        let (right, top) =
            points.fold((0f64, 0f64), |most, point| (most.0.max(point.0), most.1.max(point.1)));
        let up_to = |most: f64| 0.0..if most > 0.0 { most * 1.05 } else { 1.0 };
        Self { x, y, logarithmic: false, x_range: up_to(right), y_range: up_to(top) }
    }

    /// For values of at least 1.
    pub fn logarithmic(x: Axis, y: Axis, series: &[Series]) -> Self {
        let linear = Self::linear(x, y, series);
        let left = series
            .iter()
            .flat_map(|series| &series.points)
            .fold(linear.x_range.end, |least, point| least.min(point.0));
        Self {
            logarithmic: true,
            x_range: left / 2.0..linear.x_range.end * 2.0,
            y_range: 1.0..linear.y_range.end.max(10.0) * 1.2,
            ..linear
        }
    }

    pub fn draw(&self, series: &[Series]) -> String {
        let (x, y) = (self.x_range.clone(), self.y_range.clone());
        let svg = if self.logarithmic {
            self.draw_on(x.log_scale(), y.log_scale(), series)
        } else {
            self.draw_on(x, y, series)
        };
        svg.expect("drawing into a string does not fail")
    }

    fn draw_on<R>(
        &self,
        x: R,
        y: R,
        series: &[Series],
    ) -> Result<String, Box<dyn std::error::Error>>
    where
        R: AsRangedCoord<Value = f64>,
        R::CoordDescType: ValueFormatter<f64>,
    {
        let mut svg = String::new();
        {
            let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
            let mut chart = ChartBuilder::on(&area)
                .margin(10)
                .margin_right(24)
                .x_label_area_size(42)
                .y_label_area_size(76)
                .build_cartesian_2d(x, y)?;
            chart
                .configure_mesh()
                .x_labels(7)
                .y_labels(7)
                .max_light_lines(0)
                .bold_line_style(BLACK.mix(0.08))
                .label_style(("sans-serif", 15))
                .x_desc(self.x.title)
                .y_desc(self.y.title)
                .x_label_formatter(&|&value| (self.x.tick)(value))
                .y_label_formatter(&|&value| (self.y.tick)(value))
                .draw()?;
            for series in series {
                let (red, green, blue) = colour(series.colour);
                let style = RGBColor(red, green, blue).filled().stroke_width(2);
                let marker = if series.points.len() <= 24 { 3 } else { 0 };
                chart.draw_series(
                    LineSeries::new(series.points.iter().copied(), style).point_size(marker),
                )?;
            }
        }
        Ok(svg)
    }
}
