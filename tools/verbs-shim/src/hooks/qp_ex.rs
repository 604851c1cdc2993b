//! The `ibv_wr_*` calls. They are gathered into a list, which takes the way of `ibv_post_send`.

use super::context::Shared;
use super::post::{end_post, post};
use crate::abi::{INLINE, Sge, Wr, key_operand, opcode::*};
use crate::device::Acceptance;
use crate::provider::Verbs;
use ibverbs_sys::{self as ffi, ibv_qp, ibv_qp_ex};
use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};

/// The operations that `ibv_send_wr` can express on an RC QP.
pub const OPERATIONS: u64 = ffi::IBV_QP_EX_WITH_TSO as u64 - 1;

/// Far above any provider's limit, which is checked at the end of the list.
const MAX_INLINE: usize = 1 << 16;

/// One QP's list under construction.
#[derive(Default)]
pub struct Builder {
    /// From `ibv_wr_start` to the list's end, as the provider's lock would be.
    is_taken: AtomicBool,
    list: UnsafeCell<List>,
}

#[derive(Default)]
struct List {
    wrs: Vec<Wr>,
    sges: Vec<Sge>,
    /// An inline request's one entry holds its offset in here, until the list is linked.
    inline: Vec<u8>,
    is_invalid: bool,
}

impl List {
    fn set_sges(&mut self, sges: &[Sge], flags: u32) {
        match self.wrs.last_mut() {
            Some(wr) if wr.sge_count == 0 => {
                wr.sge_count = sges.len() as i32;
                wr.flags |= flags;
                self.sges.extend(sges);
            }
            _ => self.is_invalid = true,
        }
    }

    fn link(&mut self) -> *mut Wr {
        let (mut next, mut sges) = (ptr::null_mut(), &mut self.sges[..]);
        for wr in self.wrs.iter_mut().rev() {
            let own;
            (sges, own) = sges.split_at_mut(sges.len() - wr.sge_count as usize);
            if wr.flags & INLINE != 0 {
                own[0].addr += self.inline.as_ptr().expose_provenance() as u64;
            }
            (wr.sges, wr.next) = (own.as_ptr(), next);
            next = wr;
        }
        next
    }
}

impl Builder {
    /// No RC QP has segmentation offload, so that entry of its table holds its builder.
    fn slot(qp: *mut ibv_qp_ex) -> *mut *mut Self {
        qp.wrapping_byte_add(std::mem::offset_of!(ibv_qp_ex, wr_send_tso)).cast()
    }

    /// # Safety
    ///
    /// `qp` is live, and of `verbs`.
    pub unsafe fn of(qp: *mut ibv_qp, verbs: &Verbs) -> Option<NonNull<Self>> {
        // SAFETY: the caller's promise.
        unsafe {
            let qp = NonNull::new(verbs.ibv_qp_to_qp_ex(qp))?.as_ptr();
            let is_hooked = (*qp).wr_start? as usize == START as usize;
            NonNull::new(*Self::slot(qp)).filter(|_| is_hooked)
        }
    }
}

/// Puts the hooks in place, if the QP is extended.
///
/// # Safety
///
/// `qp` is a new RC QP of a hooked context, which the program has not seen yet.
pub unsafe fn hook(qp: *mut ibv_qp, verbs: &Verbs) {
    // SAFETY: the caller's promise. Only entries that every version of the table has are written.
    unsafe {
        let qp = verbs.ibv_qp_to_qp_ex(qp);
        if qp.is_null() {
            return;
        }
        *Builder::slot(qp) = Box::into_raw(Box::default());
        (*qp).wr_start = Some(START);
        *(&raw mut (*qp).wr_complete).cast::<Complete>() = COMPLETE;
        (*qp).wr_abort = Some(abort);
        (*qp).wr_atomic_cmp_swp = Some(compare_swap);
        (*qp).wr_atomic_fetch_add = Some(fetch_add);
        (*qp).wr_bind_mw = Some(bind_mw);
        (*qp).wr_local_inv = Some(local_invalidate);
        (*qp).wr_rdma_read = Some(read);
        (*qp).wr_rdma_write = Some(write);
        (*qp).wr_rdma_write_imm = Some(write_immediate);
        (*qp).wr_send = Some(send);
        (*qp).wr_send_imm = Some(send_immediate);
        (*qp).wr_send_inv = Some(send_invalidate);
        (*qp).wr_set_inline_data = Some(set_inline);
        (*qp).wr_set_inline_data_list = Some(set_inline_list);
        (*qp).wr_set_sge = Some(set_sge);
        (*qp).wr_set_sge_list = Some(set_sge_list);
    }
}

