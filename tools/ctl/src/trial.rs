//! `rocecc trial`: what a job's trial has shown, from all of its devices together.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::bail;
use rocecc_client::clean_job_name;
use rocecc_client::topic::Topic;
use rocecc_core::trial::{Estimate, Pooled, Results, Verdict};
use rocecc_core::units::{Rate, Span};
use serde_json::{Value, json};

use crate::fleet::{self, Answer, Fleet, FleetArgs, listed};
use crate::status::hours_and_minutes;
use crate::why::quoted;

#[derive(clap::Args)]
pub struct Args {
    /// The job's name, as it was given to `rocecc set --trial`
    #[arg(value_name = "JOB")]
    job: String,
    #[command(flatten)]
    fleet: FleetArgs,
    /// The job's GPUs, for the GPU-hours [default: one for each of its devices]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    gpus: Option<u32>,
    /// Prints a report as JSON, with versions but no name or address
    #[arg(long)]
    json: bool,
}

struct Report<'a> {
    pooled: Pooled,
    /// The job's devices, as `pooled` numbers them.
    devices: Vec<&'a Answer>,
    gpus: usize,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let job = clean_job_name(&args.job);
    let topic = Topic::Trial { job: Topic::key_of(&job) };
    let (answers, unanswered) = Fleet::new(&args.fleet)?.ask_about(Some(topic));
    fleet::describe(&unanswered).iter().for_each(|line| eprintln!("rocecc: {line}"));
    let has_job = |it: &&Answer| {
        it.status.jobs.iter().any(|process| process.job == job && !process.flows.is_empty())
            || it.status.trial.as_ref().is_some_and(|results| !results.slots.is_empty())
    };
    if answers.iter().all(|it| it.status.trial.is_none()) {
        bail!(match answers.is_empty() {
            true => "no daemon answered".into(),
            false => format!(
                "job {job} has had no trial there; run `rocecc set --job {} --trial \
                     20m` on each of its hosts",
                quoted(&job)
            ),
        });
    }
    let mut devices = Vec::from_iter(answers.iter().filter(has_job));
    let gpus = args.gpus.map_or(devices.len(), |count| count as usize);
    if devices.is_empty() {
        eprintln!("rocecc: no paced process of job {job} has been seen there");
        devices.extend(answers.iter().filter(|it| it.status.trial.is_some()));
    }
    let results = Vec::from_iter(devices.iter().map(|it| it.status.trial.as_ref()));
    let report = Report { pooled: Pooled::of(&results), devices, gpus };
    match args.json {
        true => writeln!(io::stdout(), "{:#}", report.json(unanswered.len()))?,
        false => report.write(&mut io::stdout().lock(), &job)?,
    }
    Ok(ExitCode::from(u8::from(!unanswered.is_empty())))
}

/// 22602 is 2.26.2.
fn nccl_version(code: u32) -> String {
    format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100)
}

