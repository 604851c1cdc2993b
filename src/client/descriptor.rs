//! Descriptors that the host program may close behind our back, as `closefrom(3)` does. Its next
//! files then take their numbers, and must be neither read, written nor closed.
#![allow(unsafe_code)]

use nix::sys::epoll::{Epoll, EpollCreateFlags};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// From `<asm-generic/fcntl.h>`.
const F_SETSIG: libc::c_int = 10;
const F_GETSIG: libc::c_int = 11;
/// Marks an open file as ours. The signal is never sent, as none of them asks for `O_ASYNC`.
/// `fstat` would not do: every eventfd and epoll set has the same inode.
const MARK: libc::c_int = 63;

/// How often each number has been ours, since one that was closed may become ours again.
static CLAIMS: [AtomicU8; 1 << 16] = [const { AtomicU8::new(0) }; _];

/// Holds a descriptor's owner, and lets go of it for good once the descriptor is another file's.
#[derive(Debug)]
pub struct Private<T: AsFd> {
    owner: Option<T>,
    claim: u8,
}

fn claims(fd: RawFd) -> Option<&'static AtomicU8> {
    CLAIMS.get(fd as usize)
}

impl<T: AsFd> Private<T> {
    pub fn new(owner: T) -> Self {
        let fd = owner.as_fd().as_raw_fd();
        // SAFETY: the command takes an integer, and touches no memory.
        unsafe { libc::fcntl(fd, F_SETSIG, MARK) };
        let claim = claims(fd).map_or(0, |claims| claims.fetch_add(1, Relaxed).wrapping_add(1));
        Self { owner: Some(owner), claim }
    }

    /// `None` if the program has closed it. Asking costs a system call.
    pub fn get(&self) -> Option<&T> {
        self.owner.as_ref().filter(|owner| {
            let fd = owner.as_fd().as_raw_fd();
            claims(fd).is_none_or(|claims| claims.load(Relaxed) == self.claim)
                // SAFETY: the command touches no memory, whatever the number now names.
                && unsafe { libc::fcntl(fd, F_GETSIG) } == MARK
        })
    }
}

impl<T: AsFd> Drop for Private<T> {
    fn drop(&mut self) {
        if self.get().is_none() {
            std::mem::forget(self.owner.take());
        }
    }
}

/// An epoll set that can be [`Private`].
#[derive(Debug)]
pub struct Poller(pub Epoll);

impl Poller {
    pub fn new() -> nix::Result<Self> {
        Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map(Self)
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use nix::sys::eventfd::EventFd;
    use std::os::fd::{FromRawFd, OwnedFd};

    /// Makes `fd` a new eventfd in one step, so that no other test's file can take the number.
    fn replace(fd: RawFd) -> OwnedFd {
        // SAFETY: the number's owner is a `Private`, which is under test for leaving it alone.
        unsafe { OwnedFd::from_raw_fd(libc::dup2(EventFd::new().unwrap().as_raw_fd(), fd)) }
    }

    #[test]
    fn a_number_that_names_another_file_is_left_alone() {
        let first = Private::new(EventFd::new().unwrap());
        let programs = replace(first.get().unwrap().as_raw_fd());
        assert!(first.get().is_none());
        let second = Private::new(programs);
        assert!(first.get().is_none(), "the number is ours again, but not this owner's");
        drop(first);
        assert!(second.get().is_some(), "it was closed");
    }
}
