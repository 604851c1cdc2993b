//! `rocecc doctor --hosts`: the faulty links, and the settings in which hosts differ.

use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::bail;
use rocecc_core::links::Fault;
use rocecc_core::units::Rate;
use rocecc_core::wire::TrafficClass;
use serde::Serialize;

use super::finding::{Finding, Findings};
use crate::fleet::{self, Fleet, listed};
use crate::links;
use crate::sample::{Device, Sample, watch};

/// For the ports' rates, which tell a full link from a slow one.
const WATCH: Duration = Duration::from_millis(500);

/// The devices that do not have the usual value.
#[derive(Serialize)]
struct Difference {
    check: &'static str,
    usual: String,
    /// By their values.
    devices: BTreeMap<String, Vec<String>>,
}

pub fn run(fleet: Fleet, json: bool, strict: bool) -> anyhow::Result<ExitCode> {
    let sample = watch(fleet, WATCH)?;
    let missing = fleet::describe(&sample.unanswered);
    if sample.devices.is_empty() {
        bail!("no daemon answered:\n  {}", missing.join("\n  "));
    }
    let mut findings = Findings::default();
    let fix = "Run `rocecc doctor` there. Its links are seen only from other hosts";
    findings.add("hosts", missing.iter().map(|line| Finding::fail("daemon", line, fix)));
    let mut differences = Vec::new();
    for (check, values, fix) in settings(&sample) {
        let (finding, difference) = compare(check, &sample.devices, values, fix);
        findings.add("hosts", finding);
        differences.extend(difference);
    }
    let links = links::find(&sample.devices);
    findings.add("fabric", [coverage(&sample.devices, links.is_empty())]);
    for link in &links {
        let finding = if link.found.fault == Fault::Silent { Finding::fail } else { Finding::warn };
        findings.add(
            "fabric",
            [finding("link", format!("{}: {}", link.name(), link.seen()), link.remedy())],
        );
    }
    let more = serde_json::json!({ "links": links, "differences": differences, "unanswered": sample.unanswered });
    findings.print(more, json, strict)
}

/// Each check, its value on each device, and what to do about a difference.
fn settings(sample: &Sample) -> [(&'static str, Vec<Option<String>>, &'static str); 7] {
    let each = |value: &dyn Fn(&Device) -> Option<String>| {
        Vec::from_iter(sample.devices.iter().map(value))
    };
    // Jobs may rightly differ from each other, so each is compared with itself.
    let mut classes = BTreeMap::<_, BTreeMap<u8, BTreeSet<usize>>>::new();
    for flow in &sample.flows {
        classes
            .entry(&flow.job)
            .or_default()
            .entry(flow.status.traffic_class)
            .or_default()
            .insert(flow.device);
    }
    let mut of_jobs = |part: fn(TrafficClass) -> String| {
        let mut values = vec![None; sample.devices.len()];
        for (job, classes) in &mut classes {
            let mut by_device = BTreeMap::<usize, BTreeSet<String>>::new();
            for (&class, devices) in classes.iter() {
                devices.iter().for_each(|&it| {
                    _ = by_device.entry(it).or_default().insert(part(TrafficClass(class)))
                });
            }
            let usual = by_device
                .values()
                .max_by_key(|&own| by_device.values().filter(|it| *it == own).count());
            for (&device, own) in by_device.iter().filter(|(_, own)| Some(*own) != usual) {
                values[device] = Some(format!("job {job} has {}", listed(&Vec::from_iter(own))));
            }
        }
        values
    };
    let dscps = of_jobs(|class| format!("DSCP {}", class.dscp()));
    let ecns = of_jobs(|class| format!("ECN bits {}", class.ecn()));
    let unless = |odd: Vec<Option<String>>, own: Vec<Option<String>>| {
        Vec::from_iter(odd.into_iter().zip(own).map(|(odd, own)| odd.or(own)))
    };
    let nic = |device: &Device| {
        let nic = &device.status.nic;
        let parts = [&nic.driver, &nic.model, &nic.firmware_version].into_iter().flatten();
        Some(Vec::from_iter(parts.cloned()).join(" ")).filter(|it| !it.is_empty())
    };
    // Any other state is guessed from counters, which differ with the traffic.
    let marking = |device: &Device| {
        let stated =
            device.status.firmware.split(';').next().filter(|it| it.starts_with("DCQCN is"));
        Some(stated.unwrap_or("each job's usual ECN bits").to_owned())
    };
    [
        (
            "mtu",
            each(&|it| Some(format!("RoCE MTU {}", it.status.mtu?))),
            "Give every interface the same MTU: `ip link set INTERFACE mtu 9000`",
        ),
        (
            "speed",
            each(&|it| Some(Rate::bps(it.status.link_rate_bps).to_string())),
            "Check those ports' cables and negotiated speeds",
        ),
        (
            "class",
            unless(
                dscps,
                each(&|it| Some(format!("default class {}", it.status.default_traffic_class))),
            ),
            "Set the same default_traffic_class and NCCL_IB_TC everywhere",
        ),
        (
            "ecn",
            unless(ecns, each(&marking)),
            "Run `rocecc doctor --peer` on one of them and on a usual host, and compare",
        ),
        (
            "mode",
            each(&|it| {
                Some(format!(
                    "{}, {}",
                    it.status.settings.cc,
                    if it.status.settings.observe_only { "observing" } else { "enforcing" }
                ))
            }),
            "Unless a roll-out is under way, give them the same config",
        ),
        (
            "version",
            each(&|it| Some(format!("roceccd {}", it.status.daemon_version))),
            "Install the same package everywhere",
        ),
        ("firmware", each(&nic), "Give NICs of one model the same firmware"),
    ]
}

