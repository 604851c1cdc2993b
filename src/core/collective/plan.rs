//! How a vector is cut up for a schedule.

use super::schedule::{Schedule, Transfer};
use std::ops::Range;

/// The most ranks in one collective.
pub const MAX_RANKS: usize = 16_384;

/// Every piece's label is below this.
pub const MAX_LABEL: u32 = (2 * MAX_RANKS * MAX_LANES) as u32;

const MAX_LANES: usize = 256;

/// A piece is a whole number of the largest packets, where it can be.
const PACKET: usize = 4 << 10;

/// Longer pieces save no more time per byte, and would not be combined while still in cache.
const MAX_PIECE: usize = 256 << 10;

/// One allreduce of one size, the same on every rank.
///
/// Blocks travel in lanes: a lane takes one block through all steps, then starts on its next. The
/// lanes bound both the bytes in flight and the scratch memory, whatever the vector's size.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Plan {
    pub(super) schedule: Schedule,
    pub(super) ranks: usize,
    pub(super) steps: usize,
    pub(super) lanes: usize,
    pub(super) blocks: usize,
    /// In bytes, like `size`; the last block may be shorter.
    block: usize,
    size: usize,
    element: usize,
}

impl Plan {
    /// For `count` elements of `element` bytes (a power of two), among 1 to [`MAX_RANKS`] ranks
    /// with `paths` connections to each peer.
    pub fn new(
        schedule: Schedule,
        ranks: usize,
        count: usize,
        element: usize,
        paths: usize,
    ) -> Self {
        assert!((1..=MAX_RANKS).contains(&ranks) && schedule.fits(ranks));
        let (size, parts) = (count * element, schedule.parts(ranks));
        // Several pieces per path keep each busy while one is combined, and let a fast path take
        // more of them than a slow one.
        let (wanted, shortest) = if paths > 1 { (8 * paths, 2 * PACKET) } else { (4, 4 * PACKET) };
        let mut piece = (size / parts).div_ceil(wanted).clamp(shortest, MAX_PIECE);
        let mut most_lanes = (8 * paths).clamp(32, MAX_LANES);
        if schedule == Schedule::Doubling {
            // A rank that has finished a block cannot tell that its partner has, so no lane's
            // scratch may serve twice.
            (piece, most_lanes) = (piece.max(size.div_ceil(MAX_LANES)), MAX_LANES);
        }
        let block = (piece.next_multiple_of(PACKET) * parts).min(size);
        let blocks = size.div_ceil(block.max(1));
        let lanes = blocks.div_ceil(blocks.div_ceil(most_lanes).max(1));
        Self { steps: schedule.steps(ranks), schedule, ranks, lanes, blocks, block, size, element }
    }

    /// The scratch bytes that each rank needs.
    pub fn scratch(&self) -> usize {
        let copies = if self.schedule == Schedule::Doubling { 2 } else { 1 };
        copies * self.schedule.areas(self.ranks) * self.lanes * self.block
    }

    /// Whether every rank is done with its scratch by the time that any rank finishes. If not, the
    /// next collective must land elsewhere.
    pub fn frees_scratch(&self) -> bool {
        self.schedule != Schedule::Doubling
    }

    pub(super) fn block_bytes(&self, block: usize) -> Range<usize> {
        block * self.block..self.size.min((block + 1) * self.block)
    }

    /// The bytes of the vector that a transfer moves; none if the block has too few elements.
    pub(super) fn bytes(&self, block: usize, part: &Transfer) -> Range<usize> {
        let block = self.block_bytes(block);
        let count = block.len() / self.element;
        let edge = |index: usize| block.start + count * index / part.of * self.element;
        edge(part.index)..edge(part.index + 1)
    }

    /// Where in scratch the vector's byte `at` lands.
    pub(super) fn landing(&self, area: usize, lane: usize, at: usize) -> usize {
        (area * self.lanes + lane) * self.block + at % self.block
    }

    /// Where in scratch the copy of a part that is being swapped lies.
    pub(super) fn staging(&self, area: usize, lane: usize, at: usize) -> usize {
        self.landing(self.schedule.areas(self.ranks) + area, lane, at)
    }
}
