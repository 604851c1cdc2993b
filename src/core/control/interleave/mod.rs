//! Makes periodic jobs that share a link take turns on it.
//!
//! The remedies are those of Rajasekaran et al., "Congestion Control in Machine Learning Clusters"
//! (HotNets 2022). How a job's rhythm is learnt and how daemons agree are our own design:
//! `docs/how-it-works.md` outlines both.

mod announcement;
mod boost;
mod classes;
mod rhythm;
mod slots;
mod turns;

pub use announcement::JobKey;
pub(super) use boost::Boost;
pub use rhythm::{ROOM_TOLERANCE, Rhythm, SILENT_RTTS};
pub use slots::{PATIENCE, RIVALRY, SLACK, SLOWED};
pub use turns::LOCKED_PHASES;
pub use turns::Turns;

pub use super::Interleave;
use super::{FlowId, Output, Settings};
use crate::pacer::Timers;
use crate::units::{Bytes, Span, Time};
use announcement::{Announcement, News};
use classes::Classes;
use rhythm::Learner;
use slots::{Planner, Rivals};
use std::collections::{BTreeSet, HashMap, VecDeque};

/// A job's number on its device. Numbers are used again once all of a job's processes have left.
pub type JobId = usize;

/// What one report changed about a flow.
#[derive(Debug, Clone, Copy)]
pub(super) struct Traffic {
    pub acked: Bytes,
    /// What was queued or in flight before the report, and after it.
    pub outstanding_before: Bytes,
    pub outstanding: Bytes,
    pub rtt: Option<Span>,
    pub base_rtt: Span,
}

struct Job {
    key: JobKey,
    processes: usize,
    flows: BTreeSet<FlowId>,
    learner: Learner,
    planner: Planner,
    class: Option<u8>,
    /// When to choose the class, or to announce it again.
    class_due: Time,
}

#[derive(Default)]
pub(super) struct Interleaver {
    jobs: Vec<Option<Job>>,
    free: Vec<JobId>,
    by_key: HashMap<JobKey, JobId>,
    timers: Timers,
    classes: Classes,
    rivals: Rivals,
    /// Flows whose gate has moved.
    regated: Vec<FlowId>,
}

type Outputs = VecDeque<Output>;

impl Interleaver {
    pub fn configure(&mut self, settings: &Settings) {
        if settings.interleave != Interleave::Schedule {
            self.jobs.iter_mut().flatten().for_each(|job| job.planner = Planner::default());
        }
    }

    pub fn join(
        &mut self,
        name: &str,
        settings: &Settings,
        now: Time,
        outputs: &mut Outputs,
    ) -> JobId {
        let key = JobKey::of(name);
        let id =
            *self.by_key.entry(key).or_insert_with(|| self.free.pop().unwrap_or(self.jobs.len()));
        if id == self.jobs.len() {
            self.jobs.push(None);
        }
        let job = self.jobs[id].get_or_insert_with(|| Job {
            key,
            processes: 0,
            flows: BTreeSet::new(),
            learner: Learner::default(),
            planner: Planner::default(),
            class: None,
            class_due: Time::NEVER,
        });
        job.processes += 1;
        if settings.interleave == Interleave::Priority {
            if let Some(class) = job.class {
                outputs.push_back(Output::Class(id, class));
            } else if job.class_due == Time::NEVER {
                job.class_due = now + classes::settling_time(settings);
                self.timers.set(id, job.class_due);
                self.announce(
                    Announcement { job: key, news: News::Class(None) },
                    settings,
                    now,
                    outputs,
                );
            }
        }
        id
    }

    pub fn leave(&mut self, id: JobId) {
        let Some(Some(job)) = self.jobs.get_mut(id) else {
            return;
        };
        job.processes -= 1;
        if job.processes == 0 {
            self.by_key.remove(&job.key);
            self.jobs[id] = None;
            self.free.push(id);
            self.timers.set(id, Time::NEVER);
        }
    }

    pub fn attach(&mut self, id: JobId, flow: FlowId) {
        if let Some(Some(job)) = self.jobs.get_mut(id) {
            job.flows.insert(flow);
        }
    }

    pub fn detach(&mut self, id: JobId, flow: FlowId, outstanding: Bytes) {
        if let Some(Some(job)) = self.jobs.get_mut(id) {
            job.flows.remove(&flow);
            job.learner.abandon(outstanding);
        }
    }

    pub fn rhythm(&self, id: JobId) -> Option<Rhythm> {
        self.jobs.get(id)?.as_ref()?.learner.rhythm()
    }

    /// The time before which the job's next phase must not begin.
    #[inline]
    pub fn gate(&self, id: JobId) -> Time {
        self.jobs.get(id).and_then(Option::as_ref).map_or(Time::ZERO, |job| job.planner.gate())
    }

