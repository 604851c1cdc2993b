//! What the provider has been given, in order, and what the program is owed for it.
//!
//! A program owns all 64 bits of `wr_id` and repeats values, so each post carries a tag instead:
//! its QP and its position in the queue.

use crate::abi::Wc;
use ibverbs_sys::ibv_wc_status::{IBV_WC_LOC_QP_OP_ERR, IBV_WC_WR_FLUSH_ERR};

/// Makes a tag unlike any pointer or counter. Only a failed receive on the same QP, which has no
/// opcode to tell it by, could be mistaken for a post by it.
const TAG_MARK: u32 = 0xA5C3_6E19;

/// The number in a tag's upper half. For a post of the ledger's, that is its QP's handle.
#[inline]
pub fn tagged_handle(id: u64) -> u32 {
    (id >> 32) as u32 ^ TAG_MARK
}

#[inline]
pub fn tag(upper: u32, lower: u32) -> u64 {
    u64::from(upper ^ TAG_MARK) << 32 | u64::from(lower)
}

/// One post: a whole request, or a piece of one.
#[derive(Debug, Clone, Copy, Default)]
pub struct Entry {
    pub id: u64,
    /// The request's length up to the end of this piece, if it is split.
    pub split_len: Option<u32>,
    pub last: bool,
    /// The program asked for this completion.
    pub wanted: bool,
    /// It completes although the program did not ask.
    pub hidden: bool,
    /// How many of the pacer's signals it answers.
    pub signals: u32,
    /// The receiver counts it as a [tail](rocecc_core::paths::Mailbox).
    pub is_tail: bool,
}

impl Entry {
    /// A whole request for whose completion the pacer does not wait.
    #[inline]
    pub fn untimed(id: u64, wanted: bool) -> Self {
        Self { id, split_len: None, last: true, wanted, hidden: false, signals: 0, is_tail: false }
    }
}

/// What one completion ended, or some other run of posts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Retired {
    pub requests: u32,
    pub hidden: u32,
    pub signals: u32,
    pub tails: u32,
    /// The program is to see the completion.
    pub visible: bool,
}

#[derive(Debug)]
pub struct Ledger {
    /// A ring whose length is a power of two, so that a post's position is also its index.
    entries: Vec<Entry>,
    tag_base: u64,
    first: u32,
    next: u32,
    /// A piece of the oldest request has failed, and the program was told.
    failure_reported: bool,
}

impl Ledger {
    pub fn new(handle: u32, room: u32) -> Self {
        Self {
            entries: vec![Entry::default(); room.next_power_of_two() as usize],
            tag_base: tag(handle, 0),
            first: 0,
            next: 0,
            failure_reported: false,
        }
    }

    #[inline(always)]
    pub fn len(&self) -> u32 {
        self.next.wrapping_sub(self.first)
    }

    #[inline(always)]
    fn at(&mut self, position: u32) -> &mut Entry {
        let index = position as usize & (self.entries.len() - 1);
        &mut self.entries[index]
    }

    /// The positions of the oldest `count` posts.
    fn oldest(&self, count: u32) -> impl DoubleEndedIterator<Item = u32> + use<> {
        let first = self.first;
        (0..count).map(move |offset| first.wrapping_add(offset))
    }

    /// The oldest request is over for the program, although pieces of it are still to be flushed.
    #[inline(always)]
    pub fn has_reported_early(&self) -> bool {
        self.failure_reported
    }

    /// Returns the post's tag.
    #[inline(always)]
    pub fn record(&mut self, entry: Entry) -> u64 {
        if self.len() as usize == self.entries.len() {
            self.grow();
        }
        let position = self.next;
        *self.at(position) = entry;
        self.next = position.wrapping_add(1);
        self.tag_base | u64::from(position)
    }

    /// Whichever half a position now falls in, its entry is there.
    #[cold]
    fn grow(&mut self) {
        self.entries.extend_from_within(..);
    }

    /// [`Ledger::retire`] if `wc` is the success of the oldest post, an untimed and wanted one.
    /// The scheduler times every piece that is wanted, so that is a whole request.
    #[inline(always)]
    pub fn retire_untimed(&mut self, wc: &mut Wc) -> bool {
        let is_next = wc.id as u32 == self.first && self.len() > 0 && !wc.failed();
        let entry = self.at(self.first);
        if !(is_next && entry.wanted && entry.signals == 0) {
            return false;
        }
        wc.id = entry.id;
        self.first = self.first.wrapping_add(1);
        true
    }

