//! `rocecc doctor`. It changes nothing, and needs neither root nor a daemon.

mod class;
mod daemon;
mod finding;
mod link;
mod listen;
mod path;
mod port;
mod process;

use std::process::ExitCode;

use anyhow::bail;
use rocecc::verbs::{self, Device, DeviceFilter, GidPreference, Port, Sysfs};
use rocecc::wire::TrafficClass;

use crate::BadInput;
use finding::{Finding, Findings};

#[derive(clap::Args)]
pub struct Args {
    /// Only this device; may be repeated [default: those that NCCL_IB_HCA allows, or all]
    #[arg(
        long,
        visible_alias = "ib-dev",
        value_name = "DEVICE",
        value_delimiter = ','
    )]
    device: Vec<String>,
    /// Only this port of each device
    #[arg(long, value_name = "PORT")]
    ib_port: Option<u8>,
    /// The GID that jobs use; -1 chooses one
    #[arg(
        short = 'x',
        long,
        value_name = "INDEX",
        env = "NCCL_IB_GID_INDEX",
        default_value_t = -1,
        allow_negative_numbers = true,
        value_parser = clap::value_parser!(i16).range(-1..=255)
    )]
    gid_index: i16,
    /// The traffic class that jobs use: DSCP x 4, plus the ECN bits
    #[arg(long, value_name = "BYTE", env = "NCCL_IB_TC", default_value_t = TrafficClass::DATA.0)]
    tclass: u8,
    /// Also probes the path to this host, where roceccd or `rocecc doctor --listen` must run; may be repeated
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    peer: Vec<String>,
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
    let sysfs = Sysfs::from_env();
    let ports = args.ports(&sysfs)?;
    let peers = args.peer.iter().map(|name| path::resolve(name));
    let peers = peers.collect::<anyhow::Result<Vec<_>>>()?;
    let (gid, class) = (args.gid(), TrafficClass(args.tclass));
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
    for port in &ports {
        findings.add(port, [port::state(port, must_work)]);
        if is_usable(port) {
            let (found, device) = port::open(&sysfs, port, &gid);
            findings.add(port, found);
            findings.add(port, class::check(&sysfs, port, class));
            findings.add(port, process::placement(&sysfs, port));
            findings.add(port, daemon::check(port));
            devices.extend(device);
        }
    }
    findings.add("host", [process::memlock()]);
    findings.add("host", process::pinning());
    for &peer in &peers {
        let sources = path::sources(&devices, peer, !args.device.is_empty());
        if sources.is_empty() {
            findings.add(peer, [path::no_source(peer)]);
        }
        for device in sources {
            let subject = format!("{} to {peer}", device.port());
            findings.add(subject, path::check(device, peer, class));
        }
    }
    findings.print(args.json, args.strict)
}

impl Args {
    fn gid(&self) -> GidPreference {
        GidPreference {
            index: u8::try_from(self.gid_index).ok(),
            ..GidPreference::default()
        }
    }

    fn ports(&self, sysfs: &Sysfs) -> anyhow::Result<Vec<Port>> {
        let all = sysfs.ports();
        let exactly = |device: &String| DeviceFilter::exactly(device, self.ib_port);
        let mut filters: Vec<_> = self.device.iter().map(exactly).collect();
        if filters.is_empty() {
            let list = std::env::var("NCCL_IB_HCA").unwrap_or_default();
            let bad = |error| BadInput(format!("NCCL_IB_HCA: {error}"));
            filters.push(list.parse().map_err(bad)?);
        }
        let allows = |filter: &DeviceFilter, port: &Port| {
            filter.allows(port) && self.ib_port.is_none_or(|number| number == port.number)
        };
        let is_unmatched = |filter: &&DeviceFilter| !all.iter().any(|port| allows(filter, port));
        if let Some(filter) = filters
            .iter()
            .find(is_unmatched)
            .filter(|_| !all.is_empty())
        {
            let ports: Vec<_> = all.iter().map(Port::to_string).collect();
            let error = verbs::Error::NoMatch {
                wanted: match self.ib_port.filter(|_| self.device.is_empty()) {
                    Some(number) => format!("--ib-port {number}"),
                    None => filter.to_string(),
                },
                ports: ports.join(", "),
            };
            bail!(BadInput(error.to_string()));
        }
        let is_wanted = |port: &Port| filters.iter().any(|filter| allows(filter, port));
        Ok(all.into_iter().filter(is_wanted).collect())
    }
}

/// A failure from an error of the verbs wrapper, which gives the fault and then, after a full stop,
/// the next step.
fn failure(check: &'static str, error: &verbs::Error) -> Finding {
    let text = error.to_string();
    let (seen, fix) = text
        .split_once(". ")
        .unwrap_or((&text, "Look for the driver's reason in `dmesg`"));
    Finding::fail(check, seen, fix)
}
