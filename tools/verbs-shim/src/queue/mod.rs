//! A QP's send queue as the program sees it, over the pacer. Nothing here does I/O.

mod credit;
mod ledger;
mod notifier;
mod request;

pub use ledger::tagged_handle;
pub use notifier::{Arm, Notifier};
pub use request::Batch;

use crate::abi::{INLINE, Posted, SIGNALLED, Wc, opcode};
use credit::Credit;
use ledger::{Entry, Ledger, Retired};
use nix::errno::Errno;
use request::Request;
use rocecc::pacer::{self, Cap, Demand, Grant, Pacer, Progress};
use rocecc::units::{Bytes, Span, Time};

/// The longest message of an RC QP. A longer one must fail, so it is neither split nor charged.
const MAX_MESSAGE: u64 = 1 << 31;

/// What the program was promised when it created the QP.
#[derive(Debug, Clone, Copy)]
pub struct Promise {
    pub depth: u32,
    pub max_sges: u32,
    pub max_inline: u32,
    pub signal_all: bool,
}

#[derive(Debug)]
pub struct SendQueue {
    promise: Promise,
    config: pacer::Config,
    split_immediate: bool,
    pacer: Pacer<Request>,
    ledger: Ledger,
    credit: Credit,
    /// Requests accepted and not known to be complete.
    outstanding: u32,
    /// Requests since the last one that is sure to complete.
    unsignalled: u32,
    hidden: u32,
    failed: bool,
}

impl SendQueue {
    pub fn new(
        handle: u32,
        promise: Promise,
        config: pacer::Config,
        split_immediate: bool,
    ) -> Self {
        Self {
            promise,
            config,
            split_immediate,
            pacer: Pacer::new(config),
            ledger: Ledger::new(handle, config.slots.min(promise.depth).min(16)),
            credit: Credit::default(),
            outstanding: 0,
            unsignalled: 0,
            hidden: 0,
            failed: false,
        }
    }

    /// How many more requests the program may post.
    #[inline]
    pub fn room(&self) -> u32 {
        self.promise.depth + u32::from(self.ledger.has_reported_early()) - self.outstanding
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.outstanding == 0
    }

    #[inline]
    pub fn is_holding(&self) -> bool {
        self.pacer.queued() > 0
    }

    /// Completions to come that the program did not ask for.
    #[inline]
    pub fn hidden(&self) -> u32 {
        self.hidden
    }

    /// Completions to come that the pacer will time.
    #[inline]
    pub fn awaited(&self) -> u32 {
        self.pacer.awaited() as u32
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failed
    }

    #[inline]
    pub fn progress(&self) -> Progress {
        self.pacer.progress()
    }

    /// When the flow's own limits let the next chunk go, whatever the device's cap says.
    pub fn ready_at(&self) -> Time {
        self.pacer.ready_at(&Cap::default())
    }

    #[inline]
    pub fn set_grant(&mut self, grant: Grant) {
        if !self.failed {
            self.pacer.set_grant(grant);
        }
    }

    /// The QP is in error. What is held goes to the provider unpaced, which flushes it in order.
    pub fn fail(&mut self) {
        self.failed = true;
        self.pacer.set_grant(Grant::UNLIMITED);
    }

    #[inline]
    fn demand(&self, posted: Posted) -> Demand {
        let (wr, len) = (posted.wr(), posted.len());
        let may_split = match wr.opcode {
            opcode::IBV_WR_RDMA_WRITE | opcode::IBV_WR_RDMA_READ => true,
            opcode::IBV_WR_RDMA_WRITE_WITH_IMM => self.split_immediate,
            _ => false,
        };
        Demand {
            size: Bytes::new(if len <= MAX_MESSAGE { len } else { 0 }),
            splittable: may_split && wr.flags & INLINE == 0,
            signalled: self.promise.wants(wr.flags) || self.needs_signal(),
        }
    }

    #[inline]
    fn accept(&mut self, signalled: bool) {
        self.outstanding += 1;
        self.unsignalled = if signalled { 0 } else { self.unsignalled + 1 };
    }

    /// The fastest path, for a request close behind others: it goes unseen by the pacer. Returns
    /// its tag.
    #[inline(always)]
    pub fn spend_credit(&mut self, posted: Posted) -> Option<u64> {
        let wanted = self.promise.wants(posted.wr().flags);
        let is_plain = self.credit.is_open()
            && self.room() > 0
            && (wanted || !self.needs_signal())
            && self.check(posted).is_ok();
        let size = is_plain.then(|| Bytes::new(posted.len()))?;
        if size > self.pacer.chunk() || !self.credit.spend(size) {
            return None;
        }
        self.accept(wanted);
        Some(self.ledger.record(Entry::untimed(posted.wr().id, wanted)))
    }

    /// The fastest path back, for the success of a signalled request that went on credit. False
    /// leaves the completion to [`SendQueue::complete`].
    #[inline(always)]
    pub fn complete_untimed(&mut self, wc: &mut Wc) -> bool {
        let is_done = self.ledger.retire_untimed(wc);
        self.outstanding -= u32::from(is_done);
        is_done
    }

    /// Tells the pacer what went on credit. It must come before any other request.
    #[inline]
    pub fn close_credit(&mut self, cap: &mut Cap) {
        if let (size, posts @ 1..) = self.credit.close() {
            self.pacer.charge_credit(size, posts, cap);
        }
    }

