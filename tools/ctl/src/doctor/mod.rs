//! `rocecc doctor`. It changes nothing, and needs neither root nor a daemon.

mod class;
mod cluster;
mod daemon;
mod finding;
mod listen;
mod path;
mod port;
mod process;
mod rails;
mod sockets;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::bail;
use rocecc::communicator::{Sources, Variables};
use rocecc_client::verbs::{self, Device, DeviceFilter, Port, Sysfs};

use crate::BadInput;
use crate::daemons::Devices;
use crate::fleet::{Fleet, FleetArgs, wall_time};
use finding::{Finding, Findings};

#[derive(clap::Args)]
#[command(after_help = "A device flag that is not given comes from ROCECC_IB_*, then \
         NCCL_IB_*, then nccl.conf.")]
pub struct Args {
    /// Only this device; may be repeated [default: all]
    #[arg(long, visible_alias = "ib-dev", value_name = "DEVICE", value_delimiter = ',')]
    device: Vec<String>,
    /// Only this port of each device
    #[arg(long, value_name = "PORT")]
    ib_port: Option<u8>,
    /// The GID that jobs use [default: a routable RoCE v2 one]
    #[arg(short = 'x', long, value_name = "INDEX")]
    gid_index: Option<u8>,
    /// The traffic class that jobs use: DSCP x 4, plus the ECN bits [default: 106]
    #[arg(long, value_name = "BYTE")]
    tclass: Option<u8>,
    /// Also probes the path to this host, where roceccd or `rocecc doctor --listen` must run; may be repeated
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    peer: Vec<String>,
    /// In place of this host, checks these hosts' links and compares their settings: names, gpu[001-064] or @FILE
    #[arg(long, value_name = "HOSTS", conflicts_with_all = ["peer", "listen", "ib_port", "gid_index", "tclass"])]
    hosts: Vec<String>,
    /// How long each of those hosts may take to answer
    #[arg(long, value_name = "TIME", default_value = "1.5s", value_parser = wall_time, requires = "hosts")]
    timeout: Duration,
    /// Checks nothing, and answers other hosts' probes until it is stopped
    #[arg(long, conflicts_with_all = ["peer", "json", "strict"])]
    listen: bool,
    /// Prints JSON instead of text
    #[arg(long)]
    json: bool,
    /// Exits with 1 for a warning too, and not only for a failure
    #[arg(long)]
    strict: bool,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    if !args.hosts.is_empty() {
        let (devices, hosts) = (Devices { device: args.device.clone() }, args.hosts.clone());
        let fleet = Fleet::new(&FleetArgs { devices, hosts, timeout: args.timeout })?;
        return cluster::run(fleet, args.json, args.strict);
    }
    let sysfs = Sysfs::from_env();
    let variables = Variables::from_env();
    let mut sources = Sources::new(&variables);
    let ports = args.ports(&sysfs, &mut sources)?;
    let gid = sources.gid(args.gid_index).map_err(bad_input)?;
    let class = sources.traffic_class(args.tclass).map_err(bad_input)?;
    let peers = args.peer.iter().map(|name| path::resolve(name));
    let peers = peers.collect::<anyhow::Result<Vec<_>>>()?;
    if args.listen {
        return listen::run(&ports, &gid);
    }

    let mut findings = Findings::default();
    let is_usable = |port: &Port| port.is_roce() && port.is_active();
    // A spare or InfiniBand port beside a good one is usual, unless it is the one that was asked for.
    let must_work = !args.device.is_empty() || !ports.iter().any(is_usable);
    if ports.is_empty() {
        findings.add("host", [port::none_found(&sysfs)]);
    }
    let mut devices: Vec<Device> = Vec::new();
    let can_open = |port: &Port| port.access_error().is_none();
    let has_choice = args.device.is_empty() && ports.iter().any(|it| is_usable(it) && can_open(it));
    for port in &ports {
        if has_choice && let Some(error) = port.access_error() {
            let seen =
                format!("this process cannot open it ({error}), so jobs here use the others");
            findings.add(port, [Finding::note("verbs", seen)]);
            continue;
        }
        findings.add(port, [port::state(port, must_work)]);
        findings.add(port, port::flapping(port));
        if is_usable(port) {
            let (found, device) = port::open(&sysfs, port, &gid);
            findings.add(port, found);
            findings.add(port, class::check(&sysfs, port, class));
            findings.add(port, process::placement(&sysfs, port));
            findings.add(port, daemon::check(port));
            devices.extend(device);
        }
    }
    let setting = |(what, source)| Finding::note("setting", format!("{what} is from {source}"));
    findings.add("host", sources.used.iter().map(setting));
    if args.device.is_empty() && !ports.is_empty() {
        findings.add("host", unmatched_entries(&sources.filter().map_err(bad_input)?, &sysfs));
    }
    findings.add("host", rails::check(&sysfs.ports()));
    findings.add("host", [process::memlock()]);
    findings.add("host", process::pinning());
    for &peer in &peers {
        let senders = path::sources(&devices, peer, !args.device.is_empty());
        if senders.is_empty() {
            findings.add(peer, [path::no_source(peer)]);
        }
        for device in senders {
            let subject = format!("{} to {peer}", device.port());
            findings.add(subject, path::check(device, peer, class));
        }
    }
    findings.print(serde_json::Value::Null, args.json, args.strict)
}

impl Args {
    fn ports(&self, sysfs: &Sysfs, sources: &mut Sources<'_>) -> anyhow::Result<Vec<Port>> {
        let all = sysfs.ports();
        let exactly = |device: &String| DeviceFilter::exactly(device, self.ib_port);
        let mut filters: Vec<_> = self.device.iter().map(exactly).collect();
        if filters.is_empty() {
            filters.push(sources.filter().map_err(bad_input)?);
        }
        let allows = |filter: &DeviceFilter, port: &Port| {
            filter.allows(port) && self.ib_port.is_none_or(|number| number == port.number)
        };
        let is_unmatched = |filter: &&DeviceFilter| !all.iter().any(|port| allows(filter, port));
        if let Some(filter) = filters.iter().find(is_unmatched).filter(|_| !all.is_empty()) {
            let ports: Vec<_> = all.iter().map(Port::to_string).collect();
            let error = verbs::Error::NoMatch {
                wanted: match self.ib_port.filter(|_| self.device.is_empty()) {
                    Some(number) => format!("--ib-port {number}"),
                    None => filter.to_string(),
                },
                ports: ports.join(", "),
            };
            bail!(bad_input(error));
        }
        let is_wanted = |port: &Port| filters.iter().any(|filter| allows(filter, port));
        Ok(all.into_iter().filter(is_wanted).collect())
    }
}

fn unmatched_entries(filter: &DeviceFilter, sysfs: &Sysfs) -> Option<Finding> {
    let unmatched = filter.unmatched(&sysfs.ports());
    (!unmatched.is_empty()).then(|| {
        Finding::warn(
            "setting",
            format!("these entries of the device list match no port: {}", unmatched.join(", ")),
            "Correct NCCL_IB_HCA. `^` and `=` stand once, before the whole list: ^=mlx5_0,mlx5_1",
        )
    })
}

fn bad_input(error: impl ToString) -> BadInput {
    BadInput(error.to_string())
}

/// A failure from an error of the verbs wrapper, which gives the fault and then, after a full stop,
/// the next step.
fn failure(check: &'static str, error: &verbs::Error) -> Finding {
    let text = error.to_string();
    let (seen, fix) =
        text.split_once(". ").unwrap_or((&text, "Look for the driver's reason in `dmesg`"));
    Finding::fail(check, seen, fix)
}
