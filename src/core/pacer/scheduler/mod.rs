//! One device's pacing: its flows, their cap and timers, credit, and the rule for reports. The
//! preloaded library, the communicator and the simulator each drive this with a [`Driver`].
//!
//! Requests, completions, grants and the time go in; posts, reports and one deadline come out:
//!
//! 1. [`Scheduler::submit`] each request. A driver that would rather not copy requests or read the
//!    clock tries [`Scheduler::spend_credit`], and then [`Scheduler::begin_posting`].
//! 2. [`Scheduler::complete`] each signalled chunk that a poll finds, and then [`Scheduler::run`].
//! 3. [`Scheduler::run`] again by [`Scheduler::deadline`].
//!
//! The daemon hears of a flow when it begins after a silence, when it begins to hold work, and once
//! for each poll that finds completions of it: the earlier ones have waited, and would tell a worse RTT.

mod control_lane;
mod credit;
mod flow;
mod gate;
mod posting;

pub use gate::MAX_GATE;
pub use posting::Posting;

use super::{Cap, Chunk, Config, Demand, Grant, Progress, Timers};
use crate::units::{Bytes, Rate, Span, Time};
use flow::{Flow, Turn};
use slab::Slab;
use std::collections::VecDeque;
use std::num::NonZeroU8;

/// The NIC and the daemon, as a scheduler sees them. `qp` is the driver's own number for a flow.
pub trait Driver<R> {
    /// The daemon's latest grant. `None` for a driver that calls [`Scheduler::set_grant`] instead.
    fn grant(&mut self, qp: usize) -> Option<Grant>;

    /// A quicker question for the fastest paths: true only if the grant is the one last given.
    fn keeps_grant(&mut self, _qp: usize) -> bool {
        false
    }

    /// The most payload that all of the device's flows may send.
    fn cap(&mut self) -> Rate {
        Rate::UNLIMITED
    }

    /// Whether the NIC can take a post. After a no, the flow waits for [`Scheduler::reconsider`].
    fn has_room(&mut self, _qp: usize) -> bool {
        true
    }

    /// A chunk is `signalled` if the scheduler awaits its completion. A driver that wants one of
    /// its own for the request signals the last chunk either way.
    fn post(&mut self, qp: usize, request: &mut R, chunk: Chunk);

    /// Follows one or more posts to a QP.
    fn ring_doorbell(&mut self, qp: usize);

    fn report(&mut self, qp: usize, progress: Progress);
}

/// A flow's place in its scheduler, until it is removed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FlowKey(u32);

/// What the scheduler must know of a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Work {
    pub demand: Demand,
    /// For a READ: how many the QP may have outstanding, its `max_rd_atomic`.
    pub concurrency: Option<NonZeroU8>,
}

impl From<Demand> for Work {
    #[inline]
    fn from(demand: Demand) -> Self {
        Self { demand, concurrency: None }
    }
}

/// The paced queues of one device, which hold requests of type `R`.
#[derive(Debug)]
pub struct Scheduler<R> {
    flows: Slab<Flow<R>>,
    cap: Cap,
    /// The flows that hold work. Each waits for a timer, the cap, a completion or room.
    holding: Vec<FlowKey>,
    /// Which of them has its grant read next.
    rotation: usize,
    timers: Timers,
    /// Those that only the cap or the NIC's window holds back. With timers, the same one would always win.
    cap_queue: VecDeque<FlowKey>,
    /// No timer is due before this.
    timers_due_at: Time,
    /// Flows with completions since the last run.
    completed: Vec<FlowKey>,
}

impl<R> Default for Scheduler<R> {
    fn default() -> Self {
        Self {
            flows: Slab::new(),
            cap: Cap::default(),
            holding: Vec::new(),
            rotation: 0,
            timers: Timers::default(),
            cap_queue: VecDeque::new(),
            timers_due_at: Time::NEVER,
            completed: Vec::new(),
        }
    }
}

