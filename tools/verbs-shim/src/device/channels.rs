//! The program's completion channels, and who reads the kernel's events for each.
//!
//! The descriptor that the program holds is an epoll set. It is readable when the library has an
//! event for the program, or, while no CQ of the channel is filtered, when the kernel has one. So
//! a program with nothing hidden is woken as directly as without the library.

use super::cq::Cq;
use crate::descriptors::Reservation;
use crate::provider::{Event, RawChannel};
use ibverbs_sys::ibv_comp_channel;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use rocecc_client::descriptor::{Poller, Private};
use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

/// In the thread's set, the library's own channel. The others go by the program's descriptors.
pub const OWN_CHANNEL: u64 = u64::MAX;

pub struct Channels {
    by_fd: HashMap<i32, Channel>,
    /// For the CQs that the program gave none. The child of a fork leaves it to the parent.
    own: Option<RawChannel>,
    /// The set that the library's thread sleeps on.
    threads: Option<Arc<Private<Poller>>>,
}

pub struct Channel {
    kernel: RawChannel,
    /// A second descriptor for the set that the program holds.
    front: Private<Poller>,
    /// Readable while `pending` is not empty.
    bell: Private<OwnedFd>,
    is_ringing: bool,
    /// The events that the program is owed. They count as acknowledged until it takes them.
    pending: VecDeque<Event>,
    /// How many of its CQs are filtered.
    filtered: u32,
    /// How many of the program's threads are taking events from the kernel's channel. While any
    /// is, the library's thread does not, or one of them could wait for an event that is gone.
    readers: u32,
    is_direct: bool,
    is_threads: bool,
    _reservation: Reservation,
}

fn readable(key: u64) -> EpollEvent {
    EpollEvent::new(EpollFlags::EPOLLIN, key)
}

impl Channels {
    pub fn new(own: RawChannel) -> Self {
        Self { by_fd: HashMap::new(), own: Some(own), threads: None }
    }

    pub fn own(&self) -> Option<&RawChannel> {
        self.own.as_ref()
    }

    pub fn insert(&mut self, fd: i32, channel: Channel) {
        self.by_fd.insert(fd, channel);
    }

    pub fn remove(&mut self, fd: i32) {
        self.by_fd.remove(&fd);
    }

    /// `None` if the channel is not the library's, or is gone.
    pub fn find(&mut self, fd: i32) -> Option<&mut Channel> {
        self.by_fd.get_mut(&fd)
    }

    /// The kernel's channel behind the program's `fd`, or the library's own for none.
    pub fn kernel_channel(&self, fd: Option<i32>) -> Option<ibv_comp_channel> {
        match fd {
            Some(fd) => self.by_fd.get(&fd)?.kernel.descriptor(),
            None => self.own()?.descriptor(),
        }
    }

    /// Returns the set that the thread is to sleep on.
    pub fn begin_watching(&mut self) -> nix::Result<Arc<Private<Poller>>> {
        let set = Poller::new()?;
        set.0.add(
            self.own().and_then(RawChannel::fd).ok_or(nix::Error::EBADF)?,
            readable(OWN_CHANNEL),
        )?;
        Ok(Arc::clone(self.threads.insert(Arc::new(Private::new(set)))))
    }

    pub fn leave_to_parent(&mut self) {
        (self.own, self.threads) = (None, None);
    }

    /// Whether there is a thread to read a filtered CQ's events.
    pub fn can_filter(&self) -> bool {
        self.threads.is_some()
    }

    /// Tells the CQ's channel whether the CQ is filtered.
    pub fn route(&mut self, cq: &mut Cq) {
        let is_filtered = cq.notifier.is_filtered();
        if let Some(fd) = cq.channel
            && std::mem::replace(&mut cq.is_routed, is_filtered) != is_filtered
        {
            self.count(fd, if is_filtered { 1 } else { -1 }, 0);
        }
    }

