//! Runs [trials](crate::trial). Each device judges its own traffic, which in a synchronous job has
//! the job's pace. A verdict spreads along the job's connections, so that all end in the same mode.
//!
//! Harm ends a trial as soon as it is sure. A gain is taken only at the end, when its size is known.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use super::{Dropped, HEARTBEAT_INTERVAL, Host, Kind, Output, Process};
use crate::control::FlowId;
use crate::control::interleave::JobKey;
use crate::control::rule::matches;
use crate::pacer::Progress;
use crate::trial::{
    Arms, Estimate, LEAST_EFFECT, MAX_TRIALS, Meter, Outcome, Results, Schedule, Slot, Trial,
    Verdict,
};
use crate::units::{Bytes, Time};
use crate::wire::{Message, TrialNews};

/// For each trial, at once and then at each heartbeat.
const MESSAGES_AT_ONCE: usize = 32;
/// Any of a job's many devices can end its trial, so harm must still show after one more pair of slots.
const HARMFUL_LOOKS: u32 = 3;
/// Less than this, such as a clear-to-send, neither ends a pause nor keeps a flow busy.
const SMALL: Bytes = Bytes::kib(1);

pub(super) struct Trials {
    all: Vec<Entry>,
    /// A time of day, and the host's own time at that moment.
    calendar: (Duration, Time),
    pub deadline: Time,
    pub is_measuring: bool,
}

struct Entry {
    trial: Trial,
    key: JobKey,
    /// The slot under way, and its meter once it has settled.
    slot: Option<(u64, Option<Meter>)>,
    /// Each peer's last word, and how far ahead of it this host's calendar was, in seconds.
    heard: BTreeMap<IpAddr, (TrialNews, f64)>,
    untold: BTreeSet<IpAddr>,
    harmful_looks: u32,
}

impl Default for Trials {
    fn default() -> Self {
        let calendar = Default::default();
        Self { all: Vec::new(), calendar, deadline: Time::NEVER, is_measuring: false }
    }
}

impl Trials {
    /// What a trial sets the job's `observe_only` to, above any rule.
    pub fn observes(&self, job: &str) -> Option<bool> {
        self.all.iter().find(|entry| entry.trial.job == job)?.observes()
    }
}

impl Entry {
    fn schedule(&self) -> Schedule {
        Schedule::new(self.key, self.trial.results.lasts)
    }

    fn observes(&self) -> Option<bool> {
        match &self.slot {
            Some((slot, _)) => Some(!self.schedule().is_enforced(*slot)),
            None => self.trial.results.leaves_observed(),
        }
    }

    fn own(&self) -> Arms {
        self.estimate().map(|it| it.goodput).unwrap_or_default()
    }

    fn nearby(&self) -> Arms {
        self.heard.values().map(|(news, _)| news.own).chain([self.own()]).sum()
    }

    fn estimate(&self) -> Option<Estimate> {
        Estimate::of(self.trial.results.pairs().map(|(_, arms)| arms))
    }

    /// Senders that do not wait for each other may only trade bandwidth. So a gain or a harm counts
    /// only if the sums over this device's and its peers' neighbours show it too.
    fn verdict(&self) -> Verdict {
        let sums = self.heard.values().map(|(news, _)| news.nearby).chain([self.nearby()]);
        let mut changes = sums.filter_map(Arms::difference);
        match self.estimate().map(|it| it.verdict()).unwrap_or_default() {
            Verdict::Gain if changes.any(|it| it < LEAST_EFFECT / 2.0) => Verdict::Unknown,
            Verdict::Harm if changes.any(|it| it > -LEAST_EFFECT / 2.0) => Verdict::Unknown,
            verdict => verdict,
        }
    }

    fn news(&self, calendar: Duration) -> TrialNews {
        let outcome = self.trial.results.outcome;
        let verdict = outcome.map(|it| (it.verdict, calendar.saturating_sub(it.at)));
        TrialNews { job: self.key.get(), calendar, verdict, own: self.own(), nearby: self.nearby() }
    }
}

