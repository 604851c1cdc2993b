//! When a WRITE with immediate may be split. The receiver's `byte_len` is then that of the last
//! piece, which only some programs can do without.
//!
//! NCCL by default sends a message's size in the immediate, and can. When it matches by id it sends
//! that instead, uses its low 8 bits, and takes the size from `byte_len`. There the sender's library
//! puts the length of the earlier pieces in the immediate's spare bits, and the receiver's adds it.

use crate::abi::{Posted, Wc, opcode};
use ibverbs_sys::ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM;

/// Never set in a size, which is an `int`.
const HAS_OFFSET: u32 = 1 << 31;
const ID_BITS: u32 = 12;
const ID_MASK: u32 = (1 << ID_BITS) - 1;
/// Pieces are whole packets, and the smallest MTU is this.
const OFFSET_UNIT: u64 = 256;
/// 128 MiB. A longer message goes whole.
const MAX_OFFSET: u64 = OFFSET_UNIT << (31 - ID_BITS);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Immediates {
    Whole,
    /// The user has said that the program does not read `byte_len`.
    Split,
    /// A network plug-in of NCCL's. A write whose immediate is its own length is split.
    Plugin,
    /// NCCL, as long as its immediates look like sizes.
    NcclSizes,
    NcclIds,
}

impl Immediates {
    /// For a request that is alone in its list. A size is never less than the part that one QP
    /// sends, while ids start from 0, so a connection's first message tells them apart.
    #[inline(always)]
    pub fn observe(&mut self, posted: Posted) {
        let wr = posted.wr();
        if *self == Self::NcclSizes
            && wr.opcode == opcode::IBV_WR_RDMA_WRITE_WITH_IMM
            && u64::from(u32::from_be(wr.immediate)) < posted.len()
        {
            *self = Self::NcclIds;
        }
    }

    #[inline]
    pub fn may_split(self, immediate: u32, len: u64) -> bool {
        match self {
            Self::Whole => false,
            Self::Split => true,
            Self::Plugin => u64::from(u32::from_be(immediate)) == len,
            Self::NcclSizes => u64::from(u32::from_be(immediate)) >= len,
            Self::NcclIds => len <= MAX_OFFSET,
        }
    }

    /// The `immediate` field for the piece of a request that starts at `offset`.
    #[inline(always)]
    pub fn outgoing(self, opcode: u32, immediate: u32, offset: u64) -> u32 {
        if self != Self::NcclIds || opcode != opcode::IBV_WR_RDMA_WRITE_WITH_IMM {
            return immediate;
        }
        let id = u32::from_be(immediate);
        match (offset / OFFSET_UNIT) as u32 {
            0 => id & !HAS_OFFSET,
            units => HAS_OFFSET | units << ID_BITS | id & ID_MASK,
        }
        .to_be()
    }

    /// Makes a successful receive that of the whole message.
    #[inline(always)]
    pub fn restore(self, wc: &mut Wc) {
        let immediate = u32::from_be(wc.immediate);
        if self == Self::NcclSizes
            && wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM
            && immediate & HAS_OFFSET != 0
        {
            let offset = ((immediate & !HAS_OFFSET) >> ID_BITS) * OFFSET_UNIT as u32;
            (wc.len, wc.immediate) = (wc.len.saturating_add(offset), (immediate & ID_MASK).to_be());
        }
    }
}
