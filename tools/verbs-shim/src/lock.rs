//! The lock of every post and poll. `std`'s also unlocks with an atomic exchange, which waits for
//! all that the call has written; this one unlocks with a plain store.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

/// A holder may read the count of sleepers before its store is seen, and so miss one that has
/// just arrived. That one looks again after this long.
const LONGEST_SLEEP: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 1_000_000 };
const SPINS: usize = 100;

pub struct Lock<T> {
    held: AtomicU32,
    sleepers: AtomicU32,
    value: UnsafeCell<T>,
}

pub struct Guard<'a, T>(&'a Lock<T>, PhantomData<&'a mut T>);

// SAFETY: only the holder of the one guard reaches the value.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self { held: AtomicU32::new(0), sleepers: AtomicU32::new(0), value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        if !self.try_take() {
            self.wait();
        }
        Guard(self, PhantomData)
    }

    #[inline(always)]
    fn try_take(&self) -> bool {
        self.held.swap(1, Acquire) == 0
    }

    #[cold]
    fn wait(&self) {
        for _ in 0..SPINS {
            if self.held.load(Relaxed) == 0 && self.try_take() {
                return;
            }
            std::hint::spin_loop();
        }
        self.sleepers.fetch_add(1, SeqCst);
        while !self.try_take() {
            self.futex(libc::FUTEX_WAIT);
        }
        self.sleepers.fetch_sub(1, Relaxed);
    }

    /// Sleeps while the lock is held, or wakes one sleeper. The program's `errno` is kept.
    #[cold]
    fn futex(&self, operation: libc::c_int) {
        let (errno, timeout) = (nix::errno::Errno::last_raw(), LONGEST_SLEEP);
        let operation = operation | libc::FUTEX_PRIVATE_FLAG;
        // SAFETY: the word and the timeout are valid throughout the call.
        unsafe { libc::syscall(libc::SYS_futex, self.held.as_ptr(), operation, 1, &timeout) };
        nix::errno::Errno::set_raw(errno);
    }
}

impl<T> Guard<'_, T> {
    /// In the child of a fork, which has none of the threads that slept.
    pub fn forget_sleepers(&self) {
        self.0.sleepers.store(0, Relaxed);
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the lock is held.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the lock is held, by this guard alone.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.held.store(0, Release);
        if self.0.sleepers.load(Relaxed) > 0 {
            self.0.futex(libc::FUTEX_WAKE);
        }
    }
}

#[test]
fn no_update_is_lost_and_every_sleeper_gets_its_turn() {
    let lock = Lock::new(0);
    let count = || {
        for turn in 0..20_000 {
            let mut guard = lock.lock();
            let seen = std::hint::black_box(*guard);
            if turn % 1000 == 0 {
                std::thread::yield_now();
            }
            *guard = seen + 1;
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(count))));
    assert_eq!(*lock.lock(), 80_000);
}