impl FlowKey {
    #[inline(always)]
    fn index(self) -> usize {
        self.0 as usize
    }
}

impl<R> Scheduler<R> {
    /// The flow is unlimited until it gets a grant.
    pub fn add(&mut self, qp: usize, config: Config) -> FlowKey {
        FlowKey(self.flows.insert(Flow::new(qp, config)) as u32)
    }

    /// Returns the requests that were not posted in full.
    pub fn remove(&mut self, key: FlowKey) -> Vec<R> {
        self.set_holding(key, false);
        let mut flow = self.flows.remove(key.index());
        flow.pacer.meter.leave(&mut self.cap);
        self.completed.retain(|&completed| completed != key);
        flow.pacer.drain().map(|(request, _)| request).collect()
    }

    /// The whole way in for a request that the driver owns.
    #[inline]
    pub fn submit(
        &mut self,
        key: FlowKey,
        mut request: R,
        work: Work,
        now: Time,
        driver: &mut impl Driver<R>,
    ) {
        let (qp, size) = (self.flows[key.index()].qp, work.demand.size);
        if self.spend_credit(key, size, driver) {
            driver.post(qp, &mut request, Chunk::whole(size, false));
            return driver.ring_doorbell(qp);
        }
        let mut posting = self.begin_posting(key, now, driver);
        if let Some(chunk) = posting.admit(work, driver) {
            driver.post(qp, &mut request, chunk);
            driver.ring_doorbell(qp);
        } else {
            posting.hold(request, work);
        }
        posting.end(driver);
    }

    /// The fastest way in, for a request close behind others. If it is true, the driver posts the
    /// request as it is, and no completion is awaited.
    #[inline(always)]
    pub fn spend_credit(&mut self, key: FlowKey, size: Bytes, driver: &mut impl Driver<R>) -> bool {
        let flow = &mut self.flows[key.index()];
        let is_covered = flow.credit.covers(size)
            && size <= flow.pacer.chunk()
            && (driver.keeps_grant(flow.qp)
                || driver.grant(flow.qp).is_none_or(|grant| flow.has_grant(&grant)))
            && driver.cap() == self.cap.rate();
        if is_covered {
            flow.credit.spend(size);
        }
        is_covered
    }

