//! What the scheduler drives: the provider's queues, and the daemon.

use super::channels::Channels;
use super::cq::Cq;
use super::qp::{Qp, QpId, Stage};
use super::table::Table;
use crate::abi::{Extras, Posted, Wc, Wr, opcode};
use crate::provider::RawChannel;
use crate::queue::{Batch, Request, tagged_handle};
use rocecc_client::Client;
use rocecc_core::pacer::scheduler::{Driver, FlowKey};
use rocecc_core::pacer::{Chunk, Grant, Progress};
use rocecc_core::units::{Rate, Time};

pub struct Nic {
    pub qps: Table<Qp>,
    pub cqs: Table<Cq>,
    pub channels: Channels,
    pub daemon: Option<Client>,
    /// The time of the call under way, if it has read the clock.
    pub now: Time,
    /// What the scheduler has yet to hear of the poll under way.
    pub completions: Vec<Completion>,
    /// QPs of whose released posts the provider refused the last so many.
    pub refusals: Vec<(u32, usize)>,
    /// Chunks that wait for the doorbell, and their QP.
    batch: Batch,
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
            cqs: Table::default(),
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
    pub fn complete(&mut self, handle: u32, wc: &mut Wc, stamp: u64) -> bool {
        let cq = &mut self.cqs[handle];
        if wc.is_receive() {
            cq.decoder.iter_mut().for_each(|decoder| decoder.restore(wc));
        } else if let Some(qp) =
            self.qps.identify(QpId { handle: tagged_handle(wc.id), number: wc.qpn })
            && let Stage::Paced(key, queue) = &mut qp.stage
            && !queue.complete_untimed(wc)
        {
            let retired = queue.complete(wc);
            cq.forget(retired);
            let (signals, has_failed) = (retired.signals, wc.failed());
            self.completions.push(Completion { key: *key, signals, has_failed, stamp });
            if !retired.visible {
                return false;
            }
        }
        cq.notifier.show(wc);
        true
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

    /// Lets a QP encode offsets in its immediates, once its peer has confirmed that it decodes them.
    #[inline]
    pub fn note_confirmation(&mut self, handle: u32) {
        let qp = &mut self.qps[handle];
        if qp.queue().immediates.awaits_confirmation()
            && let (Some(daemon), Some(connection)) = (&self.daemon, qp.connection)
            && daemon.is_paired(connection.flow)
        {
            qp.queue().immediates.confirm();
        }
    }

    /// Posts what a panic has left in the batch.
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
        let qp = &self.qps[qp as u32];
        let room = &mut self.cqs[qp.send_cq].room;
        let is_full = room.hidden >= room.spare;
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
        cq.expect(qp.queue().release(request, chunk, &mut self.batch));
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
