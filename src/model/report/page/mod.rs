//! The report as one HTML page, which needs no script and no other file.

mod bars;
mod lines;
mod plots;
mod svg;
mod timeline;
mod verdict;

use super::table::Table;
use super::{Provenance, Report, Setup};
use plots::{MAX_PLOTTED, Plots};

impl Report {
    pub fn html(&self) -> String {
        self.page(None)
    }

    /// The page, with what a reader needs to repeat the runs.
    pub fn html_with(&self, provenance: &Provenance) -> String {
        self.page(Some(provenance))
    }

    fn page(&self, provenance: Option<&Provenance>) -> String {
        let plots = Plots::new(self);
        let warnings = provenance.iter().flat_map(|it| it.warnings.clone()).chain(self.warnings());
        let changes = joined(self.comparisons(), |(heading, changes)| {
            let items = joined(changes, |text| tagged("li", &text));
            format!("<figure>{}<ul>{items}</ul></figure>\n", tagged("figcaption", &heading))
        });
        let body = [
            joined(provenance, |it| self.method(it)),
            joined(warnings, |text| format!("<p class=warning>{}</p>", escaped(&text))),
            self.notes(),
            section("Side by side", &plots.bars()),
            section("A step of rank 0", &self.timelines()),
            section("What congestion control changed", &changes),
            format!("<h2>All figures</h2>{}", joined(self.tables(), |table| table.html())),
            section("Iterations", &plots.iterations()),
            section("Flows", &plots.flows()),
            section("Pauses over time", &plots.pauses()),
            section("Queue over time", &plots.queues()),
            section("Rate over time", &plots.rates()),
            section("RTT over time", &plots.rtts()),
            joined(provenance, inputs),
        ];
        document(&self.title(), &body)
    }

    fn method(&self, provenance: &Provenance) -> String {
        let seeds = self.seeds();
        let ranges = seeds.chunk_by(|a, b| a + 1 == *b).map(|range| match range {
            [first, .., last] => format!("{first}-{last}"),
            _ => range[0].to_string(),
        });
        let mut facts = vec![
            ("Command", tagged("code", &provenance.command)),
            ("Version", escaped(&format!("rocecc {}", provenance.rocecc_version))),
            (if seeds.len() > 1 { "Seeds" } else { "Seed" }, ranges.collect::<Vec<_>>().join(", ")),
        ];
        // Several fabrics are listed with the inputs.
        if let [first, others @ ..] = &provenance.setups[..] {
            if others.iter().all(|other| other.fabric == first.fabric) {
                facts.push(("Fabric", escaped(&fabric(first))));
            }
            let is_common = |it: &&String| others.iter().all(|other| other.overrides.contains(it));
            let common: Vec<_> =
                first.overrides.iter().filter(is_common).map(|it| tagged("code", it)).collect();
            facts.extend((!common.is_empty()).then(|| ("Overrides", common.join(", "))));
        }
        format!(
            "<dl>{}</dl>",
            joined(facts, |(name, html)| format!("<dt>{name}</dt><dd>{html}</dd>"))
        )
    }

    fn notes(&self) -> String {
        let mut notes = Vec::from_iter(self.mode_note().map(String::from));
        if self.groups().len().max(self.job_names().len()) > MAX_PLOTTED {
            notes.push(format!("The plots show the first {MAX_PLOTTED} cases and jobs."));
        }
        if self.seeds().len() > 1 {
            notes.push(
                "Bars show the mean over the seeds, ± their standard deviation, with a whisker from \
                 the least to the most. Lines show the first seed."
                    .into(),
            );
        }
        joined(notes, |note| tagged("p", &note))
    }
}

fn document(title: &str, body: &[String]) -> String {
    let title = escaped(title);
    format!(
        "<!DOCTYPE html>\n<html lang=en><head><meta charset=utf-8>\
         <meta name=viewport content=\"width=device-width, initial-scale=1\">\
         <title>rocecc: {title}</title><style>{}</style></head>\n<body><h1>{title}</h1>\n{}</body></html>\n",
        include_str!("page.css"),
        body.join("\n"),
    )
}

fn fabric(setup: &Setup) -> String {
    let keys = setup.fabric.iter().map(|(key, value)| match value.as_str() {
        Some(text) => format!("{key}\u{a0}{text}"),
        None => format!("{key}\u{a0}{value}"),
    });
    keys.collect::<Vec<_>>().join(" · ")
}

fn inputs(provenance: &Provenance) -> String {
    let several = provenance.setups.iter().filter(|_| provenance.setups.len() > 1);
    let setups = joined(several, |setup| {
        let name = [std::slice::from_ref(&setup.scenario), &setup.overrides].concat().join(", ");
        format!("<p>{}<br>{}</p>", tagged("code", &name), escaped(&fabric(setup)))
    });
    let files = joined(&provenance.files, |file| {
        let name = format!("{}: {} bytes, CRC-32 {}", file.name, file.bytes, file.crc32);
        match &file.text {
            Some(text) => {
                format!("<details>{}{}</details>", tagged("summary", &name), tagged("pre", text))
            }
            None => tagged("p", &name),
        }
    });
    format!("<h2>Inputs</h2>{setups}{files}")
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

fn section(heading: &str, figures: &str) -> String {
    if figures.is_empty() {
        String::new()
    } else {
        format!("<h2>{heading}</h2><div class=grid>{figures}</div>")
    }
}

fn tagged(tag: &str, text: &str) -> String {
    format!("<{tag}>{}</{tag}>", escaped(text))
}

fn joined<T>(items: impl IntoIterator<Item = T>, html: impl FnMut(T) -> String) -> String {
    items.into_iter().map(html).collect()
}

/// Users' text goes only between tags, never into an attribute.
fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