impl<T: Copy> Host<T> {
    /// Call it before the first trial, and now and then while one runs.
    pub fn set_calendar(&mut self, since_epoch: Duration, now: Time) {
        self.trials.calendar = (since_epoch, now);
        if self.trials.deadline != Time::NEVER {
            self.trials.deadline = now;
        }
    }

    fn calendar(&self, now: Time) -> Duration {
        let (then, at) = self.trials.calendar;
        then + Duration::from((now - at).scale(self.settings.dilation))
    }

    pub fn trials(&self) -> impl Iterator<Item = &Trial> {
        self.trials.all.iter().map(|entry| &entry.trial)
    }

    /// It replaces the job's earlier trial. False if [`MAX_TRIALS`] others still matter.
    pub fn start_trial(&mut self, job: &str, lasts: Duration, now: Time) -> bool {
        let results = Results { started: self.calendar(now), lasts, ..Results::default() };
        self.resume_trial(Trial { job: job.into(), uid: None, results }, now)
    }

    /// The same, for one that an earlier daemon saved.
    pub fn resume_trial(&mut self, trial: Trial, now: Time) -> bool {
        let (job, key) = (trial.job.clone(), JobKey::of(&trial.job));
        self.trials.all.retain(|entry| entry.key != key);
        if self.trials.all.len() >= MAX_TRIALS {
            let is_over = |entry: &Entry| {
                let has_ended_with_job = self.processes_of(entry.key).next().is_none();
                entry.observes().is_none()
                    || (!entry.trial.results.is_running() && has_ended_with_job)
            };
            let Some(oldest) = self.trials.all.iter().position(is_over) else { return false };
            self.trials.all.remove(oldest);
        }
        let (heard, untold) = Default::default();
        self.trials.all.push(Entry { trial, key, slot: None, heard, untold, harmful_looks: 0 });
        self.run_trials(now);
        self.apply_trial(&job, now);
        self.outputs.push_back(Output::Trial(job, None));
        true
    }

    /// An operator has chosen the mode of the jobs that match `pattern`. False if none had a trial.
    pub fn overrule_trials(&mut self, pattern: &str, now: Time) -> bool {
        let mut jobs = Vec::new();
        for entry in &mut self.trials.all {
            let has_effect = entry.observes().is_some();
            if has_effect && matches(pattern, &entry.trial.job) {
                (entry.trial.results.is_overruled, entry.slot) = (true, None);
                entry.untold.clear();
                jobs.push(entry.trial.job.clone());
            }
        }
        jobs.iter().for_each(|job| self.apply_trial(job, now));
        self.outputs.extend(jobs.iter().map(|job| Output::Trial(job.clone(), None)));
        !jobs.is_empty()
    }

    /// Another device of this machine has reached a verdict.
    pub fn share_verdict(&mut self, job: &str, verdict: Verdict, now: Time) {
        if let Some(index) = self.trials.all.iter().position(|entry| entry.trial.job == job) {
            self.adopt(index, (verdict, Duration::ZERO), now);
        }
    }

    fn processes_of(&self, key: JobKey) -> impl Iterator<Item = &Process> {
        self.processes.iter().map(|(_, process)| process).filter(move |it| it.name_key == key)
    }

    fn peers_of(&self, key: JobKey) -> BTreeSet<IpAddr> {
        let flows = self.flows.ids().into_iter().map(|id| &self.flows[id]);
        let own =
            flows.filter(|it| it.address.is_some() && self.processes[it.process].name_key == key);
        own.map(|flow| flow.ends()).filter(|(own, peer)| own != peer).map(|it| it.1).collect()
    }

    fn apply_trial(&mut self, job: &str, now: Time) {
        let mut changed = BTreeSet::new();
        for (id, process) in self.processes.iter_mut().filter(|(_, it)| it.job == job) {
            let before = process.rule.observe_only;
            process.take_rules(&self.settings, &self.trials);
            if process.rule.observe_only != before {
                changed.insert(id);
                self.outputs.push_back(Output::Limits(id));
            }
        }
        for id in self.flows.ids() {
            if changed.contains(&self.flows[id].process) {
                self.apply_rules(id, now);
            }
        }
    }