/// The mlx5 provider puts its own `wr_complete` back when a QP enters RESET or RTS. Other threads
/// may be reading the table, so only that entry is written: atomically, and only if it changed.
///
/// # Safety
///
/// `qp` is live, and of `verbs`.
pub unsafe fn restore_complete(qp: *mut ibv_qp, verbs: &Verbs) {
    // SAFETY: the caller's promise. A QP with a builder is extended, and the entry is an aligned
    // pointer.
    unsafe {
        if Builder::of(qp, verbs).is_none() {
            return;
        }
        let entry = &raw mut (*verbs.ibv_qp_to_qp_ex(qp)).wr_complete;
        let (entry, ours) = (AtomicPtr::<()>::from_ptr(entry.cast()), COMPLETE as *mut ());
        if entry.load(Acquire) != ours {
            entry.store(ours, Release);
        }
    }
}

/// # Safety
///
/// `qp` is hooked, and this thread has begun a list on it and not yet ended it.
#[inline]
unsafe fn list<'a>(qp: *mut ibv_qp_ex) -> &'a mut List {
    // SAFETY: the caller's promise.
    unsafe { &mut *(**Builder::slot(qp)).list.get() }
}

/// The one address of `start`, by which a hooked QP is known. The compiler may copy a function.
static START: unsafe extern "C" fn(*mut ibv_qp_ex) = start;

unsafe extern "C" fn start(qp: *mut ibv_qp_ex) {
    // SAFETY: the program's argument; the list is this thread's once it is taken.
    let list = unsafe {
        while (**Builder::slot(qp)).is_taken.swap(true, Acquire) {
            std::thread::yield_now();
        }
        list(qp)
    };
    list.wrs.clear();
    list.sges.clear();
    list.inline.clear();
    list.is_invalid = false;
}

unsafe extern "C" fn abort(qp: *mut ibv_qp_ex) {
    // SAFETY: the program's argument.
    unsafe { (**Builder::slot(qp)).is_taken.store(false, Release) }
}

/// It has the same C type as the table's entry, but a cancelled thread may unwind through it.
type Complete = unsafe extern "C-unwind" fn(*mut ibv_qp_ex) -> c_int;

/// The one address of `complete`, as for [`START`].
static COMPLETE: Complete = complete;

unsafe extern "C-unwind" fn complete(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: the program's argument, and a list that points only into the builder and at the
    // program's own objects.
    unsafe {
        let shared = Shared::of_hooked((*qp).qp_base.context);
        let errno = match list(qp) {
            list if list.is_invalid => libc::EINVAL,
            list if list.wrs.is_empty() => 0,
            list => {
                post(shared, qp.cast(), list.link(), &mut ptr::null_mut(), Acceptance::AllOrNone)
            }
        };
        abort(qp);
        end_post(shared);
        errno
    }
}