    #[inline]
    pub fn pop_regated(&mut self) -> Option<FlowId> {
        self.regated.pop()
    }

    /// Learns from a flow's report, and returns the phase's progress if that should set how hard
    /// the flow pushes.
    #[inline]
    pub fn on_traffic(
        &mut self,
        id: JobId,
        traffic: &Traffic,
        settings: &Settings,
        now: Time,
        outputs: &mut Outputs,
    ) -> Option<f64> {
        let job = self.jobs.get_mut(id)?.as_mut()?;
        let began = job.learner.on_traffic(traffic, job.planner.gate(), now);
        match settings.interleave {
            Interleave::Unfair => {
                let leaves_room = job.learner.leaves_room(settings.link_rate);
                return job.learner.phase_progress().filter(|_| leaves_room);
            }
            Interleave::Schedule => {
                self.timers.set(id, job.learner.phase_ends_at());
                if began {
                    let slot = job.planner.begin(&job.learner, now);
                    self.announce_slot(id, slot, settings, now, outputs);
                }
            }
            Interleave::Off | Interleave::Priority => {}
        }
        None
    }

    pub fn deadline(&mut self) -> Time {
        self.timers.earliest()
    }

    pub fn on_timer(&mut self, settings: &Settings, now: Time, outputs: &mut Outputs) {
        while let Some(id) = self.timers.pop_due(now) {
            match settings.interleave {
                Interleave::Priority => self.claim_class(id, settings, now, outputs),
                Interleave::Schedule => self.reserve(id, settings, now, outputs),
                Interleave::Off | Interleave::Unfair => {}
            }
        }
    }

    fn claim_class(&mut self, id: JobId, settings: &Settings, now: Time, outputs: &mut Outputs) {
        let Some(job) = &mut self.jobs[id] else {
            return;
        };
        if job.class.is_none() {
            job.class = self.classes.choose(job.key, &settings.classes, now);
            outputs.extend(job.class.map(|class| Output::Class(id, class)));
        }
        job.class_due = now + classes::REFRESH;
        self.timers.set(id, job.class_due);
        let announcement = Announcement { job: job.key, news: News::Class(job.class) };
        self.announce(announcement, settings, now, outputs);
    }

    /// The job's phase is over: plans the next.
    fn reserve(&mut self, id: JobId, settings: &Settings, now: Time, outputs: &mut Outputs) {
        let Some(job) = &mut self.jobs[id] else {
            return;
        };
        job.learner.end_phase();
        let slot = job.planner.reserve(job.key, &job.learner, &self.rivals, settings.link_rate);
        self.announce_slot(id, slot, settings, now, outputs);
    }

    fn announce_slot(
        &mut self,
        id: JobId,
        slot: Option<slots::Slot>,
        settings: &Settings,
        now: Time,
        outputs: &mut Outputs,
    ) {
        let Some(job) = &self.jobs[id] else { return };
        self.regated.extend(&job.flows);
        if let Some(slot) = slot {
            self.announce(
                Announcement { job: job.key, news: News::Slot(slot) },
                settings,
                now,
                outputs,
            );
        }
    }

    /// Tells the other daemons, and the other jobs of this one.
    fn announce(
        &mut self,
        announcement: Announcement,
        settings: &Settings,
        now: Time,
        outputs: &mut Outputs,
    ) {
        outputs.push_back(Output::Announce(announcement.to_bytes(now)));
        self.learn(announcement, settings, now, outputs);
    }

    pub fn on_announcement(
        &mut self,
        bytes: &[u8],
        settings: &Settings,
        now: Time,
        outputs: &mut Outputs,
    ) -> bool {
        let announcement = Announcement::parse(bytes, now);
        announcement
            .inspect(|&announcement| self.learn(announcement, settings, now, outputs))
            .is_some()
    }

    fn learn(
        &mut self,
        Announcement { job: key, news }: Announcement,
        settings: &Settings,
        now: Time,
        outputs: &mut Outputs,
    ) {
        match (news, settings.interleave) {
            (News::Class(class), Interleave::Priority) => {
                self.classes.record(key, class, now);
                if class.is_none() {
                    // The newcomer's daemon may have started after our last announcement.
                    let claims = self.jobs.iter().flatten().filter(|job| job.class.is_some());
                    let repeat =
                        |job: &Job| Announcement { job: job.key, news: News::Class(job.class) };
                    outputs.extend(claims.map(|job| Output::Announce(repeat(job).to_bytes(now))));
                }
            }
            (News::Slot(slot), Interleave::Schedule) => {
                self.rivals.record(key, slot, now);
                for id in 0..self.jobs.len() {
                    if let Some(job) = self.jobs[id].as_mut().filter(|job| job.key != key)
                        && let Some(moved) = job.planner.revise(job.key, &self.rivals, now)
                    {
                        self.announce_slot(id, Some(moved), settings, now, outputs);
                    }
                }
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests;