    /// `growth` is what the flow's last report added.
    #[cold]
    pub(super) fn measure_trial(
        &mut self,
        id: FlowId,
        report: &Progress,
        growth: &Progress,
        now: Time,
    ) {
        let key = self.processes[self.flows[id].process].name_key;
        if let Some(entry) = self.trials.all.iter_mut().find(|entry| entry.key == key)
            && let Some((_, Some(meter))) = &mut entry.slot
            && growth.sent.max(growth.acked).max(report.backlog) >= SMALL
        {
            meter.count(growth.acked, report.backlog + (report.sent - report.acked) < SMALL, now);
        }
    }

    pub(super) fn run_trials(&mut self, now: Time) {
        let calendar = self.calendar(now);
        self.trials.deadline = Time::NEVER;
        for index in 0..self.trials.all.len() {
            if let Some(next) = self.advance_trial(index, calendar, now) {
                // A microsecond keeps rounding from waking it just too soon.
                let wait = next.saturating_sub(calendar) + Duration::from_micros(1);
                self.trials.deadline =
                    self.trials.deadline.min(now + self.settings.to_fabric(wait));
            }
            self.tell_peers(index, now);
        }
        let is_measuring = |entry: &Entry| matches!(entry.slot, Some((_, Some(_))));
        self.trials.is_measuring = self.trials.all.iter().any(is_measuring);
    }

    /// Returns the time of day of its next step.
    fn advance_trial(&mut self, index: usize, calendar: Duration, now: Time) -> Option<Duration> {
        let entry = self.trials.all.get(index).filter(|it| it.trial.results.is_running())?;
        let (schedule, job) = (entry.schedule(), entry.trial.job.clone());
        let (slot, results) = (schedule.slot_at(calendar), &entry.trial.results);
        let ends = results.started.saturating_add(results.lasts);
        if entry.slot.as_ref().is_none_or(|(current, _)| *current != slot) {
            self.end_slot(index, slot, now);
            self.apply_trial(&job, now);
            self.outputs.push_back(Output::Trial(job, None));
        }
        // The peers' word on the last slot has come by the time that this one has settled.
        let settles = schedule.start_of(slot) + schedule.settling();
        let entry = &mut self.trials.all[index];
        let is_due = calendar >= settles && matches!(entry.slot, Some((_, None)));
        if is_due || calendar >= ends {
            let length = self.settings.to_fabric(schedule.slot - schedule.settling());
            entry.slot = Some((slot, Some(Meter::new(now, length))));
            let verdict = entry.verdict();
            entry.harmful_looks =
                if verdict == Verdict::Harm { entry.harmful_looks + 1 } else { 0 };
            if entry.harmful_looks >= HARMFUL_LOOKS || calendar >= ends {
                self.conclude(index, Outcome { verdict, at: calendar }, now);
                return None;
            }
        }
        Some(ends.min(if calendar < settles { settles } else { schedule.start_of(slot + 1) }))
    }

    fn end_slot(&mut self, index: usize, next: u64, now: Time) {
        let key = self.trials.all[index].key;
        let process = self.processes_of(key).map(|it| (it.uid, it.nccl)).max_by_key(|it| it.1);
        let peers = self.peers_of(key);
        let entry = &mut self.trials.all[index];
        let (schedule, results) = (entry.schedule(), &mut entry.trial.results);
        if let (Some((number, Some(meter))), Some((uid, nccl))) = (entry.slot.replace((next, None)), process)
            // A slot that began before the trial, or in which the calendar was stepped, is not whole.
            && schedule.start_of(number) >= results.started
            && number + 1 == next
            && results.slots.last().is_none_or(|last| last.number < number)
        {
            let (bytes_per_s, iteration_bytes) = meter.finish(now);
            let is_enforced = schedule.is_enforced(number);
            results.slots.push(Slot { number, is_enforced, bytes_per_s, iteration_bytes });
            (entry.trial.uid, results.nccl) = (Some(uid), nccl);
        }
        entry.heard.retain(|peer, _| peers.contains(peer));
        let mut offsets = Vec::from_iter(entry.heard.values().map(|(_, ahead)| *ahead));
        offsets.sort_by(|a, b| a.abs().total_cmp(&b.abs()));
        let usual = offsets.get(offsets.len().saturating_sub(1) / 2).copied();
        results.clock_ahead_s = usual.or(results.clock_ahead_s);
        if entry.untold.is_empty() {
            entry.untold = peers;
        }
    }

