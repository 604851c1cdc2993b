//! From the provider's completions to the program's.
//!
//! A poll first makes the completions the program's, and only then tells the scheduler, so that
//! none is lost if that panics.

use super::Device;
use super::attendance::READING_GAP;
use crate::abi::{Extras, Wc};
use rocecc_client::verbs::timestamp::Interval;
use rocecc_core::units::{Span, Time};
use std::ffi::c_int;
use std::hint::cold_path;

impl Device {
    #[inline(always)]
    pub fn holds_work(&self) -> bool {
        self.scheduler.holds_work() || !self.nic.busy.is_empty()
    }

    /// `ibv_poll_cq`, of which the first `shown` completions are there already. `None` if the CQ is
    /// not the library's.
    #[inline(always)]
    pub fn poll(&mut self, handle: u32, into: &mut [Wc], shown: &mut usize) -> Option<c_int> {
        let cq = self.nic.cqs.find(handle)?;
        cq.attendance.note_poll();
        let outcome = if cq.stash.is_empty() && !cq.raw.has_extras() {
            self.poll_provider(handle, into, shown)
        } else {
            self.poll_through_stash(handle, into, shown)
        };
        Some(match outcome {
            Err(error) if *shown == 0 => error,
            _ => *shown as c_int,
        })
    }

    #[inline(always)]
    fn poll_provider(
        &mut self,
        handle: u32,
        into: &mut [Wc],
        shown: &mut usize,
    ) -> Result<(), c_int> {
        // Hidden completions may take the room of some that the program wants.
        let mut outcome = Ok(());
        while *shown < into.len() {
            let start = *shown;
            let end = match self.nic.cqs[handle].raw.poll(&mut into[start..]) {
                Ok(count) => start + count,
                Err(error) => {
                    cold_path();
                    outcome = Err(error);
                    break;
                }
            };
            for index in start..end {
                if self.nic.complete(handle, &mut into[index], &Extras::default()) {
                    if *shown < index {
                        cold_path();
                        into[*shown] = into[index];
                    }
                    *shown += 1;
                }
            }
            if end < into.len() {
                break;
            }
            cold_path();
        }
        if self.finish_poll(handle) {
            self.empty_stash(handle, into, shown);
        }
        outcome
    }

    #[inline(never)]
    fn poll_through_stash(
        &mut self,
        handle: u32,
        into: &mut [Wc],
        shown: &mut usize,
    ) -> Result<(), c_int> {
        let is_short = self.nic.cqs[handle].stash.len() < into.len() - *shown;
        let outcome = if is_short { self.try_drain(handle) } else { Ok(()) };
        self.empty_stash(handle, into, shown);
        outcome
    }

    #[inline]
    fn empty_stash(&mut self, handle: u32, into: &mut [Wc], shown: &mut usize) {
        let stash = &mut self.nic.cqs[handle].stash;
        while *shown < into.len()
            && let Some((wc, _)) = stash.front()
        {
            into[*shown] = *wc;
            stash.pop_front();
            *shown += 1;
        }
    }

    /// True if it may have added to the stash.
    #[inline(always)]
    fn finish_poll(&mut self, handle: u32) -> bool {
        let cq = &mut self.nic.cqs[handle];
        let has_news = !self.nic.completions.is_empty() || !self.nic.lane_completions.is_empty();
        let is_due = has_news || ((cq.timed > 0 || cq.held > 0) && cq.attendance.needs_clock());
        let is_withholding = !cq.withholding.is_empty();
        if is_due {
            cold_path();
            self.run_scheduler(handle);
        }
        if is_withholding {
            cold_path();
            self.nic.release_landed(handle);
        }
        is_due || is_withholding
    }

