//! `rocecc plan`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use rocecc_model::plan::{Group, Plan, time};
use rocecc_model::scenario::{Override, Scenario};
use tabwriter::TabWriter;

use crate::status::or_dash;

/// The JSON lists all of a group's links and pairs; the text lists this many.
const LISTED: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// The scenario, a TOML file
    #[arg(value_name = "SCENARIO")]
    scenario: PathBuf,
    /// Overrides a key of the scenario, such as job.a.compute=300us
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<Override>,
    /// Draws the paths through a Clos fabric's spines, as it does in rocecc-sim
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// Writes the plan as JSON; with no FILE, prints that instead of the table
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    json: Option<PathBuf>,
    /// Writes the table and the picture as one page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Writes the picture alone
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let plan = Plan::new(&Scenario::load(&args.scenario, &args.set)?, args.seed)?;
    let (summary, json) = (summary(&plan)?, serde_json::to_string_pretty(&plan)? + "\n");
    let prints_json = args.json.as_deref() == Some(Path::new("-"));
    let files = [
        (args.json.as_ref().filter(|_| !prints_json), &json),
        (args.html.as_ref(), &plan.html(&summary)),
        (args.svg.as_ref(), &plan.svg()),
    ];
    for (path, contents) in files {
        if let Some(path) = path {
            std::fs::write(path, contents)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
    }
    write!(io::stdout(), "{}", if prints_json { json } else { summary })?;
    Ok(ExitCode::SUCCESS)
}

fn summary(plan: &Plan) -> anyhow::Result<String> {
    let mut out = TabWriter::new(Vec::new());
    writeln!(out, "Mean iteration times, predicted by a fluid model:\n")?;
    writeln!(out, "JOB\tGROUP\tCOMMUNICATES\tALONE\tSHARING FAIRLY\tTAKING TURNS\tGAIN\tOFFSET")?;
    for job in &plan.jobs {
        let times = [job.communication_us, job.alone_us, job.fair_us, job.predicted_us];
        writeln!(
            out,
            "{}\t{}\t{}\t{:.2}x\t{}",
            job.name,
            or_dash(job.group.map(|group| group + 1)),
            times.map(time).join("\t"),
            job.gain,
            or_dash(job.group.map(|_| time(job.offset_us))),
        )?;
    }
    for (index, group) in plan.groups.iter().enumerate() {
        write_group(&mut out, index + 1, group)?;
    }
    if plan.groups.is_empty() {
        writeln!(out, "\nNo two periodic jobs compete for a link.")?;
    }
    for warning in &plan.warnings {
        writeln!(out, "note: {warning}")?;
    }
    Ok(String::from_utf8(out.into_inner()?)?)
}

fn write_group(out: &mut impl Write, number: usize, group: &Group) -> io::Result<()> {
    let (verdict, circle) = (group.verdict(), time(group.circle_us));
    writeln!(out, "\nGroup {number} is {verdict}, on a circle of {circle}.")?;
    let links = group.links.iter().map(|link| {
        let alike = match link.alike {
            0 => String::new(),
            more => format!(" and {more} more"),
        };
        format!("link {}{alike}: {}", link.link, link.jobs.join(", "))
    });
    write_some(out, links)?;
    let pairs = group.incompatible_pairs.iter();
    write_some(
        out,
        pairs.map(|[first, second]| format!("{first} and {second} overlap at every offset")),
    )
}

fn write_some(
    out: &mut impl Write,
    lines: impl ExactSizeIterator<Item = String>,
) -> io::Result<()> {
    let left_out = lines.len().saturating_sub(LISTED);
    for line in lines.take(LISTED) {
        writeln!(out, "  {line}")?;
    }
    if left_out > 0 {
        writeln!(out, "  ({left_out} more in --json)")?;
    }
    Ok(())
}