    fn conclude(&mut self, index: usize, outcome: Outcome, now: Time) {
        let peers = self.peers_of(self.trials.all[index].key);
        let entry = &mut self.trials.all[index];
        (entry.trial.results.outcome, entry.slot, entry.untold) = (Some(outcome), None, peers);
        let job = entry.trial.job.clone();
        self.apply_trial(&job, now);
        self.outputs.push_back(Output::Trial(job, Some(outcome.verdict)));
    }

    /// Takes over a verdict that changes the job's mode, unless it is of an earlier trial. Harm
    /// outweighs a gain.
    fn adopt(&mut self, index: usize, (verdict, age): (Verdict, Duration), now: Time) {
        let (at, results) =
            (self.calendar(now).saturating_sub(age), &self.trials.all[index].trial.results);
        let outweighs = match results.outcome.map(|it| it.verdict) {
            Some(Verdict::Harm) => false,
            Some(Verdict::Gain) => verdict == Verdict::Harm,
            _ => matches!(verdict, Verdict::Gain | Verdict::Harm),
        };
        // A trial that ended long ago is not this one either.
        let is_current =
            at > results.started && at < results.started.saturating_add(results.lasts * 2);
        if outweighs && is_current && !results.is_overruled {
            self.conclude(index, Outcome { verdict, at }, now);
            self.tell_peers(index, now);
        }
    }

    fn tell_peers(&mut self, index: usize, now: Time) {
        let calendar = self.calendar(now);
        let entry = &mut self.trials.all[index];
        let peers =
            Vec::from_iter(std::iter::from_fn(|| entry.untold.pop_first()).take(MESSAGES_AT_ONCE));
        if !entry.untold.is_empty() {
            let next = now + self.settings.to_fabric(HEARTBEAT_INTERVAL);
            self.trials.deadline = self.trials.deadline.min(next);
        }
        if !peers.is_empty() {
            let news = entry.news(calendar);
            peers.into_iter().for_each(|peer| self.send_news(peer, news));
        }
    }

    fn send_news(&mut self, peer: IpAddr, news: TrialNews) {
        self.send_udp(self.flows.address_toward(peer), Kind::Trial, peer, Message::Trial(news));
    }

    pub(super) fn on_trial_news(
        &mut self,
        from: IpAddr,
        news: TrialNews,
        now: Time,
    ) -> Result<Kind, Dropped> {
        // This host may have missed the command.
        let index =
            self.trials.all.iter().position(|it| it.key.get() == news.job).ok_or(Dropped::Late)?;
        let key = self.trials.all[index].key;
        let is_of_job = |id: FlowId| self.processes[self.flows[id].process].name_key == key;
        if !self.flows.toward(from).any(is_of_job) {
            return Err(Dropped::Stranger);
        }
        let calendar = self.calendar(now);
        let entry = &mut self.trials.all[index];
        entry.heard.insert(from, (news, calendar.as_secs_f64() - news.calendar.as_secs_f64()));
        match news.verdict {
            Some(verdict) => self.adopt(index, verdict, now),
            // The peer has not heard.
            None if entry.trial.results.leaves_observed().is_some() => {
                let answer = entry.news(calendar);
                self.send_news(from, answer);
            }
            None => {}
        }
        Ok(Kind::Trial)
    }
}
