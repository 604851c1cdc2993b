//! Carries out what a connection's [`Sender`] decides: its posts on lanes and on the program's QP,
//! and the program's completions for them.
//!
//! A request goes either through the sender or through the ledger. Small requests return to the
//! ledger whenever the sender is empty, so they cost no more than on a connection without lanes.

use super::nic::{Completion, Nic};
use super::pairing::Task;
use super::qp::Stage;
use super::table::MAX_HANDLE;
use crate::abi::{Extras, SIGNALLED, Wc, Wr, opcode};
use crate::queue::{Expected, Request, tag, tagged_handle};
use ibverbs_sys::ibv_wc_status::{IBV_WC_LOC_QP_OP_ERR, IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR};
use rocecc_core::pacer::Chunk;
use rocecc_core::paths::{
    Action, Immediate, LaneId, MAX_PROBES, Mailbox, OWN, Post, Sender, Terms, Verb,
};
use rocecc_core::units::{Rate, Time};
use std::collections::VecDeque;

/// A tag's upper half is a QP's handle plus one of these. Its lower half is a post's id, or a lane.
const COMPLETES_POST: u32 = MAX_HANDLE;
const BEGINS_POST: u32 = 2 * MAX_HANDLE;
const PROBE: u32 = 3 * MAX_HANDLE;
/// No tag's upper half is this high.
pub const MAX_TAGGED: u32 = 4 * MAX_HANDLE;
/// The entries of the CQ that a post or a probe may take, if its QP fails.
const COMPLETIONS: u32 = 2;

pub struct Sending {
    pub sender: Sender,
    peer: Terms,
    /// From the oldest unfinished one, which is the sender's request `first`.
    requests: VecDeque<Pending>,
    first: u32,
    /// The scheduler has more of the last one.
    is_unreleased: bool,
    /// What it has added to its CQ's hidden completions.
    pub hidden: u32,
    has_failed: bool,
    /// When the program last posted a small request, and whether that goes through the sender.
    pub asked_at: Time,
    pub watches_next: bool,
}

struct Pending {
    request: Request,
    /// The completion of its last piece, unless an earlier one failed on the program's QP.
    outcome: (Wc, Extras),
}

impl Sending {
    pub fn new(lanes: usize, peer: Terms, link_rate: Rate) -> Self {
        Self {
            sender: Sender::new(lanes, link_rate),
            peer,
            requests: VecDeque::new(),
            first: 0,
            is_unreleased: false,
            hidden: 0,
            has_failed: false,
            asked_at: Time::ZERO,
            watches_next: false,
        }
    }

    /// Each of these counts as held in its CQ.
    #[inline]
    pub fn requests(&self) -> usize {
        self.requests.len()
    }

    /// `slots` is what the ledger leaves of the program's send queue.
    #[inline]
    pub fn has_room(&self, slots: u32) -> bool {
        let slots = slots.saturating_sub(MAX_PROBES.into());
        self.sender.has_room(slots as usize)
            && (slots > 2 * COMPLETIONS || self.requests.is_empty())
    }
}

impl Nic {
    /// Gives a chunk to the QP's sender. False if it is for the ledger.
    #[inline]
    pub(super) fn offer_to_lanes(
        &mut self,
        handle: u32,
        request: &mut Request,
        chunk: Chunk,
    ) -> bool {
        let qp = &mut self.qps[handle];
        let (Stage::Paced(_, queue), Some(sending)) =
            (&qp.stage, qp.multipath.as_mut().and_then(|it| it.sending.as_mut()))
        else {
            return false;
        };
        let shape = queue.shape(request, sending.peer.withholds);
        let cq = &mut self.cqs[qp.send_cq];
        if !sending.is_unreleased {
            let needs_length = shape.immediate != Immediate::Untouched && !chunk.last;
            let is_watched = std::mem::take(&mut sending.watches_next);
            let is_needed = is_watched || needs_length || sending.sender.spreads(&shape);
            if !chunk.offset.is_zero() || (!is_needed && sending.requests.is_empty()) {
                return false;
            }
            sending
                .requests
                .push_back(Pending { request: request.hand_over(), outcome: Default::default() });
            cq.held += 1;
            if sending.requests.len() == 1 {
                self.busy.push(handle);
            }
        }
        sending.is_unreleased = !chunk.last;
        cq.expect(Expected { hidden: false, timed: chunk.signalled });
        sending.sender.push(&shape, chunk, self.now);
        // What the ledger has released goes first.
        self.flush_batch();
        self.carry_out(handle);
        true
    }

