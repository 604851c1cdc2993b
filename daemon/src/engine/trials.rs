//! What the loop does for trials: it tells the host the time of day, and passes on what it decides.

use std::time::{Duration, SystemTime};

use rocecc_core::trial::{Trial, Verdict};
use tracing::{info, warn};

use super::Engine;
use crate::trials::VERDICTS;

pub fn calendar() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl Engine {
    pub(super) fn read_calendar(&mut self) {
        self.host.set_calendar(calendar(), self.clock.now());
    }

    pub(super) fn start_trial(&mut self, job: &str, lasts: Duration) -> bool {
        self.read_calendar();
        self.host.start_trial(job, lasts, self.clock.now())
    }

    pub(super) fn resume_trials(&mut self, trials: Vec<Trial>) {
        self.read_calendar();
        trials.into_iter().for_each(|trial| _ = self.host.resume_trial(trial, self.clock.now()));
    }

    pub(super) fn on_trial_change(&mut self, job: String, verdict: Option<Verdict>) {
        self.signs.trials_changed.notify_one();
        let (Some(verdict), device) = (verdict, &self.device) else { return };
        match verdict {
            Verdict::Harm => {
                warn!("{device}: the trial of job {job:?} shows harm; it is now only observed")
            }
            Verdict::Gain => {
                info!("{device}: the trial of job {job:?} shows a gain; it stays enforced")
            }
            _ => return info!("{device}: the trial of job {job:?} has ended: {verdict}"),
        }
        let _ = VERDICTS.send((job, verdict));
    }
}
