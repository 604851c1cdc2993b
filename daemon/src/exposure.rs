//! The `/status` page, which `rocecc --hosts` reads. It shows only what the key `expose` allows.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Bytes;
use axum::http::StatusCode;
use rocecc_client::config::Exposure;
use rocecc_client::status::{CapStatus, DeviceStatus, HIDDEN_UID, HostStatus, JobStatus};
use rocecc_client::topic::{THIS_JOB, Topic};
use tokio::sync::Mutex;
use tokio::task::JoinSet;

use crate::device::Device;
use crate::service::Roster;

/// A status takes the control loops' time, so however many ask, they make one in this time.
const REUSED_FOR: Duration = Duration::from_millis(50);
const REFUSAL: &str = "its roceccd does not expose its flows; set expose = \"flows\" in its config";

type Question = (Exposure, Option<Topic>);

pub struct StatusPage {
    roster: Roster,
    latest: Mutex<Option<(Instant, Question, Bytes)>>,
}

impl StatusPage {
    pub fn new(roster: Roster) -> Self {
        Self { roster, latest: Mutex::default() }
    }

    pub async fn json(&self, topic: Option<Topic>) -> Result<Bytes, (StatusCode, &'static str)> {
        let mut latest = self.latest.lock().await;
        let devices = self.roster.borrow().clone();
        let exposure = match devices.first().map(|device| device.config().expose) {
            None => return Err((StatusCode::SERVICE_UNAVAILABLE, "it has no RoCE device")),
            Some(Exposure::None) => return Err((StatusCode::FORBIDDEN, REFUSAL)),
            Some(exposure) => exposure,
        };
        let is_fresh = |(made_at, under, _): &&(Instant, Question, Bytes)| {
            made_at.elapsed() < REUSED_FOR && *under == (exposure, topic)
        };
        if let Some((.., json)) = latest.as_ref().filter(is_fresh) {
            return Ok(json.clone());
        }
        let mut host = gather(devices, topic).await;
        host.devices.iter_mut().for_each(hide_past_jobs);
        if exposure != Exposure::All {
            host.devices.iter_mut().for_each(hide_users);
        }
        let json = Bytes::from(rocecc_client::protocol::line(&host));
        *latest = Some((Instant::now(), (exposure, topic), json.clone()));
        Ok(json)
    }
}

/// Asks all at once, so that several hung loops take no longer than one.
async fn gather(devices: Vec<Arc<Device>>, topic: Option<Topic>) -> HostStatus {
    let ask = |device: Arc<Device>| async move { (device.read(None, topic).await, device) };
    let mut answers = JoinSet::from_iter(devices.into_iter().map(ask)).join_all().await;
    answers.sort_by(|a, b| a.1.name.cmp(&b.1.name));
    let mut host = HostStatus::default();
    for (answer, device) in answers {
        match answer {
            Ok(status) => host.devices.push(status),
            Err(reason) => drop(host.failures.insert(device.name.clone(), reason)),
        }
    }
    host
}

pub fn without_flows(status: &mut DeviceStatus) {
    (status.jobs, status.health, status.hidden_flows) = Default::default();
    status.survey.iter_mut().for_each(|survey| *survey = Default::default());
}

/// A recorded status with no name in it, since those jobs and rules may be gone. With `only`, it has
/// no other user's flows either.
pub fn as_past(mut status: DeviceStatus, job: u64, only: Option<u32>) -> DeviceStatus {
    let is_hidden = |process: &mut JobStatus| only.is_some_and(|uid| uid != process.uid);
    for flow in status.jobs.extract_if(.., is_hidden).flat_map(|process| process.flows) {
        status.health.remove(&flow.qpn);
        status.hidden_flows += 1;
    }
    status.survey.take_if(|_| only.is_some());
    let name = |name: &str| match Topic::key_of(name) {
        key if key == job => THIS_JOB.into(),
        key => format!("#{:04x}", key as u16),
    };
    status.jobs.iter_mut().for_each(|process| process.job = name(&process.job));
    (status.settings.policy, status.configured.policy, status.trials) = Default::default();
    hide_users(&mut status);
    for health in status.health.values_mut() {
        if let Some(CapStatus::Rule(rule)) = &mut health.cap {
            rule.job = rule.job.take().map(|_| "(hidden)".into());
        }
    }
    status
}

fn hide_past_jobs(status: &mut DeviceStatus) {
    status.trials.retain(|trial| status.jobs.iter().any(|process| process.job == trial.job));
}

fn hide_users(status: &mut DeviceStatus) {
    let hide = |user: &mut Option<String>| *user = user.take().map(|_| "(hidden)".into());
    let rules = status.settings.policy.iter_mut().chain(&mut status.configured.policy);
    rules.for_each(|rule| hide(&mut rule.user));
    for process in &mut status.jobs {
        (process.uid, process.pid) = (HIDDEN_UID, None);
    }
    for health in status.health.values_mut() {
        if let Some(CapStatus::Rule(rule)) = &mut health.cap {
            hide(&mut rule.user);
        }
    }
    // These are sentences, which may name a user.
    status.overrides.clear();
    status.warnings.clear();
}
