//! How many of the device's flows share its link.

use crate::units::Bytes;

/// The count is remembered until so many chunks have been acknowledged, and as many again.
const CHUNKS: u64 = 128;

#[derive(Debug, Default)]
pub(super) struct Load {
    busy: usize,
    /// The most that were busy in this period, and in the one before.
    peaks: [usize; 2],
    acked: Bytes,
}

impl Load {
    /// How many flows have work.
    #[inline]
    pub fn busy(&self) -> usize {
        self.busy
    }

    /// The same over the latest traffic, so that a job's next phase starts with its last one's count.
    #[inline]
    pub fn lately_busy(&self) -> usize {
        self.peaks[0].max(self.peaks[1])
    }

    #[inline]
    pub fn change_flow(&mut self, was_busy: bool, is_busy: bool) {
        self.busy = self.busy + usize::from(is_busy) - usize::from(was_busy);
        self.peaks[0] = self.peaks[0].max(self.busy);
    }

    #[inline]
    pub fn count(&mut self, acked: Bytes, chunk: Bytes) {
        self.acked += acked;
        if self.acked >= chunk * CHUNKS {
            (self.acked, self.peaks) = (Bytes::ZERO, [self.busy, self.peaks[0]]);
        }
    }
}
