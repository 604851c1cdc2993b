//! Room for the descriptors that the library needs for each completion channel, so that a program
//! that fits its limit on open files without the library also fits it with the library.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The kernel's table grows to the highest number in use, so none goes above a larger limit.
const LARGEST_LIMIT_TO_PASS: u64 = 16_384;
/// Below the limit, the library takes at most one descriptor in so many.
const SHARE_BELOW_LIMIT: u64 = 32;

static TAKEN_BELOW_LIMIT: AtomicU64 = AtomicU64::new(0);

/// Counts one owner's descriptors against the library's share, until it is dropped.
#[derive(Default)]
pub struct Reservation(u64);

impl Reservation {
    /// Moves `fd` above the soft limit if the hard one leaves room, and otherwise counts it.
    pub fn place(&mut self, fd: OwnedFd) -> io::Result<OwnedFd> {
        let limit = swap_limit(None)?;
        if let Some(moved) = copy_above(&fd, limit) {
            return Ok(moved);
        }
        self.0 += 1;
        match TAKEN_BELOW_LIMIT.fetch_add(1, Relaxed) < limit.rlim_cur / SHARE_BELOW_LIMIT {
            true => Ok(fd),
            false => Err(io::Error::from_raw_os_error(libc::EMFILE)),
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        TAKEN_BELOW_LIMIT.fetch_sub(self.0, Relaxed);
    }
}

/// A descriptor stays usable when the limit falls below it, so the limit is raised only meanwhile.
fn copy_above(fd: &OwnedFd, limit: libc::rlimit) -> Option<OwnedFd> {
    if limit.rlim_cur > LARGEST_LIMIT_TO_PASS || limit.rlim_cur >= limit.rlim_max {
        return None;
    }
    let raised = libc::rlimit { rlim_cur: limit.rlim_max, ..limit };
    let before = swap_limit(Some(raised)).ok()?;
    // SAFETY: the command takes an integer, and its result is a descriptor that nothing else owns.
    let copy = unsafe {
        let lowest = limit.rlim_cur as libc::c_int;
        let number = libc::fcntl(fd.as_raw_fd(), libc::F_DUPFD_CLOEXEC, lowest);
        (number >= 0).then(|| OwnedFd::from_raw_fd(number))
    };
    // Another thread may have set a limit of its own in between.
    if let Ok(between) = swap_limit(Some(before))
        && between.rlim_cur != raised.rlim_cur
    {
        let _ = swap_limit(Some(between));
    }
    copy
}

/// Returns the limit on open files as it was before.
fn swap_limit(new: Option<libc::rlimit>) -> io::Result<libc::rlimit> {
    let mut old = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    let new = new.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: `new` is null or readable, and `old` is writable.
    let result = unsafe { libc::prlimit(0, libc::RLIMIT_NOFILE, new, &mut old) };
    if result == 0 { Ok(old) } else { Err(io::Error::last_os_error()) }
}
