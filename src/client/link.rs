//! One accepted connection's shared memory and doorbell.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;

use super::memory::ClientMemory;
use super::protocol::FlowId;
use crate::pacer::Progress;

pub(super) struct Link {
    pub memory: ClientMemory,
    doorbell: OwnedFd,
    /// The newest report of each flow that found the ring full. It covers the earlier ones.
    overflow: HashMap<FlowId, Progress>,
}

impl Link {
    pub fn new(descriptors: Vec<OwnedFd>) -> io::Result<Self> {
        let [memory, doorbell] = descriptors.try_into().or(Err(io::ErrorKind::InvalidData))?;
        Ok(Self {
            memory: ClientMemory::open(memory)?,
            doorbell,
            overflow: HashMap::new(),
        })
    }

    #[inline]
    pub fn report(&mut self, flow: FlowId, progress: &Progress) {
        if self.overflow.is_empty() && self.memory.push(flow, progress) {
            self.wake_daemon();
        } else {
            self.report_behind_overflow(flow, progress);
        }
    }

    #[cold]
    fn report_behind_overflow(&mut self, flow: FlowId, progress: &Progress) {
        self.overflow.insert(flow, *progress);
        // Only this flow's turn, so that a stopped daemon costs each report the same.
        if self.memory.push(flow, progress) {
            self.overflow.remove(&flow);
            self.flush();
        }
    }

    /// Moves held reports into the ring, as far as they fit.
    pub fn flush(&mut self) {
        if !self.overflow.is_empty() {
            self.overflow
                .retain(|&flow, progress| !self.memory.push(flow, progress));
            self.wake_daemon();
        }
    }

    pub fn forget(&mut self, flow: FlowId) {
        self.overflow.remove(&flow);
    }

    #[inline]
    fn wake_daemon(&self) {
        if self.memory.must_wake_daemon() {
            // An eventfd refuses only when it is full, and then it has rung already.
            let _ = nix::unistd::write(&self.doorbell, &1u64.to_ne_bytes());
        }
    }
}
