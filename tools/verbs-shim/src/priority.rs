//! Keeps the library's thread above the program's real-time threads. One of those that spins would
//! otherwise keep it off their CPU, and wait for ever for the work that it holds.
#![allow(unsafe_code)]

use std::os::unix::thread::JoinHandleExt;
use std::thread::JoinHandle;

/// The real-time priority of the calling thread, or 0 if it has none.
pub fn own() -> i32 {
    let mut parameters = libc::sched_param { sched_priority: 0 };
    // SAFETY: `parameters` is writable, and 0 names the calling thread.
    unsafe { libc::sched_getparam(0, &mut parameters) };
    parameters.sched_priority
}

/// False if this process may not use that priority.
pub fn set(thread: &JoinHandle<()>, priority: i32) -> bool {
    let parameters = libc::sched_param { sched_priority: priority };
    // SAFETY: a thread whose handle exists has not been joined, and `parameters` is readable.
    unsafe {
        libc::pthread_setschedparam(thread.as_pthread_t(), libc::SCHED_FIFO, &parameters) == 0
    }
}
