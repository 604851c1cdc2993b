//! The state of the congestion control that runs in the NIC, underneath rocecc's.

use rocecc_client::verbs::{Port, Sysfs};

use super::devices::{physical_interfaces, read};

/// For each driver that counts them apart: the CNPs that slowed a flow, and those that did not.
const OBEYED_AND_IGNORED: [(&str, &str); 2] =
    [("rp_cnp_handled", "rp_cnp_ignored"), ("cnpHandled", "cnpIgnored")];

/// In words, from the vendor's own switch where there is one, and else from the counters.
pub fn describe(sysfs: &Sysfs, port: &Port) -> String {
    if port.is_soft_roce() {
        return "none: Soft-RoCE has no congestion control".into();
    }
    if let Some(priorities) = enabled_priorities(sysfs, port) {
        return match priorities.as_slice() {
            [] => "DCQCN is off for every priority".into(),
            some => format!("DCQCN is on for priorities {}; the lower rate wins", some.join(", ")),
        };
    }
    let counts = OBEYED_AND_IGNORED
        .iter()
        .find_map(|(obeyed, ignored)| Some((port.counter(obeyed)?, port.counter(ignored)?)));
    match counts {
        Some((obeyed @ 1.., _)) => {
            format!("DCQCN has been on: the NIC obeyed {obeyed} CNPs; the lower rate wins")
        }
        Some((0, ignored @ 1..)) => format!("DCQCN seems off: the NIC ignored all {ignored} CNPs"),
        _ => "unknown: the driver does not say, and most NICs run DCQCN by default".into(),
    }
}

/// From NVIDIA's own driver. The one in the kernel has no such files.
fn enabled_priorities(sysfs: &Sysfs, port: &Port) -> Option<Vec<String>> {
    let interface = physical_interfaces(sysfs, port).into_iter().next()?;
    let folder = sysfs.root().join("class/net").join(interface).join("ecn/roce_rp/enable");
    let mut enabled = Vec::new();
    for priority in (0..8).map(|priority| priority.to_string()) {
        if read(&folder.join(&priority))? == "1" {
            enabled.push(priority);
        }
    }
    Some(enabled)
}
