//! Waits that rocecc itself imposes: caps, and interleaving's gates.

use std::collections::BTreeMap;

use rocecc_client::settings::Rule;
use rocecc_client::status::CapStatus;

use super::finding::{Finding, Place, quoted};
use super::traffic::{Traffic, Transfer, goodput};

pub fn find(traffic: &Traffic<'_>, job: &[&Transfer<'_>]) -> Vec<Finding> {
    // One rule on many hosts is one finding.
    let mut by_cap = BTreeMap::<String, (&CapStatus, Vec<_>)>::new();
    for &transfer in job.iter().filter(|transfer| transfer.is_capped()) {
        if let Some(cap) = &transfer.flow.health.cap {
            by_cap.entry(describe(cap)).or_insert((cap, Vec::new())).1.push(transfer);
        }
    }
    let caps = by_cap.into_values().map(|(cap, waiting)| at_cap(traffic, cap, &waiting));
    caps.chain(at_gate(traffic, job)).collect()
}

fn describe(cap: &CapStatus) -> String {
    match cap {
        CapStatus::Device(cap) => format!("the device's max_rate of {cap}"),
        CapStatus::Rule(rule) => format!("the rule \"{rule}\""),
        CapStatus::LatencyJob => "the room that its receiver keeps for a latency job".into(),
        _ => "the port-level loop, which CNPs have set off".into(),
    }
}

fn throttled_percent(waiting: &[&Transfer<'_>]) -> f64 {
    100.0 * waiting.iter().map(|transfer| transfer.rates.throttled).fold(0.0, f64::max)
}

fn at_cap(traffic: &Traffic<'_>, cap: &CapStatus, waiting: &[&Transfer<'_>]) -> Finding {
    let mut devices: Vec<_> = waiting.iter().map(|transfer| transfer.flow.device).collect();
    devices.dedup();
    let shares_it = |other: &&Transfer<'_>| {
        let is_under =
            !matches!(cap, CapStatus::Rule(_)) || other.flow.health.cap.as_ref() == Some(cap);
        is_under
            && other.is_active()
            && other.flow.job != waiting[0].flow.job
            && devices.contains(&other.flow.device)
    };
    Finding {
        ago_s: None,
        place: Place::Cap,
        at: traffic.names(devices.iter().copied()),
        flows: waiting.len(),
        seen: format!(
            "{} holds it to {:.1}, for {:.0}% of the time",
            describe(cap),
            goodput(waiting),
            throttled_percent(waiting)
        ),
        culprits: traffic.culprits(traffic.transfers.iter().filter(shares_it), []),
        remedy: match cap {
            CapStatus::Device(_) => "Raise it there, or run `rocecc set --max-rate none`".into(),
            CapStatus::Rule(rule) => {
                format!("Raise it there, or run `rocecc set{} --max-rate none`", selectors(rule))
            }
            CapStatus::LatencyJob => "`rocecc status` on that job's hosts shows its rule".into(),
            _ => "Find who else sends to its peers, or set port_loop = false in the config".into(),
        },
    }
}

fn selectors(Rule { job, user, traffic_class, .. }: &Rule) -> String {
    let flags = [
        ("job", job.clone()),
        ("user", user.clone()),
        ("traffic-class", traffic_class.map(|it| it.to_string())),
    ];
    flags
        .iter()
        .filter_map(|(flag, value)| Some(format!(" --{flag} {}", quoted(value.as_ref()?))))
        .collect()
}

fn at_gate(traffic: &Traffic<'_>, job: &[&Transfer<'_>]) -> Option<Finding> {
    let is_gated = |it: &&Transfer<'_>| it.rates.was_gated && it.is_throttled() && !it.is_capped();
    let waiting: Vec<_> = job.iter().copied().filter(is_gated).collect();
    waiting.first()?;
    Some(Finding {
        ago_s: None, place: Place::Gate,
        at: traffic.names(waiting.iter().map(|transfer| transfer.flow.device)),
        flows: waiting.len(),
        seen: format!(
            "interleaving delays its phases, and it waits on its limits for {:.0}% of the time",
            throttled_percent(&waiting)
        ),
        culprits: Vec::new(),
        remedy: "`rocecc plan` tells whether taking turns pays; interleave = \"off\" in the config ends it".into(),
    })
}
