//! Posting to a send queue.

use super::context::Shared;
use super::qp::id_of;
use crate::abi::{Posted, Wr, opcode};
use crate::cancellation::{self, Deferred};
use crate::device::{Acceptance, Call, Rejected};
use ibverbs_sys::{self as ffi, ibv_qp, ibv_send_wr};
use std::ffi::c_int;
use std::ptr;

pub type PostSend =
    unsafe extern "C-unwind" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;

/// # Safety
///
/// As for `ibv_post_send` on a QP of this context.
#[inline(always)]
pub unsafe fn post(
    shared: &Shared,
    qp: *mut ibv_qp,
    list: *mut Wr,
    bad: *mut *mut Wr,
    acceptance: Acceptance,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let mut call = Call::new(Posted::new(list), acceptance);
        // What is read before the lock is taken does not wait for it.
        let (id, under_way) = (id_of(qp), &mut call);
        let errno = shared.device.with(
            #[inline(always)]
            move |device| match device.post(id, under_way) {
                Some(Ok(())) => 0,
                Some(Err(Rejected { errno, at })) => {
                    if let Some(bad) = bad.as_mut() {
                        *bad = at.map_or(ptr::null_mut(), |at| ptr::from_ref(at.wr()).cast_mut());
                    }
                    errno
                }
                // Still locked: in a thread domain, this QP shares a doorbell with paced ones.
                None => (shared.operations.post_send)(qp, list.cast(), bad.cast()),
            },
        );
        errno.unwrap_or_else(|| post_past_the_library(shared, qp, call.rest(), bad))
    }
}

/// For a device that cannot be entered. It fails rather than overtake what is held.
///
/// # Safety
///
/// As for [`post`].
#[cold]
unsafe fn post_past_the_library(
    shared: &Shared,
    qp: *mut ibv_qp,
    list: Option<Posted>,
    bad: *mut *mut Wr,
) -> c_int {
    let _deferred = Deferred::new();
    let list = list.map_or(ptr::null_mut(), |list| ptr::from_ref(list.wr()).cast_mut());
    // SAFETY: the caller's promise.
    unsafe {
        if !shared.device.holds_work() {
            return (shared.operations.post_send)(qp, list.cast(), bad.cast());
        }
        if let Some(bad) = bad.as_mut() {
            *bad = list;
        }
    }
    libc::ENOMEM
}

/// On a software device a post is a `write`, and so the place where a cancelled thread ends.
#[inline(always)]
pub fn end_post(shared: &Shared) {
    if shared.is_software {
        cancellation::act_on_pending();
    }
}

pub unsafe extern "C-unwind" fn post_send(
    qp: *mut ibv_qp,
    list: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the program's arguments.
    unsafe {
        let shared = Shared::of_hooked((*qp).context);
        let errno = post(shared, qp, list.cast(), bad.cast(), Acceptance::UpToFailure);
        end_post(shared);
        errno
    }
}

/// Providers post this bind themselves, which would overtake what is held.
pub unsafe extern "C" fn bind_mw(
    qp: *mut ibv_qp,
    window: *mut ffi::ibv_mw,
    bind: *mut ffi::ibv_mw_bind,
) -> c_int {
    let _deferred = Deferred::new();
    // SAFETY: the program's arguments, and a request made of them.
    unsafe {
        let shared = Shared::of_hooked((*qp).context);
        let (binding, key) = ((*bind).bind_info, (*window).rkey);
        let is_zero_based =
            binding.mw_access_flags & ffi::ibv_access_flags::IBV_ACCESS_ZERO_BASED.0 != 0;
        if is_zero_based || !shared.owns(id_of(qp)) {
            return shared.bind_mw.map_or(libc::EOPNOTSUPP, |real| real(qp, window, bind));
        }
        let mut wr = Wr {
            id: (*bind).wr_id,
            opcode: opcode::IBV_WR_BIND_MW,
            flags: (*bind).send_flags,
            window,
            // As `ibv_inc_rkey`.
            window_key: key & !0xff | key.wrapping_add(1) & 0xff,
            binding,
            ..Wr::default()
        };
        let errno = post(shared, qp, &mut wr, &mut ptr::null_mut(), Acceptance::UpToFailure);
        if errno == 0 {
            (*window).rkey = wr.window_key;
        }
        errno
    }
}
