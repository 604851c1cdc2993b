//! The calls onward, to libibverbs and the provider.
//!
//! Each handle here is made for a live object, and the device drops it when that is destroyed.
#![allow(unsafe_code)]

use crate::abi::{Extras, Wc, Wr};
use crate::queue::{Arm, Batch};
use ibverbs_sys::{self as ffi, ibv_comp_channel, ibv_context, ibv_cq, ibv_cq_ex, ibv_qp};
use nix::errno::Errno;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr;

/// Declares functions that call the next definition of a symbol that this library also defines.
macro_rules! onward {
    ($($version:literal fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty;)*) => {$(
        pub unsafe fn $name($($arg: $type),*) -> $result {
            static NEXT: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
            let mut next = NEXT.load(Relaxed);
            // SAFETY: the names end in NUL. The program asked for this very symbol, so the library
            // behind has it, with this signature; the arguments are the caller's promise.
            unsafe {
                if next.is_null() {
                    let (name, version) = (concat!(stringify!($name), "\0"), concat!($version, "\0"));
                    next = libc::dlvsym(libc::RTLD_NEXT, name.as_ptr().cast(), version.as_ptr().cast());
                    NEXT.store(next, Relaxed);
                }
                type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
                std::mem::transmute::<*mut c_void, Function>(next)($($arg),*)
            }
        }
    )*};
}

/// libibverbs' own functions, each with the contract of its manual page.
pub mod real {
    use super::*;
    use ffi::{ibv_device, ibv_pd, ibv_qp_attr, ibv_qp_init_attr};
    use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

    onward! {
        "IBVERBS_1.1" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context;
        "IBVERBS_1.10" fn ibv_import_device(fd: c_int) -> *mut ibv_context;
        "IBVERBS_1.1" fn ibv_close_device(context: *mut ibv_context) -> c_int;
        "IBVERBS_1.0" fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel;
        "IBVERBS_1.0" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int;
        "IBVERBS_1.1" fn ibv_get_cq_event(
            channel: *mut ibv_comp_channel, cq: *mut *mut ibv_cq, user: *mut *mut c_void
        ) -> c_int;
        "IBVERBS_1.1" fn ibv_create_cq(
            context: *mut ibv_context, size: c_int, user: *mut c_void,
            channel: *mut ibv_comp_channel, vector: c_int
        ) -> *mut ibv_cq;
        "IBVERBS_1.1" fn ibv_resize_cq(cq: *mut ibv_cq, size: c_int) -> c_int;
        "IBVERBS_1.1" fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int;
        "IBVERBS_1.1" fn ibv_create_qp(pd: *mut ibv_pd, init: *mut ibv_qp_init_attr) -> *mut ibv_qp;
        "IBVERBS_1.1" fn ibv_modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> c_int;
        "IBVERBS_1.1" fn ibv_query_qp(
            qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int, init: *mut ibv_qp_init_attr
        ) -> c_int;
        "IBVERBS_1.1" fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int;
    }
}

/// The provider's entries for the inline verbs, which the library replaces.
#[derive(Clone, Copy)]
pub struct Operations {
    pub post_send: unsafe extern "C" fn(
        *mut ibv_qp,
        *mut ffi::ibv_send_wr,
        *mut *mut ffi::ibv_send_wr,
    ) -> c_int,
    pub poll_cq: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ffi::ibv_wc) -> c_int,
    pub req_notify_cq: unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int,
}

/// The provider would not take the last `posts` of a batch.
pub struct Refusal {
    pub errno: c_int,
    pub posts: usize,
}

pub struct RawQp {
    qp: *mut ibv_qp,
    operations: Operations,
}

impl RawQp {
    /// # Safety
    ///
    /// `qp` is of the provider of `operations`, and is not destroyed while the handle is used.
    pub unsafe fn new(qp: *mut ibv_qp, operations: Operations) -> Self {
        Self { qp, operations }
    }

    #[inline]
    pub fn post(&self, batch: &mut Batch) -> Result<(), Refusal> {
        match batch.link() {
            [] => Ok(()),
            list => self.post_linked(list),
        }
    }

