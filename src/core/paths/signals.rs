//! Turns the completions of lanes, which come in any order, into signals in the order of posting.
//!
//! The scheduler times each signal against its oldest post. If a short chunk that overtook a long one
//! stood for that, the RTT would be too short, and as the base RTT it would throttle the flow for good.
//! So a post is signalled only once as many bytes have completed as were posted up to it.

use crate::units::Bytes;
use std::collections::VecDeque;

#[derive(Debug, Default)]
pub(super) struct Signals {
    /// The lengths of the posts that have not been signalled.
    lengths: VecDeque<Bytes>,
    /// What has completed beyond those that have.
    completed: Bytes,
}

impl Signals {
    #[inline]
    pub fn expect(&mut self, len: Bytes) {
        self.lengths.push_back(Self::weight(len));
    }

    /// Returns how many signals are due.
    #[inline]
    pub fn complete(&mut self, len: Bytes) -> u32 {
        self.completed += Self::weight(len);
        let mut count = 0;
        while let Some(len) = self.lengths.pop_front_if(|len| *len <= self.completed) {
            self.completed -= len;
            count += 1;
        }
        count
    }

    pub fn awaited(&self) -> u32 {
        self.lengths.len() as u32
    }

    /// An empty post needs a completion too.
    #[inline]
    fn weight(len: Bytes) -> Bytes {
        len.max(Bytes::new(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn signals(posted: &[u64], order: &[usize]) -> Vec<u32> {
        let mut signals = Signals::default();
        posted.iter().for_each(|&len| signals.expect(Bytes::new(len)));
        order.iter().map(|&post| signals.complete(Bytes::new(posted[post]))).collect()
    }

    #[test]
    fn a_post_stands_only_for_an_earlier_one_that_is_no_longer() {
        assert_eq!(signals(&[16_384, 4_096, 0], &[0, 1, 2]), [1, 1, 1]);
        assert_eq!(signals(&[16_384, 16_384], &[1, 0]), [1, 1]);
        assert_eq!(signals(&[16_384, 4_096, 0], &[2, 1, 0]), [0, 0, 3]);
    }
}
