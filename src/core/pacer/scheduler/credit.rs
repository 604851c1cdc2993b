//! Credit is what a flow may post without a reading of the clock. Requests that come close together
//! so share one pass through the pacer and one report. The pacer says how many may, so they burst
//! no more than it would.

use crate::units::{Bytes, Span, Time};

/// A program that posts less often than this would not notice the saving.
const CLOSE_TOGETHER: Span = Span::nanos(500);

#[derive(Debug, Default)]
pub(super) struct Credit {
    offered_bytes: Bytes,
    spent_bytes: Bytes,
    offered_posts: u32,
    spent_posts: u32,
    /// A renewal before this time finds the program in a hurry.
    hurried_until: Time,
}

impl Credit {
    #[inline(always)]
    pub fn covers(&self, size: Bytes) -> bool {
        self.spent_posts < self.offered_posts && self.spent_bytes + size < self.offered_bytes
    }

    #[inline(always)]
    pub fn spend(&mut self, size: Bytes) {
        self.spent_bytes += size;
        self.spent_posts += 1;
    }

    /// The limits that it was offered under are gone.
    #[inline]
    pub fn revoke(&mut self) {
        self.offered_posts = 0;
    }

    /// Returns the bytes and posts that were spent.
    #[inline]
    pub fn close(&mut self) -> (Bytes, u32) {
        self.revoke();
        self.hurried_until += CLOSE_TOGETHER * self.spent_posts.into();
        (std::mem::take(&mut self.spent_bytes), std::mem::take(&mut self.spent_posts))
    }

    /// After a [`close`](Self::close): takes the pacer's `offer` of bytes and posts, if requests
    /// have been coming close together.
    #[inline]
    pub fn renew(&mut self, now: Time, offer: impl FnOnce() -> (Bytes, u32)) {
        if now < std::mem::replace(&mut self.hurried_until, now + CLOSE_TOGETHER) {
            (self.offered_bytes, self.offered_posts) = offer();
        }
    }
}
