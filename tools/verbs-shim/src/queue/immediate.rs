//! When a WRITE with immediate may be split. The receiver's `byte_len` is then that of the last
//! piece, unless its library restores it. Without that, only some programs can bear a split.
//!
//! What a program's immediates mean comes from the program: see `hooks/caller.rs`. One that
//! contradicts it ends the splitting on its QP. No immediate is ever changed.

use crate::abi::{Posted, opcode};
use rocecc_core::paths::TAIL;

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
    /// The receiver's library has agreed to restore `byte_len`.
    Restored,
}

impl Immediates {
    /// Checks a request against what its immediate should mean. Call it first for every request.
    #[inline(always)]
    pub fn check(&mut self, posted: Posted) {
        let wr = posted.wr();
        if let (Self::Sizes { is_big_endian }, opcode::IBV_WR_RDMA_WRITE_WITH_IMM) =
            (*self, wr.opcode)
        {
            let size = if is_big_endian { u32::from_be(wr.immediate) } else { wr.immediate };
            if posted.len() > LONGEST_SIZE_LIST.max(size.into()) {
                *self = Self::Whole;
            }
        }
    }

    #[inline]
    pub fn may_split(self, len: u64) -> bool {
        self != Self::Whole && len >= TAIL.get()
    }
}
