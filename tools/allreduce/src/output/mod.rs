//! What rank 0 prints and saves. Every line that is not a result starts with `#`.

mod about;
mod row;

pub use about::About;

use crate::benchmark::{Measurement, Sweep};
use rocecc::communicator::{Error, Group, LinkReport, Reduction};
use rocecc_client::clock::Clock;
use rocecc_core::collective::Schedule;
use rocecc_core::units::Rate;
use row::Row;
use serde::Serialize;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};

/// Does nothing on the other ranks.
pub struct Output<'a> {
    sweep: &'a Sweep<'a>,
    is_root: bool,
    results: Results,
    rows: u64,
}

/// The JSON file.
#[derive(Default, Serialize)]
struct Results {
    version: u32,
    dilation: f64,
    settings: BTreeMap<String, String>,
    ranks: Vec<About>,
    results: Vec<Row>,
    wrong: u64,
    avg_busbw: f64,
    /// Under `NCCL_TESTS_SPLIT`, in order of their first ranks.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    groups: Vec<GroupResult>,
    slowest_link: Option<SlowestLink>,
    passed: bool,
}

#[derive(Serialize)]
struct GroupResult {
    group: usize,
    ranks: Vec<usize>,
    avg_busbw: f64,
}

/// Rates are in bits of payload per second, while the link had something to send.
#[derive(Serialize)]
struct SlowestLink {
    from: usize,
    to: usize,
    rate_bps: f64,
    median_rate_bps: f64,
}

impl<'a> Output<'a> {
    pub fn new(sweep: &'a Sweep, group: &Group) -> Result<Self, Error> {
        let is_root = group.rank() == 0;
        // A path that will not do is refused now, and what it holds is kept until the run has ended.
        if let Some(path) = sweep.args.json.as_ref().filter(|_| is_root) {
            (File::options().append(true).create(true).open(path))
                .map_err(|error| Error::Usage(format!("--json {}: {error}", path.display())))?;
        }
        let plain = |(flag, value): (&str, _)| (flag.trim_start_matches('-').to_owned(), value);
        let settings = sweep.settings().into_iter().map(plain).collect();
        Ok(Self {
            sweep,
            is_root,
            results: Results { version: 1, settings, ..Results::default() },
            rows: 0,
        })
    }

    pub fn header(&mut self, ranks: Vec<About>, launcher: &str, clock: Clock) -> Result<(), Error> {
        if !self.is_root {
            return Ok(());
        }
        let (sweep, args) = (self.sweep, self.sweep.args);
        let mut lines = vec![
            format!(
                "rocecc-allreduce {} minBytes {} maxBytes {} step: {} warmup iters: {} iters: {} agg iters: {} validation: {}",
                env!("CARGO_PKG_VERSION"),
                sweep.first.get(),
                sweep.last.get(),
                sweep.step(),
                args.warmup_iters,
                args.iters,
                args.agg_iters,
                args.check
            ),
            format!(
                "ranks: {} [{launcher}], algorithm: {}, spread: {}, buffers: host memory",
                ranks.len(),
                self.results.settings["algorithm"],
                args.spread
            ),
        ];
        if let Some(split) = sweep.split {
            let groups = &mut self.results.groups;
            for rank in 0..ranks.len() {
                let group = split.group_of(rank);
                match groups.iter_mut().find(|known| known.group == group) {
                    Some(known) => known.ranks.push(rank),
                    None => groups.push(GroupResult { group, ranks: vec![rank], avg_busbw: 0.0 }),
                }
            }
            lines.push(format!(
                "groups: {} [{split}]; times are over all ranks, and bandwidths are those of one group",
                groups.len()
            ));
        }
        if clock.dilation() > 1.0 {
            lines.push(format!(
                "times are fabric time: {} times less than the clock's",
                clock.dilation()
            ));
        }
        lines.extend([String::new(), "Using devices".into()]);
        lines.extend(ranks.iter().map(|rank| format!(" {rank}")));
        for (settings, who) in by_ranks(ranks.iter().map(|it| (it.settings(), it.rank))) {
            lines.push(format!("Settings of {who}"));
            lines.extend(settings.lines().map(|line| format!(" {line}")));
        }
        lines.extend(warnings(&ranks).iter().map(|warning| format!("WARNING: {warning}")));
        lines.push(String::new());
        (self.results.ranks, self.results.dilation) = (ranks, clock.dilation());
        print(&commented(&lines)).and(print(&Row::headings(args)))
    }

    pub fn row(
        &mut self,
        reduction: &Reduction,
        schedule: &Schedule,
        ranks: &[[Measurement; 2]],
    ) -> Result<(), Error> {
        if !self.is_root {
            return Ok(());
        }
        let (args, results) = (self.sweep.args, &mut self.results);
        let group_size = results.groups.first().map_or(ranks.len(), |group| group.ranks.len());
        let row = Row::new(args, reduction, schedule, ranks, group_size);
        print(&row.line())?;
        self.rows += 1;
        results.avg_busbw += (row.busbw() - results.avg_busbw) / self.rows as f64;
        for group in &mut results.groups {
            let own: Vec<_> = group.ranks.iter().map(|&rank| ranks[rank].clone()).collect();
            let busbw = Row::new(args, reduction, schedule, &own, own.len()).busbw();
            group.avg_busbw += (busbw - group.avg_busbw) / self.rows as f64;
        }
        results.wrong += row.out_of_place.wrong.unwrap_or(0) + row.in_place.wrong.unwrap_or(0);
        if self.sweep.args.json.is_some() {
            results.results.push(row);
        }
        Ok(())
    }

