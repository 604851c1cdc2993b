//! A provider's newer entry points. verbs.h reaches them from inline functions, for which there are
//! no bindings.
#![allow(unsafe_code)]

use super::Device;
use super::timestamp::NicClock;
use ibverbs_sys::{self as ffi, ibv_context};
use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

pub type CreateCqEx =
    unsafe extern "C" fn(*mut ibv_context, *mut ffi::ibv_cq_init_attr_ex) -> *mut ffi::ibv_cq_ex;
pub type CreateQpEx =
    unsafe extern "C" fn(*mut ibv_context, *mut ffi::ibv_qp_init_attr_ex) -> *mut ffi::ibv_qp;
type QueryDeviceEx = unsafe extern "C" fn(
    *mut ibv_context,
    *const c_void,
    *mut ffi::ibv_device_attr_ex,
    usize,
) -> c_int;

/// The end of `struct verbs_context`, which lies just before the `ibv_context` and grows at its front.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Extensions {
    pub create_cq_ex: Option<CreateCqEx>,
    _private: usize,
    query_device_ex: Option<QueryDeviceEx>,
    _between: [usize; 5],
    pub create_qp_ex: Option<CreateQpEx>,
    _after: [usize; 4],
    _placeholder: u64,
    size: usize,
}

impl Extensions {
    /// `None` if the provider is too old to have them.
    ///
    /// # Safety
    ///
    /// `context` is open.
    pub unsafe fn locate(context: *mut ibv_context) -> Option<NonNull<Self>> {
        let needed = size_of::<Self>() + size_of::<ibv_context>();
        // SAFETY: an all-ones `abi_compat` promises that `size` precedes the context, and `size`
        // covers the context and every field before it.
        unsafe {
            let is_extended = (*context).abi_compat as usize == usize::MAX;
            (is_extended && *context.cast::<usize>().sub(1) >= needed)
                .then(|| NonNull::new_unchecked(context.cast::<Self>().sub(1)))
        }
    }

    /// `None` if the device does not stamp completions.
    ///
    /// # Safety
    ///
    /// `context` is open, and these are its extensions.
    pub unsafe fn nic_clock(&self, context: *mut ibv_context, dilation: f64) -> Option<NicClock> {
        let mut about = ffi::ibv_device_attr_ex::default();
        let size = size_of_val(&about);
        // SAFETY: the caller's promise; the provider writes at most `size` bytes.
        let errno = unsafe { (self.query_device_ex?)(context, std::ptr::null(), &mut about, size) };
        let (mask, khz) = (about.completion_timestamp_mask, about.hca_core_clock);
        NicClock::new(mask, khz, dilation).filter(|_| errno == 0)
    }

    pub(super) fn of(device: &Device) -> Option<Self> {
        // SAFETY: a device keeps its context open.
        unsafe { Some(Self::locate(device.context())?.read()) }
    }
}

/// The smallest RC QP on `cq`, to learn whether the provider accepts that CQ's timestamps.
pub fn trial_qp(cq: *mut ffi::ibv_cq) -> ffi::ibv_qp_init_attr {
    let cap = ffi::ibv_qp_cap { max_send_wr: 1, max_recv_wr: 1, ..Default::default() };
    let qp_type = ffi::ibv_qp_type::IBV_QPT_RC;
    ffi::ibv_qp_init_attr { send_cq: cq, recv_cq: cq, cap, qp_type, ..Default::default() }
}
