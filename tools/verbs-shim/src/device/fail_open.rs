//! Ending the pacing of a device for good, with the job still running.

use super::Device;
use super::qp::Stage;
use crate::notes;

impl Device {
    /// Leaves the daemon, and sends all that is held. It trusts only the ledgers and the held
    /// requests, so it also serves after a panic.
    #[cold]
    pub(super) fn fail_open(&mut self, why: &'static str) {
        notes::unpaced(&self.traits.name, why);
        self.end_pacing(why);
        let now = self.now();
        self.nic.flush_batch();
        self.scheduler.reconsider_all(now, &mut self.nic);
        self.settle(now);
        if let Some(thread) = &mut self.thread {
            thread.wake_soon(now);
        }
    }

    /// The program has closed descriptors that it did not open, as a daemon does when it starts.
    #[cold]
    pub(super) fn lose_descriptors(&mut self) {
        if self.traits.is_software && !self.traits.commands.is_open() {
            // A post would write to whichever file has that number now.
            self.discard_held();
        }
        self.fail_open("the program has closed the library's descriptors");
    }

    /// In the child of a fork: the parent goes on with the flows and with all that is held.
    pub fn inherit(&mut self) {
        if let Some(thread) = self.thread.take() {
            thread.leave_to_parent();
        }
        self.nic.channels.leave_to_parent();
        // The lanes stay the parent's, and the child has no copy of a mailbox.
        self.nic.qps.values().for_each(|qp| qp.multipath = None);
        self.nic.cqs.values().for_each(|cq| cq.withholding.clear());
        (self.nic.busy, self.lanes) = Default::default();
        self.discard_held();
        self.end_pacing("the device was opened before a fork");
    }

    fn discard_held(&mut self) {
        let now = self.now();
        for handle in self.scheduler.holders().collect::<Vec<_>>() {
            let held = self.take_held(handle as u32, now);
            self.nic.qps[handle as u32].queue().discard(&held);
        }
    }

    fn end_pacing(&mut self, why: &'static str) {
        self.ended = Some(why);
        self.nic.daemon = None;
        self.nic.tasks.clear();
        self.nic.completions.clear();
        self.nic.cqs.values().for_each(|cq| (cq.timed, cq.room.hidden) = (0, 0));
        for qp in self.nic.qps.values() {
            if let Stage::Paced(_, queue) = &qp.stage {
                let (cq, pending) = (&mut self.nic.cqs[qp.send_cq], queue.pending());
                cq.timed += pending.signals;
                cq.room.hidden += pending.hidden;
            }
            if let (cq, Some(sending)) = (&mut self.nic.cqs[qp.send_cq], qp.sending()) {
                sending.sender.use_lanes(false);
                cq.timed += sending.sender.awaited();
                cq.room.hidden += sending.hidden;
            }
        }
        self.scheduler.exempt_all(|handle| {
            let qp = &self.nic.qps[handle as u32];
            let sending = qp.multipath.as_ref().and_then(|it| it.sending.as_ref());
            let Stage::Paced(_, queue) = &qp.stage else { return 0 };
            queue.pending().signals + sending.map_or(0, |it| it.sender.awaited())
        });
    }
}