    /// Keeps a completion for [`Nic::complete_lanes`], if it is of a sender's.
    pub(super) fn claim_for_lanes(&mut self, wc: &Wc, extras: &Extras) -> bool {
        let upper = tagged_handle(wc.id);
        let is_ours = (COMPLETES_POST..MAX_TAGGED).contains(&upper)
            && self.qps.find(upper % MAX_HANDLE).is_some_and(|qp| {
                qp.multipath
                    .as_ref()
                    .is_some_and(|it| qp.id.number == wc.qpn || it.numbers.contains(&wc.qpn))
            });
        if is_ours {
            self.lane_completions.push_back((*wc, *extras));
        }
        is_ours
    }

    /// Tells the senders of their completions, and posts what those have let go.
    pub(super) fn complete_lanes(&mut self) {
        while let Some((wc, extras)) = self.lane_completions.pop_front() {
            let handle = tagged_handle(wc.id) % MAX_HANDLE;
            self.complete_lane(handle, wc, extras);
            self.carry_out(handle);
        }
    }

    fn complete_lane(&mut self, handle: u32, wc: Wc, extras: Extras) -> Option<()> {
        let qp = self.qps.find(handle)?;
        let (Stage::Paced(key, queue), cq) = (&mut qp.stage, &mut self.cqs[qp.send_cq]) else {
            return None;
        };
        let sending = qp.multipath.as_mut()?.sending.as_mut()?;
        let (kind, id) = (tagged_handle(wc.id) - handle, wc.id as u32);
        if kind != BEGINS_POST {
            sending.hidden -= COMPLETIONS;
            cq.room.hidden -= COMPLETIONS;
        }
        if kind == PROBE {
            sending.sender.complete_probe(id as LaneId, wc.failed(), self.now);
            return None;
        }
        let post = *sending.sender.find(id)?;
        if post.lane == OWN {
            let outcome =
                &mut sending.requests[post.request.wrapping_sub(sending.first) as usize].outcome;
            let is_more_telling = matches!(outcome.0.status, IBV_WC_SUCCESS | IBV_WC_WR_FLUSH_ERR);
            if if wc.failed() { is_more_telling } else { post.chunk.last && !outcome.0.failed() } {
                *outcome = (wc, extras);
            }
            if queue.posts() > 0 {
                cq.forget(queue.complete_all());
            }
        }
        if kind == COMPLETES_POST {
            let signals = sending.sender.complete(id, wc.failed(), self.now);
            cq.timed -= signals;
            let has_failed = wc.failed() && post.lane == OWN;
            self.completions.push(Completion {
                key: *key,
                signals,
                has_failed,
                stamp: extras.timestamp,
            });
        }
        Some(())
    }

    /// Probes and moves the stalled lanes of a CQ that has just been polled.
    #[cold]
    pub(super) fn run_lane_timers(&mut self, cq: u32) {
        self.cqs[cq].lanes_due_at = Time::NEVER;
        for handle in self.busy.clone() {
            let qp = &mut self.qps[handle];
            if qp.send_cq == cq
                && let Some(sending) = qp.sending()
            {
                if sending.sender.deadline() <= self.now {
                    sending.sender.on_timer(self.now);
                }
                self.carry_out(handle);
            }
        }
    }

    pub(super) fn carry_out(&mut self, handle: u32) -> Option<()> {
        while let Some(action) = self.qps.find(handle)?.sending()?.sender.pop_action() {
            match action {
                Action::Post(post) => self.post_on_lane(handle, post),
                Action::Probe(lane, verb) => self.probe(handle, lane, verb),
                Action::Move(order) => {
                    let task = Task::Move { order, is_asked: false };
                    self.tasks.push_back((self.qps[handle].id, task));
                    Some(())
                }
                Action::Finish => self.finish(handle),
            };
        }
        let qp = &mut self.qps[handle];
        let due_at = &mut self.cqs[qp.send_cq].lanes_due_at;
        *due_at = qp.sending()?.sender.deadline().min(*due_at);
        Some(())
    }

