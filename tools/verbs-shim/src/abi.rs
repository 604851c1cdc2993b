//! Work requests and completions as verbs.h lays them out, without the unions that would make
//! every access unsafe.
#![allow(unsafe_code)]

use ibverbs_sys as ffi;
use std::mem::offset_of;
use std::ptr;

pub use ffi::ibv_sge as Sge;
pub use ffi::ibv_wr_opcode as opcode;

pub const FENCE: u32 = ffi::ibv_send_flags::IBV_SEND_FENCE.0;
pub const SIGNALLED: u32 = ffi::ibv_send_flags::IBV_SEND_SIGNALED.0;
pub const SOLICITED: u32 = ffi::ibv_send_flags::IBV_SEND_SOLICITED.0;
pub const INLINE: u32 = ffi::ibv_send_flags::IBV_SEND_INLINE.0;

/// `struct ibv_send_wr`.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct Wr {
    pub id: u64,
    pub next: *const Wr,
    pub sges: *const Sge,
    pub sge_count: i32,
    pub opcode: u32,
    pub flags: u32,
    /// Or the key to invalidate.
    pub immediate: u32,
    pub remote_address: u64,
    /// The rest of the `wr` union, and `qp_type`.
    pub operands: [u64; 4],
    pub window: *const ffi::ibv_mw,
    pub window_key: u32,
    pub binding: ffi::ibv_mw_bind_info,
}

/// `struct ibv_wc`. Of a failed one, only `id`, `status`, `vendor_error` and `qpn` hold.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Wc {
    pub id: u64,
    pub status: u32,
    pub opcode: u32,
    pub vendor_error: u32,
    pub len: u32,
    pub immediate: u32,
    pub qpn: u32,
    pub source_qpn: u32,
    pub flags: u32,
    pub pkey_index: u16,
    pub source_lid: u16,
    pub service_level: u8,
    pub path_bits: u8,
}

const _: () = {
    assert!(size_of::<Wr>() == size_of::<ffi::ibv_send_wr>());
    assert!(offset_of!(Wr, remote_address) == offset_of!(ffi::ibv_send_wr, wr));
    assert!(offset_of!(Wr, window) == offset_of!(ffi::ibv_send_wr, __bindgen_anon_2));
    assert!(size_of::<Wc>() == size_of::<ffi::ibv_wc>());
};

impl Wc {
    #[inline]
    pub fn failed(&self) -> bool {
        self.status != ffi::ibv_wc_status::IBV_WC_SUCCESS
    }

    #[inline]
    pub fn is_receive(&self) -> bool {
        !self.failed() && self.opcode & ffi::ibv_wc_opcode::IBV_WC_RECV != 0
    }
}

/// A key in the first four bytes of an operand.
pub fn key_operand(key: u32) -> u64 {
    let mut bytes = [0; 8];
    bytes[..4].copy_from_slice(&key.to_ne_bytes());
    u64::from_ne_bytes(bytes)
}

/// What only an extended CQ tells of a completion.
#[derive(Debug, Clone, Copy, Default)]
pub struct Extras {
    pub timestamp: u64,
    pub wallclock: u64,
    pub vlan: u16,
    pub flow_tag: u32,
    pub tag_matching: ffi::ibv_wc_tm_info,
}

/// The program's list of work requests, valid while its call lasts.
#[derive(Debug, Clone, Copy)]
pub struct Posted<'a>(&'a Wr);

impl<'a> Posted<'a> {
    /// # Safety
    ///
    /// `list` is null, or meets the contract of `ibv_post_send` throughout `'a`.
    #[inline]
    pub unsafe fn new(list: *const Wr) -> Option<Self> {
        // SAFETY: the caller's promise.
        unsafe { list.as_ref().map(Self) }
    }

    #[inline]
    pub fn wr(self) -> &'a Wr {
        self.0
    }

    #[inline]
    pub fn next(self) -> Option<Self> {
        // SAFETY: the contract covers the whole list.
        unsafe { Self::new(self.0.next) }
    }

    pub fn iter(self) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(self), |posted| posted.next())
    }

    #[inline]
    pub fn sges(self) -> &'a [Sge] {
        match usize::try_from(self.0.sge_count) {
            // SAFETY: by the contract, the scatter list has this many entries.
            Ok(count @ 1..) => unsafe { std::slice::from_raw_parts(self.0.sges, count) },
            _ => &[],
        }
    }

    #[inline]
    pub fn len(self) -> u64 {
        #[cold]
        #[inline(never)]
        fn sum(sges: &[Sge]) -> u64 {
            sges.iter().map(|sge| u64::from(sge.length)).sum()
        }
        match self.sges() {
            [only] => only.length.into(),
            sges => sum(sges),
        }
    }

    /// The data of an inline request, whose buffers the program may reuse at once.
    pub fn inline_data(self) -> Option<Vec<u8>> {
        let carries_data = matches!(
            self.0.opcode,
            opcode::IBV_WR_RDMA_WRITE
                | opcode::IBV_WR_RDMA_WRITE_WITH_IMM
                | opcode::IBV_WR_SEND
                | opcode::IBV_WR_SEND_WITH_IMM
                | opcode::IBV_WR_SEND_WITH_INV
        );
        (carries_data && self.0.flags & INLINE != 0).then(|| {
            let mut data = Vec::with_capacity(self.len() as usize);
            for sge in self.sges().iter().filter(|sge| sge.length > 0) {
                let start = ptr::with_exposed_provenance(sge.addr as usize);
                // SAFETY: an inline request's addresses are readable memory of this process.
                data.extend(unsafe {
                    std::slice::from_raw_parts::<u8>(start, sge.length as usize)
                });
            }
            data
        })
    }

    /// The window and region of a bind as they are now: the program changes the key next.
    pub fn bound_objects(self) -> Option<(ffi::ibv_mw, Option<ffi::ibv_mr>)> {
        if self.0.opcode != opcode::IBV_WR_BIND_MW {
            return None;
        }
        // SAFETY: a bind names a live window, and a live region or none.
        unsafe { Some((*self.0.window.as_ref()?, self.0.binding.mr.as_ref().copied())) }
    }
}
