//! Completion events: the program gets those that it would get without the library.

use super::cq::Cq;
use super::{Channel, Device};
use crate::provider::Event;
use crate::queue::Arm;
use ibverbs_sys::ibv_comp_channel;
use rocecc_core::units::Time;
use std::collections::VecDeque;
use std::ffi::c_int;

/// What the library had of a CQ that the provider is destroying, in case that fails.
pub struct Departure {
    handle: u32,
    channel: Option<i32>,
    cq: Option<Box<Cq>>,
    events: VecDeque<Event>,
}

/// A thread of the program is to wait on the kernel's channel.
#[derive(Clone, Copy)]
pub struct Wait {
    pub channel: ibv_comp_channel,
    since: Time,
}

impl Device {
    pub fn add_channel(&mut self, fd: i32, channel: Channel) {
        self.nic.channels.insert(fd, channel);
    }

    pub fn remove_channel(&mut self, fd: i32) {
        self.nic.channels.remove(fd);
    }

    /// The kernel's channel behind the program's `fd`, or the library's own for none.
    pub fn kernel_channel(&self, fd: Option<i32>) -> Option<ibv_comp_channel> {
        self.nic.channels.kernel_channel(fd)
    }

    /// `ibv_req_notify_cq`. `None` if the CQ is not the library's.
    pub fn arm(&mut self, handle: u32, arm: Arm) -> Option<c_int> {
        let cq = self.nic.cqs.find(handle)?;
        if cq.channel.is_none() {
            return Some(0);
        }
        // What has come already must not pass for the answer.
        self.drain(handle);
        let (cq, channels) = (&mut self.nic.cqs[handle], &mut self.nic.channels);
        if cq.notifier.request(arm, cq.room.hidden > 0 && channels.can_filter()) {
            channels.deliver(cq);
        }
        // mlx5 raises an event for completions that were not polled, and these are out of its sight.
        if let (Some((wc, _)), Arm::Next, false) = (cq.stash.front(), arm, self.traits.is_software)
        {
            cq.notifier.show(wc);
            if cq.notifier.take_answer() {
                channels.deliver(cq);
            }
        }
        channels.route(cq);
        Some(cq.notifier.arm_for_program().map_or(0, |arm| cq.raw.arm(arm)))
    }

    /// Has the CQ's next completion raise an event. False if that cannot be arranged.
    pub(super) fn watch(&mut self, handle: u32) -> bool {
        let cq = &mut self.nic.cqs[handle];
        let arm = cq.notifier.arm_for_pacer();
        self.nic.channels.route(cq);
        if let Some(arm) = arm {
            cq.raw.arm(arm);
        }
        let is_watching = cq.notifier.is_watching();
        if arm.is_some() || !is_watching {
            self.drain(handle);
        }
        is_watching
    }

    /// Takes one of the kernel's events, for which somebody has waited `since` then, and
    /// acknowledges it. Returns whether the program is owed one.
    pub(super) fn on_event(&mut self, event: Event, since: Time) -> bool {
        let (handle, now) = (event.handle(), self.now());
        // First, so that a panic cannot leave `ibv_destroy_cq` waiting. The lock keeps the CQ.
        event.acknowledge();
        let Some(cq) = self.nic.cqs.find(handle) else {
            return true;
        };
        let was_filtered = cq.notifier.is_filtered();
        if was_filtered {
            cq.watched_at = now;
            self.drain(handle);
        } else {
            cq.watched_at = now - (since - cq.watched_at);
        }
        let cq = &mut self.nic.cqs[handle];
        let mut is_owed = cq.notifier.on_event();
        if was_filtered && let Some(arm) = cq.notifier.arm_for_program() {
            cq.raw.arm(arm);
            // A completion from just before the arming raises no event.
            self.drain(handle);
            is_owed = is_owed || (arm == Arm::Next && self.nic.cqs[handle].notifier.take_answer());
        }
        let is_quiet = self.nic.cqs[handle].room.hidden == 0 && !self.has_holders(handle);
        let cq = &mut self.nic.cqs[handle];
        cq.notifier.relax(is_quiet);
        self.nic.channels.route(cq);
        is_owed
    }

    /// Passes on the kernel's next event of a channel. False if it has none.
    pub(super) fn relay(&mut self, fd: i32) -> bool {
        let Some(event) = self.nic.channels.find(fd).and_then(|channel| channel.try_read()) else {
            return false;
        };
        if self.on_event(event, Time::ZERO)
            && let Some(channel) = self.nic.channels.find(fd)
        {
            channel.owe([event]);
        }
        true
    }

    /// `ibv_get_cq_event` on a non-blocking descriptor. `None` if the channel is not the library's.
    pub fn try_take_event(&mut self, fd: i32) -> Option<Option<Event>> {
        loop {
            let event = self.nic.channels.find(fd)?.take_pending(None);
            if event.is_some() || !self.relay(fd) {
                self.remind_thread();
                return Some(event);
            }
        }
    }

    /// On a blocking one: the event if it is there, and otherwise where to wait for it.
    pub fn take_event(&mut self, fd: i32) -> Option<Result<Event, Wait>> {
        if let Some(event) = self.nic.channels.find(fd)?.take_pending(None) {
            return Some(Ok(event));
        }
        let wait = Wait { channel: self.kernel_channel(Some(fd))?, since: self.now() };
        self.nic.channels.count(fd, 0, 1);
        Some(Err(wait))
    }

    /// The wait has ended, with one of the kernel's events or none. Returns the program's.
    pub fn end_wait(&mut self, fd: i32, wait: Wait, event: Option<Event>) -> Option<Event> {
        let owed = event.filter(|&event| self.on_event(event, wait.since));
        if let Some(handle) = event.map(Event::handle)
            && self.has_holders(handle)
            && !self.watch(handle)
        {
            self.remind_thread();
        }
        self.nic.channels.count(fd, 0, -1);
        self.nic.channels.find(fd).filter(|_| event.is_some())?.take_pending(owed)
    }

    /// The program took an event that the thread may be counting on.
    fn remind_thread(&mut self) {
        if let (Some(thread), true) =
            (&mut self.thread, self.scheduler.holds_work() || !self.nic.busy.is_empty())
        {
            thread.wake_soon(self.ticker.now());
        }
    }

    /// Takes out a CQ that is about to be destroyed. One that a QP sends to stays, because the
    /// provider will refuse.
    pub fn begin_departure(&mut self, handle: u32, channel: Option<i32>) -> Departure {
        let is_used = self.nic.cqs.find(handle).is_some_and(|cq| cq.senders > 0);
        let cq = (!is_used).then(|| self.nic.cqs.remove(handle)).flatten();
        let mut events = VecDeque::new();
        if let Some(fd) = channel
            && let Some(channel) = self.nic.channels.find(fd)
        {
            events = channel.withdraw(handle);
            // The kernel is about to remove the CQ's events, perhaps between a check and a read.
            self.nic.channels.count(fd, 0, 1);
        }
        Departure { handle, channel, cq, events }
    }

    pub fn end_departure(&mut self, departure: Departure, is_gone: bool) {
        let was_routed = departure.cq.as_ref().is_some_and(|cq| cq.is_routed);
        if let (Some(cq), false) = (departure.cq, is_gone) {
            self.nic.cqs.insert(departure.handle, cq);
        }
        let Some(fd) = departure.channel else { return };
        if let (Some(channel), false) = (self.nic.channels.find(fd), is_gone) {
            channel.owe(departure.events);
        }
        self.nic.channels.count(fd, -i32::from(is_gone && was_routed), -1);
    }
}
