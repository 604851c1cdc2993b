//! Checks of the queue that jobs' packets land in: DSCP, priority, trust, PFC and ECN.

use std::process::Command;

use rocecc_client::verbs::{Port, Sysfs};
use rocecc_core::wire::TrafficClass;
use roceccd::hardware::counters::{Counter, QUANTITIES};
use roceccd::hardware::{devices, firmware, pauses};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Finding;

const USUAL: &str = "Set NCCL_IB_TC (or --tclass) to the fabric's lossless class, usually 106. For \
                     programs with no such setting, set `default_traffic_class` in roceccd's config";

pub fn check(sysfs: &Sysfs, port: &Port, asked: TrafficClass) -> Vec<Finding> {
    let forced = forced_class(sysfs, port);
    let class = forced.unwrap_or(asked);
    let mut found = vec![match forced {
        Some(forced) if forced.dscp() != asked.dscp() => Finding::warn(
            "class",
            format!("the driver gives every QP {forced}, in place of {asked}"),
            format!(
                "Write {} or -1 to /sys/class/infiniband/{}/tc/{}/traffic_class",
                asked.0, port.device, port.number
            ),
        ),
        _ if class.is_marked() => born_marked(class),
        _ if class.dscp() == 0 => Finding::warn(
            "class",
            format!("{class} is the default queue, which is seldom lossless"),
            USUAL,
        ),
        _ if !class.is_ecn_capable() => Finding::warn(
            "class",
            format!("{class} cannot be marked, unless the NIC sets ECT by itself"),
            format!("Set NCCL_IB_TC (or --tclass) to {}", class.0 | 2),
        ),
        _ => Finding::ok("class", class),
    }];
    // Soft-RoCE has no queues, counters or congestion control of its own.
    if !port.is_soft_roce() {
        let interfaces = devices::physical_interfaces(sysfs, port);
        found.extend(interfaces.iter().map(|name| lossless(name, class)));
        found.push(marks(port, &interfaces));
        found.push(Finding::note("nic-cc", firmware::describe(sysfs, port)));
    }
    found
}

pub fn born_marked(class: TrafficClass) -> Finding {
    Finding::warn(
        "class",
        format!("class {class} sends every packet as if a switch had marked it congested"),
        format!("Set NCCL_IB_TC (or --tclass) to {}", class.with_ect().0),
    )
}

/// NVIDIA's own driver can override the class of all QPs.
fn forced_class(sysfs: &Sysfs, port: &Port) -> Option<TrafficClass> {
    let (device, number) = (&port.device, port.number);
    let file = format!("class/infiniband/{device}/tc/{number}/traffic_class");
    let rules = std::fs::read_to_string(sysfs.root().join(file)).ok()?;
    let class = rules.lines().next()?.strip_prefix("Global tclass=")?;
    class.trim().parse().ok().map(TrafficClass)
}

#[derive(Deserialize)]
struct Pfc {
    prio_pfc: Vec<bool>,
}

#[derive(Default, Deserialize)]
struct Apps {
    #[serde(default)]
    dscp_prio: Vec<(u8, u8)>,
}

/// Asks iproute2's `dcb`, which is not on an ordinary user's PATH.
fn dcb<T: DeserializeOwned>(object: &str, interface: &str) -> Option<T> {
    let path = std::env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
    let arguments = ["--json", "--Numeric", object, "show", "dev", interface];
    let output = Command::new("dcb").env("PATH", path).args(arguments).output();
    serde_json::from_slice(&output.ok()?.stdout).ok()
}

fn lossless(interface: &str, class: TrafficClass) -> Finding {
    let Some(Pfc { prio_pfc }) = dcb("pfc", interface) else {
        let seen = format!("unknown: `dcb pfc show dev {interface}` has no answer");
        return Finding::note("pfc", seen);
    };
    let Apps { dscp_prio } = dcb("app", interface).unwrap_or_default();
    let dscp = class.dscp();
    if dscp_prio.is_empty() {
        return Finding::warn(
            "pfc",
            format!("{interface} trusts VLAN priorities, so DSCP {dscp} does not choose its queue"),
            format!(
                "Unless the fabric goes by VLAN priority, run `dcb app add dev {interface} \
                 dscp-prio {dscp}:{}`",
                class.priority()
            ),
        );
    }
    let mapped = dscp_prio.iter().filter(|(from, _)| *from == dscp);
    let priority = mapped.map(|(_, to)| *to).max().unwrap_or(0);
    let seen = format!("{interface} trusts DSCP, and DSCP {dscp} has priority {priority}");
    if prio_pfc.get(usize::from(priority)) == Some(&true) {
        return Finding::ok("pfc", format!("{seen}, with PFC on"));
    }
    Finding::warn(
        "pfc",
        format!("{seen}, with PFC off"),
        format!(
            "Unless the fabric is meant to be lossy, run `dcb pfc set dev {interface} prio-pfc \
             {priority}:on`, and do the same on the switch"
        ),
    )
}

/// No marks mean nothing on an idle fabric, so pauses and losses are taken as proof of congestion.
fn marks(port: &Port, interfaces: &[String]) -> Finding {
    let count = |metric: &str| {
        let quantity = QUANTITIES.into_iter().find(|it| it.metric == metric)?;
        Counter::new(quantity).read(&port.path)
    };
    let (marked, cnps) =
        (count("port_marked_packets_received_total"), count("port_cnps_received_total"));
    let pauses = interfaces.iter().flat_map(|name| pauses::counts(name));
    let frames = |count: pauses::PauseCount| match count.amount {
        pauses::Amount::Frames(frames) if count.received => frames,
        _ => 0,
    };
    let pauses: u64 = pauses.map(frames).sum();
    let losses = count("port_sequence_errors_total").unwrap_or(0);
    let counts = [(marked, "marked packets"), (cnps, "CNPs")];
    let counted: Vec<_> =
        (counts.iter()).filter_map(|(count, what)| Some(format!("{} {what}", (*count)?))).collect();
    let counted = counted.join(" and ");
    if counted.is_empty() {
        Finding::note("ecn", "unknown: the driver counts neither marks nor CNPs")
    } else if marked.max(cnps) > Some(0) {
        Finding::ok("ecn", format!("the port has received {counted}"))
    } else if pauses + losses > 0 {
        Finding::warn(
            "ecn",
            format!(
                "the signal is absent: {counted} received, despite {pauses} pauses and {losses} \
                 sequence errors"
            ),
            "Turn on ECN marking for the class's queue on every switch, below its PFC threshold",
        )
    } else {
        let seen = "untested: the port has met no congestion since its driver was loaded";
        Finding::note("ecn", seen)
    }
}
