//! The one way in to a device, which nothing that a thread does may leave locked.
//!
//! - A panic ends the pacing, and the work is tried once more.
//! - `pthread_cancel` waits until the thread has left.
//! - A signal handler that calls verbs finds its own thread inside, and is sent past the library.
//!   If it ends the process or destroys something, so is every thread from then on.

use super::Device;
use crate::cancellation::Deferred;
use crate::lock::{Guard, Lock};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{PoisonError, RwLock, RwLockReadGuard};

pub struct Guarded {
    device: Lock<Device>,
    /// As of the last call, for those who cannot take the lock.
    holds_work: AtomicBool,
    /// Written while the thread works on a QP with the device unlocked.
    tasks: RwLock<()>,
}

impl Guarded {
    pub fn new(device: Device) -> Self {
        Self {
            device: Lock::new(device),
            holds_work: AtomicBool::new(false),
            tasks: RwLock::new(()),
        }
    }

    /// `None` if the device cannot be entered. `work` may run twice, and must then go on from where it was.
    #[inline(always)]
    pub fn with<T>(&self, mut work: impl FnMut(&mut Device) -> T) -> Option<T> {
        let mut device = self.device.lock()?;
        let deferred = Deferred::if_cancels_are_used();
        let entered = &mut *device;
        let result = match catch_unwind(AssertUnwindSafe(|| work(entered))) {
            Ok(result) => Some(result),
            Err(_) => recover(&mut device, &mut work),
        };
        self.holds_work.store(device.holds_work(), Relaxed);
        drop(device);
        drop(deferred);
        result
    }

    /// [`Guarded::with`] for work that gives something away, and so cannot run twice.
    pub fn once<T>(&self, work: impl FnOnce(&mut Device) -> T) -> Option<T> {
        let mut work = Some(work);
        self.with(|device| work.take().map(|work| work(device)))?
    }

    #[inline(always)]
    pub fn holds_work(&self) -> bool {
        self.holds_work.load(Relaxed)
    }

    /// If this thread was interrupted inside, the device is never entered again.
    pub fn abandon_if_inside(&self) {
        self.device.abandon_if_held_here();
    }

    /// Keeps the thread from its tasks while the program changes, queries or destroys a QP. The
    /// thread never waits for this, so callers may hold it for long, and more than once.
    pub fn hold_tasks(&self) -> RwLockReadGuard<'_, ()> {
        self.tasks.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs the next task, unless they are held. One at a time, since held work may wait meanwhile.
    pub(super) fn run_task(&self) {
        if let Ok(_running) = self.tasks.try_write()
            && let Some(Some(mut job)) = self.once(Device::begin_job)
        {
            let outcome = job.run();
            self.once(|device| device.end_job(&job, outcome));
        }
    }

    pub fn is_abandoned(&self) -> bool {
        self.device.is_abandoned()
    }

    /// Keeps all others out, as across a fork.
    pub fn lock(&self) -> Option<Guard<'_, Device>> {
        self.device.lock()
    }
}

#[cold]
fn recover<T>(device: &mut Device, work: &mut dyn FnMut(&mut Device) -> T) -> Option<T> {
    let _ = catch_unwind(AssertUnwindSafe(|| device.fail_open(crate::notes::BUG)));
    catch_unwind(AssertUnwindSafe(|| work(device))).ok()
}
