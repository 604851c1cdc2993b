//! Requests that come close together share one reading of the clock, one pass through the pacer and
//! one report to the daemon. The pacer says how many may, so they burst no more than it would.

use rocecc::units::{Bytes, Span, Time};

/// A program that posts less often than this would not notice the saving.
const CLOSE_TOGETHER: Span = Span::nanos(500);

#[derive(Debug, Default)]
pub struct Credit {
    bytes_left: Bytes,
    posts_left: u32,
    offered: (Bytes, u32),
    /// A renewal before this time finds the program in a hurry.
    hurried_until: Time,
}

impl Credit {
    #[inline]
    pub fn is_open(&self) -> bool {
        self.posts_left > 0
    }

    /// False if there is not enough.
    #[inline]
    pub fn spend(&mut self, size: Bytes) -> bool {
        let is_covered = self.is_open() && size < self.bytes_left;
        if is_covered {
            (self.bytes_left, self.posts_left) = (self.bytes_left - size, self.posts_left - 1);
        }
        is_covered
    }

    /// Returns the bytes and posts that were spent.
    #[inline]
    pub fn close(&mut self) -> (Bytes, u32) {
        let (bytes, posts) = std::mem::take(&mut self.offered);
        let posts = posts - std::mem::take(&mut self.posts_left);
        self.hurried_until += CLOSE_TOGETHER * posts.into();
        (bytes - std::mem::take(&mut self.bytes_left), posts)
    }

    /// After a [`close`](Self::close): takes the pacer's `offer` of bytes and posts, if requests
    /// have been coming close together.
    #[inline]
    pub fn renew(&mut self, now: Time, offer: impl FnOnce() -> (Bytes, u32)) {
        if now < std::mem::replace(&mut self.hurried_until, now + CLOSE_TOGETHER) {
            self.offered = offer();
            (self.bytes_left, self.posts_left) = self.offered;
        }
    }
}
