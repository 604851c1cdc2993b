//! `rocecc why`: where a job waits, who fills that place, and what to do about it.

mod congestion;
mod faults;
mod finding;
mod limits;
mod members;
mod past;
mod traffic;

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use rocecc_client::clean_job_name;

use crate::fleet::{self, Fleet, FleetArgs, Unanswered, listed, wall_time};
use crate::links;
use crate::sample::{Sample, watch};
use crate::status::hours_and_minutes;
pub use finding::quoted;
use finding::{Finding, Place};
use traffic::{Direction, Traffic, Transfer};

/// The text shows so many findings. JSON has all.
const FINDINGS_SHOWN: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    /// The job's name, as `rocecc top` shows it: under Slurm, its id
    #[arg(value_name = "JOB")]
    job: String,
    #[command(flatten)]
    fleet: FleetArgs,
    /// How long the job is watched; give a job with long iterations five or more of them
    #[arg(short = 'd', long, value_name = "TIME", default_value = "1s", value_parser = wall_time)]
    interval: Duration,
    /// Reads the daemons' record of this much of the past instead, for a job that has recovered or died: 90s, 30m or 2h
    #[arg(long, value_name = "TIME", value_parser = crate::set::duration, conflicts_with = "interval")]
    since: Option<Duration>,
    /// Prints JSON instead of text
    #[arg(long)]
    json: bool,
}

struct Report {
    summary: String,
    findings: Vec<Finding>,
    unanswered: Vec<Unanswered>,
    has_hidden_flows: bool,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let (name, fleet) = (clean_job_name(&args.job), Fleet::new(&args.fleet)?);
    let Report { summary, findings, unanswered, has_hidden_flows } = match args.since {
        None => present(fleet, &name, args.interval)?,
        Some(since) => earlier(fleet, &name, since)?,
    };
    let (missing, mut out) = (fleet::describe(&unanswered), io::stdout().lock());
    if args.json {
        let report = serde_json::json!({
            "version": 1, "job": name, "summary": summary,
            "network_at_fault": findings.iter().any(|it| it.place.is_in_network()),
            "findings": findings, "unanswered": unanswered,
        });
        writeln!(out, "{report:#}")?;
    } else {
        writeln!(out, "{summary}")?;
        findings.iter().take(FINDINGS_SHOWN).try_for_each(|it| write!(out, "\n{it}"))?;
        if findings.len() > FINDINGS_SHOWN {
            writeln!(out, "\n--json lists {} more places.", findings.len() - FINDINGS_SHOWN)?;
        }
        if has_hidden_flows {
            writeln!(
                out,
                "\nSome flows are hidden from you or were not recorded, and count as unpaced."
            )?;
        }
        if !missing.is_empty() {
            writeln!(out, "\nLeft out, for want of an answer:\n  {}", missing.join("\n  "))?;
        }
    }
    Ok(ExitCode::from(u8::from(!missing.is_empty())))
}

/// `None` if the job is not in the sample.
fn examine(name: &str, sample: &Sample) -> Option<Report> {
    let traffic = Traffic::new(sample);
    let job: Vec<_> = traffic.transfers.iter().filter(|it| it.flow.job == name).collect();
    job.first()?;
    let findings = diagnose(&traffic, &job);
    Some(Report {
        summary: summary(name, &traffic, &job, &findings),
        findings,
        unanswered: sample.unanswered.clone(),
        has_hidden_flows: sample.devices.iter().any(|device| device.status.hidden_flows > 0),
    })
}

fn failure(unanswered: &[Unanswered], reason: String) -> anyhow::Error {
    fleet::describe(unanswered).iter().for_each(|line| eprintln!("rocecc: {line}"));
    anyhow::anyhow!(reason)
}

fn present(fleet: Fleet, name: &str, interval: Duration) -> anyhow::Result<Report> {
    let sample = watch(fleet, interval)?;
    examine(name, &sample).ok_or_else(|| failure(&sample.unanswered, not_found(name, &sample)))
}

