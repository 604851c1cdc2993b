//! A QP's send queue as the program sees it: what it may post, and what it is shown of the
//! provider's posts and completions. Nothing here does I/O, or decides when.

mod immediate;
mod ledger;
mod notifier;
mod request;

pub use immediate::Immediates;
pub use ledger::{Retired, tag, tagged_handle};
pub use notifier::{Arm, Notifier};
pub use request::{Batch, Request};

use crate::abi::{FENCE, INLINE, Posted, SIGNALLED, Wc, Wr, opcode};
use crate::provider::Changes;
use ledger::{Entry, Ledger};
use nix::errno::Errno;
use rocecc_core::pacer::scheduler::Work;
use rocecc_core::pacer::{Chunk, Demand};
use rocecc_core::paths::{Immediate, Shape, TAIL, Verb};
use rocecc_core::units::Bytes;
use std::num::NonZeroU8;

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

/// The completions that a post adds to those to come.
#[derive(Debug, Clone, Copy, Default)]
pub struct Expected {
    /// The program did not ask for it.
    pub hidden: bool,
    /// The scheduler awaits it.
    pub timed: bool,
}

#[derive(Debug)]
pub struct SendQueue {
    promise: Promise,
    pub immediates: Immediates,
    /// The QP's `max_rd_atomic`.
    read_slots: NonZeroU8,
    ledger: Ledger,
    /// Requests accepted and not known to be complete.
    outstanding: u32,
    /// Requests since the last one that is sure to complete.
    unsignalled: u32,
    /// How many WRITEs with immediate of a tail's length it has posted.
    tails: u32,
    has_written: bool,
}

impl SendQueue {
    pub fn new(handle: u32, promise: Promise, immediates: Immediates, read_slots: u8) -> Self {
        Self {
            promise,
            immediates,
            read_slots: NonZeroU8::new(read_slots).unwrap_or(NonZeroU8::MIN),
            ledger: Ledger::new(handle, promise.depth.min(16)),
            outstanding: 0,
            unsignalled: 0,
            tails: 0,
            has_written: false,
        }
    }