fn compare(
    check: &'static str,
    devices: &[Device],
    values: Vec<Option<String>>,
    fix: &str,
) -> (Option<Finding>, Option<Difference>) {
    let mut by_value = BTreeMap::<String, Vec<String>>::new();
    for (device, value) in devices.iter().zip(values) {
        value
            .into_iter()
            .for_each(|value| by_value.entry(value).or_default().push(device.name.clone()));
    }
    let Some(usual) = by_value.iter().max_by_key(|(_, names)| names.len()).map(|it| it.0.clone())
    else {
        return (None, None);
    };
    let count = by_value.remove(&usual).map_or(0, |names| names.len());
    if by_value.is_empty() {
        return (Some(Finding::ok(check, format!("{usual}, on {count} devices"))), None);
    }
    let others =
        Vec::from_iter(by_value.iter().map(|(value, names)| format!("{}: {value}", listed(names))));
    let seen = format!("{}; the other {count}: {usual}", listed(&others));
    (Some(Finding::warn(check, seen, fix)), Some(Difference { check, usual, devices: by_value }))
}

/// How much the verdict on the links rests on.
fn coverage(devices: &[Device], is_clean: bool) -> Finding {
    let surveys = || devices.iter().filter_map(|device| device.status.survey.as_ref());
    let paths: usize = surveys().flat_map(|it| &it.peers).map(|it| it.paths).sum();
    let senders = surveys().filter(|it| !it.peers.is_empty()).count();
    let waiting: usize = surveys().map(|it| it.waiting).sum();
    let seen = format!(
        "{paths} paths from {senders} of {} devices have carried paced traffic \
             in the last 10 minutes",
        devices.len()
    );
    match (paths, waiting) {
        (0, 0) => Finding::note(
            "paths",
            "no paced traffic has been seen in the last 10 minutes; run a job, or \
                 an all-to-all of rocecc-allreduce",
        ),
        (_, 0) if is_clean => Finding::ok("paths", format!("{seen}, and show no faulty link")),
        (_, 0) => Finding::note("paths", seen),
        _ => Finding::note(
            "paths",
            format!("{seen}; {waiting} are still to be examined, so ask again soon"),
        ),
    }
}