    /// Changes a channel's counts of filtered CQs and of readers, and so who gets its events.
    pub fn count(&mut self, fd: i32, filtered: i32, readers: i32) {
        let Some(channel) = self.by_fd.get_mut(&fd) else { return };
        channel.filtered = channel.filtered.saturating_add_signed(filtered);
        channel.readers = channel.readers.saturating_add_signed(readers);
        let Some(threads) = &self.threads else { return };
        let switch = |set: &Private<Poller>, state: &mut bool, on: bool| {
            if *state != on
                && let (Some(Poller(set)), Some(kernel)) = (set.get(), channel.kernel.fd())
            {
                // Either fails only for lack of memory, and is then tried at the next change.
                let switched =
                    if on { set.add(kernel, readable(fd as u64)) } else { set.delete(kernel) };
                *state ^= switched.is_ok();
            }
        };
        switch(&channel.front, &mut channel.is_direct, channel.filtered == 0);
        switch(threads, &mut channel.is_threads, channel.filtered > 0 && channel.readers == 0);
    }

    /// Gives the program an event for the CQ.
    pub fn deliver(&mut self, cq: &Cq) {
        if let Some(channel) = cq.channel.and_then(|fd| self.find(fd)) {
            channel.owe([cq.raw.event()]);
        }
    }
}

impl Channel {
    /// The channel, and the descriptor for the program. `reservation` has placed the `kernel`'s.
    pub fn new(kernel: RawChannel, mut reservation: Reservation) -> io::Result<(Self, OwnedFd)> {
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let bell = reservation.place(bell.into())?;
        let front = Poller(Epoll(reservation.place(Poller::new()?.0.0)?));
        front.0.add(&bell, readable(0))?;
        front.0.add(kernel.fd().ok_or(nix::Error::EBADF)?, readable(0))?;
        let programs = front.as_fd().try_clone_to_owned()?;
        let channel = Self {
            kernel,
            front: Private::new(front),
            bell: Private::new(bell),
            is_ringing: false,
            pending: VecDeque::new(),
            filtered: 0,
            readers: 0,
            is_direct: true,
            is_threads: false,
            _reservation: reservation,
        };
        Ok((channel, programs))
    }

    /// The kernel's next event, if it has one and nobody else is reading.
    pub(super) fn try_read(&self) -> Option<Event> {
        let mut readable = [PollFd::new(self.kernel.fd()?.as_fd(), PollFlags::POLLIN)];
        let is_ready = self.readers == 0 && poll(&mut readable, PollTimeout::ZERO) == Ok(1);
        is_ready.then(|| self.kernel.read())?
    }

    pub(super) fn owe(&mut self, events: impl IntoIterator<Item = Event>) {
        self.pending.extend(events);
        self.update_bell();
    }

    /// The oldest event that the program is owed, the `fresh` one included.
    pub(super) fn take_pending(&mut self, fresh: Option<Event>) -> Option<Event> {
        self.pending.extend(fresh);
        let event = self.pending.pop_front();
        self.update_bell();
        event.inspect(|event| event.await_acknowledgement())
    }

    /// Takes back the events of one CQ.
    pub(super) fn withdraw(&mut self, cq: u32) -> VecDeque<Event> {
        let withdrawn;
        (withdrawn, self.pending) = self.pending.iter().partition(|event| event.handle() == cq);
        self.update_bell();
        withdrawn
    }

    /// Makes the program's descriptor show whether events are pending.
    fn update_bell(&mut self) {
        if self.is_ringing == self.pending.is_empty()
            && let Some(bell) = self.bell.get()
        {
            self.is_ringing = !self.is_ringing;
            // The counter is only ever 0 or 1, so neither fails.
            let _ = match self.is_ringing {
                true => nix::unistd::write(bell, &1u64.to_ne_bytes()),
                false => nix::unistd::read(bell, &mut [0; 8]),
            };
        }
    }
}
