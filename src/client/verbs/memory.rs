//! Registered memory.
#![allow(unsafe_code)]

use super::device::Handle;
use super::{Device, Error, View, ViewMut};
use ibverbs_sys::{self as ffi, ibv_access_flags};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous, munmap};
use rocecc_core::units::Bytes;
use serde::{Deserialize, Serialize};
use std::{ffi::c_void, num::NonZeroUsize, ops::Range, ptr::NonNull, sync::Arc};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Zeroed, page-aligned memory that the NIC may read, and that peers who know its [`Remote`] may
/// write.
///
/// The borrow checker does not see those writes, so safe code reaches the bytes through
/// [`Self::view`] and [`Self::view_mut`], which lend no reference.
pub struct Buffer(Memory);

/// Names a buffer in work requests and keeps it registered, without giving access to its bytes.
#[derive(Clone)]
pub struct Memory(Arc<Region>);

/// A place in a peer's buffer.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

impl Remote {
    pub fn offset(self, bytes: usize) -> Self {
        Self { address: self.address.wrapping_add(bytes as u64), ..self }
    }
}

struct Region {
    // The NIC loses access before the pages go.
    _registration: Handle<ffi::ibv_mr>,
    pages: Pages,
    len: usize,
    local_key: u32,
    remote_key: u32,
    _device: Device,
}

struct Pages {
    start: NonNull<c_void>,
    len: NonZeroUsize,
}

// SAFETY: the mapping belongs to no thread, and `Buffer` guards access to it.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    fn map(len: usize) -> nix::Result<Self> {
        let len = NonZeroUsize::new(len).unwrap_or(NonZeroUsize::MIN);
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new mapping overlaps nothing, and the advice changes no contents.
        unsafe {
            let start = mmap_anonymous(None, len, access, MapFlags::MAP_PRIVATE)?;
            // Huge pages spare the CPU's and the NIC's translation caches, where there are any.
            let _ = madvise(start, len.get(), MmapAdvise::MADV_HUGEPAGE);
            let pages = Self { start, len };
            // After a fork, copy-on-write would move the pages from under the NIC on old kernels.
            madvise(start, len.get(), MmapAdvise::MADV_DONTFORK)?;
            Ok(pages)
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing borrows it any more.
        let _ = unsafe { munmap(self.start, self.len.get()) };
    }
}

impl Buffer {
    pub fn new(device: &Device, len: usize) -> Result<Self, Error> {
        let pages = Pages::map(len).map_err(|errno| device.failed("mmap")(errno.into()))?;
        let access =
            ibv_access_flags::IBV_ACCESS_LOCAL_WRITE | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        // SAFETY: the domain and the pages outlive the registration, by `Region`'s field order.
        let registration = unsafe {
            let start = pages.start.as_ptr();
            let region = ffi::ibv_reg_mr(device.domain(), start, pages.len.get(), access.0 as _);
            Handle::new(region, ffi::ibv_dereg_mr)
        };
        let registration = registration.map_err(|cause| {
            Error::registering(device.port().to_string(), Bytes::new(len as u64), cause)
        })?;
        // SAFETY: the registration is alive.
        let ffi::ibv_mr { lkey, rkey, .. } = unsafe { *registration.raw() };
        Ok(Self(Memory(Arc::new(Region {
            _registration: registration,
            pages,
            len,
            local_key: lkey,
            remote_key: rkey,
            _device: device.clone(),
        }))))
    }

    pub fn memory(&self) -> &Memory {
        &self.0
    }

    /// What a peer needs to write at the start of this buffer.
    pub fn remote(&self) -> Remote {
        Remote { address: self.0.start() as u64, key: self.0.0.remote_key }
    }

    pub fn len(&self) -> usize {
        self.0.0.len
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether `range` is inside the buffer.
    pub fn covers(&self, range: &Range<usize>) -> bool {
        range.start <= range.end && range.end <= self.len()
    }

    /// Read a range after its completion, or its bytes may be stale. Panics if it is outside the buffer.
    pub fn view(&self, range: Range<usize>) -> View<'_> {
        assert!(self.covers(&range), "{range:?} is outside a buffer of {} bytes", self.len());
        // SAFETY: the range is mapped, and the view borrows the only `Buffer` that has it.
        unsafe { View::new(self.0.start().add(range.start), range.len()) }
    }

    /// Leave a range alone while it is being sent. Panics if it is outside the buffer.
    pub fn view_mut(&mut self, range: Range<usize>) -> ViewMut<'_> {
        assert!(self.covers(&range), "{range:?} is outside a buffer of {} bytes", self.len());
        // SAFETY: as for `view`, and `self` is borrowed uniquely.
        unsafe { ViewMut::new(self.0.start().add(range.start), range.len()) }
    }

    /// The whole elements that the buffer holds.
    ///
    /// # Safety
    ///
    /// Neither a peer nor the NIC writes to any part of the buffer while the slice lives.
    pub unsafe fn as_slice<T: FromBytes + Immutable>(&self) -> &[T] {
        // SAFETY: the pages are mapped and initialised, no other `Buffer` has them, and the caller
        // promises that nothing else writes to them.
        let bytes = unsafe { std::slice::from_raw_parts(self.0.start(), self.len()) };
        <[T]>::ref_from_prefix(bytes).map_or(&[], |(elements, _)| elements)
    }

    /// # Safety
    ///
    /// As for [`Self::as_slice`].
    pub unsafe fn as_mut_slice<T: FromBytes + IntoBytes + Immutable>(&mut self) -> &mut [T] {
        // SAFETY: as for `as_slice`, and `self` is borrowed uniquely.
        let bytes = unsafe { std::slice::from_raw_parts_mut(self.0.start(), self.len()) };
        <[T]>::mut_from_prefix(bytes).map_or(&mut [], |(elements, _)| elements)
    }
}

impl Memory {
    fn start(&self) -> *mut u8 {
        self.0.pages.start.as_ptr().cast()
    }

    /// `None` when the range is not inside the buffer, or too long for one work request.
    pub(super) fn entry(&self, range: &Range<usize>) -> Option<ffi::ibv_sge> {
        let length = u32::try_from(range.end.checked_sub(range.start)?).ok()?;
        (range.end <= self.0.len).then(|| ffi::ibv_sge {
            addr: self.start() as u64 + range.start as u64,
            length,
            lkey: self.0.local_key,
        })
    }
}
