//! Completion channels.

use super::context::Shared;
use crate::device::{Channel, Wait};
use crate::provider::{Event, RawChannel, read_event, real};
use ibverbs_sys::{ibv_comp_channel, ibv_context, ibv_cq};
use nix::errno::Errno;
use std::ffi::{c_int, c_void};
use std::os::fd::{BorrowedFd, IntoRawFd};

pub unsafe extern "C" fn ibv_create_comp_channel(
    context: *mut ibv_context,
) -> *mut ibv_comp_channel {
    // SAFETY: the program's arguments, and then a channel that nobody else has yet.
    unsafe {
        let created = real::ibv_create_comp_channel(context);
        // Without descriptors to spare the channel stays the kernel's, and its CQs are not paced.
        if let (Some(channel), Some(shared)) = (created.as_mut(), Shared::of(context))
            && let Ok(kernel) = BorrowedFd::borrow_raw(channel.fd).try_clone_to_owned()
            && let Ok((ours, fd)) = Channel::new(RawChannel::new(context, kernel))
        {
            libc::close(std::mem::replace(&mut channel.fd, fd.into_raw_fd()));
            shared.lock().add_channel(channel.fd, ours);
        }
        created
    }
}

pub unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    // SAFETY: the program's argument, which is read before it is freed.
    unsafe {
        let fd = (*channel).fd;
        // Locked first, or a new channel could take the descriptor's number in between.
        let device = Shared::of((*channel).context).map(Shared::lock);
        let errno = real::ibv_destroy_comp_channel(channel);
        if let (0, Some(mut device)) = (errno, device) {
            device.remove_channel(fd);
        }
        errno
    }
}

/// Programs cancel threads that wait here, which unwinds it.
pub unsafe extern "C-unwind" fn ibv_get_cq_event(
    channel: *mut ibv_comp_channel,
    cq: *mut *mut ibv_cq,
    user: *mut *mut c_void,
) -> c_int {
    // SAFETY: the program's arguments. An event keeps its CQ alive until it is acknowledged.
    unsafe {
        let shared = Shared::of((*channel).context);
        match shared.and_then(|shared| next_event(shared, (*channel).fd)) {
            None => real::ibv_get_cq_event(channel, cq, user),
            Some(Ok(event)) => {
                (*cq, *user) = (event.cq, (*event.cq).cq_context);
                0
            }
            Some(Err(errno)) => {
                errno.set();
                -1
            }
        }
    }
}

/// `None` if the channel is not the library's.
fn next_event(shared: &Shared, fd: c_int) -> Option<Result<Event, Errno>> {
    // SAFETY: asking for a descriptor's flags touches no memory.
    if unsafe { libc::fcntl(fd, libc::F_GETFL) } & libc::O_NONBLOCK != 0 {
        let mut device = shared.lock();
        device.kernel_channel(Some(fd))?;
        return Some(uncancelled(|| device.try_take_event(fd)).ok_or(Errno::EAGAIN));
    }
    loop {
        let wait = match uncancelled(|| shared.lock().take_event(fd))? {
            Ok(event) => return Some(Ok(event)),
            Err(wait) => wait,
        };
        let reader = Reader { shared, fd, wait };
        // The same read as without the library, so that signals end or restart it alike.
        // SAFETY: the channel stays open until the program destroys its own.
        let read = unsafe { read_event(wait.channel) };
        std::mem::forget(reader);
        if let Some(event) = uncancelled(|| shared.lock().end_wait(fd, wait, read.ok())) {
            return Some(Ok(event));
        }
        if read.is_err() {
            return Some(read);
        }
    }
}

/// Hands the channel back to the library's thread if the waiting one is cancelled.
struct Reader<'a> {
    shared: &'a Shared,
    fd: c_int,
    wait: Wait,
}

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        self.shared.lock().end_wait(self.fd, self.wait, None);
    }
}

/// Keeps `pthread_cancel` from ending a thread that holds the device's lock.
fn uncancelled<T>(work: impl FnOnce() -> T) -> T {
    const DISABLE: c_int = 1;
    unsafe extern "C" {
        safe fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
    }
    let mut old = 0;
    pthread_setcancelstate(DISABLE, &mut old);
    let result = work();
    pthread_setcancelstate(old, &mut old);
    result
}