    /// What is still to complete.
    pub fn pending(&self) -> Retired {
        let mut pending = Retired::default();
        let index = |position: u32| position as usize & (self.entries.len() - 1);
        self.oldest(self.len()).for_each(|position| pending.count(&self.entries[index(position)]));
        pending
    }

    pub fn oldest_awaited(&self) -> Option<u32> {
        let entry = |position: u32| &self.entries[position as usize & (self.entries.len() - 1)];
        self.oldest(self.len()).map(entry).any(|it| it.wanted || it.hidden).then_some(self.first)
    }

    /// Ends every post up to the one that `wc` completes, and makes `wc` the program's.
    #[inline]
    pub fn retire(&mut self, wc: &mut Wc) -> Retired {
        let mut retired = Retired::default();
        let earlier = (wc.id as u32).wrapping_sub(self.first);
        if earlier >= self.len() {
            return retired;
        }
        self.oldest(earlier).for_each(|position| retired.count(self.at(position)));
        let reported = self.failure_reported && retired.requests == 0;
        let entry = self.at(wc.id as u32);
        retired.count(entry);
        retired.visible = !reported && (entry.wanted || wc.failed());
        wc.id = entry.id;
        if let (Some(len), false) = (entry.split_len, wc.failed()) {
            wc.len = len;
        }
        self.failure_reported = !entry.last && (reported || wc.failed());
        self.first = self.first.wrapping_add(earlier + 1);
        retired
    }

    /// Ends every post, since a later one that it does not know of has completed.
    pub fn retire_all(&mut self) -> Retired {
        let retired = self.pending();
        self.first = self.next;
        retired
    }

    /// Takes back the latest posts, which the provider refused. Their signals pass to the last
    /// signalled post before them; with no such post, they are returned.
    pub fn retract(&mut self, posts: usize) -> Retired {
        let mut retired = Retired::default();
        for _ in 0..posts.min(self.len() as usize) {
            self.next = self.next.wrapping_sub(1);
            retired.count(self.at(self.next));
        }
        if let Some(heir) = self.oldest(self.len()).rfind(|&position| self.at(position).signals > 0)
        {
            self.at(heir).signals += std::mem::take(&mut retired.signals);
        }
        retired
    }

    /// Fails every request here and then those in `held`, each once. The request of the post that
    /// is `refused` from the end is to blame. Completions that still come for them are hidden.
    pub fn abandon(&mut self, refused: usize, held: impl Iterator<Item = u64>) -> Vec<Wc> {
        let entries: Vec<Entry> =
            self.oldest(self.len()).map(|position| *self.at(position)).collect();
        let culprit = entries.len().saturating_sub(refused);
        let blamed = entries[..culprit].iter().filter(|entry| entry.last).count();
        self.first = self.next;
        let posted = entries.iter().filter(|entry| entry.last);
        let failure = |(index, id)| Wc {
            id,
            status: if index == blamed { IBV_WC_LOC_QP_OP_ERR } else { IBV_WC_WR_FLUSH_ERR },
            ..Wc::default()
        };
        let requests = posted.map(|entry| entry.id).chain(held).enumerate();
        let reported = std::mem::take(&mut self.failure_reported);
        requests.skip(reported.into()).map(failure).collect()
    }
}

impl Retired {
    #[inline]
    fn count(&mut self, entry: &Entry) {
        self.requests += u32::from(entry.last);
        self.hidden += u32::from(entry.hidden);
        self.signals += entry.signals;
        self.tails += u32::from(entry.is_tail);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn posts_keep_their_order_as_the_ring_grows_and_positions_wrap() {
        let mut ledger = Ledger { first: u32::MAX - 2, next: u32::MAX - 2, ..Ledger::new(5, 2) };
        let tags: Vec<u64> = (0..11).map(|id| ledger.record(Entry::untimed(id, true))).collect();
        for (id, &tag) in (0..).zip(&tags) {
            let mut wc = Wc { id: tag, ..Wc::default() };
            let is_seen = if id % 2 == 0 {
                ledger.retire_untimed(&mut wc)
            } else {
                ledger.retire(&mut wc).visible
            };
            assert_eq!((is_seen, wc.id, tagged_handle(tag)), (true, id, 5));
        }
        assert!(!ledger.retire_untimed(&mut Wc { id: tags[10] + 1, ..Wc::default() }));
    }
}
