//! Posting to the provider.

use super::Operations;
use crate::abi::{Posted, SIGNALLED, Wr};
use crate::queue::Batch;
use ibverbs_sys::{self as ffi, ibv_qp, ibv_qp_attr_mask as Mask};
use rocecc_core::paths::Label;
use std::ffi::c_int;
use std::marker::PhantomData;
use std::ptr;

/// The provider would not take the last `posts` of a list.
pub struct Refusal {
    pub errno: c_int,
    pub posts: usize,
}

/// What differs between a request that goes whole and the provider's copy of it.
#[derive(Clone, Copy)]
pub struct Changes {
    pub tag: u64,
    pub adds_signal: bool,
}

impl Changes {
    #[inline(always)]
    fn applied_to(self, posted: Posted) -> Wr {
        // One whole copy. Field by field, the compiler reads back across its own stores, which stalls.
        let mut wr = *posted.wr();
        (wr.id, wr.next) = (self.tag, ptr::null());
        wr.flags |= if self.adds_signal { SIGNALLED } else { 0 };
        wr
    }
}

/// Requests that go on within the program's call `'call`. They still point into its memory.
pub struct Passing<'room, 'call>(&'room mut Vec<Wr>, PhantomData<Posted<'call>>);

impl<'room, 'call> Passing<'room, 'call> {
    #[inline]
    pub fn new(room: &'room mut Vec<Wr>) -> Self {
        room.clear();
        Self(room, PhantomData)
    }

    #[inline]
    pub fn push(&mut self, posted: Posted<'call>, changes: Changes) {
        self.0.push(changes.applied_to(posted));
    }
}

#[derive(Clone)]
pub struct RawQp {
    pub(super) qp: *mut ibv_qp,
    pub(super) operations: Operations,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Moved {
    Yes,
    /// The QP has left RTS for reasons of its own.
    Skipped,
    Unsupported,
}

impl RawQp {
    /// # Safety
    ///
    /// `qp` is of the provider of `operations`, and is not destroyed while the handle is used.
    pub unsafe fn new(qp: *mut ibv_qp, operations: Operations) -> Self {
        Self { qp, operations }
    }

    #[inline(always)]
    pub fn post_one(&self, posted: Posted, changes: Changes) -> Result<(), Refusal> {
        // SAFETY: a copy of a valid request.
        unsafe { self.post(&[changes.applied_to(posted)]) }
    }

    #[inline]
    pub fn post_passing(&self, passing: Passing) -> Result<(), Refusal> {
        let mut next = ptr::null();
        for wr in passing.0.iter_mut().rev() {
            wr.next = next;
            next = wr;
        }
        // SAFETY: copies of requests whose call has not returned, linked just now.
        unsafe { self.post(passing.0) }
    }

    #[inline]
    pub fn post_batch(&self, batch: &mut Batch) -> Result<(), Refusal> {
        // SAFETY: a batch owns all that its requests point to.
        unsafe { self.post(batch.link()) }
    }

    /// # Safety
    ///
    /// `list` is linked in order, and meets the contract of `ibv_post_send`.
    #[inline(always)]
    unsafe fn post(&self, list: &[Wr]) -> Result<(), Refusal> {
        if list.is_empty() {
            return Ok(());
        }
        let (first, mut bad) = (list.as_ptr().cast_mut().cast(), ptr::null_mut());
        // SAFETY: the caller's promise, and the QP is live.
        match unsafe { (self.operations.post_send)(self.qp, first, &mut bad) } {
            0 => Ok(()),
            errno => {
                let taken = list.iter().take_while(|&wr| !ptr::eq(wr, bad.cast()));
                Err(Refusal { errno, posts: list.len() - taken.count() })
            }
        }
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the QP is live.
        unsafe { (*self.qp).qp_num }
    }

    pub(super) fn query(&self) -> Option<(ffi::ibv_qp_attr, ffi::ibv_qp_init_attr)> {
        let (mut attr, mut init) = Default::default();
        // Every attribute up to the destination's number.
        let all = (Mask::IBV_QP_DEST_QPN.0 << 1) - 1;
        // SAFETY: the QP is live, and both structures are valid for writing.
        let errno = unsafe {
            self.operations.verbs.ibv_query_qp(self.qp, &mut attr, all as c_int, &mut init)
        };
        (errno == 0).then_some((attr, init))
    }

    pub(super) fn modify(&self, mut attr: ffi::ibv_qp_attr, mask: Mask) -> bool {
        // SAFETY: the QP is live, and the attributes hold no pointers.
        unsafe { self.operations.verbs.ibv_modify_qp(self.qp, &mut attr, mask.0 as c_int) == 0 }
    }

    /// Gives a connected QP another source port. From Linux 6.4, rxe takes a new address vector in
    /// RTS if no state is named with it. No driver but that and mlx5 is known to bear a new path.
    pub fn move_to(&self, label: Label, is_software: bool) -> Moved {
        let if_ready = || self.query().filter(|it| it.0.qp_state == ffi::ibv_qp_state::IBV_QPS_RTS);
        let Some((mut attr, _)) = if_ready() else { return Moved::Skipped };
        attr.ah_attr.grh.flow_label = label.get().into();
        let has_moved = match is_software {
            true => self.modify(attr, Mask::IBV_QP_AV),
            // SAFETY: the QP is live, and libmlx5 refuses one of another provider.
            false => unsafe {
                self.operations.verbs.mlx5dv_modify_qp_udp_sport(self.qp, label.source_port()) == 0
            },
        };
        if has_moved {
            Moved::Yes
        } else {
            if_ready().map_or(Moved::Skipped, |_| Moved::Unsupported)
        }
    }

    pub fn move_to_error(&self) {
        let qp_state = ffi::ibv_qp_state::IBV_QPS_ERR;
        self.modify(ffi::ibv_qp_attr { qp_state, ..Default::default() }, Mask::IBV_QP_STATE);
    }
}
