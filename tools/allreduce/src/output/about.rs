//! What each rank says of itself in the header.

use rocecc::communicator::{Communicator, Options, allowed_cpus};
use rocecc_client::verbs::{Device, Mtu, Sysfs, TrafficClass};
use rocecc_core::collective::Instructions;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, fmt};

#[derive(Debug, Serialize, Deserialize)]
pub struct About {
    pub rank: usize,
    /// Under `NCCL_TESTS_SPLIT`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<usize>,
    pub pid: u32,
    pub host: String,
    pub device: String,
    pub gid: String,
    pub mtu: Mtu,
    pub tclass: TrafficClass,
    pub sl: u8,
    pub qps: usize,
    pub qp_timeout: u8,
    pub retries: u8,
    pub pacing: String,
    pub cpus: String,
    pub wait: String,
    pub instructions: String,
    /// Where each setting came from, if it is not the automatic one.
    pub sources: BTreeMap<String, String>,
    pub warnings: Vec<String>,
}

impl About {
    pub fn new(
        communicator: &Communicator,
        options: &Options,
        mut sources: BTreeMap<String, String>,
        of_settings: Vec<String>,
    ) -> Self {
        let (device, tclass, cpus) =
            (communicator.device(), communicator.traffic_class(), allowed_cpus());
        if tclass != options.traffic_class {
            sources.insert("--tclass".into(), "the daemon".into());
        }
        if options.mtu == Some(communicator.mtu()) {
            sources.insert("--mtu".into(), "--mtu".into());
        }
        let mut warnings = communicator.warnings().to_vec();
        warnings.extend(device_warnings(device, tclass, options.mtu, &cpus));
        warnings.extend(of_settings);
        Self {
            rank: communicator.rank(),
            group: None,
            pid: std::process::id(),
            host: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned(),
            device: device.port().to_string(),
            gid: device.gid_entry().to_string(),
            mtu: communicator.mtu(),
            tclass,
            sl: options.service_level,
            qps: options.qps,
            qp_timeout: options.retry.timeout,
            retries: options.retry.count,
            pacing: communicator.pacing().to_string(),
            cpus: ranges(&cpus),
            wait: communicator.waits_by().to_string(),
            instructions: Instructions::best().to_string(),
            sources,
            warnings,
        }
    }

    /// The settings that are usually the same on all ranks, each with its source.
    pub fn settings(&self) -> String {
        let from =
            |setting: &str, otherwise| self.sources.get(setting).map_or(otherwise, String::as_str);
        let gid = ["--gid-index", "range", "family"].iter().find_map(|it| self.sources.get(*it));
        format!(
            "device [{}], GID [{}], MTU {} [{}]\ntclass {} [{}], SL {} [{}]\nQPs per peer {} [{}], QP timeout {} [{}], \
             retries {} [{}]\nreduction {}, wait {}",
            from("device", "automatic"),
            gid.map_or("automatic", String::as_str),
            self.mtu,
            from("--mtu", "automatic"),
            self.tclass,
            from("--tclass", "default"),
            self.sl,
            from("--sl", "default"),
            self.qps,
            from("--qp", "default"),
            self.qp_timeout,
            from("--qp-timeout", "default"),
            self.retries,
            from("retries", "default"),
            self.instructions,
            self.wait,
        )
    }

    pub fn name(&self) -> String {
        format!("rank {} ({}, {})", self.rank, self.host, self.device)
    }
}

impl fmt::Display for About {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, pid, host, device, gid, cpus, pacing, .. } = self;
        let group = self.group.map(|group| format!(" Group {group:2}")).unwrap_or_default();
        write!(
            f,
            "Rank {rank:2}{group} Pid {pid:6} on {host} device {device} GID {gid} CPUs {cpus}, {pacing}"
        )
    }
}

fn device_warnings(
    device: &Device,
    class: TrafficClass,
    mtu: Option<Mtu>,
    cpus: &[usize],
) -> Vec<String> {
    let mut warnings = Vec::new();
    if device.gid().is_link_local() {
        warnings.push(
            "its GID is link-local, and reaches only its own subnet. Give the interface an address"
                .into(),
        );
    }
    if class.dscp() == 0 || !class.is_ecn_capable() {
        warnings.push(format!(
            "tclass {class} is probably not in the lossless, ECN-marked queue. The usual one is 106"
        ));
    }
    if let Some(asked) = mtu.filter(|&asked| asked > device.mtu()) {
        warnings.push(format!("--mtu {asked} is above the port's {}", device.mtu()));
    }
    if let Some(node) = device.port().numa_node
        && let Some(near) = Sysfs::from_env().node_cpus(node)
        && !cpus.iter().any(|&cpu| lists(&near, cpu))
    {
        warnings.push(format!(
            "it may not run on CPUs {near}, which are near its device (NUMA node {node})"
        ));
    }
    warnings
}

/// Whether a list such as `0-15,32` holds a CPU.
fn lists(list: &str, cpu: usize) -> bool {
    list.split(',').any(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        first.parse().is_ok_and(|first: usize| first <= cpu)
            && last.parse().is_ok_and(|last: usize| cpu <= last)
    })
}

/// Ascending numbers as a list such as `0-15,32`.
pub fn ranges(numbers: &[usize]) -> String {
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}
