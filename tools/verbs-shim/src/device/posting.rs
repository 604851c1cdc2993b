//! From the program's post to the provider's: at once, or when the scheduler lets it go.

use super::qp::Stage;
use super::{Device, QpId};
use crate::abi::{Extras, Posted};
use crate::provider::{Passing, Refusal};
use rocecc_core::pacer::scheduler::FlowKey;
use rocecc_core::units::{Bytes, Span, Time};
use std::ffi::c_int;

#[derive(Clone, Copy, PartialEq)]
pub enum Acceptance {
    /// As `ibv_post_send`: the requests before a bad one stand.
    UpToFailure,
    /// As `ibv_wr_complete`.
    AllOrNone,
}

/// The first request that was not taken, if the failure is one request's.
pub struct Rejected<'a> {
    pub errno: c_int,
    pub at: Option<Posted<'a>>,
}

/// How far one of the program's calls has come, so that it can go on after a panic.
pub struct Call<'a> {
    /// The requests that are neither posted nor held.
    rest: Option<Posted<'a>>,
    /// How many of them are in the ledger already.
    recorded: usize,
    acceptance: Acceptance,
}

impl<'a> Call<'a> {
    #[inline(always)]
    pub fn new(list: Option<Posted<'a>>, acceptance: Acceptance) -> Self {
        Self { rest: list, recorded: 0, acceptance }
    }

    pub fn rest(&self) -> Option<Posted<'a>> {
        self.rest
    }
}

