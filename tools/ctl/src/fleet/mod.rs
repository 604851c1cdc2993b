//! The daemons that a command reads: this host's, or with `--hosts` those of many.

mod host_list;
mod remote;

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use rocecc_client::protocol::Request;
use rocecc_client::status::DeviceStatus;
use rocecc_client::topic::Topic;
use rocecc_client::{admin, run_dir};
use rocecc_core::units::Span;
use serde::Serialize;

use crate::BadInput;
use crate::daemons::Devices;
use host_list::Host;

const TIMES: std::ops::RangeInclusive<Span> = Span::millis(50)..=Span::secs(3_600);
/// A list in a sentence shows so many names, and counts the rest.
const NAMES_SHOWN: usize = 12;

#[derive(Clone, Debug, clap::Args)]
pub struct FleetArgs {
    #[command(flatten)]
    pub devices: Devices,
    /// Reads these hosts' daemons: names or addresses, a Slurm list such as gpu[001-064], or @FILE
    #[arg(long, value_name = "HOSTS")]
    pub hosts: Vec<String>,
    /// How long each of those hosts may take to answer
    #[arg(long, value_name = "TIME", default_value = "1.5s", value_parser = wall_time)]
    pub timeout: Duration,
}

/// A bare number counts seconds, as in top.
pub fn wall_time(text: &str) -> Result<Duration, String> {
    let span = match text.trim().parse() {
        Ok(seconds) => Span::from_secs_f64(seconds),
        Err(_) => text.parse::<Span>().map_err(|error| error.to_string())?,
    };
    let allowed = format!("allowed: {} to {}", TIMES.start(), TIMES.end());
    TIMES.contains(&span).then(|| span.into()).ok_or(allowed)
}

pub struct Fleet {
    devices: Devices,
    /// `None` for this host's own sockets.
    hosts: Option<Vec<Host>>,
    timeout: Duration,
}

/// One device's status.
#[derive(Serialize)]
pub struct Answer {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    #[serde(flatten)]
    pub status: DeviceStatus,
    #[serde(skip)]
    pub came_at: Instant,
}

impl Answer {
    /// `HOST/DEVICE`, or on this host the device alone.
    pub fn name(&self) -> String {
        let device = &self.status.device;
        self.host.as_ref().map_or(device.clone(), |host| format!("{host}/{device}"))
    }
}

/// A host or a device whose status is missing.
#[derive(Clone, Debug, Serialize)]
pub struct Unanswered {
    pub name: String,
    pub reason: String,
}

impl Fleet {
    pub fn new(FleetArgs { devices, hosts, timeout }: &FleetArgs) -> anyhow::Result<Self> {
        let hosts = match &hosts[..] {
            [] => devices.names().map(|_| None)?,
            lists => {
                Some(host_list::parse(lists).map_err(|it| BadInput(format!("--hosts: {it}")))?)
            }
        };
        Ok(Self { devices: devices.clone(), hosts, timeout: *timeout })
    }

    pub fn is_remote(&self) -> bool {
        self.hosts.is_some()
    }

    /// These hosts are not waited for again.
    pub fn give_up_on(&mut self, unanswered: &[Unanswered]) {
        let names: HashSet<_> = unanswered.iter().map(|it| &it.name).collect();
        self.hosts.iter_mut().for_each(|hosts| hosts.retain(|host| !names.contains(&host.name)));
    }

    pub fn ask(&self) -> (Vec<Answer>, Vec<Unanswered>) {
        self.ask_about(None)
    }

    pub fn ask_about(&self, topic: Option<Topic>) -> (Vec<Answer>, Vec<Unanswered>) {
        let (mut answers, mut unanswered) = (Vec::new(), Vec::new());
        let outcomes = match &self.hosts {
            Some(hosts) => self.ask_hosts(hosts, topic),
            None => self.ask_sockets(topic),
        };
        for outcome in outcomes {
            match outcome {
                Ok(answer) => answers.push(answer),
                Err(failure) => unanswered.push(failure),
            }
        }
        (answers, unanswered)
    }

    fn ask_sockets(&self, topic: Option<Topic>) -> Vec<Result<Answer, Unanswered>> {
        let request = || topic.map_or(Request::Status, Request::Read);
        let ask = |name: String| match admin::ask(&run_dir(), &name, request()) {
            Ok(status) => Ok(Answer { host: None, status, came_at: Instant::now() }),
            Err(error) => Err(Unanswered { name, reason: error.to_string() }),
        };
        match self.devices.names() {
            Ok(names) => names.into_iter().map(ask).collect(),
            Err(error) => {
                vec![Err(Unanswered { name: "this host".into(), reason: error.to_string() })]
            }
        }
    }

    fn ask_hosts(&self, hosts: &[Host], topic: Option<Topic>) -> Vec<Result<Answer, Unanswered>> {
        let (mut outcomes, mut seen) = (Vec::new(), HashSet::new());
        for (Host { name, .. }, answer) in
            hosts.iter().zip(remote::ask_all(hosts, topic, self.timeout))
        {
            let failure = |name, reason| Err(Unanswered { name, reason });
            let (mut host, came_at) = match answer {
                Ok(answer) => answer,
                Err(reason) => {
                    outcomes.push(failure(name.clone(), reason));
                    continue;
                }
            };
            host.devices.retain(|status| self.devices.includes(&status.device));
            host.failures.retain(|device, _| self.devices.includes(device));
            if host.devices.is_empty() && host.failures.is_empty() {
                outcomes.push(failure(name.clone(), "it serves no such device".into()));
            }
            for (device, reason) in host.failures {
                outcomes.push(failure(format!("{name}/{}", remote::printable(&device)), reason));
            }
            // A host that was named twice, as by its name and its address, counts once.
            host.devices.retain(|it| it.addresses.is_empty() || seen.insert(it.addresses.clone()));
            let answer = |status| Ok(Answer { host: Some(name.clone()), status, came_at });
            outcomes.extend(host.devices.into_iter().map(answer));
        }
        outcomes
    }
}

/// One line for each reason, which names all that have it.
pub fn describe(unanswered: &[Unanswered]) -> Vec<String> {
    let mut by_reason = BTreeMap::<&str, Vec<&str>>::new();
    for Unanswered { name, reason } in unanswered {
        by_reason.entry(reason).or_default().push(name);
    }
    by_reason.into_iter().map(|(reason, names)| format!("{}: {reason}", listed(&names))).collect()
}

/// The names with commas between them, or the first few and a count of the rest.
pub fn listed(names: &[impl AsRef<str>]) -> String {
    let shown = Vec::from_iter(names.iter().take(NAMES_SHOWN).map(AsRef::as_ref)).join(", ");
    match names.len().saturating_sub(NAMES_SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
