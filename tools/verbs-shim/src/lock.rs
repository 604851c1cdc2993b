//! The lock of every post and poll. Unlike `std`'s it knows its holder, and it unlocks with a plain
//! store, where an atomic exchange would wait for all that the call has written.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

/// A holder may read the count of sleepers before its store is seen, and so miss one that has
/// just arrived. That one tries again after this long.
const LONGEST_SLEEP: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 1_000_000 };
const SPINS: usize = 100;
const NOBODY: usize = 0;

pub struct Lock<T> {
    holder: AtomicUsize,
    sleepers: AtomicU32,
    /// What they sleep on: it changes when one is woken.
    wakings: AtomicU32,
    /// One has been woken and has yet to run. On a busy core, that outlasts many unlocks.
    is_waking: AtomicBool,
    is_abandoned: AtomicBool,
    value: UnsafeCell<T>,
}

pub struct Guard<'a, T>(&'a Lock<T>, PhantomData<&'a mut T>);

// SAFETY: only the holder of the one guard reaches the value.
unsafe impl<T: Send> Sync for Lock<T> {}

/// The thread pointer. A thread-local in a shared library would cost a call.
#[inline(always)]
fn this_thread() -> usize {
    let pointer: usize;
    // SAFETY: it reads what the ABI keeps there for every thread.
    unsafe {
        cfg_select! {
            target_arch = "x86_64" => {
                std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, pure, readonly))
            }
            target_arch = "aarch64" => {
                std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, pure, nomem))
            }
        }
    }
    pointer
}

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        let (holder, sleepers, wakings, is_waking, is_abandoned) = Default::default();
        Self { holder, sleepers, wakings, is_waking, is_abandoned, value: UnsafeCell::new(value) }
    }

    /// `None` if it would wait for ever: this thread holds it already, or it is abandoned.
    #[inline(always)]
    pub fn lock(&self) -> Option<Guard<'_, T>> {
        (self.try_take() || self.wait()).then(|| Guard(self, PhantomData))
    }

    /// It stays locked for good, and nobody is to wait.
    pub fn abandon_if_held_here(&self) {
        if self.holder.load(Relaxed) == this_thread() {
            self.is_abandoned.store(true, Relaxed);
        }
    }

    pub fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Relaxed)
    }

    #[inline(always)]
    fn try_take(&self) -> bool {
        self.holder.compare_exchange(NOBODY, this_thread(), Acquire, Relaxed).is_ok()
    }

    #[cold]
    fn wait(&self) -> bool {
        if self.holder.load(Relaxed) == this_thread() {
            return false;
        }
        for _ in 0..SPINS {
            if self.holder.load(Relaxed) == NOBODY && self.try_take() {
                return true;
            }
            std::hint::spin_loop();
        }
        self.sleepers.fetch_add(1, SeqCst);
        let is_taken = loop {
            let wakings = self.wakings.load(SeqCst);
            self.is_waking.store(false, SeqCst);
            match self.try_take() {
                false if !self.is_abandoned() => self.futex(libc::FUTEX_WAIT, wakings),
                is_taken => break is_taken,
            }
        };
        self.sleepers.fetch_sub(1, Relaxed);
        self.is_waking.store(false, SeqCst);
        is_taken
    }

    #[cold]
    fn wake_one(&self) {
        if !self.is_waking.load(Relaxed) && !self.is_waking.swap(true, SeqCst) {
            self.wakings.fetch_add(1, SeqCst);
            self.futex(libc::FUTEX_WAKE, 1);
        }
    }

    /// The program's `errno` is kept.
    fn futex(&self, operation: libc::c_int, value: u32) {
        let (errno, timeout) = (nix::errno::Errno::last_raw(), LONGEST_SLEEP);
        let operation = operation | libc::FUTEX_PRIVATE_FLAG;
        // SAFETY: the word and the timeout are valid throughout the call.
        unsafe {
            libc::syscall(libc::SYS_futex, self.wakings.as_ptr(), operation, value, &timeout)
        };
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
        if !self.0.is_abandoned() {
            self.0.holder.store(NOBODY, Release);
        }
        if self.0.sleepers.load(Relaxed) > 0 {
            self.0.wake_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_update_is_lost_and_every_sleeper_gets_in() {
        let lock = Lock::new(0);
        let count = || {
            for round in 0..20_000 {
                let mut guard = lock.lock().unwrap();
                let seen = std::hint::black_box(*guard);
                if round % 1000 == 0 {
                    std::thread::yield_now();
                }
                *guard = seen + 1;
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(count))));
        assert_eq!(*lock.lock().unwrap(), 80_000);
    }

    #[test]
    fn nobody_waits_for_a_holder_that_will_not_unlock() {
        let lock = Lock::new(());
        let _held = lock.lock().unwrap();
        assert!(lock.lock().is_none());
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| lock.lock().is_none());
            lock.abandon_if_held_here();
            assert!(waiter.join().unwrap());
        });
    }
}
