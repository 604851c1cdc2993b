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
/// The borrow checker does not see those writes. While a peer may write to any part of it, use
/// [`Self::view`] and [`Self::view_mut`]. The slices that it also lends, by `Deref` and
/// [`Self::elements`], cover all of it, and are sound only while no peer writes at all.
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
    pub fn elements<T: FromBytes + Immutable>(&self) -> &[T] {
        <[T]>::ref_from_prefix(self).map_or(&[], |(elements, _)| elements)
    }

    pub fn elements_mut<T: FromBytes + IntoBytes + Immutable>(&mut self) -> &mut [T] {
        <[T]>::mut_from_prefix(self).map_or(&mut [], |(elements, _)| elements)
    }
}

impl std::ops::Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the pages are mapped and initialised, and no other `Buffer` has them. That no peer
        // writes meanwhile is left to the caller, as the type's documentation says.
        unsafe { std::slice::from_raw_parts(self.0.start(), self.0.0.len) }
    }
}

impl std::ops::DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and `self` is borrowed uniquely.
        unsafe { std::slice::from_raw_parts_mut(self.0.start(), self.0.0.len) }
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
