//! `rocecc status`.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use rocecc_client::status::{DeviceStatus, FlowStatus, HIDDEN_UID, JobStatus, TrialStatus};
use rocecc_core::trial::Verdict;
use rocecc_core::units::{Bytes, Rate, Span};
use tabwriter::TabWriter;

use crate::fleet::{self, Answer, Fleet, FleetArgs};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    fleet: FleetArgs,
    /// Prints JSON instead of tables
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let fleet = Fleet::new(&args.fleet)?;
    let (devices, unanswered) = fleet.ask();
    fleet::describe(&unanswered).iter().for_each(|line| eprintln!("rocecc: {line}"));
    let exit = ExitCode::from(u8::from(!unanswered.is_empty()));
    if args.json {
        let mut report = serde_json::json!({ "devices": devices });
        if fleet.is_remote() {
            report["unanswered"] = serde_json::json!(unanswered);
        }
        writeln!(io::stdout(), "{report:#}")?;
        return Ok(exit);
    }
    let mut out = TabWriter::new(io::stdout().lock());
    for (index, answer @ Answer { status: device, .. }) in devices.iter().enumerate() {
        write!(out, "{}", if index > 0 { "\n" } else { "" })?;
        write_settings(&mut out, &answer.name(), device)?;
        write_signals(&mut out, device)?;
        out.flush()?;
        write_flows(&mut out, device)?;
        out.flush()?;
    }
    Ok(exit)
}

fn write_settings(out: &mut impl Write, device: &str, status: &DeviceStatus) -> io::Result<()> {
    let DeviceStatus { settings, configured, daemon_version, daemon_pid, .. } = status;
    let link_rate = Rate::bps(status.link_rate_bps);
    writeln!(out, "{device}: {link_rate}, roceccd {daemon_version} (pid {daemon_pid})")?;
    writeln!(out, "  algorithm\t{}", against(&settings.cc, &configured.cc))?;
    writeln!(out, "  observe only\t{}", against(&settings.observe_only, &configured.observe_only))?;
    writeln!(out, "  max rate\t{}", against(&settings.max_rate, &configured.max_rate))?;
    let class = against(&status.default_traffic_class, &status.configured_default_traffic_class);
    writeln!(out, "  default class\t{class}")?;
    let limit = if status.only_places {
        "; the driver cannot move a stalled QP to another path"
    } else {
        ""
    };
    writeln!(out, "  paths\t{}{limit}", against(&status.paths, &status.configured_paths))?;
    for rule in &settings.policy {
        let origin =
            if configured.policy.contains(rule) { "" } else { " (set; not in the config)" };
        writeln!(out, "  rule\t{rule}{origin}")?;
    }
    for TrialStatus { job, verdict } in &status.trials {
        let state = match verdict {
            None => "running",
            Some(Verdict::Gain) => "a gain, so it is enforced",
            Some(_) => "harm, so it is only observed",
        };
        writeln!(out, "  trial\tjob {job}: {state}")?;
    }
    if let Some(seconds) = status.reverts_in_s {
        writeln!(out, "  temporary\ta change ends in {}", hours_and_minutes(seconds))?;
    }
    status.warnings.iter().try_for_each(|warning| writeln!(out, "  warning\t{warning}"))
}

pub fn hours_and_minutes(seconds: u64) -> String {
    let parts = [(seconds / 3_600, 'h'), (seconds / 60 % 60, 'm'), (seconds % 60, 's')];
    let shown = parts.into_iter().filter(|&(count, unit)| count > 0 || (seconds, unit) == (0, 's'));
    Vec::from_iter(shown.map(|(count, unit)| format!("{count}{unit}"))).join(" ")
}

fn against<T: Display + PartialEq>(now: &T, configured: &T) -> String {
    if now == configured {
        now.to_string()
    } else {
        format!("{now} (set; the config has {configured})")
    }
}

fn write_signals(out: &mut impl Write, status: &DeviceStatus) -> io::Result<()> {
    for (label, signals) in [("signal", &status.signals), ("no signal", &status.missing_signals)] {
        let signals: Vec<_> = signals.iter().collect();
        for same_source in signals.chunk_by(|a, b| a.1 == b.1) {
            let names: Vec<_> = same_source.iter().map(|(signal, _)| signal.as_str()).collect();
            writeln!(out, "  {label}\t{}: {}", names.join(", "), same_source[0].1)?;
        }
    }
    let allowed: Vec<_> = status.algorithms.iter().map(|name| name.as_str()).collect();
    writeln!(out, "  can run\t{}", allowed.join(", "))?;
    writeln!(out, "  NIC's own control\t{}", status.firmware)
}

fn write_flows(out: &mut impl Write, status: &DeviceStatus) -> io::Result<()> {
    if !status.jobs.is_empty() {
        writeln!(
            out,
            "\n  JOB\tUID\tPID\tQP\tPEER\tCC\tRATE\tWINDOW\tRTT\tBASE \
                 RTT\tSENT\tTHROTTLED\tSIGNALS\tSTATE\tPORT\tMOVES\tLANES"
        )?;
    }
    for JobStatus { job, uid, pid, flows, .. } in &status.jobs {
        let process = format!(
            "  {job}\t{}\t{}",
            or_dash(Some(uid).filter(|&&uid| uid != HIDDEN_UID)),
            or_dash(*pid)
        );
        if flows.is_empty() {
            writeln!(out, "{process}\t-{}", "\t-".repeat(13))?;
        }
        for flow in flows {
            let (columns, health) = (flow_columns(flow).join("\t"), status.health_of(flow));
            writeln!(
                out,
                "{process}\t{columns}\t{}\t{}\t{}\t{}",
                health.condition,
                or_dash(health.source_port),
                health.moves,
                health.lanes_in_words()
            )?;
        }
    }
    for job in &status.jobs {
        if let Some((phase, period)) = job.phase_us.zip(job.period_us) {
            writeln!(
                out,
                "  {} communicates for {} in every {}",
                job.job,
                time(phase),
                time(period)
            )?;
        }
    }
    match (status.jobs.len(), status.hidden_flows) {
        (0, 0) => writeln!(out, "  no paced process"),
        (_, 0) => Ok(()),
        (_, hidden) => writeln!(out, "  flows of other users: {hidden}"),
    }
}

fn flow_columns(flow: &FlowStatus) -> [String; 10] {
    let size = |bytes: u64| format!("{:.1}", Bytes::new(bytes));
    [
        flow.qpn.to_string(),
        format!("{} QP {}", flow.peer, flow.peer_qpn),
        flow.fallback_from
            .map_or(flow.cc.to_string(), |wanted| format!("{} (for {wanted})", flow.cc)),
        or_dash(flow.rate_bps.map(|bps| format!("{:.2}", Rate::bps(bps)))),
        or_dash(flow.window_bytes.map(size)),
        or_dash(flow.rtt_us.map(time)),
        or_dash(flow.base_rtt_us.map(time)),
        size(flow.sent_bytes),
        time(flow.throttled_us),
        flow.congestion_signals.to_string(),
    ]
}

fn time(micros: f64) -> String {
    format!("{:.1}", Span::from_secs_f64(micros * 1e-6))
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}
