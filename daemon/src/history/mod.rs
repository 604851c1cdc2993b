//! A device's status at every [`TICK`] while it has a job, from which `rocecc why --since` reads.
//!
//! Ticks follow the time of day, so all hosts record at about the same moments.

mod store;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use rocecc_client::status::{DeviceStatus, Period, Timeline};
use rocecc_client::topic::{TICK, Topic};
use rocecc_core::control::Condition;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tracing::warn;

use crate::device::Device;
use crate::engine::{Command, Selection, calendar};
use crate::saved_settings::SavedSettings;
use store::Store;

pub const FILES: [&str; 2] = ["history.old", "history"];
/// Of one status: the stalled ones, and then those that have carried most.
const MAX_FLOWS: usize = 128;
/// The most periods of a timeline.
const PERIODS: u64 = 30;

/// What can be read of a tick without its status.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    jobs: Vec<JobSummary>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobSummary {
    /// See [`Topic::key_of`].
    pub job: u64,
    pub uid: u32,
    pub acked: u64,
    pub is_troubled: bool,
    /// The time of day at which its last process here ended.
    pub ended: Option<Duration>,
}

#[derive(Clone)]
pub struct History(Arc<Mutex<Store>>);

fn tick_at(time: Duration) -> u64 {
    time.as_secs() / TICK.as_secs()
}

impl History {
    pub fn new(saved: &SavedSettings) -> Self {
        Self(Arc::new(Mutex::new(Store::new(FILES.map(|it| saved.beside(it)), store::MAX_LEN))))
    }

    async fn with<T: Default + Send + 'static>(
        &self,
        work: impl FnOnce(&mut Store) -> T + Send + 'static,
    ) -> T {
        let store = self.0.clone();
        let work = move || work(&mut store.lock().unwrap_or_else(PoisonError::into_inner));
        spawn_blocking(work).await.unwrap_or_default()
    }

    /// With `only`, just if the job is that user's.
    pub async fn timeline(&self, job: u64, since: Duration, only: Option<u32>) -> Timeline {
        let now = calendar();
        let summaries =
            self.with(move |store| store.summaries(tick_at(now.saturating_sub(since)))).await;
        let is_its = |it: &JobSummary| it.job == job && only.is_none_or(|uid| uid == it.uid);
        let of_job = summaries
            .into_iter()
            .filter_map(|(tick, it)| Some((tick, it.jobs.into_iter().find(is_its)?)));
        timeline(
            &Vec::from_iter(of_job),
            (since.as_secs() / TICK.as_secs()).div_ceil(PERIODS).max(1),
            now,
        )
    }

    pub async fn status_at(&self, tick: u64) -> Option<DeviceStatus> {
        self.with(move |store| store.status_at(tick)).await
    }
}

/// Each period has up to `step` ticks.
fn timeline(ticks: &[(u64, JobSummary)], step: u64, now: Duration) -> Timeline {
    let mut periods = BTreeMap::<u64, Period>::new();
    for [(from, before), (to, after)] in ticks.array_windows() {
        if before.ended.or(after.ended).is_none() && *to == from + 1 {
            let period =
                periods.entry(from / step).or_insert(Period { from: *from, ..Period::default() });
            period.to = *to;
            period.bytes += after.acked.saturating_sub(before.acked);
            period.troubled_at = if after.is_troubled { Some(*to) } else { period.troubled_at };
        }
    }
    let ended = ticks.last().and_then(|(_, last)| last.ended);
    let ended_s_ago = ended.map(|at| now.saturating_sub(at).as_secs_f64());
    Timeline { now: tick_at(now), step, periods: periods.into_values().collect(), ended_s_ago }
}

pub async fn record(device: Arc<Device>) {
    let mut has_failed = false;
    loop {
        let now = calendar();
        let tick = tick_at(now) + 1;
        sleep(Duration::from_secs(tick * TICK.as_secs()) - now).await;
        let Ok(mut jobs) = device.engine.ask(Command::Totals).await else { continue };
        if jobs.is_empty() {
            device.engine.signs.joined.notified().await;
            continue;
        }
        let Ok(status) = device.describe(Selection { only: None, most_flows: MAX_FLOWS }).await
        else {
            continue;
        };
        jobs.iter_mut().for_each(|it| it.is_troubled = is_troubled(&status, it.job));
        let failure = device
            .history
            .with(move |store| store.append(tick, &Summary { jobs }, &status).err())
            .await;
        if let (Some(error), false) = (&failure, has_failed) {
            warn!("{}: cannot record the history: {error}", device.name);
        }
        has_failed = failure.is_some();
    }
}

/// Whether one of its flows has come to harm, or has a peer to which a path is bad.
fn is_troubled(status: &DeviceStatus, job: u64) -> bool {
    let mut flows =
        status.jobs.iter().filter(|it| Topic::key_of(&it.job) == job).flat_map(|it| &it.flows);
    let paths = status.survey.iter().flat_map(|survey| &survey.paths);
    let bad = Vec::from_iter(paths.filter(|path| path.is_bad()).map(|path| path.peer));
    flows.any(|flow| {
        status.health_of(flow).condition != Condition::Normal || bad.contains(&flow.peer)
    })
}