    fn post_on_lane(&mut self, handle: u32, post: Post) -> Option<()> {
        let qp = &mut self.qps[handle];
        let (Stage::Paced(_, queue), multipath) = (&mut qp.stage, qp.multipath.as_mut()?) else {
            return None;
        };
        let (sending, mailbox) = (multipath.sending.as_mut()?, &multipath.mailbox);
        let request =
            &mut sending.requests[post.request.wrapping_sub(sending.first) as usize].request;
        let [begins, completes] =
            [BEGINS_POST, COMPLETES_POST].map(|kind| tag(handle + kind, post.id));
        let nth =
            post.chunk.last.then(|| queue.count_tail(request.wr(), post.chunk.len.get())).flatten();
        if let Some((descriptor, nth)) = post.descriptor.zip(nth) {
            let note =
                mailbox.get().send_descriptor(post.id, nth, descriptor, sending.peer.descriptors);
            let (wr, sge) = mailbox.write(note, &sending.peer);
            self.batch.add(Wr { id: begins, ..wr }, Some(sge));
        }
        let chunk = Chunk { signalled: post.mark.is_none(), ..post.chunk };
        self.batch.add_chunk(request, chunk, if chunk.signalled { completes } else { begins });
        if let Some(mark) = post.mark {
            let (wr, sge) = mailbox.write(mailbox.get().send_mark(post.id, mark), &sending.peer);
            self.batch.add(Wr { id: completes, flags: SIGNALLED, ..wr }, Some(sge));
        }
        self.ring_lane(handle, post.lane, completes)
    }

    /// It carries one word. After an empty request, Soft-RoCE fails to repeat a READ's lost answer.
    #[cold]
    pub(super) fn probe(&mut self, handle: u32, lane: LaneId, verb: Verb) -> Option<()> {
        let qp = &mut self.qps[handle];
        let room = &self.cqs[qp.send_cq].room;
        let multipath = qp.multipath.as_ref().filter(|_| room.hidden < room.spare)?;
        let (wr, sge) = multipath.mailbox.write(Mailbox::SPARE, &multipath.sending.as_ref()?.peer);
        let opcode = if verb == Verb::Read { opcode::IBV_WR_RDMA_READ } else { wr.opcode };
        let wr = Wr { id: tag(handle + PROBE, lane as u32), opcode, flags: SIGNALLED, ..wr };
        self.batch.add(wr, Some(sge));
        self.ring_lane(handle, lane, wr.id)
    }

    /// Posts the batch, which ends with the tag `completes`. A refusal becomes a failed completion.
    #[inline]
    fn ring_lane(&mut self, handle: u32, lane: LaneId, completes: u64) -> Option<()> {
        let send_cq = self.qps[handle].send_cq;
        self.qps[handle].sending()?.hidden += COMPLETIONS;
        self.cqs[send_cq].room.hidden += COMPLETIONS;
        self.prepare_cq(send_cq);
        let qp = &self.qps[handle];
        // The program may be destroying it.
        if let Some(raw) = qp.lane(lane).filter(|_| !qp.is_paused)
            && raw.post_batch(&mut self.batch).is_err()
        {
            raw.move_to_error();
            let wc = Wc {
                id: completes,
                status: IBV_WC_LOC_QP_OP_ERR,
                qpn: raw.number(),
                ..Wc::default()
            };
            self.lane_completions.push_back((wc, Extras::default()));
        }
        self.batch.clear();
        Some(())
    }

    fn finish(&mut self, handle: u32) -> Option<()> {
        let qp = &mut self.qps[handle];
        let (Stage::Paced(_, queue), multipath) = (&mut qp.stage, qp.multipath.as_mut()?) else {
            return None;
        };
        let (sending, cq) = (multipath.sending.as_mut()?, &mut self.cqs[qp.send_cq]);
        let Pending { request, outcome: (mut wc, extras) } = sending.requests.pop_front()?;
        sending.first = sending.first.wrapping_add(1);
        cq.held = cq.held.saturating_sub(1);
        if sending.requests.is_empty() {
            self.busy.retain(|&other| other != handle);
        }
        (wc.id, wc.qpn) = (request.wr().id, qp.id.number);
        // Providers differ in whether a send's completion has a length.
        if wc.len != 0 && !wc.failed() {
            wc.len = wc.len.max(request.len() as u32);
        }
        if sending.has_failed {
            wc.status = IBV_WC_WR_FLUSH_ERR;
        }
        sending.has_failed = wc.failed();
        if queue.finish(request.wr()) || wc.failed() {
            cq.notifier.show(&wc);
            cq.stash.push_back((wc, extras));
        }
        if wc.failed() {
            multipath.close();
        }
        Some(())
    }
}
