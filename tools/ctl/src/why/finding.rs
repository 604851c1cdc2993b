//! One place where a job waits, and how it is printed.

use std::collections::BTreeMap;
use std::fmt;

use rocecc_core::units::Rate;
use serde::Serialize;

use crate::fleet::listed;
use crate::status::hours_and_minutes;

/// The text shows so many of the jobs that fill a place.
const JOBS_SHOWN: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Place {
    Member,
    Cap,
    Gate,
    OwnHost,
    ReceiverPort,
    Fabric,
    Link,
    Loss,
    Peer,
}

impl Place {
    pub fn is_in_network(self) -> bool {
        !matches!(self, Self::Member | Self::Peer)
    }
}

#[derive(Debug, Serialize)]
pub struct Finding {
    /// For a finding from the history.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ago_s: Option<u64>,
    pub place: Place,
    /// Devices; for a link, its ends; and for the fabric, `FROM to TO`.
    pub at: Vec<String>,
    /// How many of the job's flows wait there.
    pub flows: usize,
    pub seen: String,
    /// The fastest first.
    pub culprits: Vec<Culprit>,
    pub remedy: String,
}

/// Traffic from one device that shares the place.
#[derive(Clone, Debug, Serialize)]
pub struct Culprit {
    /// `None` for traffic that is not paced.
    pub job: Option<String>,
    pub from: String,
    pub rate_bps: f64,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = match self.place {
            Place::Member => "for its member on",
            Place::Cap => "at a cap on",
            Place::Gate => "for its time slot on",
            Place::OwnHost => "in its own host, at",
            Place::ReceiverPort => "at the port of the receiver",
            Place::Fabric => "in the fabric, from",
            Place::Link => "on",
            Place::Loss => "for lost packets from",
            Place::Peer => "for its dead peer",
        };
        let place = match self.ago_s {
            Some(ago) => format!("{} ago it waited {place}", hours_and_minutes(ago)),
            None => format!("It waits {place}"),
        };
        match self.place {
            Place::Link => writeln!(f, "{place} {}.", self.seen)?,
            _ => writeln!(f, "{place} {}: {}.", listed(&self.at), self.seen)?,
        }
        let mut by_job = BTreeMap::<_, (Rate, Vec<&str>)>::new();
        for Culprit { job, from, rate_bps } in &self.culprits {
            let (rate, devices) = by_job.entry(job).or_default();
            *rate = *rate + Rate::bps(*rate_bps);
            devices.push(from);
        }
        let mut jobs = Vec::from_iter(by_job);
        jobs.sort_by(|(_, (a, _)), (_, (b, _))| b.as_bps().total_cmp(&a.as_bps()));
        for (job, (rate, devices)) in jobs.iter().take(JOBS_SHOWN) {
            let who = job.as_ref().map_or("unpaced traffic".into(), |job| format!("job {job}"));
            writeln!(f, "  beside: {who}, {rate:.1} from {}", listed(devices))?;
        }
        if jobs.len() > JOBS_SHOWN {
            writeln!(f, "  beside: {} more jobs", jobs.len() - JOBS_SHOWN)?;
        }
        writeln!(f, "  remedy: {}.", self.remedy)
    }
}

/// A job's name as one word of a shell command, since its owner chose it and an operator pastes it.
pub fn quoted(name: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
    if name.chars().all(is_plain) {
        name.into()
    } else {
        format!("'{}'", name.replace('\'', r"'\''"))
    }
}
