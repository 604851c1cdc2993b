//! A sealed memfd, mapped as words that two processes share.
#![allow(unsafe_code)]

use std::io;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use nix::sys::stat::fstat;
use nix::unistd::ftruncate;

const WORDS_PER_LINE: usize = 8;

/// One cache line. Any bits are valid, so the other process cannot make it unsound.
pub(super) type CacheLine = [AtomicU64; WORDS_PER_LINE];

pub(super) struct Mapping {
    start: NonNull<CacheLine>,
    lines: usize,
}

// SAFETY: the mapping belongs to the process, not to a thread, and holds only atomics.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Zeroed memory, and the descriptor by which another process maps it.
    pub fn create(lines: usize) -> io::Result<(Self, OwnedFd)> {
        let file = memfd_create(c"rocecc", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
        ftruncate(&file, (lines * size_of::<CacheLine>()) as libc::off_t)?;
        let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
        fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
        Ok((Self::open(&file)?, file))
    }

    /// Refuses a file that could shrink, since touching the lost pages would kill this process.
    pub fn open(file: impl AsFd) -> io::Result<Self> {
        let seals = SealFlag::from_bits_truncate(fcntl(&file, FcntlArg::F_GET_SEALS)?);
        let lines = fstat(&file)?.st_size as usize / size_of::<CacheLine>();
        let len = NonZeroUsize::new(lines * size_of::<CacheLine>())
            .filter(|_| seals.contains(SealFlag::F_SEAL_SHRINK))
            .ok_or_else(|| io::Error::other("the shared memory is empty or not sealed"))?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel chooses the address, so nothing is mapped over.
        let start = unsafe { mmap(None, len, access, MapFlags::MAP_SHARED, file, 0) }?;
        Ok(Self { start: start.cast(), lines })
    }

    #[inline]
    pub fn lines(&self) -> &[CacheLine] {
        // SAFETY: the pages are aligned, stay mapped until `drop`, and are sealed against shrinking.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.lines) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `open` mapped, and no borrow of it outlives `self`.
        let _ = unsafe { munmap(self.start.cast(), self.lines * size_of::<CacheLine>()) };
    }
}