    /// `wr` is a copy of the only request of the program's call under way.
    #[inline]
    pub fn post_one(&self, wr: &Wr) -> Result<(), Refusal> {
        self.post_linked(std::slice::from_ref(wr))
    }

    #[inline]
    fn post_linked(&self, list: &[Wr]) -> Result<(), Refusal> {
        let mut bad = ptr::null_mut();
        let first = list.as_ptr().cast_mut().cast();
        // SAFETY: the requests point into the batch, or into the program's call under way.
        match unsafe { (self.operations.post_send)(self.qp, first, &mut bad) } {
            0 => Ok(()),
            errno => {
                let taken = list.iter().take_while(|&wr| !ptr::eq(wr, bad.cast()));
                let posts = list.len() - taken.count();
                Err(Refusal { errno, posts })
            }
        }
    }

    pub fn move_to_error(&self) {
        let mut attr =
            ffi::ibv_qp_attr { qp_state: ffi::ibv_qp_state::IBV_QPS_ERR, ..Default::default() };
        let mask = ffi::ibv_qp_attr_mask::IBV_QP_STATE.0 as c_int;
        // SAFETY: the QP is live, and `attr` holds what the mask names.
        unsafe { real::ibv_modify_qp(self.qp, &mut attr, mask) };
    }
}

pub struct RawCq {
    cq: *mut ibv_cq,
    operations: Operations,
    /// The provider's entries, and the fields asked for, if some are not in `ibv_wc`.
    extended: Option<Box<(ibv_cq_ex, u64)>>,
}

impl RawCq {
    /// # Safety
    ///
    /// As for [`RawQp::new`]. `extended` is a copy of this CQ, with the `wc_flags` that made it.
    pub unsafe fn new(
        cq: *mut ibv_cq,
        operations: Operations,
        extended: Option<Box<(ibv_cq_ex, u64)>>,
    ) -> Self {
        Self { cq, operations, extended }
    }

    pub fn pointer(&self) -> *mut ibv_cq {
        self.cq
    }

    /// Polling writes to the fields that the program reads during an extended poll.
    pub fn has_extras(&self) -> bool {
        self.extended.is_some()
    }

    pub fn size(&self) -> u32 {
        // SAFETY: the CQ is live.
        unsafe { (*self.cq).cqe as u32 }
    }

    pub fn resize(&self, size: u32) -> c_int {
        // SAFETY: the CQ is live.
        unsafe { real::ibv_resize_cq(self.cq, size as c_int) }
    }

    pub fn arm(&self, arm: Arm) -> c_int {
        // SAFETY: the CQ is live.
        unsafe { (self.operations.req_notify_cq)(self.cq, (arm == Arm::Solicited).into()) }
    }

    /// The count, or the provider's negative answer.
    #[inline]
    pub fn poll(&self, into: &mut [Wc]) -> Result<usize, c_int> {
        let (room, start) = (into.len() as c_int, into.as_mut_ptr().cast());
        // SAFETY: the CQ is live, and the provider writes at most `room` completions.
        let count = unsafe { (self.operations.poll_cq)(self.cq, room, start) };
        usize::try_from(count).or(Err(count))
    }

    /// Takes every completion, with all that the program may ask of it.
    pub fn drain(&self, into: &mut Vec<(Wc, Extras)>) {
        let Some((entries, fields)) = self.extended.as_deref() else {
            let mut some = [Wc::default(); 8];
            while let Ok(count) = self.poll(&mut some) {
                into.extend(some[..count].iter().map(|&wc| (wc, Extras::default())));
                if count < some.len() {
                    break;
                }
            }
            return;
        };
        let (Some(start), Some(next), Some(end)) =
            (entries.start_poll, entries.next_poll, entries.end_poll)
        else {
            return;
        };
        let cq = self.cq.cast();
        // SAFETY: the sequence of ibv_create_cq_ex(3), on a live extended CQ.
        unsafe {
            if start(cq, &mut ffi::ibv_poll_cq_attr::default()) == 0 {
                into.push(read_current(cq, entries, *fields));
                while next(cq) == 0 {
                    into.push(read_current(cq, entries, *fields));
                }
                end(cq);
            }
        }
    }
}

