//! What a process does to all of its devices at once: fork, exit, and cancel a thread.

use super::context::Shared;
use super::threads::adopt_main_thread;
use crate::cancellation;
use crate::device::Device;
use crate::lock::Guard;
use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::sync::{Mutex, MutexGuard, Once, PoisonError, RwLockReadGuard};

type Contexts = Vec<&'static Shared>;

static OPEN: Mutex<Contexts> = Mutex::new(Vec::new());

fn open_contexts() -> MutexGuard<'static, Contexts> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs in every process that loads the library, most of which never use verbs.
pub extern "C" fn on_load() {
    adopt_main_thread();
    // SAFETY: the handler takes nothing, and this library is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(adopt_main_thread)) };
}

pub extern "C" fn on_exit() {
    crate::notes::say_if_nothing_connected();
}

pub fn add(shared: &'static Shared) {
    static FORKS: Once = Once::new();
    FORKS.call_once(|| {
        // SAFETY: the handlers take nothing, and this library is never unloaded.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });
    open_contexts().push(shared);
}

pub fn remove(shared: &Shared) {
    open_contexts().retain(|&open| !std::ptr::eq(open, shared));
}

/// A signal handler may call it while its thread is inside a device. The exit handlers, and the
/// threads that they wait for, must then not wait for that device.
pub fn exit(status: c_int) -> ! {
    if let Ok(open) = OPEN.try_lock() {
        open.iter().for_each(|shared| shared.device.abandon_if_inside());
    }
    type Exit = extern "C-unwind" fn(c_int) -> !;
    // SAFETY: the C library has the function, with this signature.
    let exit = unsafe {
        std::mem::transmute::<*mut c_void, Exit>(libc::dlsym(libc::RTLD_NEXT, c"exit".as_ptr()))
    };
    exit(status)
}

/// # Safety
///
/// As for `pthread_cancel`.
pub unsafe fn cancel(thread: libc::pthread_t) -> c_int {
    static FIRST: Once = Once::new();
    FIRST.call_once(|| {
        cancellation::begin_use();
        // Whoever is inside now has not deferred cancels.
        open_contexts().iter().for_each(|shared| drop(shared.device.lock()));
    });
    type Cancel = unsafe extern "C-unwind" fn(libc::pthread_t) -> c_int;
    // SAFETY: the caller's promise. The C library has the function, with this signature.
    unsafe {
        let cancel = libc::dlsym(libc::RTLD_NEXT, c"pthread_cancel".as_ptr());
        std::mem::transmute::<*mut c_void, Cancel>(cancel)(thread)
    }
}

type Held =
    (MutexGuard<'static, Contexts>, Vec<Guard<'static, Device>>, Vec<RwLockReadGuard<'static, ()>>);

thread_local! {
    /// Every lock, across a fork, so that the child finds none taken by a thread that it lacks.
    static HELD: RefCell<Option<Held>> = const { RefCell::new(None) };
}

extern "C" fn before_fork() {
    let open = open_contexts();
    let moves = open.iter().map(|shared| shared.device.hold_tasks()).collect();
    let devices = open.iter().filter_map(|shared| shared.device.lock()).collect();
    let _ = HELD.try_with(|held| held.replace(Some((open, devices, moves))));
}

extern "C" fn in_parent() {
    let _ = HELD.try_with(RefCell::take);
}

extern "C" fn in_child() {
    let _deferred = cancellation::Deferred::new();
    if let Ok(Some((open, devices, _moves))) = HELD.try_with(RefCell::take) {
        devices.into_iter().for_each(|device| device.forget_sleepers());
        for shared in open.iter() {
            shared.device.with(Device::inherit);
        }
    }
}
