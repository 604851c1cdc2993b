//! The kernel's completion channels and their events.

use super::Verbs;
use ibverbs_sys::{ibv_comp_channel, ibv_context, ibv_cq};
use nix::errno::Errno;
use rocecc_client::descriptor::Private;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::ptr;

/// The CQ that an event is for.
#[derive(Clone, Copy)]
pub struct Event {
    cq: *mut ibv_cq,
    handle: u32,
    verbs: &'static Verbs,
}

impl Event {
    /// # Safety
    ///
    /// `cq` is of `verbs`, and the event is acknowledged or dropped before it is destroyed.
    pub(super) unsafe fn new(cq: *mut ibv_cq, verbs: &'static Verbs) -> Self {
        // SAFETY: the caller's promise.
        Self { cq, handle: unsafe { (*cq).handle }, verbs }
    }

    /// Waits for one, unless the descriptor is non-blocking or readable.
    ///
    /// # Safety
    ///
    /// `channel` describes an open completion channel of `verbs`.
    pub unsafe fn read(
        mut channel: ibv_comp_channel,
        verbs: &'static Verbs,
    ) -> Result<Self, Errno> {
        let (mut cq, mut user) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the caller's promise; and a CQ lives until its event is acknowledged.
        unsafe {
            match verbs.ibv_get_cq_event(&mut channel, &mut cq, &mut user) {
                0 => Ok(Self::new(cq, verbs)),
                _ => Err(Errno::last()),
            }
        }
    }

    pub fn cq(self) -> *mut ibv_cq {
        self.cq
    }

    pub fn handle(self) -> u32 {
        self.handle
    }

    /// Counts the event as acknowledged, so that the library never delays `ibv_destroy_cq`.
    pub fn acknowledge(self) {
        // SAFETY: the promise that made the event.
        unsafe { self.verbs.ibv_ack_cq_events(self.cq, 1) }
    }

    /// The program takes the event: `ibv_destroy_cq` is to wait for one more acknowledgement.
    pub fn await_acknowledgement(self) {
        // SAFETY: the promise that made the event. The count wraps.
        unsafe { self.verbs.ibv_ack_cq_events(self.cq, u32::MAX) }
    }
}

/// A completion channel of the kernel's, which the program never sees.
pub struct RawChannel {
    context: *mut ibv_context,
    verbs: &'static Verbs,
    fd: Private<OwnedFd>,
}

impl RawChannel {
    /// # Safety
    ///
    /// `fd` is a completion channel of `context`, which is of `verbs` and outlives it.
    pub unsafe fn new(context: *mut ibv_context, verbs: &'static Verbs, fd: OwnedFd) -> Self {
        Self { context, verbs, fd: Private::new(fd) }
    }

    /// `None` if the program has closed it.
    pub fn fd(&self) -> Option<&OwnedFd> {
        self.fd.get()
    }

    /// What libibverbs takes for it. It keeps no state there but a count of users.
    pub fn descriptor(&self) -> Option<ibv_comp_channel> {
        Some(ibv_comp_channel { context: self.context, fd: self.fd()?.as_raw_fd(), refcnt: 0 })
    }

    /// As [`Event::read`].
    pub fn read(&self) -> Option<Event> {
        // SAFETY: the descriptor is still this channel's.
        unsafe { Event::read(self.descriptor()?, self.verbs).ok() }
    }
}

/// The descriptor by which a context reaches the kernel. A software device writes to it at each post.
#[derive(Debug, Clone, Copy)]
pub struct CommandFile {
    fd: RawFd,
    identity: Option<(u64, u64)>,
}

impl CommandFile {
    pub fn new(fd: RawFd) -> Self {
        // SAFETY: all zeros are a valid `stat`, and the call only fills it.
        let identity = unsafe {
            let mut about: libc::stat = std::mem::zeroed();
            (libc::fstat(fd, &mut about) == 0).then_some((about.st_dev, about.st_ino))
        };
        Self { fd, identity }
    }

    pub fn is_open(&self) -> bool {
        Self::new(self.fd).identity == self.identity
    }
}
