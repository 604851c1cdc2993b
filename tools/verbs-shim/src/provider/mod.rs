//! The calls onward, to libibverbs and the provider.
//!
//! Each handle here is made by an `unsafe fn` for a live object, and the device drops it when that
//! is destroyed. A list for the provider can only be built from requests that are valid meanwhile.
#![allow(unsafe_code)]

mod channel;
mod cq;
mod lanes;
mod library;
mod qp;

pub use channel::{CommandFile, Event, RawChannel};
pub use cq::{ExtendedPoll, RawCq};
pub use lanes::{RawMailbox, is_lane};
#[cfg(not(test))]
pub use library::Dlopen;
pub use library::{Object, Verbs, nccl_version, real_dlopen};
pub use qp::{Changes, Moved, Passing, RawQp, Refusal};

use ibverbs_sys::{self as ffi, ibv_cq, ibv_qp};
use std::ffi::c_int;

/// A context's libibverbs, and its provider's entries for the inline verbs, which the library replaces.
#[derive(Clone, Copy)]
pub struct Operations {
    pub verbs: &'static Verbs,
    pub post_send: unsafe extern "C" fn(
        *mut ibv_qp,
        *mut ffi::ibv_send_wr,
        *mut *mut ffi::ibv_send_wr,
    ) -> c_int,
    pub poll_cq: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ffi::ibv_wc) -> c_int,
    pub req_notify_cq: unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int,
}
