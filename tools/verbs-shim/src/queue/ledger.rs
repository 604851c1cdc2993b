//! What the provider has been given, in order, and what the program is owed for it.
//!
//! A program owns all 64 bits of `wr_id` and repeats values, so each post carries a tag instead:
//! its QP and its position in the queue.

use crate::abi::Wc;
use ibverbs_sys::ibv_wc_status::{IBV_WC_LOC_QP_OP_ERR, IBV_WC_WR_FLUSH_ERR};
use std::collections::VecDeque;

/// Makes a tag unlike any pointer or counter. Only a failed receive on the same QP, which has no
/// opcode to tell it by, could be mistaken for a post by it.
const TAG_MARK: u32 = 0xA5C3_6E19;

/// The handle of the QP that `id` names, if it is a tag.
#[inline]
pub fn tagged_handle(id: u64) -> u32 {
    (id >> 32) as u32 ^ TAG_MARK
}

/// One post: a whole request, or a piece of one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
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
}

impl Entry {
    /// A whole request for whose completion the pacer does not wait.
    #[inline]
    pub fn untimed(id: u64, wanted: bool) -> Self {
        Self { id, split_len: None, last: true, wanted, hidden: false, signals: 0 }
    }
}

/// What one completion ended.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Retired {
    pub requests: u32,
    pub hidden: u32,
    pub signals: u32,
    /// The program is to see the completion.
    pub visible: bool,
}

#[derive(Debug)]
pub struct Ledger {
    entries: VecDeque<Entry>,
    tag_base: u64,
    first: u32,
    /// A piece of the oldest request has failed, and the program was told.
    failure_reported: bool,
}

impl Ledger {
    pub fn new(handle: u32) -> Self {
        Self {
            entries: VecDeque::new(),
            tag_base: u64::from(handle ^ TAG_MARK) << 32,
            first: 0,
            failure_reported: false,
        }
    }

    pub fn reserve(&mut self, posts: u32) {
        self.entries.reserve(posts as usize);
    }

    /// Returns the post's tag.
    #[inline(always)]
    pub fn record(&mut self, entry: Entry) -> u64 {
        let position = self.first.wrapping_add(self.entries.len() as u32);
        self.entries.push_back(entry);
        self.tag_base | u64::from(position)
    }

    /// [`Ledger::retire`] if `wc` is the success of the oldest post, an untimed and wanted one.
    #[inline(always)]
    pub fn retire_untimed(&mut self, wc: &mut Wc) -> bool {
        let is_next = wc.id as u32 == self.first && !wc.failed() && !self.failure_reported;
        let is_it = |entry: &mut Entry| is_next && *entry == Entry::untimed(entry.id, true);
        let Some(entry) = self.entries.pop_front_if(is_it) else {
            return false;
        };
        (self.first, wc.id) = (self.first.wrapping_add(1), entry.id);
        true
    }

    /// Ends every post up to the one that `wc` completes, and makes `wc` the program's.
    #[inline]
    pub fn retire(&mut self, wc: &mut Wc) -> Retired {
        let mut retired = Retired::default();
        let mut earlier = (wc.id as u32).wrapping_sub(self.first) as usize;
        if earlier >= self.entries.len() {
            return retired;
        }
        while let Some(entry) = self.entries.pop_front() {
            self.first = self.first.wrapping_add(1);
            retired.count(&entry);
            let reported = self.failure_reported;
            self.failure_reported = !entry.last && (reported || (earlier == 0 && wc.failed()));
            if earlier == 0 {
                retired.visible = !reported && (entry.wanted || wc.failed());
                wc.id = entry.id;
                if let (Some(len), false) = (entry.split_len, wc.failed()) {
                    wc.len = len;
                }
                break;
            }
            earlier -= 1;
        }
        retired
    }

    /// Takes back the latest posts, which the provider refused. Their signals pass to the last
    /// signalled post before them; with no such post, they are returned.
    pub fn retract(&mut self, posts: usize) -> Retired {
        let mut retired = Retired::default();
        let kept = self.entries.len().saturating_sub(posts);
        (self.entries.drain(kept..)).for_each(|entry| retired.count(&entry));
        if let Some(heir) = self.entries.iter_mut().rfind(|entry| entry.signals > 0) {
            heir.signals += std::mem::take(&mut retired.signals);
        }
        retired
    }

    /// Fails every request here and then those in `held`, each once. The request of the post that
    /// is `refused` from the end is to blame. Completions that still come for them are hidden.
    pub fn abandon(&mut self, refused: usize, held: impl Iterator<Item = u64>) -> Vec<Wc> {
        let culprit = self.entries.len().saturating_sub(refused);
        let blamed = self.entries.iter().take(culprit).filter(|e| e.last).count();
        self.first = self.first.wrapping_add(self.entries.len() as u32);
        let posted = self.entries.drain(..).filter(|entry| entry.last);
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
    }
}