    /// Opens a call that posts one or more requests to a flow.
    #[inline]
    pub fn begin_posting(
        &mut self,
        key: FlowKey,
        now: Time,
        driver: &mut impl Driver<R>,
    ) -> Posting<'_, R> {
        self.read_cap(now, driver);
        self.release_due(now, driver);
        self.flows[key.index()].read_grant(now, driver);
        Posting::new(self, key, now)
    }

    /// The flow's oldest signalled chunk completed, no later than `at` and at most `unwatched`
    /// earlier. [`Scheduler::run`] must follow.
    #[inline]
    pub fn complete(&mut self, key: FlowKey, at: Time, unwatched: Span) {
        let flow = &mut self.flows[key.index()];
        flow.pacer.meter.complete(at, unwatched, &mut self.cap);
        if !std::mem::replace(&mut flow.has_completed, true) {
            self.completed.push(key);
        }
    }

    /// Reports completions, and posts what they, the time and new grants have made room for.
    #[inline(always)]
    pub fn run(&mut self, now: Time, driver: &mut impl Driver<R>) {
        if !self.completed.is_empty() {
            self.serve_completed(now, driver);
        }
        if !self.holding.is_empty() {
            // One grant a run keeps a poll's cost the same however many flows wait.
            self.rotation = if self.rotation == 0 { self.holding.len() } else { self.rotation } - 1;
            if let Some(&key) = self.holding.get(self.rotation)
                && self.flows[key.index()].read_grant(now, driver)
            {
                self.reconsider(key, now, driver);
            }
            self.read_cap(now, driver);
            self.release_due(now, driver);
        }
    }

    /// When [`Scheduler::run`] next has work, or a little earlier. It may change at any call.
    #[inline]
    pub fn deadline(&self) -> Time {
        match self.cap_queue.is_empty() {
            true => self.timers_due_at,
            false => self.timers_due_at.min(self.cap.room_at()),
        }
    }

    /// For a driver that is handed grants, and cannot be asked for them.
    #[inline]
    pub fn set_grant(
        &mut self,
        key: FlowKey,
        grant: Grant,
        now: Time,
        driver: &mut impl Driver<R>,
    ) {
        let flow = &mut self.flows[key.index()];
        if flow.set_grant(grant, now) && flow.is_holding() {
            self.reconsider(key, now, driver);
        }
    }

    /// Posts what the flow may send now, unless others wait for the cap before it.
    #[inline]
    pub fn reconsider(&mut self, key: FlowKey, now: Time, driver: &mut impl Driver<R>) {
        let flow = &mut self.flows[key.index()];
        flow.read_grant(now, driver);
        if self.cap_queue.is_empty() || flow.is_exempt {
            flow.release(now, Turn::Whole, &mut self.cap, driver);
        } else if self.cap.rate() == Rate::UNLIMITED {
            flow.release(now, Turn::WhileShort, &mut self.cap, driver);
        }
        self.schedule(key, now, driver);
    }

    /// Reads every grant that held work waits on, as when the daemon has rung.
    pub fn reconsider_all(&mut self, now: Time, driver: &mut impl Driver<R>) {
        self.read_cap(now, driver);
        // Backwards, since a flow that has sent all gives its place to the last.
        for place in (0..self.holding.len()).rev() {
            self.reconsider(self.holding[place], now, driver);
        }
        self.run(now, driver);
    }

    /// While a flow has lanes its chunks complete in any order, so each is signalled. Completions
    /// are matched to chunks in turn, which keeps the mean of their RTTs.
    #[inline]
    pub fn set_spread(&mut self, key: FlowKey, is_spread: bool) {
        self.flows[key.index()].pacer.meter.set_spread(is_spread);
    }

    /// The flow's peer can now put together messages that were held to go whole.
    pub fn allow_splitting(&mut self, key: FlowKey, may_split: impl Fn(&R) -> bool) {
        self.flows[key.index()].pacer.allow_splitting(may_split);
    }

    /// From now on the flow is neither limited nor reported, and what it holds goes at once.
    pub fn exempt(&mut self, key: FlowKey, now: Time, driver: &mut impl Driver<R>) {
        self.flows[key.index()].exempt();
        self.reconsider(key, now, driver);
    }

    /// Exempts every flow. Only their queues are trusted, so it also serves after a panic.
    /// `awaited` says how many of a QP's signalled chunks are really still to complete.
    pub fn exempt_all(&mut self, awaited: impl Fn(usize) -> u32) {
        *self = Self { flows: std::mem::take(&mut self.flows), ..Self::default() };
        for (index, flow) in &mut self.flows {
            flow.restart_exempt(awaited(flow.qp));
            if flow.pacer.queued() > 0 {
                flow.place = Some(self.holding.len() as u32);
                self.holding.push(FlowKey(index as u32));
            }
        }
    }

    /// When a request would begin to go: [`Time::NEVER`] if only a completion can change things.
    /// It lets a caller choose among several QPs.
    #[inline]
    pub fn room_at(&mut self, key: FlowKey, now: Time, driver: &mut impl Driver<R>) -> Time {
        let flow = &mut self.flows[key.index()];
        if flow.is_holding() {
            return Time::NEVER;
        }
        flow.read_grant(now, driver);
        flow.pacer.ready_at(&self.cap)
    }

    /// The limits in force.
    pub fn grant(&self, key: FlowKey) -> Grant {
        self.flows[key.index()].pacer.grant()
    }

    #[inline]
    pub fn is_holding(&self, key: FlowKey) -> bool {
        self.flows[key.index()].is_holding()
    }

    #[inline]
    pub fn holds_work(&self) -> bool {
        !self.holding.is_empty()
    }

    /// The driver's numbers of the flows that hold work.
    pub fn holders(&self) -> impl Iterator<Item = usize> {
        self.holding.iter().map(|key| self.flows[key.index()].qp)
    }

    fn serve_completed(&mut self, now: Time, driver: &mut impl Driver<R>) {
        while let Some(key) = self.completed.pop() {
            let flow = &mut self.flows[key.index()];
            flow.has_completed = false;
            if flow.pacer.meter.has_news() {
                flow.report(now, driver);
            }
            if flow.is_holding() {
                self.reconsider(key, now, driver);
            }
        }
    }

    #[inline]
    fn read_cap(&mut self, now: Time, driver: &mut impl Driver<R>) {
        let rate = driver.cap();
        if rate != self.cap.rate() {
            std::hint::cold_path();
            self.cap.set_rate(rate, now);
            self.flows.iter_mut().for_each(|(_, flow)| flow.credit.revoke());
        }
    }

    /// Sets what a flow waits for, if it still holds work.
    #[inline]
    fn schedule(&mut self, key: FlowKey, now: Time, driver: &mut impl Driver<R>) {
        let is_holding = self.flows[key.index()].pacer.queued() > 0;
        self.set_holding(key, is_holding);
        let flow = &mut self.flows[key.index()];
        if !(is_holding && driver.has_room(flow.qp)) {
            return;
        }
        flow.pacer.meter.stall(now);
        let ready_at = flow.pacer.ready_at(&Cap::default());
        if ready_at > now {
            self.timers.set(key.index(), ready_at);
            self.timers_due_at = self.timers_due_at.min(ready_at);
        } else if !std::mem::replace(&mut flow.is_in_cap_queue, true) {
            self.cap_queue.push_back(key);
        }
    }

    #[inline]
    fn set_holding(&mut self, key: FlowKey, is_holding: bool) {
        let flow = &mut self.flows[key.index()];
        if is_holding && flow.place.is_none() {
            flow.place = Some(self.holding.len() as u32);
            self.holding.push(key);
        } else if let Some(place) = flow.place.take_if(|_| !is_holding) {
            if std::mem::take(&mut flow.is_in_cap_queue) {
                self.cap_queue.retain(|&waiting| waiting != key);
            }
            self.holding.swap_remove(place as usize);
            if let Some(moved) = self.holding.get(place as usize) {
                self.flows[moved.index()].place = Some(place);
            }
            self.timers.set(key.index(), Time::NEVER);
            if self.holding.is_empty() {
                self.timers_due_at = Time::NEVER;
            }
        }
    }

    #[inline]
    fn release_due(&mut self, now: Time, driver: &mut impl Driver<R>) {
        if now >= self.deadline() {
            self.serve_timers_and_cap(now, driver);
        }
    }

    #[inline(never)]
    fn serve_timers_and_cap(&mut self, now: Time, driver: &mut impl Driver<R>) {
        while let Some(index) = self.timers.pop_due(now) {
            self.reconsider(FlowKey(index as u32), now, driver);
        }
        if !self.cap_queue.is_empty() {
            self.cap.nic.note_lateness(now - self.cap.room_at(), now);
        }
        while self.cap.room_at() <= now
            && let Some(key) = self.cap_queue.pop_front()
        {
            let flow = &mut self.flows[key.index()];
            flow.is_in_cap_queue = false;
            flow.read_grant(now, driver);
            let turn = if self.cap_queue.is_empty() { Turn::Whole } else { Turn::OneChunk };
            flow.release(now, turn, &mut self.cap, driver);
            self.schedule(key, now, driver);
        }
        self.timers_due_at = self.timers.earliest();
    }
}

#[cfg(test)]
mod tests;
