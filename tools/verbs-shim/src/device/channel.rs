//! A completion channel of the program's.
//!
//! The descriptor that the program holds is an epoll set. It is readable when the library has an
//! event for the program, or, while no CQ of the channel is filtered, when the kernel has one. So
//! a program with nothing hidden is woken as directly as without the library.

use crate::provider::{Event, RawChannel};
use ibverbs_sys::ibv_comp_channel;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};

pub struct Channel {
    kernel: RawChannel,
    /// A second descriptor for the set that the program holds.
    front: Epoll,
    /// Readable while `pending` is not empty.
    bell: EventFd,
    is_ringing: bool,
    /// The events that the program is owed. They count as acknowledged until it takes them.
    pending: VecDeque<Event>,
    /// How many of its CQs are filtered.
    pub(super) filtered: u32,
    /// How many of the program's threads are taking events from the kernel's channel. While any
    /// is, the library's thread does not, or one of them could wait for an event that is gone.
    pub(super) readers: u32,
    is_direct: bool,
    is_threads: bool,
}

impl Channel {
    /// The channel, and the descriptor for the program.
    pub fn new(kernel: RawChannel) -> std::io::Result<(Self, OwnedFd)> {
        let front = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        front.add(&bell, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        front.add(&kernel, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        let programs = front.0.try_clone()?;
        let channel = Self {
            kernel,
            front,
            bell,
            is_ringing: false,
            pending: VecDeque::new(),
            filtered: 0,
            readers: 0,
            is_direct: true,
            is_threads: false,
        };
        Ok((channel, programs))
    }

    pub fn descriptor(&self) -> ibv_comp_channel {
        self.kernel.descriptor()
    }

    /// Lets the kernel's events wake the program, or else the thread's `set` with this `key`.
    pub(super) fn route(&mut self, set: &Epoll, key: u64) {
        let switch = |set: &Epoll, state: &mut bool, on: bool| {
            // Either fails only for lack of memory, and is then tried at the next change.
            let switched = match (*state, on) {
                (false, true) => set.add(&self.kernel, EpollEvent::new(EpollFlags::EPOLLIN, key)),
                (true, false) => set.delete(&self.kernel),
                _ => return,
            };
            *state ^= switched.is_ok();
        };
        switch(&self.front, &mut self.is_direct, self.filtered == 0);
        switch(set, &mut self.is_threads, self.filtered > 0 && self.readers == 0);
    }

    /// The kernel's next event, if it has one and nobody else is reading.
    pub(super) fn try_read(&self) -> Option<Event> {
        let mut readable = [PollFd::new(self.kernel.as_fd(), PollFlags::POLLIN)];
        let is_ready = self.readers == 0 && poll(&mut readable, PollTimeout::ZERO) == Ok(1);
        is_ready.then(|| self.kernel.read().ok())?
    }

    pub(super) fn owe(&mut self, event: Event) {
        self.pending.push_back(event);
    }

    pub(super) fn take_pending(&mut self) -> Option<Event> {
        let event = self.pending.pop_front();
        self.update_bell();
        event.inspect(|event| event.await_acknowledgement())
    }

    /// Takes back the events of one CQ.
    pub(super) fn withdraw(&mut self, cq: u32) -> VecDeque<Event> {
        let withdrawn;
        (withdrawn, self.pending) = self.pending.iter().partition(|event| event.handle == cq);
        self.update_bell();
        withdrawn
    }

    /// Makes the program's descriptor show whether events are pending.
    pub(super) fn update_bell(&mut self) {
        if self.is_ringing == self.pending.is_empty() {
            self.is_ringing = !self.is_ringing;
            // The counter is only ever 0 or 1, so neither fails.
            let _ = match self.is_ringing {
                true => self.bell.write(1).map(drop),
                false => self.bell.read().map(drop),
            };
        }
    }
}
