//! `interleave = "priority"`: how daemons give different jobs different traffic classes.
//!
//! A QP's class is fixed when it connects, so the choice comes first. A daemon announces a new job,
//! listens briefly, and then hands the least used classes to the jobs that have none, in the order
//! of their keys. Daemons that heard the same announcements choose alike.

use super::announcement::JobKey;
use crate::control::Settings;
use crate::units::{Span, Time};
use std::collections::BTreeMap;

/// A class is announced again this often, and forgotten after three silences.
pub const REFRESH: Span = Span::secs(10);
const LIFETIME: Span = Span::secs(35);
/// Further jobs are not heard.
const MAX_JOBS: usize = 4096;

/// How long to listen: a round trip to any other daemon.
pub fn settling_time(settings: &Settings) -> Span {
    Span::micros(20) + settings.patience
}

#[derive(Default)]
pub struct Classes {
    jobs: BTreeMap<JobKey, (Option<u8>, Time)>,
}

impl Classes {
    pub fn record(&mut self, job: JobKey, class: Option<u8>, now: Time) {
        if self.jobs.len() >= MAX_JOBS {
            self.expire(now);
        }
        let known = self.jobs.get(&job).map(|(class, _)| *class);
        if known.is_some() || self.jobs.len() < MAX_JOBS {
            self.jobs.insert(job, (class.or(known.flatten()), now));
        }
    }

    fn expire(&mut self, now: Time) {
        self.jobs.retain(|_, (_, heard)| now - *heard < LIFETIME);
    }

    /// None if the operator listed no classes.
    pub fn choose(&mut self, job: JobKey, allowed: &[u8], now: Time) -> Option<u8> {
        self.expire(now);
        let claimed = self.jobs.get(&job).and_then(|(class, _)| *class);
        if let Some(class) = claimed.filter(|class| allowed.contains(class)) {
            return Some(class);
        }
        let users = |class: u8| self.jobs.values().filter(|(used, _)| *used == Some(class)).count();
        let mut loads: Vec<_> = allowed.iter().map(|&class| (users(class), class)).collect();
        let ahead = self.jobs.range(..job).filter(|(_, (class, _))| class.is_none()).count();
        (0..=ahead).try_fold(0, |_, _| {
            let (users, class) = loads.iter_mut().min_by_key(|(users, _)| *users)?;
            *users += 1;
            Some(*class)
        })
    }
}
