//! A verdict as a page: its table, and a chart for each figure.

use super::bars::{self, Bar};
use super::svg::{BLACK, COLOURS};
use super::{document, inputs, joined, section, tagged};
use crate::report::seeds::Spread;
use crate::report::{Provenance, Verdict};

const METHOD: &str = "Each scenario runs under the NICs' own DCQCN: as it is (firmware), with the tuning \
    that does best on that figure (tuned), on hardware that routes each packet by itself (spraying), \
    and as it is with rocecc. Every tuning has eight QPs for collectives and a timeout of 1 ms. Less \
    is better in every row. The ideal is of a job that has the fabric to itself, with no link ever \
    idle. A whisker runs from the least to the most of the seeds.";

impl Verdict<'_> {
    pub fn html(&self, provenance: &Provenance) -> String {
        let charts = joined(&self.rows, |row| {
            let columns = self.headings().zip(COLOURS).zip(&row.values);
            let measured = columns.filter_map(|((label, colour), value)| {
                Some(Bar { label, colour, value: (*value)? })
            });
            let ideal = row.ideal.filter(|&ideal| ideal > 0.0).map(|mean| {
                let value = Spread { mean, sd: 0.0, min: mean, max: mean };
                Bar { label: "ideal".into(), colour: BLACK, value }
            });
            let title = format!("{}, {}", row.scenario, row.figure);
            bars::chart(&title, row.units, &measured.chain(ideal).collect::<Vec<_>>())
        });
        let warnings = provenance.warnings.iter().cloned().chain(self.report.warnings());
        let body = [
            self.report.method(provenance),
            joined(warnings, |text| format!("<p class=warning>{}</p>", super::escaped(&text))),
            tagged("p", METHOD),
            joined(self.means(), |means| means.html()),
            self.figures().html(),
            tagged("p", &self.losses()),
            joined(self.report.mode_note(), |note| tagged("p", note)),
            section("A step of rank 0", &self.report.timelines()),
            section("Side by side", &charts),
            inputs(provenance),
        ];
        document(&self.title(), &body)
    }
}