    /// After a call whose requests were all admitted.
    #[inline]
    pub fn renew_credit(&mut self, now: Time, cap: &Cap) {
        self.credit.renew(now, || self.pacer.credit(now, cap));
    }

    /// Only a completion shows that the queue has room again.
    #[inline]
    fn needs_signal(&self) -> bool {
        self.unsignalled >= self.promise.depth / 2
    }

    /// The fast path: adds the request to `batch` if it may go now, whole.
    #[inline]
    pub fn admit(&mut self, posted: Posted, now: Time, cap: &mut Cap, batch: &mut Batch) -> bool {
        // The pacer must not be charged for a request that the provider will refuse.
        if self.room() == 0 || self.check(posted).is_err() {
            return false;
        }
        let Some(chunk) = self.pacer.admit(self.demand(posted), now, cap) else {
            return false;
        };
        let wanted = self.promise.wants(posted.wr().flags);
        let hidden = chunk.signalled && !wanted;
        let tag = self.ledger.record(Entry {
            id: posted.wr().id,
            split_len: None,
            last: true,
            wanted,
            hidden,
            signals: chunk.signalled.into(),
        });
        self.hidden += u32::from(hidden);
        self.accept(chunk.signalled);
        batch.add_posted(posted, tag, chunk.signalled);
        true
    }

    /// What providers check at the post. For a held request, their answer would come too late.
    #[inline(always)]
    pub fn check(&self, posted: Posted) -> Result<(), Errno> {
        let wr = posted.wr();
        if wr.sge_count as u32 > self.promise.max_sges {
            return Err(Errno::EINVAL);
        }
        let is_valid = match wr.opcode {
            opcode::IBV_WR_RDMA_WRITE..=opcode::IBV_WR_RDMA_READ if wr.flags & INLINE == 0 => true,
            opcode::IBV_WR_ATOMIC_CMP_AND_SWP | opcode::IBV_WR_ATOMIC_FETCH_AND_ADD => {
                posted.len() >= 8 && wr.remote_address.is_multiple_of(8)
            }
            opcode::IBV_WR_TSO => false,
            _ => wr.flags & INLINE == 0 || posted.len() <= self.promise.max_inline.into(),
        };
        if is_valid { Ok(()) } else { Err(Errno::EINVAL) }
    }

    /// Copies the request, to be released later.
    pub fn hold(&mut self, posted: Posted) -> Result<(), Errno> {
        self.check(posted)?;
        if self.room() == 0 {
            return Err(Errno::ENOMEM);
        }
        let demand = self.demand(posted);
        self.pacer.push(Request::copy(posted), demand);
        self.accept(demand.signalled);
        Ok(())
    }

    /// Adds to `batch` the chunks that may go now, and returns when to ask again.
    pub fn release(&mut self, now: Time, cap: &mut Cap, batch: &mut Batch) -> Time {
        let mut uncapped = Cap::default();
        let cap = if self.failed { &mut uncapped } else { cap };
        self.pacer.poll(now, cap, |request, chunk| {
            let wanted = chunk.last && self.promise.wants(request.wr.flags);
            let hidden = (chunk.signalled || self.promise.signal_all) && !wanted;
            let end = (chunk.offset + chunk.len).get() as u32;
            let tag = self.ledger.record(Entry {
                id: request.wr.id,
                split_len: (!chunk.offset.is_zero()).then_some(end),
                last: chunk.last,
                wanted,
                hidden,
                signals: chunk.signalled.into(),
            });
            self.hidden += u32::from(hidden);
            batch.add_chunk(request, chunk, tag);
        })
    }

    /// Takes a tagged completion. Returns whether the program is to see it, as it now stands, and
    /// whether the daemon should hear of it.
    #[inline]
    pub fn complete(&mut self, wc: &mut Wc, now: Time, unwatched: Span) -> (bool, bool) {
        let retired = self.ledger.retire(wc);
        if wc.failed() {
            self.fail();
        }
        self.settle(retired, now, unwatched);
        (retired.visible, retired.signals > 0 && !self.failed)
    }

    #[inline]
    fn settle(&mut self, retired: Retired, now: Time, unwatched: Span) {
        self.outstanding -= retired.requests;
        self.hidden -= retired.hidden;
        for _ in 0..retired.signals {
            self.pacer.complete(now, unwatched);
        }
    }

    /// The provider refused the last `posts` of what was just admitted, and the program is told.
    pub fn retract(&mut self, posts: usize, now: Time) {
        let retired = self.ledger.retract(posts);
        self.settle(retired, now, Span::MAX);
        // A signal may have gone with them.
        self.unsignalled = self.promise.depth;
    }

    /// The provider refused the last `posts` of what was released, too late to tell the program.
    /// Returns a failed completion for every outstanding request.
    pub fn abandon(&mut self, posts: usize) -> Vec<Wc> {
        let held = self.pacer.drain().map(|(request, _)| request.wr.id);
        let failures = self.ledger.abandon(posts, held);
        (self.pacer, self.credit) = (Pacer::new(self.config), Credit::default());
        (self.outstanding, self.hidden, self.failed) = (0, 0, true);
        failures
    }

    /// Drops what is held, without completions.
    pub fn discard_held(&mut self) {
        self.outstanding -= self.pacer.drain().count() as u32;
    }
}

impl Promise {
    #[inline]
    fn wants(&self, flags: u32) -> bool {
        self.signal_all || flags & SIGNALLED != 0
    }
}

#[cfg(test)]
mod tests;