    /// Dates the completions that were polled, and sends what they and the time have made room for.
    #[inline(never)]
    fn run_scheduler(&mut self, handle: u32) {
        let now = self.now();
        self.nic.complete_lanes();
        if now >= self.nic.cqs[handle].lanes_due_at {
            self.nic.run_lane_timers(handle);
        }
        let cq = &mut self.nic.cqs[handle];
        let polls = Interval { earliest: std::mem::replace(&mut cq.polled_at, now), latest: now };
        cq.attendance.note_reading(now - polls.earliest);
        let unwatched = now - std::mem::replace(&mut cq.watched_at, now);
        // Of CQs that are polled one after another, the first runs the scheduler for all.
        if self.nic.completions.is_empty()
            && self.nic.tasks.is_empty()
            && now < self.scheduler.deadline().min(self.ran_at + READING_GAP)
        {
            return;
        }
        self.ran_at = now;
        if !self.nic.completions.is_empty() {
            let mut nic_clock = self.nic_clock.as_mut().filter(|_| cq.raw.is_stamped());
            let makes_way = std::mem::take(&mut cq.room.is_awaited);
            for completion in
                self.nic.completions.iter().filter(|completion| completion.signals > 0)
            {
                let dated = match &mut nic_clock {
                    Some(clock) if !completion.has_failed => clock.date(completion.stamp, polls),
                    _ => polls,
                };
                let unwatched = unwatched.min(dated.latest - dated.earliest);
                for _ in 0..completion.signals {
                    self.scheduler.complete(completion.key, dated.latest, unwatched);
                }
            }
            while let Some(completion) = self.nic.completions.pop() {
                if completion.has_failed {
                    // What is held goes to the provider, which flushes it in order.
                    self.scheduler.exempt(completion.key, now, &mut self.nic);
                }
            }
            if makes_way {
                self.offer_room(now);
            }
        }
        self.scheduler.run(now, &mut self.nic);
        self.settle(now);
    }

    /// Lets go the QPs that waited for room in a CQ.
    #[cold]
    pub(super) fn offer_room(&mut self, now: Time) {
        self.scheduler.reconsider_all(now, &mut self.nic);
    }

    /// Empties the provider's CQ into the stash. An error waits for the program's own poll.
    pub(super) fn drain(&mut self, handle: u32) {
        self.nic.cqs[handle].attendance.note_reading(Span::MAX);
        let _ = self.try_drain(handle);
    }

    #[inline]
    fn try_drain(&mut self, handle: u32) -> Result<(), c_int> {
        let cq = &mut self.nic.cqs[handle];
        if cq.raw.has_extras() && cq.current.is_some() {
            // The program is reading the CQ, and its next step drains it. It may be owed an event.
            cq.notifier.show(&Wc::default());
            return Ok(());
        }
        self.nic.polled.clear();
        let outcome = cq.raw.drain(&mut self.nic.polled);
        if !self.nic.polled.is_empty() {
            let mut polled = std::mem::take(&mut self.nic.polled);
            for entry in &mut polled {
                if self.nic.complete(handle, &mut entry.0, &entry.1) {
                    self.nic.cqs[handle].stash.push_back(*entry);
                }
            }
            self.nic.polled = polled;
        }
        self.finish_poll(handle);
        outcome
    }

    /// Moves an extended poll to its next completion. At the end of the CQ, a poll that had begun
    /// goes on until [`Device::end_poll`].
    pub fn advance_poll(&mut self, handle: u32) -> Option<Wc> {
        let cq = &mut self.nic.cqs[handle];
        cq.attendance.note_poll();
        let current = cq.current.take();
        if cq.stash.is_empty() {
            let _ = self.try_drain(handle);
        }
        let cq = &mut self.nic.cqs[handle];
        let next = cq.stash.pop_front();
        cq.current = next.or(current);
        next.map(|(wc, _)| wc)
    }

    /// Where some thread's extended poll of the CQ stands, if one is under way.
    pub fn current(&self, handle: u32) -> Option<&(Wc, Extras)> {
        self.nic.cqs[handle].current.as_ref()
    }

    pub fn end_poll(&mut self, handle: u32) {
        self.nic.cqs[handle].current = None;
    }
}