    /// Takes each rank's links and its pacing at the end. Returns whether the run has passed.
    pub fn footer(mut self, endings: Vec<(Vec<LinkReport>, String)>) -> Result<bool, Error> {
        if !self.is_root {
            return Ok(true);
        }
        let results = &mut self.results;
        let changed = endings.iter().zip(&results.ranks).filter(|((_, now), it)| *now != it.pacing);
        let changed = by_ranks(changed.map(|((_, now), it)| (now.clone(), it.rank)));
        let mut lines: Vec<_> =
            changed.map(|(now, who)| format!("At the end, {who}: {now}")).collect();
        let decimals = (5.0 - results.avg_busbw.log10().floor()).clamp(0.0, 9.0) as usize;
        lines.extend(results.groups.iter().map(|GroupResult { group, ranks, avg_busbw }| {
            format!(
                "Group {group:<15}: {avg_busbw:.decimals$} GB/s on ranks {}",
                about::ranges(ranks)
            )
        }));
        results.slowest_link = slowest_link(endings.iter().map(|(links, _)| links));
        if let Some(link) = &results.slowest_link {
            let (from, to) = (results.ranks[link.from].name(), results.ranks[link.to].name());
            let (rate, median) = (Rate::bps(link.rate_bps), Rate::bps(link.median_rate_bps));
            lines.push(format!(
                "Slowest link         : {from} to {to}, {rate:.2} while busy (median {median:.2})"
            ));
        }
        let verdict = |is_ok| if is_ok { "OK" } else { "FAILED" };
        let is_fast = self.sweep.min_bandwidth.map(|least| results.avg_busbw >= 0.9 * least);
        lines.push(format!(
            "Out of bounds values : {} {}",
            results.wrong,
            verdict(results.wrong == 0)
        ));
        lines.push(format!(
            "Avg bus bandwidth    : {:.decimals$} {}",
            results.avg_busbw,
            is_fast.map_or("", verdict)
        ));
        lines.push(String::new());
        results.passed = results.wrong == 0 && is_fast != Some(false);
        print(&commented(&lines))?;
        if let Some(path) = &self.sweep.args.json {
            let text = serde_json::to_string_pretty(results).map_err(io::Error::from);
            (text.and_then(|text| std::fs::write(path, text + "\n")))
                .map_err(|error| Error::Failed(format!("--json {}: {error}", path.display())))?;
        }
        Ok(results.passed)
    }
}

fn warnings(ranks: &[About]) -> Vec<String> {
    let own = ranks.iter().flat_map(|it| it.warnings.iter().map(|text| (text.clone(), it.rank)));
    let pinned = ranks.iter().filter(|it| it.cpus.parse::<usize>().is_ok());
    let pinned = by_ranks(pinned.map(|it| (format!("CPU {} of {}", it.cpus, it.host), it.rank)));
    let mut warnings: Vec<_> = by_ranks(own).map(|(text, who)| format!("{who}: {text}")).collect();
    warnings.extend(pinned.filter(|(_, who)| who.starts_with("ranks")).map(|(cpu, who)| {
        format!("{who} all run on {cpu} alone, which may limit them. Check the launcher's binding")
    }));
    let is_alone = |it: &&About| ranks.iter().filter(|other| other.group == it.group).count() == 1;
    let alone = ranks.iter().filter(|it| it.group.is_some()).filter(is_alone);
    let alone = by_ranks(alone.map(|it| ("alone in a group, so nothing is sent".into(), it.rank)));
    warnings.extend(alone.map(|(text, who)| format!("{who}: {text}")));
    if ranks.len() == 1 {
        warnings.push(
            "there is one rank, so nothing crosses the network. Use mpirun, srun, torchrun or --devices".into(),
        );
    }
    warnings
}

/// Each different text once, with the ranks that it is true of.
fn by_ranks(
    texts: impl Iterator<Item = (String, usize)>,
) -> impl Iterator<Item = (String, String)> {
    let mut groups = BTreeMap::<String, Vec<usize>>::new();
    texts.for_each(|(text, rank)| groups.entry(text).or_default().push(rank));
    groups.into_iter().map(|(text, ranks)| {
        (text, format!("rank{} {}", if ranks.len() > 1 { "s" } else { "" }, about::ranges(&ranks)))
    })
}

/// Among the links that carried the bulk: the rate of the others is only their latency.
fn slowest_link<'a>(ranks: impl Iterator<Item = &'a Vec<LinkReport>>) -> Option<SlowestLink> {
    let all =
        ranks.enumerate().flat_map(|(from, links)| links.iter().map(move |link| (from, link)));
    let all: Vec<_> = all.filter(|(_, link)| !link.busy.is_zero()).collect();
    let most = all.iter().map(|(_, link)| link.bytes).max()?;
    let bulk = all.iter().filter(|(_, link)| link.bytes * 2 >= most);
    let rate = |link: &LinkReport| 8.0 * link.bytes.as_f64() / link.busy.as_secs_f64();
    let mut rates: Vec<_> = bulk.map(|(from, link)| (rate(link), *from, link.peer)).collect();
    rates.sort_by(|a, b| a.0.total_cmp(&b.0));
    let &(rate_bps, from, to) = rates.first()?;
    Some(SlowestLink { from, to, rate_bps, median_rate_bps: rates[rates.len() / 2].0 })
}

fn commented(lines: &[String]) -> String {
    let comment =
        |line: &String| format!("# {}", line.replace(char::is_control, " ")).trim_end().to_owned();
    lines.iter().map(comment).collect::<Vec<_>>().join("\n")
}

fn print(text: &str) -> Result<(), Error> {
    writeln!(io::stdout(), "{text}")
        .map_err(|error| Error::Failed(format!("cannot print: {error}")))
}
