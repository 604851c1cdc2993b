//! Completion events: the program gets those that it would get without the library.

use super::{Channel, Cq, Device};
use crate::provider::Event;
use crate::queue::Arm;
use ibverbs_sys::ibv_comp_channel;
use rocecc::units::Time;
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
        self.channels.insert(fd, channel);
    }

    pub fn remove_channel(&mut self, fd: i32) -> Option<Channel> {
        self.channels.remove(&fd)
    }

    /// The kernel's channel behind the program's `fd`, or the library's own for none.
    pub fn kernel_channel(&self, fd: Option<i32>) -> Option<ibv_comp_channel> {
        match fd {
            Some(fd) => self.channels.get(&fd).map(Channel::descriptor),
            None if self.is_inherited => None,
            None => Some(self.own_channel.descriptor()),
        }
    }

    /// `ibv_req_notify_cq`. `None` if the CQ is not the library's.
    pub fn arm(&mut self, handle: u32, arm: Arm) -> Option<c_int> {
        let cq = self.cqs.get(handle)?;
        if cq.channel.is_none() {
            return Some(0);
        }
        if cq.notifier.is_filtered() || cq.hidden > 0 {
            // What has come already must not pass for the answer.
            let now = self.ticker.now();
            self.drain(handle, now);
        }
        let cq = self.cqs.get(handle)?;
        if cq.notifier.request(arm, cq.hidden > 0 && !self.is_inherited) {
            self.deliver(handle);
        }
        self.route(handle);
        let cq = self.cqs.get(handle)?;
        Some(cq.notifier.arm_for_program().map_or(0, |arm| cq.raw.arm(arm)))
    }

    /// Has the CQ's next completion raise an event. False if that cannot be arranged.
    pub(super) fn watch(&mut self, handle: u32, now: Time) -> Option<bool> {
        let arm = self.cqs.get(handle)?.notifier.arm_for_pacer();
        self.route(handle);
        if let Some(arm) = arm {
            self.cqs.get(handle)?.raw.arm(arm);
        }
        let is_watching = self.cqs.get(handle)?.notifier.is_watching();
        if arm.is_some() || !is_watching {
            self.drain(handle, now);
        }
        Some(is_watching)
    }

    /// Tells the CQ's channel whether the CQ is filtered.
    pub(super) fn route(&mut self, handle: u32) -> Option<()> {
        let cq = self.cqs.get(handle)?;
        let (fd, is_filtered) = (cq.channel?, cq.notifier.is_filtered());
        if std::mem::replace(&mut cq.is_routed, is_filtered) != is_filtered {
            let filtered = &mut self.channels.get_mut(&fd)?.filtered;
            *filtered = if is_filtered { *filtered + 1 } else { *filtered - 1 };
            self.route_channel(fd);
        }
        Some(())
    }

    fn route_channel(&mut self, fd: i32) -> Option<()> {
        let set = self.service.as_ref()?.channels();
        self.channels.get_mut(&fd)?.route(set, fd as u64);
        Some(())
    }

    /// Gives the program an event for the CQ.
    pub(super) fn deliver(&mut self, handle: u32) -> Option<()> {
        let cq = self.cqs.get(handle)?;
        let channel = self.channels.get_mut(&cq.channel?)?;
        let cq = cq.raw.pointer();
        channel.owe(Event { cq, handle });
        channel.update_bell();
        Some(())
    }

    /// Takes one of the kernel's events, for which somebody has waited `since` then. Returns
    /// whether the program is owed one, or `None` if the CQ is not the library's.
    pub(super) fn on_event(&mut self, event: Event, since: Time) -> Option<bool> {
        let (handle, now) = (event.handle, self.ticker.now());
        let cq = self.cqs.get(handle)?;
        let was_filtered = cq.notifier.is_filtered();
        if was_filtered {
            cq.watched_at = now;
            self.drain(handle, now);
        } else {
            cq.watched_at = now - (since - cq.watched_at);
        }
        let cq = self.cqs.get(handle)?;
        let mut is_owed = cq.notifier.on_event();
        if was_filtered && let Some(arm) = cq.notifier.arm_for_program() {
            cq.raw.arm(arm);
            // A completion from just before the arming raises no event.
            self.drain(handle, now);
            is_owed |= arm == Arm::Next && self.cqs.get(handle)?.notifier.take_answer();
        }
        let cq = self.cqs.get(handle)?;
        cq.notifier.relax(cq.hidden == 0 && cq.holders == 0);
        self.route(handle);
        event.acknowledge();
        Some(is_owed)
    }

    /// Passes on the kernel's next event of a channel, if it has one. False if it has none.
    pub(super) fn relay(&mut self, fd: i32) -> Option<bool> {
        let Some(event) = self.channels.get(&fd)?.try_read() else {
            return Some(false);
        };
        let is_owed = self.on_event(event, Time::ZERO).unwrap_or_else(|| {
            event.acknowledge();
            true
        });
        if is_owed {
            let channel = self.channels.get_mut(&fd)?;
            channel.owe(event);
            channel.update_bell();
        }
        Some(true)
    }

    /// `ibv_get_cq_event` on a non-blocking descriptor.
    pub fn try_take_event(&mut self, fd: i32) -> Option<Event> {
        loop {
            if let Some(event) = self.channels.get_mut(&fd)?.take_pending() {
                self.remind_thread();
                return Some(event);
            }
            if !self.relay(fd)? {
                self.remind_thread();
                return None;
            }
        }
    }

    /// On a blocking one: the event if it is there, and otherwise where to wait for it.
    pub fn take_event(&mut self, fd: i32) -> Option<Result<Event, Wait>> {
        let channel = self.channels.get_mut(&fd)?;
        if let Some(event) = channel.take_pending() {
            return Some(Ok(event));
        }
        channel.readers += 1;
        let wait = Wait { channel: channel.descriptor(), since: self.ticker.now() };
        self.route_channel(fd);
        Some(Err(wait))
    }

    /// The wait has ended, with one of the kernel's events or none. Returns the program's.
    pub fn end_wait(&mut self, fd: i32, wait: Wait, event: Option<Event>) -> Option<Event> {
        let is_owed = event.and_then(|event| self.on_event(event, wait.since));
        if let (Some(event), Some(_)) = (event, is_owed)
            && self.cqs.get(event.handle)?.holders > 0
        {
            let now = self.ticker.now();
            if self.watch(event.handle, now) != Some(true) {
                self.remind_thread();
            }
        }
        self.channels.get_mut(&fd)?.readers -= 1;
        self.route_channel(fd);
        let (channel, event) = (self.channels.get_mut(&fd)?, event?);
        match is_owed {
            None => return Some(event),
            Some(true) => channel.owe(event),
            Some(false) => {}
        }
        channel.take_pending()
    }

    /// The program took an event that the thread may be counting on.
    fn remind_thread(&mut self) {
        if !self.holding.is_empty()
            && let Some(service) = &mut self.service
        {
            service.wake_by(self.ticker.now() + self.nap);
        }
    }

    /// Takes out a CQ that is about to be destroyed. One that a paced QP uses stays, because the
    /// provider will refuse.
    pub fn begin_departure(&mut self, handle: u32, channel: Option<i32>) -> Departure {
        let is_used = self.cqs.get(handle).is_some_and(|cq| cq.reserved > 0);
        let cq = (!is_used).then(|| self.cqs.remove(handle)).flatten();
        let mut events = VecDeque::new();
        if let Some(fd) = channel
            && let Some(channel) = self.channels.get_mut(&fd)
        {
            // The kernel is about to remove the CQ's events, perhaps between a look and a read.
            channel.readers += 1;
            events = channel.withdraw(handle);
            self.route_channel(fd);
        }
        Departure { handle, channel, cq, events }
    }

    pub fn end_departure(&mut self, departure: Departure, is_gone: bool) -> Option<()> {
        let was_routed = departure.cq.as_ref().is_some_and(|cq| cq.is_routed);
        if let (Some(cq), false) = (departure.cq, is_gone) {
            self.cqs.insert(departure.handle, cq);
        }
        let channel = self.channels.get_mut(&departure.channel?)?;
        channel.readers -= 1;
        if is_gone {
            channel.filtered -= u32::from(was_routed);
        } else {
            departure.events.into_iter().for_each(|event| channel.owe(event));
            channel.update_bell();
        }
        self.route_channel(departure.channel?)
    }
}