/// Defines calls that each begin a request, with these fields.
macro_rules! requests {
    ($(fn $name:ident($($arg:ident: $type:ty),*) => $opcode:ident { $($fields:tt)* })*) => {$(
        unsafe extern "C" fn $name(qp: *mut ibv_qp_ex, $($arg: $type),*) {
            // SAFETY: the program's arguments, within its list.
            unsafe {
                // Here, it is the call that gives the data that makes a request inline.
                let (id, flags) = ((*qp).wr_id, (*qp).wr_flags & !INLINE);
                list(qp).wrs.push(Wr { id, flags, opcode: $opcode, $($fields)* ..Wr::default() });
            }
        }
    )*};
}

requests! {
    fn send() => IBV_WR_SEND {}
    fn send_immediate(immediate: u32) => IBV_WR_SEND_WITH_IMM { immediate, }
    fn send_invalidate(key: u32) => IBV_WR_SEND_WITH_INV { immediate: key, }
    fn local_invalidate(key: u32) => IBV_WR_LOCAL_INV { immediate: key, }
    fn read(key: u32, remote_address: u64) => IBV_WR_RDMA_READ {
        remote_address, operands: [key_operand(key), 0, 0, 0],
    }
    fn write(key: u32, remote_address: u64) => IBV_WR_RDMA_WRITE {
        remote_address, operands: [key_operand(key), 0, 0, 0],
    }
    fn write_immediate(key: u32, remote_address: u64, immediate: u32) => IBV_WR_RDMA_WRITE_WITH_IMM {
        remote_address, immediate, operands: [key_operand(key), 0, 0, 0],
    }
    fn compare_swap(key: u32, remote_address: u64, compare: u64, swap: u64) => IBV_WR_ATOMIC_CMP_AND_SWP {
        remote_address, operands: [compare, swap, key_operand(key), 0],
    }
    fn fetch_add(key: u32, remote_address: u64, add: u64) => IBV_WR_ATOMIC_FETCH_AND_ADD {
        remote_address, operands: [add, 0, key_operand(key), 0],
    }
    fn bind_mw(window: *mut ffi::ibv_mw, window_key: u32, binding: *const ffi::ibv_mw_bind_info) => IBV_WR_BIND_MW {
        window, window_key, binding: *binding,
    }
}

/// # Safety
///
/// `start` points to `count` items, if there are any.
#[inline]
unsafe fn items<'a, T>(start: *const T, count: usize) -> &'a [T] {
    if count == 0 {
        return &[];
    }
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(start, count) }
}

unsafe extern "C" fn set_sge(qp: *mut ibv_qp_ex, lkey: u32, addr: u64, length: u32) {
    if length > 0 {
        // SAFETY: the program's argument, within its list.
        unsafe { list(qp) }.set_sges(&[Sge { addr, length, lkey }], 0);
    }
}

unsafe extern "C" fn set_sge_list(qp: *mut ibv_qp_ex, count: usize, sges: *const Sge) {
    // SAFETY: the program's arguments, within its list.
    unsafe { list(qp).set_sges(items(sges, count), 0) }
}

unsafe extern "C" fn set_inline(qp: *mut ibv_qp_ex, addr: *mut c_void, length: usize) {
    // SAFETY: the program's arguments, as a list of one.
    unsafe { set_inline_list(qp, 1, &ffi::ibv_data_buf { addr, length }) }
}

unsafe extern "C" fn set_inline_list(
    qp: *mut ibv_qp_ex,
    count: usize,
    buffers: *const ffi::ibv_data_buf,
) {
    // SAFETY: the program's arguments, within its list.
    let (list, buffers) = unsafe { (list(qp), items(buffers, count)) };
    let offset = list.inline.len();
    for buffer in buffers {
        list.is_invalid |= buffer.length > MAX_INLINE;
        if !list.is_invalid {
            // SAFETY: each buffer is readable.
            list.inline.extend(unsafe { items(buffer.addr.cast::<u8>(), buffer.length) });
        }
    }
    let sge = Sge { addr: offset as u64, length: (list.inline.len() - offset) as u32, lkey: 0 };
    list.set_sges(&[sge], INLINE);
}