/// # Safety
///
/// A poll of `cq` is at a completion, and `entries` are its provider's.
unsafe fn read_current(cq: *mut ibv_cq_ex, entries: &ibv_cq_ex, fields: u64) -> (Wc, Extras) {
    // Providers leave null the readers of fields that were not asked for.
    macro_rules! read {
        ($reader:ident) => {
            entries.$reader.map_or(0, |read| read(cq))
        };
    }
    // SAFETY: the caller's promise.
    unsafe {
        let mut wc = Wc {
            id: (*cq).wr_id,
            status: (*cq).status,
            vendor_error: read!(read_vendor_err),
            qpn: read!(read_qp_num),
            ..Wc::default()
        };
        let mut extras = Extras::default();
        if wc.failed() {
            return (wc, extras);
        }
        (wc.opcode, wc.flags) = (read!(read_opcode), read!(read_wc_flags));
        wc.len = read!(read_byte_len);
        extras.timestamp = read!(read_completion_ts);
        extras.wallclock = read!(read_completion_wallclock_ns);
        if wc.is_receive() {
            (wc.immediate, wc.source_qpn) = (read!(read_imm_data), read!(read_src_qp));
            (wc.source_lid, wc.service_level) = (read!(read_slid) as u16, read!(read_sl));
            wc.path_bits = read!(read_dlid_path_bits);
            (extras.vlan, extras.flow_tag) = (read!(read_cvlan), read!(read_flow_tag));
            if let Some(read) = entries.read_tm_info
                && fields & u64::from(ffi::IBV_WC_EX_WITH_TM_INFO) != 0
            {
                read(cq, &mut extras.tag_matching);
            }
        }
        (wc, extras)
    }
}

/// The CQ that an event is for.
#[derive(Debug, Clone, Copy)]
pub struct Event {
    pub cq: *mut ibv_cq,
    pub handle: u32,
}

impl Event {
    /// Counts the event as acknowledged, so that the library never delays `ibv_destroy_cq`.
    pub fn acknowledge(self) {
        // SAFETY: the CQ cannot be destroyed before its event is acknowledged.
        unsafe { ffi::ibv_ack_cq_events(self.cq, 1) }
    }

    /// The program takes the event: `ibv_destroy_cq` is to wait for one more acknowledgement.
    pub fn await_acknowledgement(self) {
        // SAFETY: a CQ's events are withdrawn before it is destroyed. The count wraps.
        unsafe { ffi::ibv_ack_cq_events(self.cq, u32::MAX) }
    }
}

/// A completion channel of the kernel's, which the program never sees.
pub struct RawChannel {
    context: *mut ibv_context,
    fd: OwnedFd,
}

impl RawChannel {
    /// # Safety
    ///
    /// `fd` is a completion channel of `context`, which outlives it.
    pub unsafe fn new(context: *mut ibv_context, fd: OwnedFd) -> Self {
        Self { context, fd }
    }

    /// What libibverbs takes for it. It keeps no state there but a count of users.
    pub fn descriptor(&self) -> ibv_comp_channel {
        ibv_comp_channel { context: self.context, fd: self.fd.as_raw_fd(), refcnt: 0 }
    }

    /// Reads an event, waiting for it unless the descriptor is non-blocking or readable.
    pub fn read(&self) -> Result<Event, Errno> {
        // SAFETY: the channel is open while `self` lives.
        unsafe { read_event(self.descriptor()) }
    }
}

/// # Safety
///
/// `channel` describes an open completion channel.
pub unsafe fn read_event(mut channel: ibv_comp_channel) -> Result<Event, Errno> {
    let (mut cq, mut user) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: the caller's promise; and a CQ lives until its event is acknowledged.
    unsafe {
        Errno::result(real::ibv_get_cq_event(&mut channel, &mut cq, &mut user))?;
        let handle = (*cq).handle;
        Ok(Event { cq, handle })
    }
}

impl AsFd for RawChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