impl Device {
    /// `None` if the QP is not paced, and the provider should take the list.
    #[inline(always)]
    pub fn post<'a>(&mut self, id: QpId, call: &mut Call<'a>) -> Option<Result<(), Rejected<'a>>> {
        let qp = self.nic.qps.identify(id)?;
        if let Some(posted) = call.rest.filter(|posted| posted.next().is_none())
            && let Stage::Paced(key, queue) = &mut qp.stage
            && qp.multipath.as_ref().is_none_or(|it| it.is_bypassed(posted))
        {
            let (key, size) = (*key, Bytes::new(posted.len()));
            queue.immediates.check(posted);
            if queue.is_plain(posted) && self.scheduler.spend_credit(key, size, &mut self.nic) {
                let qp = &mut self.nic.qps[id.handle];
                let (changes, _) = qp.queue().pass(posted, false);
                let outcome = qp.raw.post_one(posted, changes);
                return Some(
                    outcome.map_err(|refusal| self.reject(id.handle, key, posted, refusal)),
                );
            }
        }
        std::hint::cold_path();
        self.post_by_the_clock(id.handle, call)
    }

    #[inline(never)]
    fn post_by_the_clock<'a>(
        &mut self,
        handle: u32,
        call: &mut Call<'a>,
    ) -> Option<Result<(), Rejected<'a>>> {
        let key = match self.nic.qps[handle].stage {
            Stage::Unpaced => return None,
            Stage::Ready { max_rd_atomic } => self.begin_pacing(handle, max_rd_atomic)?,
            Stage::Paced(key, _) => key,
        };
        if call.recorded > 0 {
            self.retract(handle, key, std::mem::take(&mut call.recorded));
        }
        if let Some(posted) = call.rest {
            self.nic.note_direction(handle, posted);
        }
        let now = self.now();
        let outcome = self.check_room(handle, call).and_then(|()| {
            match self.note_large(handle, call.rest, now) {
                true => self.take_for_lanes(handle, key, call, now),
                false => self.take(handle, key, call, now),
            }
        });
        self.settle(now);
        Some(outcome)
    }

    /// Completions that the program has not polled free their slots on some providers, and hidden
    /// ones on all.
    #[inline]
    fn check_room<'a>(&mut self, handle: u32, call: &Call<'a>) -> Result<(), Rejected<'a>> {
        let requests = || call.rest.into_iter().flat_map(Posted::iter);
        let (count, qp) = (requests().count(), &mut self.nic.qps[handle]);
        if (qp.queue().room() as usize) < count {
            let cq = qp.send_cq;
            self.drain(cq);
        }
        if call.acceptance == Acceptance::AllOrNone {
            let queue = self.nic.qps[handle].queue();
            if (queue.room() as usize) < count {
                return Err(Rejected { errno: libc::ENOSPC, at: None });
            }
            let verdict = requests().try_for_each(|posted| queue.check(posted));
            verdict.map_err(|errno| Rejected { errno: errno as c_int, at: None })?;
        }
        Ok(())
    }

    /// Posts as much of the list as may go now, with one doorbell, and holds the rest.
    #[inline]
    fn take<'a>(
        &mut self,
        handle: u32,
        key: FlowKey,
        call: &mut Call<'a>,
        now: Time,
    ) -> Result<(), Rejected<'a>> {
        let (nic, was_holding) = (&mut self.nic, self.scheduler.is_holding(key));
        let mut posting = self.scheduler.begin_posting(key, now, nic);
        let (mut room, send_cq) = (std::mem::take(&mut nic.passing), nic.qps[handle].send_cq);
        let (mut passing, mut rest) = (Passing::new(&mut room), call.rest);
        nic.cqs[send_cq].begin_timing(now);
        while let Some(posted) = rest
            && let Ok(work) = nic.qps[handle].queue().work(posted)
            && let Some(chunk) = posting.admit(work, nic)
        {
            let (changes, expected) = nic.qps[handle].queue().pass(posted, chunk.signalled);
            call.recorded += 1;
            nic.cqs[send_cq].expect(expected);
            passing.push(posted, changes);
            rest = posted.next();
        }
        nic.prepare_cq(send_cq);
        let outcome = nic.qps[handle].raw.post_passing(passing);
        let (list, passed) =
            (std::mem::replace(&mut call.rest, rest), std::mem::take(&mut call.recorded));
        nic.passing = room;
        if let (Err(refusal), Some(list)) = (outcome, list) {
            let first = list.iter().nth(passed - refusal.posts).unwrap_or(list);
            call.rest = Some(first);
            return Err(self.reject(handle, key, first, refusal));
        }
        let (queue, mut outcome) = (nic.qps[handle].queue(), Ok(()));
        while let (Some(posted), Ok(())) = (call.rest, &outcome) {
            match queue.work(posted) {
                Ok(work) => {
                    posting.hold(queue.hold(posted, work), work);
                    nic.cqs[send_cq].held += 1;
                    call.rest = posted.next();
                }
                Err(errno) => outcome = Err(Rejected { errno: errno as c_int, at: Some(posted) }),
            }
        }
        posting.end(nic);
        if let (Some(thread), false) = (&mut self.thread, was_holding)
            && self.scheduler.is_holding(key)
        {
            // The program may never call again.
            thread.wake_soon(now);
            self.outrank_caller(now);
        }
        outcome
    }

    /// Copies every request, since the QP's sender may post it late or twice.
    #[inline(never)]
    fn take_for_lanes<'a>(
        &mut self,
        handle: u32,
        key: FlowKey,
        call: &mut Call<'a>,
        now: Time,
    ) -> Result<(), Rejected<'a>> {
        if let Some(thread) = &mut self.thread {
            thread.wake_soon(now);
            self.outrank_caller(now);
        }
        while let Some(posted) = call.rest {
            let qp = &mut self.nic.qps[handle];
            let work = qp
                .queue()
                .work(posted)
                .map_err(|errno| Rejected { errno: errno as c_int, at: Some(posted) })?;
            let request = qp.queue().hold(posted, work);
            self.nic.cqs[qp.send_cq].held += 1;
            call.rest = posted.next();
            self.scheduler.submit(key, request, work, now, &mut self.nic);
        }
        Ok(())
    }

    /// The provider refused the requests from `first` on, within the program's call.
    #[cold]
    fn reject<'a>(
        &mut self,
        handle: u32,
        key: FlowKey,
        first: Posted<'a>,
        refusal: Refusal,
    ) -> Rejected<'a> {
        self.retract(handle, key, refusal.posts);
        Rejected { errno: refusal.errno, at: (refusal.posts > 0).then_some(first) }
    }

    /// Takes back the latest posts, which the provider does not have.
    #[cold]
    fn retract(&mut self, handle: u32, key: FlowKey, posts: usize) {
        let now = self.now();
        let qp = &mut self.nic.qps[handle];
        let retracted = qp.queue().retract(posts);
        self.nic.cqs[qp.send_cq].forget(retracted);
        (0..retracted.signals).for_each(|_| self.scheduler.complete(key, now, Span::MAX));
    }

    /// The program believes these requests posted, so they can only fail as posted ones do.
    #[cold]
    pub(super) fn abandon_refused(&mut self, now: Time) {
        while let Some((handle, posts)) = self.nic.refusals.pop() {
            let held = self.take_held(handle, now);
            let qp = &mut self.nic.qps[handle];
            let cq = &mut self.nic.cqs[qp.send_cq];
            qp.raw.move_to_error();
            qp.is_paused = false;
            cq.forget(qp.queue().pending());
            for mut wc in qp.queue().abandon(posts, &held) {
                wc.qpn = qp.id.number;
                cq.notifier.show(&wc);
                cq.stash.push_back((wc, Extras::default()));
            }
            if cq.notifier.take_answer() {
                self.nic.channels.deliver(cq);
            }
            self.offer_room(now);
        }
    }
}
