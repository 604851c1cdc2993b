//! Completion queues.

use super::context::Shared;
use super::{caller, cq_ex};
use crate::abi::Wc;
use crate::cancellation::Deferred;
use crate::device::{MAX_HANDLE, MAX_TAGGED, SPARE_COMPLETIONS};
use crate::provider::{ExtendedPoll, RawCq, Verbs};
use crate::queue::{Arm, Immediates, tagged_handle};
use ibverbs_sys::{self as ffi, ibv_comp_channel, ibv_context, ibv_cq};
use std::ffi::{c_int, c_void};

/// How a CQ is really made: larger than asked, and on a channel that the library can read.
pub struct Plan {
    pub shared: &'static Shared,
    asked: u32,
    programs: *mut ibv_comp_channel,
    pub size: u32,
    pub channel: ibv_comp_channel,
    /// The device stamps completions.
    pub is_stamped: bool,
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
        shared.device.with(|device| {
            let most = device.traits().max_cq_size;
            let is_valid = (1..=most).contains(&asked);
            Some(Self {
                shared,
                asked,
                programs,
                size: if is_valid { most.min(asked + SPARE_COMPLETIONS) } else { asked },
                channel: device.kernel_channel(fd)?,
                is_stamped: device.stamps_completions(),
            })
        })?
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
        extended: Option<Box<ExtendedPoll>>,
        immediates: Immediates,
    ) -> bool {
        // SAFETY: the caller's promise. The hook for destroying the CQ takes it out again.
        unsafe {
            self.attach(cq);
            let Some(handle) = cq.as_ref().map(|cq| cq.handle).filter(|&it| it < MAX_HANDLE) else {
                return false;
            };
            let raw = RawCq::new(cq, self.shared.operations, extended);
            let fd = self.programs.as_ref().map(|channel| channel.fd);
            let device = &self.shared.device;
            device.once(|device| device.add_cq(handle, raw, self.asked, fd, immediates)).is_some()
        }
    }
}

/// `ibv_create_cq`, called from `return_address`.
pub unsafe extern "C" fn create_for(
    context: *mut ibv_context,
    size: c_int,
    user: *mut c_void,
    channel: *mut ibv_comp_channel,
    vector: c_int,
    return_address: *const c_void,
) -> *mut ibv_cq {
    let _deferred = Deferred::new();
    // SAFETY: the program's arguments, with a channel of the same context in place of its own.
    unsafe {
        let verbs = Verbs::of_context(context);
        let Some(mut plan) = Plan::new(context, size as u32, channel) else {
            return verbs.ibv_create_cq(context, size, user, channel, vector);
        };
        let immediates = caller::immediates(return_address);
        let mut attr = ffi::ibv_cq_init_attr_ex {
            cq_context: user,
            comp_vector: vector as u32,
            ..Default::default()
        };
        if let Some((cq, poll)) = cq_ex::create_stamped(context, &mut plan, &mut attr) {
            plan.adopt(cq.cast(), Some(poll), immediates);
            return cq.cast();
        }
        let padded = plan.size as c_int;
        let mut cq = verbs.ibv_create_cq(context, padded, user, &mut plan.channel, vector);
        if cq.is_null() {
            cq = verbs.ibv_create_cq(context, size, user, &mut plan.channel, vector);
        }
        plan.adopt(cq, None, immediates);
        cq
    }
}

pub unsafe extern "C" fn ibv_resize_cq(cq: *mut ibv_cq, size: c_int) -> c_int {
    let _deferred = Deferred::new();
    // SAFETY: the program's arguments.
    unsafe {
        let (context, handle) = ((*cq).context, (*cq).handle);
        let resize =
            |shared: &Shared| shared.device.with(|it| it.resize_cq(handle, size as u32))?;
        (Shared::of(context).and_then(resize))
            .unwrap_or_else(|| Verbs::of_context(context).ibv_resize_cq(cq, size))
    }
}

pub unsafe extern "C" fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int {
    let _deferred = Deferred::new();
    // SAFETY: the program's argument, which is read before it is freed.
    unsafe {
        let (context, fd) = ((*cq).context, (*cq).channel.as_ref().map(|channel| channel.fd));
        let departure = Shared::to_destroy_in(context).and_then(|shared| {
            Some((shared, shared.device.with(|device| device.begin_departure((*cq).handle, fd))?))
        });
        // Unlocked: it waits for the program to acknowledge its events.
        let errno = Verbs::of_context(context).ibv_destroy_cq(cq);
        if let Some((shared, departure)) = departure {
            shared.device.once(|device| device.end_departure(departure, errno == 0));
        }
        errno
    }
}

pub unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, room: c_int, into: *mut ffi::ibv_wc) -> c_int {
    // SAFETY: the program's arguments: a live CQ, and room for so many completions, which are
    // written before they are read.
    unsafe {
        let shared = Shared::of_hooked((*cq).context);
        if room <= 0 {
            return (shared.operations.poll_cq)(cq, room, into);
        }
        let (wcs, mut shown) = (std::slice::from_raw_parts_mut(into.cast(), room as usize), 0);
        let (handle, filling) = ((*cq).handle, &mut *wcs);
        let count = shared.device.with(
            #[inline(always)]
            move |device| device.poll(handle, filling, &mut shown),
        );
        match count {
            Some(Some(0)) => {
                make_way(shared);
                0
            }
            Some(Some(count)) => count,
            Some(None) => (shared.operations.poll_cq)(cq, room, wcs.as_mut_ptr().cast()),
            None => poll_past_the_library(shared, cq, wcs),
        }
    }
}

/// For a device that cannot be entered. Only the library knows what a tagged completion stands
/// for, and held work will never complete. So it fails, rather than leave an exit handler waiting.
///
/// # Safety
///
/// `cq` is live, and of this context.
#[cold]
unsafe fn poll_past_the_library(shared: &Shared, cq: *mut ibv_cq, into: &mut [Wc]) -> c_int {
    if !shared.device.is_abandoned() {
        return 0;
    }
    // SAFETY: the caller's promise.
    match unsafe { RawCq::new(cq, shared.operations, None) }.poll(into) {
        Ok(0) if shared.device.holds_work() => -libc::EIO,
        Ok(count) if into[..count].iter().any(|wc| tagged_handle(wc.id) < MAX_TAGGED) => -libc::EIO,
        Ok(count) => count as c_int,
        Err(error) => error,
    }
}

/// On a single processor, a program that spins on held work gives it up here, where it holds no
/// lock. Put off it inside a poll, it would keep the library's thread waiting for a time slice.
#[inline(always)]
pub fn make_way(shared: &Shared) {
    if shared.has_one_cpu && shared.device.holds_work() {
        std::thread::yield_now();
    }
}

pub unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    let arm = if solicited_only == 0 { Arm::Next } else { Arm::Solicited };
    // SAFETY: the program's arguments.
    unsafe {
        let shared = Shared::of_hooked((*cq).context);
        let errno = shared.device.with(|device| device.arm((*cq).handle, arm)).flatten();
        errno.unwrap_or_else(|| {
            let _deferred = Deferred::if_cancels_are_used();
            (shared.operations.req_notify_cq)(cq, solicited_only)
        })
    }
}
