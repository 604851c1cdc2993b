//! What the scheduler drives: the provider's queues, and the daemon.

use super::channels::Channels;
use super::cq::Cq;
use super::pairing::Task;
use super::qp::{Qp, QpId, Stage};
use super::table::Table;
use crate::abi::{Extras, Posted, Wc, Wr, opcode};
use crate::provider::RawChannel;
use crate::queue::{Batch, Request, tagged_handle};
use rocecc_client::Client;
use rocecc_core::pacer::scheduler::{Driver, FlowKey};
use rocecc_core::pacer::{Chunk, Grant, Progress};
use rocecc_core::paths::TAIL;
use rocecc_core::units::{Rate, Time};
use std::collections::{HashMap, VecDeque};

pub struct Nic {
    pub qps: Table<Qp>,
    /// The handles of the connected QPs.
    pub by_number: HashMap<u32, u32>,
    pub cqs: Table<Cq>,
    pub channels: Channels,
    pub daemon: Option<Client>,
    /// The time of the call under way, if it has read the clock.
    pub now: Time,
    /// What the scheduler has yet to hear of the poll under way.
    pub completions: Vec<Completion>,
    /// The same for senders, and the QPs whose senders have requests.
    pub lane_completions: VecDeque<(Wc, Extras)>,
    pub busy: Vec<u32>,
    /// For the thread.
    pub tasks: VecDeque<(QpId, Task)>,
    /// QPs of whose released posts the provider refused the last so many.
    pub refusals: Vec<(u32, usize)>,
    /// Chunks that wait for the doorbell, and their QP.
    pub batch: Batch,
    batch_qp: u32,
    /// Room that is used again.
    pub passing: Vec<Wr>,
    pub polled: Vec<(Wc, Extras)>,
}

#[derive(Debug, Clone, Copy)]
pub struct Completion {
    pub key: FlowKey,
    /// How many of the scheduler's signals it answers.
    pub signals: u32,
    pub has_failed: bool,
    pub stamp: u64,
}

impl Nic {
    pub fn new(own_channel: RawChannel) -> Self {
        Self {
            qps: Table::default(),
            by_number: HashMap::new(),
            cqs: Table::default(),
            lane_completions: VecDeque::new(),
            busy: Vec::new(),
            tasks: VecDeque::new(),
            channels: Channels::new(own_channel),
            daemon: None,
            now: Time::ZERO,
            completions: Vec::new(),
            refusals: Vec::new(),
            batch: Batch::default(),
            batch_qp: 0,
            passing: Vec::new(),
            polled: Vec::new(),
        }
    }

    /// Accounts for a completion of this CQ. True if the program is to see it, as it now stands.
    #[inline(always)]
    pub fn complete(&mut self, handle: u32, wc: &mut Wc, extras: &Extras) -> bool {
        let cq = &mut self.cqs[handle];
        if wc.is_receive() {
            if u64::from(wc.len) == TAIL.get() || !cq.withholding.is_empty() {
                return self.show_if_landed(handle, wc, extras);
            }
        } else if let Some(qp) =
            self.qps.identify(QpId { handle: tagged_handle(wc.id), number: wc.qpn })
            && let Stage::Paced(key, queue) = &mut qp.stage
        {
            if queue.complete_untimed(wc) {
                cq.notifier.show(wc);
                return true;
            }
            let retired = queue.complete(wc);
            cq.forget(retired);
            let (signals, has_failed) = (retired.signals, wc.failed());
            self.completions.push(Completion {
                key: *key,
                signals,
                has_failed,
                stamp: extras.timestamp,
            });
            if has_failed {
                qp.multipath.iter_mut().for_each(|multipath| multipath.close());
            }
            if !retired.visible {
                return false;
            }
        } else if self.claim_for_lanes(wc, extras) {
            return false;
        } else if wc.failed() {
            return self.show_if_landed(handle, wc, extras);
        }
        self.cqs[handle].notifier.show(wc);
        true
    }

    fn show_if_landed(&mut self, handle: u32, wc: &mut Wc, extras: &Extras) -> bool {
        self.cqs[handle].notifier.show(wc);
        self.receive(handle, wc, extras)
    }

