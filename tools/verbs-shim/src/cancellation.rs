//! Keeps `pthread_cancel` from ending a thread inside the library, where it may hold a lock.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

const DISABLE: c_int = 1;

unsafe extern "C-unwind" {
    safe fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
    safe fn pthread_testcancel();
}

/// Deferring costs as much as the rest of a post, and few programs ever cancel a thread.
static IS_USED: AtomicBool = AtomicBool::new(false);

/// Call it before the first cancel, and then wait for every thread that is inside a device.
pub fn begin_use() {
    IS_USED.store(true, SeqCst);
}

/// Ends the thread if it has been cancelled. No frame up to the hook may have anything to drop.
#[inline(always)]
pub fn act_on_pending() {
    if IS_USED.load(Relaxed) {
        pthread_testcancel();
    }
}

/// While it lives, a cancel stays pending.
pub struct Deferred {
    earlier_state: c_int,
}

impl Deferred {
    #[cold]
    pub fn new() -> Self {
        let mut earlier_state = 0;
        pthread_setcancelstate(DISABLE, &mut earlier_state);
        Self { earlier_state }
    }

    /// For a thread that has just taken a device's lock.
    #[inline(always)]
    pub fn if_cancels_are_used() -> Option<Self> {
        IS_USED.load(Relaxed).then(Self::new)
    }
}

impl Drop for Deferred {
    #[cold]
    fn drop(&mut self) {
        pthread_setcancelstate(self.earlier_state, &mut 0);
    }
}
