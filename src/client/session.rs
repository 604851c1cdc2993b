//! One accepted connection's shared memory and doorbell.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;

use super::descriptor::Private;
use super::memory::ClientMemory;
use super::protocol::FlowId;
use rocecc_core::pacer::Progress;

pub(super) struct Session {
    pub memory: ClientMemory,
    doorbell: Private<OwnedFd>,
    /// By slot: the newest report that found the ring full. It covers the earlier ones.
    held: Vec<Option<(FlowId, Progress)>>,
    /// The slots that hold one, oldest first.
    waiting: VecDeque<usize>,
    /// The ring has reports that a sleeping daemon has not been woken for.
    is_unannounced: bool,
}

impl Session {
    pub fn new(descriptors: Vec<OwnedFd>) -> io::Result<Self> {
        let [memory, doorbell] = descriptors.try_into().or(Err(io::ErrorKind::InvalidData))?;
        let memory = ClientMemory::open(memory)?;
        Ok(Self {
            memory,
            doorbell: Private::new(doorbell),
            held: Vec::new(),
            waiting: VecDeque::new(),
            is_unannounced: false,
        })
    }

    #[inline]
    pub fn push(&mut self, flow: FlowId, progress: &Progress) {
        if self.waiting.is_empty() && self.memory.push(flow, progress) {
            self.is_unannounced = true;
        } else {
            self.hold(flow, progress);
        }
    }

    #[cold]
    fn hold(&mut self, flow: FlowId, progress: &Progress) {
        let slot = flow.slot as usize;
        self.held.resize(self.held.len().max(slot + 1), None);
        if self.held[slot].replace((flow, *progress)).is_none() {
            self.waiting.push_back(slot);
        }
        self.flush();
    }

    /// Moves held reports into the ring, as far as they fit.
    pub fn flush(&mut self) {
        while let Some(&slot) = self.waiting.front()
            && self.held[slot]
                .take_if(|(flow, progress)| self.memory.push(*flow, progress))
                .is_some()
        {
            self.waiting.pop_front();
            self.is_unannounced = true;
        }
        self.announce();
    }

    #[inline]
    pub fn announce(&mut self) {
        if std::mem::take(&mut self.is_unannounced) {
            self.wake_daemon();
        }
    }

    #[inline(never)]
    fn wake_daemon(&self) {
        if self.memory.must_wake_daemon()
            && let Some(doorbell) = self.doorbell.get()
        {
            // An eventfd refuses only when it is full, and then it has rung already.
            let _ = nix::unistd::write(doorbell, &1u64.to_ne_bytes());
        }
    }
}