impl Report<'_> {
    fn results(&self) -> impl Iterator<Item = &Results> {
        self.devices.iter().filter_map(|it| it.status.trial.as_ref())
    }

    fn names(&self, devices: impl IntoIterator<Item = usize>) -> String {
        listed(&Vec::from_iter(devices.into_iter().map(|it| self.devices[it].name())))
    }

    /// What a day of the job's work, as it runs when observed, takes less when enforced.
    fn gpu_hours(&self, speedup: f64) -> f64 {
        self.gpus as f64 * 24.0 * speedup / (1.0 + speedup)
    }

    fn json(&self, unanswered: usize) -> Value {
        let Pooled { verdict, estimate, iteration_s, .. } = self.pooled;
        let interval = estimate.and_then(|it| it.interval);
        let statuses = || self.devices.iter().map(|it| &it.status);
        let mut nics = BTreeMap::<_, usize>::new();
        for status in statuses() {
            *nics.entry((&status.nic, status.link_rate_bps as u64)).or_default() += 1;
        }
        let nics = nics.into_iter().map(|((nic, rate), count)| {
            json!({
                "driver": nic.driver, "model": nic.model, "firmware": nic.firmware_version,
                "link_rate_bps": rate, "count": count,
            })
        });
        let arm = |bytes_per_s: f64, iteration_s: Option<f64>| json!({ "goodput_bps": 8.0 * bytes_per_s, "iteration_s": iteration_s });
        json!({
            "version": 1,
            "verdict": verdict,
            "running": self.results().any(Results::is_running),
            "duration_s": self.results().map(|it| it.lasts.as_secs()).max(),
            "pairs": estimate.map_or(0, |it| it.pairs),
            "outlying_pairs": estimate.map_or(0, |it| it.outliers),
            "enforcing": estimate.map(|it| arm(it.goodput.enforced, iteration_s.map(|it| it.enforced))),
            "observing": estimate.map(|it| arm(it.goodput.observed, iteration_s.map(|it| it.observed))),
            "speedup": estimate.map(|it| it.speedup),
            "interval": interval,
            "gpus": self.gpus,
            "gpu_hours_per_day": estimate.map(|it| self.gpu_hours(it.speedup)),
            "gpu_hours_interval": interval.map(|(low, high)| [low, high].map(|it| self.gpu_hours(it))),
            "devices": self.devices.len(),
            "missed_command": self.pooled.missed.len(),
            "wrong_clock": self.pooled.wrong_clocks.len(),
            "unanswered": unanswered,
            "nics": Vec::from_iter(nics),
            "nccl": BTreeSet::from_iter(self.results().filter_map(|it| it.nccl).map(nccl_version)),
            "rocecc": BTreeSet::from_iter(statuses().map(|it| &it.daemon_version)),
            "cc": BTreeSet::from_iter(statuses().map(|it| it.settings.cc)),
        })
    }

    fn write(&self, out: &mut impl Write, job: &str) -> io::Result<()> {
        let is_running = self.results().any(Results::is_running);
        let verdict = match self.pooled.verdict {
            Verdict::Gain => "enforcing makes it faster",
            Verdict::Harm => "enforcing makes it slower",
            Verdict::NoEffect => "enforcing changes its speed by less than 1%",
            Verdict::Unknown if is_running => "not known yet",
            Verdict::Unknown => "not known; try a longer trial, of at least 300 iterations",
        };
        writeln!(out, "Job {job}: {verdict}.")?;
        if let Some(estimate) = &self.pooled.estimate {
            self.write_figures(out, estimate)?;
        }
        let mut by_state = BTreeMap::<_, Vec<usize>>::new();
        for (index, device) in self.devices.iter().enumerate() {
            let Some(results) = &device.status.trial else { continue };
            let state = match results.leaves_observed() {
                _ if results.is_running() => format!(
                    "The trial of {} is still running",
                    hours_and_minutes(results.lasts.as_secs())
                ),
                Some(true) => "The trial has ended, and left the job only observed".into(),
                Some(false) => "The trial has ended, and left the job enforced".into(),
                None => "The trial has ended, and the job follows its rules again".into(),
            };
            by_state.entry(state).or_default().push(index);
        }
        for (state, devices) in &by_state {
            match by_state.len() {
                1 => writeln!(out, "{state}.")?,
                _ => writeln!(out, "{state} on {}.", self.names(devices.iter().copied()))?,
            }
        }
        if !self.pooled.missed.is_empty() {
            let names = self.names(self.pooled.missed.iter().copied());
            writeln!(
                out,
                "Missed the command, which can hide an effect: {names}. Start it again \
                     on all hosts."
            )?;
        }
        if let Some(most) = self.pooled.wrong_clocks.iter().map(|it| it.1.abs()).reduce(f64::max) {
            let names = self.names(self.pooled.wrong_clocks.iter().map(|it| it.0));
            writeln!(
                out,
                "Clocks that are off by up to {most:.1} s, which can hide an effect: \
                     {names}. Check NTP there."
            )?;
        }
        Ok(())
    }

    fn write_figures(&self, out: &mut impl Write, estimate: &Estimate) -> io::Result<()> {
        let (label, [enforced, observed]) = match self.pooled.iteration_s {
            Some(it) => (
                "iteration",
                [it.enforced, it.observed].map(|it| format!("{:.2}", Span::from_secs_f64(it))),
            ),
            None => {
                let rates = [estimate.goodput.enforced, estimate.goodput.observed];
                ("goodput", rates.map(|it| format!("{:.2}", Rate::bps(8.0 * it))))
            }
        };
        writeln!(
            out,
            "  {label:9}  {enforced} enforcing, {observed} observing, from {} pairs of slots",
            estimate.pairs
        )?;
        let Some((low, high)) = estimate.interval else { return Ok(()) };
        let [speedup, low_percent, high_percent] =
            [estimate.speedup, low, high].map(|it| 100.0 * it);
        writeln!(
            out,
            "  speed      {speedup:+.1}% (95% interval: {low_percent:+.1}% to {high_percent:+.1}%)"
        )?;
        let [hours, low, high] = [estimate.speedup, low, high].map(|it| self.gpu_hours(it));
        writeln!(
            out,
            "  worth      {hours:+.1} GPU-hours a day on {} GPUs ({low:+.1} to {high:+.1})",
            self.gpus
        )
    }
}