/// It ends at the first moment that has a finding, unless the job has died since.
fn earlier(fleet: Fleet, name: &str, since: Duration) -> anyhow::Result<Report> {
    let mut past = past::Past::read(fleet, name, since)?;
    let (mut reports, moments) = (Vec::<Report>::new(), std::mem::take(&mut past.moments));
    for (index, &moment) in moments.iter().enumerate() {
        let is_at_death = past.ending.is_some() && index + 1 == moments.len();
        if is_at_death || reports.iter().all(|it| it.findings.is_empty()) {
            let (age, sample) = past.look(moment);
            let Some(mut report) = examine(name, &sample) else { continue };
            report.summary =
                format!("{} ago: {}", hours_and_minutes(age.as_secs()), report.summary);
            report.findings.iter_mut().for_each(|it| it.ago_s = Some(age.as_secs()));
            reports.push(report);
        }
    }
    let first = reports.iter().position(|it| !it.findings.is_empty()).unwrap_or(0);
    let mut reports = reports.into_iter().skip(first);
    let Some(mut report) = reports.next() else {
        let since = hours_and_minutes(since.as_secs());
        let reason = format!(
            "no daemon there has a record of job {name} in the last {since}; a job \
                 must run for 10 s to have one"
        );
        return Err(failure(&past.unanswered, reason));
    };
    for finding in reports.flat_map(|later| later.findings) {
        if report.findings.iter().all(|it| (it.place, &it.at) != (finding.place, &finding.at)) {
            report.findings.push(finding);
        }
    }
    report.summary.extend(past.ending.map(|ending| format!(" {ending}")));
    Ok(report)
}

fn not_found(name: &str, sample: &Sample) -> String {
    let jobs =
        Vec::from_iter(BTreeSet::from_iter(sample.flows.iter().map(|flow| flow.job.as_str())));
    if sample.devices.is_empty() {
        "no daemon answered".into()
    } else if jobs.contains(&name) {
        format!("job {name} has only just connected; ask again")
    } else if jobs.is_empty() {
        format!(
            "no paced job runs there; `rocecc run -- PROGRAM` paces one, such as \
                 {name}, and --since reads the past"
        )
    } else {
        format!(
            "no paced job is called {name}; there are: {}. --since reads the past",
            listed(&jobs)
        )
    }
}

/// The likeliest first.
fn diagnose(traffic: &Traffic<'_>, job: &[&Transfer<'_>]) -> Vec<Finding> {
    let links = faults::links(traffic, job, &links::find(traffic.devices));
    // Whatever else shows while a member stands still follows from that.
    let mut dead = faults::dead_peers(traffic, job);
    dead.retain(|peer| !links.iter().any(|link| link.at.contains(&peer.at[0])));
    for halts in [dead, members::stopped(traffic, job), members::hung(traffic, job)] {
        if !halts.is_empty() {
            return halts.into_iter().chain(links).collect();
        }
    }
    let mut findings = limits::find(traffic, job);
    findings.extend(congestion::find(traffic, job));
    findings.extend(members::slow(traffic, job));
    let loss = faults::loss(traffic, job).filter(|_| links.is_empty());
    // A bad link or loss explains a queue that no other job is seen to share.
    if !links.is_empty() || loss.is_some() {
        findings.retain(|it| {
            it.place != Place::Fabric || it.culprits.iter().any(|it| it.job.is_some())
        });
    }
    findings.extend(loss);
    findings.extend(faults::stalls(traffic, job).filter(|_| links.is_empty()));
    findings.extend(members::late(traffic, job, !(findings.is_empty() && links.is_empty())));
    findings.sort_by_key(|finding| std::cmp::Reverse(finding.flows));
    links.into_iter().chain(findings).collect()
}

fn summary(name: &str, traffic: &Traffic<'_>, job: &[&Transfer<'_>], found: &[Finding]) -> String {
    let goodput = traffic::goodput(job);
    let devices = BTreeSet::from_iter(job.iter().map(|transfer| transfer.flow.device));
    let plural = if devices.len() == 1 { "" } else { "s" };
    let sends =
        format!("Job {name} sends {goodput:.1}, and runs on {} device{plural}.", devices.len());
    if found.iter().any(|it| it.place.is_in_network()) {
        return sends;
    }
    let sends = sends + " The network is not at fault";
    if !found.is_empty() {
        return sends + ".";
    }
    let ports = job.iter().filter(|transfer| transfer.is_active()).flat_map(|transfer| {
        Direction::BOTH.map(|direction| Some((transfer.end(direction)?, direction)))
    });
    let mut ports = BTreeSet::from_iter(ports.flatten());
    ports.retain(|&port| traffic.load(port, name).is_full());
    let filled = traffic.names(ports.into_iter().map(|(device, _)| device));
    let busy = 100.0 * traffic::busy_share(job);
    match &filled[..] {
        [] => format!(
            "{sends}: its flows have work at most {busy:.0}% of \
             the time, and meet no queue or limit."
        ),
        filled => {
            format!("{sends}: the job itself fills the port of {}.", listed(filled))
        }
    }
}