    /// Call it between accounting for posts to the CQ and making them.
    #[inline]
    pub fn prepare_cq(&mut self, handle: u32) {
        let cq = &mut self.cqs[handle];
        if cq.room.hidden > 0 && cq.channel.is_some() {
            cq.notifier.expect_hidden();
            self.channels.route(cq);
        }
    }

    /// Tells the daemon when a QP's data changes direction, so that its probes can follow.
    #[inline]
    pub fn note_direction(&mut self, handle: u32, posted: Posted) {
        let reads = posted.wr().opcode == opcode::IBV_WR_RDMA_READ;
        if let (Some(daemon), Some(connection)) =
            (&mut self.daemon, &mut self.qps[handle].connection)
            && connection.traits.reads != reads
            && posted.len() >= connection.mtu.get()
        {
            connection.traits.reads = reads;
            daemon.describe(connection.flow, connection.traits);
        }
    }

    pub fn flush_batch(&mut self) {
        if self.batch.len() > 0 {
            self.ring_doorbell(self.batch_qp as usize);
        }
    }
}

impl Driver<Request> for Nic {
    #[inline(never)]
    fn grant(&mut self, qp: usize) -> Option<Grant> {
        #[cfg(test)]
        super::tests::strike();
        Some(self.daemon.as_mut()?.grant(self.qps[qp as u32].connection?.flow))
    }

    #[inline(always)]
    fn keeps_grant(&mut self, qp: usize) -> bool {
        match (&mut self.daemon, &self.qps[qp as u32].connection) {
            (Some(daemon), Some(connection)) => daemon.keeps_grant(connection.flow),
            _ => false,
        }
    }

    #[inline(always)]
    fn cap(&mut self) -> Rate {
        self.daemon.as_ref().map_or(Rate::UNLIMITED, Client::cap)
    }

    #[inline(always)]
    fn has_room(&mut self, qp: usize) -> bool {
        #[cfg(test)]
        super::tests::strike();
        let qp = &mut self.qps[qp as u32];
        let room = &mut self.cqs[qp.send_cq].room;
        let mut is_full = room.hidden >= room.spare;
        if let (Some(multipath), Stage::Paced(_, queue)) = (&qp.multipath, &qp.stage) {
            is_full |= multipath
                .sending
                .as_ref()
                .is_some_and(|it| !it.has_room(qp.slots.saturating_sub(queue.posts())));
        }
        room.is_awaited |= is_full;
        !(is_full || qp.is_paused)
    }

    #[inline(always)]
    fn post(&mut self, handle: usize, request: &mut Request, chunk: Chunk) {
        #[cfg(test)]
        super::tests::strike();
        self.batch_qp = handle as u32;
        let qp = &mut self.qps[self.batch_qp];
        let cq = &mut self.cqs[qp.send_cq];
        cq.begin_timing(self.now);
        cq.held = cq.held.saturating_sub(chunk.last.into());
        if qp.multipath.is_none() || !self.offer_to_lanes(self.batch_qp, request, chunk) {
            let qp = &mut self.qps[self.batch_qp];
            self.cqs[qp.send_cq].expect(qp.queue().release(request, chunk, &mut self.batch));
        }
    }

    #[inline]
    fn ring_doorbell(&mut self, handle: usize) {
        #[cfg(test)]
        super::tests::strike();
        self.prepare_cq(self.qps[handle as u32].send_cq);
        let qp = &mut self.qps[handle as u32];
        let outcome = qp.raw.post_batch(&mut self.batch);
        self.batch.clear();
        if let Err(refusal) = outcome
            && refusal.posts > 0
        {
            qp.is_paused = true;
            self.refusals.push((handle as u32, refusal.posts));
        }
    }

    #[inline]
    fn report(&mut self, qp: usize, progress: Progress) {
        #[cfg(test)]
        super::tests::strike();
        if let (Some(daemon), Some(connection)) = (&mut self.daemon, self.qps[qp as u32].connection)
        {
            daemon.add_report(connection.flow, progress);
        }
    }
}
