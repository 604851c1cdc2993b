//! Checks of the daemon that serves a port, and of the signals that it gets.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::time::Duration;

use rocecc_client::status::{DeviceStatus, FlowHealth, FlowStatus};
use rocecc_client::verbs::Port;
use rocecc_client::{admin, run_dir};
use rocecc_core::cc::Signal;
use rocecc_core::wire::TrafficClass;

use super::Finding;
use crate::harm;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const RESTART: &str = "Run `systemctl restart roceccd`; running jobs carry on";
/// An RTT of this many times the base is a queue that a switch should mark.
const QUEUED: f64 = 3.0;
/// How long such flows are watched for a mark.
const WATCH: Duration = Duration::from_secs(1);

pub fn check(port: &Port) -> Vec<Finding> {
    let status = match admin::status(&run_dir(), &port.device) {
        Ok(status) => status,
        Err(error) => return vec![absent(&error)],
    };
    let mut found = vec![running(&status)];
    found.extend(settings(&status));
    found.extend(classes(&status));
    found.extend(harms(&status));
    found.push(unmarked(port, &status).unwrap_or_else(|| signals(&status)));
    found
}

fn settings(status: &DeviceStatus) -> impl Iterator<Item = Finding> {
    let overridden = (!status.overrides.is_empty()).then(|| {
        Finding::warn(
            "config",
            format!("`rocecc set` overrides the config: {}", status.overrides.join("; ")),
            "Write what should stay into the config, reload roceccd, and run `rocecc set --reset`",
        )
    });
    let fix = "Mend the config and reload roceccd, or drop a set rule with `rocecc set --remove`";
    status.warnings.iter().map(move |seen| Finding::warn("config", seen, fix)).chain(overridden)
}

fn harms(status: &DeviceStatus) -> Vec<Finding> {
    let flows = || status.jobs.iter().flat_map(|job| job.flows.iter().map(move |flow| (job, flow)));
    let finding = |&condition| {
        let mut harmed = flows().filter(|(_, flow)| status.health_of(flow).condition == condition);
        let (job, flow) = harmed.next()?;
        let seen = format!(
            "{} of {} flows {condition}, such as QP {} of job {} to {}: {}",
            1 + harmed.count(),
            flows().count(),
            flow.qpn,
            job.job,
            flow.peer,
            harm::cause(condition)
        );
        Some(Finding::warn("flows", seen, harm::remedy(condition)))
    };
    let mut found: Vec<_> = FlowHealth::HARMS.iter().filter_map(finding).collect();
    if found.is_empty() && status.health.values().any(|health| !health.observe_only) {
        found.push(Finding::ok(
            "flows",
            "none is stalled, starved, competing or slowed by its host",
        ));
    }
    found
}

/// The classes that running jobs really have, which this process's variables do not tell.
fn classes(status: &DeviceStatus) -> Vec<Finding> {
    let first_job = |is_wrong: fn(TrafficClass) -> bool| {
        status.jobs.iter().find_map(|job| {
            let mut classes = job.flows.iter().map(|flow| TrafficClass(flow.traffic_class));
            Some((&job.job, classes.find(|&class| is_wrong(class))?))
        })
    };
    let marked = first_job(TrafficClass::is_marked).map(|(job, class)| {
        let Finding { seen, fix, .. } = super::class::born_marked(class);
        Finding::warn("job-class", format!("in job {job}, {seen}"), fix.unwrap_or_default())
    });
    let unset = first_job(|class| class.0 == 0).map(|(job, _)| {
        Finding::warn(
            "job-class",
            format!("job {job} chose no class, so it is in the default queue, and never marked"),
            "Set `default_traffic_class` in the config to the fabric's lossless class, usually \
             106. It applies to QPs that connect afterwards, while the daemon enforces",
        )
    });
    marked.into_iter().chain(unset).collect()
}

/// Never a failure: without a daemon, jobs run unpaced.
fn absent(error: &admin::Error) -> Finding {
    let fix = match error {
        admin::Error::Unreachable { cause, .. } => match cause.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                "Run `systemctl start roceccd`, and read `journalctl -u roceccd`. In a container, \
                 mount /run/rocecc"
            }
            ErrorKind::PermissionDenied => "Let this user enter the socket's folder",
            _ => RESTART,
        },
        admin::Error::Refused(_) => RESTART,
    };
    Finding::warn("daemon", format!("traffic is not paced: {error}"), fix)
}

