//! Completion queues.

use super::context::Shared;
use crate::abi::Wc;
use crate::device::{MAX_HANDLE, SPARE_COMPLETIONS};
use crate::provider::{RawCq, real};
use crate::queue::Arm;
use ibverbs_sys::{self as ffi, ibv_comp_channel, ibv_context, ibv_cq};
use std::ffi::{c_int, c_void};

/// How a CQ is really made: larger than asked, and on a channel that the library can read.
pub struct Plan {
    shared: &'static Shared,
    asked: u32,
    programs: *mut ibv_comp_channel,
    pub size: u32,
    pub channel: ibv_comp_channel,
}

impl Plan {
    /// `None` if the CQ is to be made just as the program says.
    ///
    /// # Safety
    ///
    /// `context` is open, and `programs` is null or a channel that outlives the plan.
    pub unsafe fn new(
        context: *mut ibv_context,
        asked: u32,
        programs: *mut ibv_comp_channel,
    ) -> Option<Self> {
        // SAFETY: the caller's promise.
        let (shared, fd) = unsafe { (Shared::of(context)?, programs.as_ref().map(|c| c.fd)) };
        let device = shared.lock();
        let most = device.traits().max_cq_size;
        let is_valid = (1..=most).contains(&asked);
        Some(Self {
            shared,
            asked,
            programs,
            size: if is_valid { most.min(asked + SPARE_COMPLETIONS) } else { asked },
            channel: device.kernel_channel(fd)?,
        })
    }

    /// Shows the program its own channel in the CQ.
    ///
    /// # Safety
    ///
    /// `cq` is null, or was just made by this plan.
    pub unsafe fn attach(&self, cq: *mut ibv_cq) {
        // SAFETY: the caller's promise. The context's mutex guards a channel's count.
        unsafe {
            let Some(cq) = cq.as_mut() else { return };
            cq.channel = self.programs;
            if !self.programs.is_null() {
                let mutex = (&raw mut (*cq.context).mutex).cast();
                libc::pthread_mutex_lock(mutex);
                (*self.programs).refcnt += 1;
                libc::pthread_mutex_unlock(mutex);
            }
        }
    }

    /// Attaches the CQ, and takes it on. False if it is left to the provider.
    ///
    /// # Safety
    ///
    /// As above, and `extended` is as for [`RawCq::new`].
    pub unsafe fn adopt(
        &self,
        cq: *mut ibv_cq,
        extended: Option<Box<(ffi::ibv_cq_ex, u64)>>,
    ) -> bool {
        // SAFETY: the caller's promise. The hook for destroying the CQ takes it out again.
        unsafe {
            self.attach(cq);
            let is_adopted = !cq.is_null() && (*cq).handle < MAX_HANDLE;
            if is_adopted {
                let raw = RawCq::new(cq, self.shared.operations, extended);
                let fd = self.programs.as_ref().map(|channel| channel.fd);
                self.shared.lock().add_cq((*cq).handle, raw, self.asked, fd);
            }
            is_adopted
        }
    }
}

pub unsafe extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    size: c_int,
    user: *mut c_void,
    channel: *mut ibv_comp_channel,
    vector: c_int,
) -> *mut ibv_cq {
    // SAFETY: the program's arguments, with a channel of the same context in place of its own.
    unsafe {
        let Some(mut plan) = Plan::new(context, size as u32, channel) else {
            return real::ibv_create_cq(context, size, user, channel, vector);
        };
        let mut cq =
            real::ibv_create_cq(context, plan.size as c_int, user, &mut plan.channel, vector);
        if cq.is_null() {
            cq = real::ibv_create_cq(context, size, user, &mut plan.channel, vector);
        }
        plan.adopt(cq, None);
        cq
    }
}

pub unsafe extern "C" fn ibv_resize_cq(cq: *mut ibv_cq, size: c_int) -> c_int {
    // SAFETY: the program's arguments.
    unsafe {
        let resize = |shared: &Shared| shared.lock().resize_cq((*cq).handle, size as u32);
        (Shared::of((*cq).context).and_then(resize))
            .unwrap_or_else(|| real::ibv_resize_cq(cq, size))
    }
}

pub unsafe extern "C" fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int {
    // SAFETY: the program's argument, which is read before it is freed.
    unsafe {
        let Some(shared) = Shared::of((*cq).context) else {
            return real::ibv_destroy_cq(cq);
        };
        let fd = (*cq).channel.as_ref().map(|channel| channel.fd);
        let departure = shared.lock().begin_departure((*cq).handle, fd);
        // Unlocked: it waits for the program to acknowledge its events.
        let errno = real::ibv_destroy_cq(cq);
        shared.lock().end_departure(departure, errno == 0);
        errno
    }
}

pub unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, room: c_int, into: *mut ffi::ibv_wc) -> c_int {
    // SAFETY: the program's arguments: a live CQ, and room for so many completions, which are
    // written before they are read.
    unsafe {
        let shared = Shared::of_hooked((*cq).context);
        if room > 0 {
            let into = std::slice::from_raw_parts_mut(into.cast::<Wc>(), room as usize);
            let mut device = shared.lock();
            if let Some(count) = device.poll((*cq).handle, into) {
                if count == 0 && device.is_holding() {
                    drop(device);
                    make_way();
                }
                return count;
            }
        }
        (shared.operations.poll_cq)(cq, room, into)
    }
}

/// A program that spins on held work gives up the processor here, where it holds no lock. Put off
/// it inside a poll, it would keep the library's thread waiting for as long.
#[cold]
pub fn make_way() {
    std::thread::yield_now();
}

pub unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    let arm = if solicited_only == 0 { Arm::Next } else { Arm::Solicited };
    // SAFETY: the program's arguments.
    unsafe {
        let shared = Shared::of_hooked((*cq).context);
        let errno = shared.lock().arm((*cq).handle, arm);
        errno.unwrap_or_else(|| (shared.operations.req_notify_cq)(cq, solicited_only))
    }
}