    /// How many more requests the program may post.
    #[inline(always)]
    pub fn room(&self) -> u32 {
        let depth = self.promise.depth + u32::from(self.ledger.has_reported_early());
        depth.saturating_sub(self.outstanding)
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

    /// Whether the request may go on credit, which adds no completion.
    #[inline(always)]
    pub fn is_plain(&self, posted: Posted) -> bool {
        self.room() > 0
            && (self.promise.wants(posted.wr().flags) || !self.needs_signal())
            && self.check(posted).is_ok()
    }

    /// What the scheduler is to be asked, or why the request is refused.
    #[inline]
    pub fn work(&mut self, posted: Posted) -> Result<Work, Errno> {
        self.check(posted)?;
        self.immediates.check(posted);
        if self.room() == 0 {
            return Err(Errno::ENOMEM);
        }
        let (wr, len) = (posted.wr(), posted.len());
        let demand = Demand {
            size: Bytes::new(if len <= MAX_MESSAGE { len } else { 0 }),
            splittable: self.may_split(wr, len),
            signalled: self.promise.wants(wr.flags) || self.needs_signal(),
        };
        let concurrency = (wr.opcode == opcode::IBV_WR_RDMA_READ).then_some(self.read_slots);
        Ok(Work { demand, concurrency })
    }

    #[inline]
    pub fn may_split(&self, wr: &Wr, len: u64) -> bool {
        let is_divisible = match wr.opcode {
            opcode::IBV_WR_RDMA_WRITE | opcode::IBV_WR_RDMA_READ => true,
            opcode::IBV_WR_RDMA_WRITE_WITH_IMM => self.immediates.may_split(len),
            _ => false,
        };
        is_divisible && wr.flags & INLINE == 0 && len <= MAX_MESSAGE
    }

    /// What a connection with lanes must know of a request, if its peer `withholds` completions or not.
    #[inline]
    pub fn shape(&self, request: &Request, withholds: bool) -> Shape {
        let (wr, len) = (request.wr(), request.len());
        let may_split = self.may_split(wr, len);
        let verb = match wr.opcode {
            _ if !may_split => Verb::Other,
            opcode::IBV_WR_RDMA_READ => Verb::Read,
            _ => Verb::Write,
        };
        let is_restored = may_split
            && wr.opcode == opcode::IBV_WR_RDMA_WRITE_WITH_IMM
            && self.immediates == Immediates::Restored;
        Shape {
            verb,
            size: Bytes::new(len),
            destination: match verb {
                Verb::Read => request.span(),
                _ => (wr.remote_address, wr.remote_address.saturating_add(len)),
            },
            immediate: match (is_restored, withholds) {
                (false, _) => Immediate::Untouched,
                (true, false) => Immediate::Restored,
                (true, true) => Immediate::Withheld,
            },
            is_fenced: wr.flags & FENCE != 0 || self.ledger.len() > 0,
        }
    }

    /// Call it for the last piece of every request. Returns its number if it counts as a tail.
    #[inline(always)]
    pub fn count_tail(&mut self, wr: &Wr, len: u64) -> Option<u32> {
        self.has_written |= wr.opcode <= opcode::IBV_WR_RDMA_WRITE_WITH_IMM;
        (wr.opcode == opcode::IBV_WR_RDMA_WRITE_WITH_IMM && len == TAIL.get()).then(|| {
            self.tails = self.tails.wrapping_add(1);
            self.tails.wrapping_sub(1)
        })
    }

    /// How many posts of its own the provider may still hold.
    #[inline]
    pub fn posts(&self) -> u32 {
        self.ledger.len()
    }

    /// If so, the peer allows WRITEs.
    pub fn has_written(&self) -> bool {
        self.has_written
    }

    /// The position of its oldest post, if a completion is to come for that or a later one.
    pub fn oldest_awaited(&self) -> Option<u32> {
        self.ledger.oldest_awaited()
    }

    /// The next request is to complete, whether the program asks for that or not.
    pub fn signal_next(&mut self) {
        self.unsignalled = self.promise.depth;
    }

    /// A later post that went past the ledger has completed, and so have all that it has.
    #[cold]
    pub fn complete_all(&mut self) -> Retired {
        let retired = self.ledger.retire_all();
        self.outstanding = self.outstanding.saturating_sub(retired.requests);
        retired
    }

    /// A request that went past the ledger has completed. True if the program asked to see that.
    #[inline]
    pub fn finish(&mut self, wr: &Wr) -> bool {
        self.outstanding = self.outstanding.saturating_sub(1);
        self.promise.wants(wr.flags)
    }

    /// Only a completion shows that the queue has room again.
    #[inline(always)]
    fn needs_signal(&self) -> bool {
        self.unsignalled >= self.promise.depth / 2
    }

    #[inline(always)]
    fn accept(&mut self, signalled: bool) {
        self.outstanding += 1;
        self.unsignalled = if signalled { 0 } else { self.unsignalled.saturating_add(1) };
    }

    /// Takes a request that goes at once and whole.
    #[inline(always)]
    pub fn pass(&mut self, posted: Posted, timed: bool) -> (Changes, Expected) {
        let wr = posted.wr();
        let wanted = self.promise.wants(wr.flags);
        let hidden = timed && !wanted;
        self.accept(wanted || timed);
        let (signals, is_tail) = (timed.into(), self.count_tail(wr, posted.len()).is_some());
        let entry = Entry { hidden, signals, is_tail, ..Entry::untimed(wr.id, wanted) };
        let changes = Changes { tag: self.ledger.record(entry), adds_signal: hidden };
        (changes, Expected { hidden, timed })
    }

    /// Takes a request that is to be released later.
    #[inline]
    pub fn hold(&mut self, posted: Posted, work: Work) -> Request {
        self.accept(work.demand.signalled);
        Request::copy(posted)
    }

    /// Adds a chunk of a held request to `batch`.
    #[inline(always)]
    pub fn release(&mut self, request: &mut Request, chunk: Chunk, batch: &mut Batch) -> Expected {
        let wr = request.wr();
        let wanted = chunk.last && self.promise.wants(wr.flags);
        let hidden = (chunk.signalled || self.promise.signal_all) && !wanted;
        let end = (chunk.offset + chunk.len).get() as u32;
        let is_tail = chunk.last && self.count_tail(wr, chunk.len.get()).is_some();
        let tag = self.ledger.record(Entry {
            is_tail,
            id: wr.id,
            split_len: (!chunk.offset.is_zero()).then_some(end),
            last: chunk.last,
            wanted,
            hidden,
            signals: chunk.signalled.into(),
        });
        batch.add_chunk(request, chunk, tag);
        Expected { hidden, timed: chunk.signalled }
    }

    /// The fastest path back, for the success of a signalled request that went on credit. False
    /// leaves the completion to [`SendQueue::complete`].
    #[inline(always)]
    pub fn complete_untimed(&mut self, wc: &mut Wc) -> bool {
        let is_done = self.ledger.retire_untimed(wc);
        self.outstanding -= u32::from(is_done);
        is_done
    }

    /// Takes a tagged completion, and makes it the program's.
    #[inline]
    pub fn complete(&mut self, wc: &mut Wc) -> Retired {
        let retired = self.ledger.retire(wc);
        self.outstanding -= retired.requests;
        retired
    }

    /// What the provider has been given and has yet to complete.
    pub fn pending(&self) -> Retired {
        self.ledger.pending()
    }

    /// The provider refused the last `posts` that were passed on, and the program is told.
    pub fn retract(&mut self, posts: usize) -> Retired {
        let retired = self.ledger.retract(posts);
        self.outstanding -= retired.requests;
        self.tails = self.tails.wrapping_sub(retired.tails);
        // A signal may have gone with them.
        self.signal_next();
        retired
    }

    /// The provider refused the last `posts` of what was released, too late to tell the program.
    /// Returns a failed completion for every outstanding request, the `held` ones included.
    pub fn abandon(&mut self, posts: usize, held: &[Request]) -> Vec<Wc> {
        self.outstanding = 0;
        self.ledger.abandon(posts, held.iter().map(|request| request.wr().id))
    }

    /// These requests go without completions.
    pub fn discard(&mut self, held: &[Request]) {
        self.outstanding -= held.len() as u32;
    }
}

impl Promise {
    #[inline(always)]
    fn wants(&self, flags: u32) -> bool {
        self.signal_all || flags & SIGNALLED != 0
    }
}
