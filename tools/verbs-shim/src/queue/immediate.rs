//! When a WRITE with immediate may be split. The receiver's `byte_len` is then that of the last
//! piece, which only some programs can do without.
//!
//! What a program's immediates mean comes from the program: see `hooks/caller.rs`. An immediate
//! that contradicts it ends the splitting on its QP.
//!
//! NCCL by default sends a message's size in the immediate, which is then left as it is. When it
//! matches by id it sends a counter instead, uses its low 8 bits, and takes the size from
//! `byte_len`. There the sender's library puts the length of the earlier pieces in the immediate's
//! spare bits, but only once the receiver's library has confirmed that it will add them back.

use crate::abi::{Posted, Wc, opcode};
use ibverbs_sys::ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM;

const HAS_OFFSET: u32 = 1 << 31;
/// A counter passes through this bit before it reaches [`HAS_OFFSET`]. A sender that encodes
/// offsets clears it in every other id, so a receiver that sees it knows that its sender does not.
const HIGH_ID: u32 = 1 << 30;
const ID_BITS: u32 = 12;
const ID_MASK: u32 = (1 << ID_BITS) - 1;
/// Pieces are whole packets, and the smallest MTU is this.
const OFFSET_UNIT: u64 = 256;
/// 128 MiB. A longer message goes whole.
const MAX_OFFSET: u64 = OFFSET_UNIT << (31 - ID_BITS);
/// NCCL ends a grouped receive with a list of up to eight sizes, whose immediate is not its length.
const LONGEST_SIZE_LIST: u64 = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Immediates {
    /// Their meaning is unknown, so the receiver may need `byte_len`.
    Whole,
    /// The user has said that the program does not read `byte_len`.
    Split,
    /// Each is the size of a message, of which the request may be a part.
    Sizes { is_big_endian: bool },
    /// NCCL's ids. Offsets are encoded once an id has been seen that cannot be a size, and the
    /// peer has confirmed that it decodes them.
    Ids { is_verified: bool, is_confirmed: bool },
}

impl Immediates {
    pub const IDS: Self = Self::Ids { is_verified: false, is_confirmed: false };
    const ENCODED_IDS: Self = Self::Ids { is_verified: true, is_confirmed: true };

    #[inline(always)]
    pub fn awaits_confirmation(self) -> bool {
        matches!(self, Self::Ids { is_confirmed: false, .. })
    }

    /// The peer's library decodes offsets.
    pub fn confirm(&mut self) {
        if let Self::Ids { is_confirmed, .. } = self {
            *is_confirmed = true;
        }
    }

    /// Checks a request against what its immediate should mean. Call it first for every request.
    #[inline(always)]
    pub fn check(&mut self, posted: Posted) {
        let wr = posted.wr();
        if wr.opcode != opcode::IBV_WR_RDMA_WRITE_WITH_IMM || *self == Self::ENCODED_IDS {
            return;
        }
        let is_no_size = |value: u32| posted.len() > LONGEST_SIZE_LIST.max(value.into());
        let big_endian = u32::from_be(wr.immediate);
        match self {
            Self::Sizes { is_big_endian }
                if is_no_size(if *is_big_endian { big_endian } else { wr.immediate }) =>
            {
                *self = Self::Whole;
            }
            Self::Ids { .. } if big_endian >= HIGH_ID => *self = Self::Whole,
            Self::Ids { is_verified, .. } => *is_verified |= is_no_size(big_endian),
            _ => {}
        }
    }

    #[inline]
    pub fn may_split(self, len: u64) -> bool {
        match self {
            Self::Whole => false,
            Self::Split | Self::Sizes { .. } => true,
            Self::Ids { .. } => self == Self::ENCODED_IDS && len <= MAX_OFFSET,
        }
    }

    /// The `immediate` field for the piece of a request that starts at `offset`.
    #[inline(always)]
    pub fn outgoing(self, opcode: u32, immediate: u32, offset: u64) -> u32 {
        if self != Self::ENCODED_IDS || opcode != opcode::IBV_WR_RDMA_WRITE_WITH_IMM {
            return immediate;
        }
        let id = u32::from_be(immediate);
        match (offset / OFFSET_UNIT) as u32 {
            0 => id & (HIGH_ID - 1),
            units => HAS_OFFSET | units << ID_BITS | id & ID_MASK,
        }
        .to_be()
    }
}

/// The receiving side of [`Immediates::Ids`], for one CQ.
#[derive(Debug, Default)]
pub struct OffsetDecoder {
    /// The QPs whose peers have sent a [`HIGH_ID`].
    unencoded: Vec<u32>,
}

impl OffsetDecoder {
    /// Makes a successful receive that of the whole message.
    #[inline]
    pub fn restore(&mut self, wc: &mut Wc) {
        let immediate = u32::from_be(wc.immediate);
        if wc.opcode != IBV_WC_RECV_RDMA_WITH_IMM
            || immediate < HIGH_ID
            || self.unencoded.contains(&wc.qpn)
        {
            return;
        }
        if immediate & HAS_OFFSET == 0 {
            return self.unencoded.push(wc.qpn);
        }
        let offset = ((immediate & !HAS_OFFSET) >> ID_BITS) * OFFSET_UNIT as u32;
        (wc.len, wc.immediate) = (wc.len.saturating_add(offset), (immediate & ID_MASK).to_be());
    }

    /// The QP's connection has ended.
    pub fn forget(&mut self, qpn: u32) {
        self.unencoded.retain(|&other| other != qpn);
    }
}
