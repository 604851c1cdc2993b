//! Performs runs in the lab that is up: the jobs' figures come from `rocecc-allreduce`, the
//! fabric's from the switch.

use super::programs;
use crate::interrupt;
use crate::lab::protocol::{Request, ask};
use crate::lab::{Action, STATE_FOLDER, network};
use crate::process::Tied;
use crate::setup::Setup;
use crate::switch::{Counters, History};
use crate::work::{self, Event};
use anyhow::{Context, Result, ensure};
use rocecc_core::units::{Span, Time};
use rocecc_model::report::{Line, Report, Run, Traces};
use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::path::Path;
use std::process::ExitStatus;
use std::time::Duration;

/// On the guest's clock, which runs a few times faster than the user's.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);

pub fn perform(
    setups: &[Setup],
    capture: Option<&Path>,
    on_event: &mut dyn FnMut(Event),
) -> Result<()> {
    for setup in setups {
        on_event(Event::Delivered(0));
        work::configure(setup, capture)?;
        let run = run_jobs(setup, on_event)
            .with_context(|| format!("the run under {} failed", setup.cc))?;
        on_event(Event::Finished(Box::new(add_fabric_figures(run, setup)?)));
    }
    Ok(())
}

fn run_jobs(setup: &Setup, on_event: &mut dyn FnMut(Event)) -> Result<Run> {
    let result = Path::new(STATE_FOLDER).join("result.json");
    let _ = fs::remove_file(&result);
    let messages = Path::new(STATE_FOLDER).join("jobs.log");
    let mut programs = programs::start(setup, &result, &fs::File::create(&messages)?)?;
    let status = loop {
        interrupt::check()?;
        if let Some(status) = outcome(&mut programs)? {
            break status;
        }
        std::thread::sleep(PROGRESS_INTERVAL);
        let counters: Counters = ask(&Request::Counters)?;
        on_event(Event::Delivered(
            counters.hosts.iter().map(|host| host.received.payload_bytes).sum(),
        ));
    };
    for host in 0..setup.source.load()?.fabric.hosts {
        let device = network::device(host);
        let pid: Option<u32> = ask(&Request::Daemon { host, action: Action::Pid })?;
        let log = || fs::read_to_string(format!("{STATE_FOLDER}/{device}.log")).unwrap_or_default();
        ensure!(pid.is_some(), "the daemon of host {host} ended: {}", log().trim_end());
    }
    // Wrong data also fails the program, but leaves a result that says so.
    let text = fs::read_to_string(&result).ok().filter(|text| !text.is_empty());
    let said = fs::read_to_string(&messages).unwrap_or_default();
    let text = text.with_context(|| {
        format!("rocecc-allreduce left no result ({status})\n{}", said.trim_end())
    })?;
    let mut run =
        Report::from_json(&text)?.runs.pop().context("rocecc-allreduce reported no run")?;
    // What the preloaded library could not pace.
    let notes: BTreeSet<_> =
        said.lines().filter_map(|line| line.strip_prefix("rocecc: ")).collect();
    run.warnings.extend(notes.into_iter().map(String::from));
    Ok(run)
}

/// The status of the first program to fail, or success once all have ended.
fn outcome(programs: &mut [Tied]) -> Result<Option<ExitStatus>> {
    let statuses: Vec<_> =
        programs.iter_mut().map(|program| program.0.try_wait()).collect::<Result<_, _>>()?;
    let failure = statuses.iter().flatten().find(|status| !status.success()).copied();
    Ok(failure.or(statuses.iter().all(Option::is_some).then(ExitStatus::default)))
}

fn add_fabric_figures(mut run: Run, setup: &Setup) -> Result<Run> {
    let counters: Counters = ask(&Request::Counters)?;
    let History { traces: Traces { queue, rate, rtt }, pauses } = ask(&Request::History)?;
    let origin = Time::from_ticks(run.origin_ticks.take().unwrap_or(0));
    let from_origin = |lines: Vec<Line>| lines.iter().map(|line| shift(line, origin)).collect();
    let since_origin = |(ticks, count): (u64, u64)| {
        Some((Time::from_ticks(ticks.checked_sub(origin.ticks())?), count))
    };
    let pauses: Vec<_> = pauses.into_iter().filter_map(since_origin).collect();
    run.warnings.extend(counters.warnings);
    let fallbacks: u64 = (0..counters.hosts.len()).map(fallbacks).sum::<Result<_>>()?;
    if fallbacks > 0 {
        run.warnings
            .push(format!("a flow lost its signal, and fell back to swift, {fallbacks} times"));
    }
    run.extra.insert("marks".into(), counters.marks.into());
    run.extra.insert("cnps".into(), counters.cnps.into());
    run.extra.insert("notices".into(), counters.notices.into());
    run.extra.insert("feedback_share".into(), counters.feedback_share.into());
    run.extra.insert("probe_share".into(), counters.probe_share.into());
    run.extra.insert("switch_late_p99_us".into(), counters.late_p99_us.into());
    Ok(Run {
        utilisation: Some(counters.utilisation),
        queue_p99_bytes: Some(counters.queue_p99_bytes),
        pfc_pauses: Some(counters.pfc_pauses),
        drops: Some(counters.drops),
        retransmits: Some(counters.retransmits),
        cc: setup.cc,
        dilation: setup.dilation,
        traces: Traces {
            queue: from_origin(queue),
            rate: from_origin(rate),
            rtt: from_origin(rtt),
        },
        ..run.with_pause_history(&pauses).with_firmware(&setup.source.load()?)
    })
}

fn fallbacks(host: usize) -> Result<u64> {
    let mut stream = TcpStream::connect(network::metrics_address(host))?;
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
    let page = std::io::read_to_string(stream)?;
    let series = page.lines().filter(|line| line.starts_with("rocecc_fallbacks_total"));
    Ok(series.filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok()).sum())
}

fn shift(line: &Line, origin: Time) -> Line {
    let mut shifted = Line::new(&line.label);
    for (micros, value) in line.points() {
        let at = Time::ZERO + Span::from_secs_f64(micros / 1e6);
        if at >= origin {
            shifted.push(Time::ZERO + (at - origin), value);
        }
    }
    shifted
}
