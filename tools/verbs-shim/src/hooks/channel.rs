//! Completion channels.

use super::context::Shared;
use crate::cancellation::Deferred;
use crate::descriptors::Reservation;
use crate::device::{Channel, Wait};
use crate::provider::{Event, RawChannel, Verbs};
use ibverbs_sys::{ibv_comp_channel, ibv_context, ibv_cq};
use nix::errno::Errno;
use std::ffi::{c_int, c_void};
use std::os::fd::{BorrowedFd, IntoRawFd};

pub unsafe extern "C" fn ibv_create_comp_channel(
    context: *mut ibv_context,
) -> *mut ibv_comp_channel {
    let _deferred = Deferred::new();
    // SAFETY: the program's arguments, and then a channel that nobody else has yet.
    unsafe {
        let verbs = Verbs::of_context(context);
        let created = verbs.ibv_create_comp_channel(context);
        let (Some(channel), Some(shared)) = (created.as_mut(), Shared::of(context)) else {
            return created;
        };
        let mut reservation = Reservation::default();
        let made = (BorrowedFd::borrow_raw(channel.fd).try_clone_to_owned())
            .and_then(|kernel| reservation.place(kernel))
            .and_then(|kernel| Channel::new(RawChannel::new(context, verbs, kernel), reservation));
        shared.device.once(|device| match made {
            Ok((ours, fd)) => {
                libc::close(std::mem::replace(&mut channel.fd, fd.into_raw_fd()));
                device.add_channel(channel.fd, ours);
            }
            // The channel stays the kernel's.
            Err(_) => device.refuse(
                "no descriptor is to spare for their completion channels. Raise `ulimit -Hn`",
            ),
        });
        created
    }
}

pub unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    let _deferred = Deferred::new();
    // SAFETY: the program's argument, which is read before it is freed.
    unsafe {
        let (context, fd, mut errno) = ((*channel).context, (*channel).fd, None);
        let mut destroy = || {
            *errno
                .get_or_insert_with(|| Verbs::of_context(context).ibv_destroy_comp_channel(channel))
        };
        if let Some(shared) = Shared::to_destroy_in(context) {
            // Locked first, or a new channel could take the descriptor's number in between.
            shared.device.with(|device| (destroy() == 0).then(|| device.remove_channel(fd)));
        }
        destroy()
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
        let context = (*channel).context;
        match Shared::of(context).and_then(|shared| next_event(shared, (*channel).fd)) {
            None => Verbs::of_context(context).ibv_get_cq_event(channel, cq, user),
            Some(Ok(event)) => {
                (*cq, *user) = (event.cq(), (*event.cq()).cq_context);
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
///
/// # Safety
///
/// `fd` is of a channel that is not destroyed meanwhile.
unsafe fn next_event(shared: &Shared, fd: c_int) -> Option<Result<Event, Errno>> {
    // As the `read` that this stands in for.
    crate::cancellation::act_on_pending();
    // SAFETY: asking for a descriptor's flags touches no memory.
    if unsafe { libc::fcntl(fd, libc::F_GETFL) } & libc::O_NONBLOCK != 0 {
        return Some(shared.device.with(|device| device.try_take_event(fd))??.ok_or(Errno::EAGAIN));
    }
    loop {
        let wait = match shared.device.with(|device| device.take_event(fd))?? {
            Ok(event) => return Some(Ok(event)),
            Err(wait) => wait,
        };
        let reader = Reader { shared, fd, wait };
        // The same read as without the library, so that signals end or restart it alike.
        // SAFETY: the kernel's channel stays open until the program destroys its own.
        let read = unsafe { Event::read(wait.channel, shared.operations.verbs) };
        std::mem::forget(reader);
        match shared.device.once(|device| device.end_wait(fd, wait, read.ok())) {
            Some(Some(event)) => return Some(Ok(event)),
            Some(None) if read.is_ok() => {}
            Some(None) => return Some(read),
            // Its event may be lost, and a program can bear one too many.
            None => return Some(read.inspect(|event| event.await_acknowledgement())),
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
        self.shared.device.once(|device| device.end_wait(self.fd, self.wait, None));
    }
}