fn running(status: &DeviceStatus) -> Finding {
    let (version, cc) = (&status.daemon_version, status.settings.cc);
    let seen = format!("roceccd {version} (pid {}) runs {cc}", status.daemon_pid);
    if version != VERSION {
        Finding::warn("daemon", format!("{seen}, and this is {VERSION}"), RESTART)
    } else if status.settings.observe_only {
        let seen = format!("{seen}, and only observes until `rocecc set --observe-only false`");
        Finding::note("daemon", seen)
    } else {
        Finding::ok("daemon", seen)
    }
}

/// The flows that rely on ECN, and meet a queue.
fn queued(status: &DeviceStatus) -> impl Iterator<Item = &FlowStatus> {
    status.jobs.iter().flat_map(|job| &job.flows).filter(|flow| {
        matches!(flow.cc.signal(), Some(Signal::Cnp | Signal::Echo))
            && flow.rtt_us.zip(flow.base_rtt_us).is_some_and(|(rtt, base)| rtt > QUEUED * base)
    })
}

/// To an algorithm, a switch that never marks looks idle. Only the delay tells the two apart.
fn unmarked(port: &Port, before: &DeviceStatus) -> Option<Finding> {
    let earlier: BTreeMap<_, _> = queued(before).map(|flow| (flow.qpn, flow)).collect();
    earlier.first_key_value()?;
    std::thread::sleep(WATCH);
    let after = admin::status(&run_dir(), &port.device).ok()?;
    let sending: Vec<_> = queued(&after)
        .filter_map(|flow| Some((*earlier.get(&flow.qpn)?, flow)))
        .filter(|(was, is)| is.acked_bytes > was.acked_bytes)
        .collect();
    // A switch that sends notices may still mark nothing.
    let marks = |status: &DeviceStatus, flow: &FlowStatus| {
        flow.congestion_signals.saturating_sub(status.health_of(flow).notices)
    };
    if sending.iter().any(|(was, is)| marks(&after, is) > marks(before, was)) {
        return None;
    }
    let (_, flow) = sending.first()?;
    let seen = format!(
        "the {} signal is absent: {} of the flows queue, with an RTT of {:.0} us to {} where {:.0} \
         is usual, and no mark came for them in {WATCH:?}",
        flow.cc.signal()?,
        sending.len(),
        flow.rtt_us?,
        flow.peer,
        flow.base_rtt_us?
    );
    let fix = "Check that the switches mark this class, from a threshold under that queue, or run \
               `rocecc set --cc swift`, which needs no marks";
    Some(Finding::warn("signals", seen, fix))
}

fn signals(status: &DeviceStatus) -> Finding {
    let mut fallen_back = BTreeMap::<_, usize>::new();
    for flow in status.jobs.iter().flat_map(|job| &job.flows) {
        if let Some(signal) = flow.fallback_from.and_then(|wanted| wanted.signal()) {
            *fallen_back.entry(signal).or_default() += 1;
        }
    }
    let wanted = status.settings.cc.signal();
    if let Some((signal, reason)) = wanted.and_then(|it| status.missing_signals.get_key_value(&it))
    {
        return Finding::warn(
            "signals",
            format!("{} needs {}: {reason}", status.settings.cc, signal.as_str()),
            "Run `rocecc set --cc swift`, which needs only completions",
        );
    }
    if let Some((signal, flows)) = fallen_back.first_key_value() {
        return Finding::warn(
            "signals",
            format!(
                "the {} signal is absent, so {flows} of the flows fell back to swift",
                signal.as_str()
            ),
            "Check that the switches mark (or stamp) this class, and probe the flows' peers with \
             `rocecc doctor --peer`",
        );
    }
    let names: Vec<_> = status.signals.keys().map(|it| it.as_str()).collect();
    Finding::ok("signals", format!("the device can give {}", names.join(", ")))
}
