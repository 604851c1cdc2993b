//! The thread that releases held work while the program sleeps, and keeps in touch with the daemon.

use super::channels::OWN_CHANNEL;
use super::{Device, Guarded};
use crate::priority;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::epoll::{EpollEvent, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};
use rocecc_client::descriptor::{Poller, Private};
use rocecc_client::{Client, HEARTBEAT_INTERVAL};
use rocecc_core::units::{Span, Time};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

/// While the program polls it releases its own work, and the thread only checks on it this often.
const NAP: Duration = Duration::from_micros(100);
/// Each check keeps the program waiting, so after this many in vain they are as many times rarer.
const NAPS_BEFORE_TRUST: u32 = 10;

/// What the thread sleeps on.
struct Alarms {
    doorbell: Private<EventFd>,
    daemon: Private<OwnedFd>,
    channels: Arc<Private<Poller>>,
}

pub struct Thread {
    /// `None` once the program has closed them. The thread then only naps.
    alarms: Option<Arc<Alarms>>,
    handle: JoinHandle<()>,
    nap: Span,
    /// How many passes in a row have found the program at work.
    idle_passes: u32,
    /// When it next runs, unless it is woken.
    wakes_at: Time,
    /// Work has been held since its last pass. More is likely, and a nap costs less than a doorbell.
    has_seen_work: bool,
    /// The real-time priority that it was given, and when it is next compared with a caller's.
    priority: i32,
    priority_due_at: Time,
}

impl Thread {
    /// Makes sure that it runs no later than `time`.
    #[inline]
    pub(super) fn wake_by(&mut self, time: Time) {
        if time < self.wakes_at {
            self.ring();
        }
    }

    /// For held work that is due at `deadline`, in case the program does not poll by then.
    #[inline]
    pub(super) fn wake_for(&mut self, deadline: Time, now: Time) {
        self.wake_by(deadline.max(now + self.nap));
    }

    /// For work that it does not know of yet.
    #[inline]
    pub(super) fn wake_soon(&mut self, now: Time) {
        self.has_seen_work = true;
        self.wake_for(now, now);
    }

    #[cold]
    fn ring(&mut self) {
        self.wakes_at = Time::ZERO;
        if let Some(doorbell) = self.alarms.as_ref().and_then(|alarms| alarms.doorbell.get()) {
            // It refuses only when full, and then it has rung already.
            let _ = doorbell.write(1);
        }
    }

    /// Closes a forked child's copies. The thread is not there to be detached.
    pub(super) fn leave_to_parent(self) {
        std::mem::forget(self.handle);
    }

    /// The device must be unlocked.
    pub fn stop(mut self) {
        self.ring();
        let _ = self.handle.join();
    }
}

/// One sleep of the thread.
struct Sleep {
    alarms: Option<Arc<Alarms>>,
    length: Duration,
    /// A task comes first.
    has_task: bool,
}

/// Which alarms rang.
#[derive(Default, Clone, Copy)]
struct Woken {
    daemon: bool,
    channels: bool,
    has_lost_descriptors: bool,
}

/// The thread's body. It ends when the device has given up its [`Thread`].
pub fn serve(device: &Guarded) {
    // The default would make every deadline 50 us late.
    let _ = nix::sys::prctl::set_timerslack(1);
    let mut woken = Woken::default();
    while let Some(Some(sleep)) = device.with(|device| device.run_thread(woken)) {
        if sleep.has_task {
            device.run_task();
        }
        woken = sleep.take();
    }
}

impl Sleep {
    fn take(self) -> Woken {
        let Some(alarms) = &self.alarms else {
            std::thread::sleep(self.length);
            return Woken::default();
        };
        alarms.wait(self.length).unwrap_or(Woken { has_lost_descriptors: true, ..Woken::default() })
    }
}

impl Alarms {
    fn wait(&self, length: Duration) -> Option<Woken> {
        let fds = [
            self.doorbell.get()?.as_fd(),
            self.daemon.get()?.as_fd(),
            self.channels.get()?.as_fd(),
        ];
        let mut fds = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let _ = ppoll(&mut fds, Some(length.into()), None);
        let [has_rung, daemon, channels] = fds.map(|fd| fd.any() == Some(true));
        // It may have been closed during the sleep.
        let doorbell = self.doorbell.get()?;
        if has_rung {
            let _ = doorbell.read();
        }
        Some(Woken { daemon, channels, has_lost_descriptors: false })
    }
}

impl Device {
    pub fn has_thread(&self) -> bool {
        self.thread.is_some()
    }

    /// `spawn` starts a thread that runs [`serve`] on this device.
    pub fn start(
        &mut self,
        daemon: Client,
        spawn: impl FnOnce() -> io::Result<JoinHandle<()>>,
    ) -> io::Result<()> {
        if self.thread.is_none() {
            let doorbell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
            let alarms = Alarms {
                doorbell: Private::new(doorbell),
                daemon: Private::new(daemon.fd().ok_or(nix::Error::EMFILE)?.try_clone_to_owned()?),
                channels: self.nic.channels.begin_watching()?,
            };
            self.thread = Some(Thread {
                alarms: Some(Arc::new(alarms)),
                handle: spawn()?,
                nap: self.clock().to_fabric(NAP),
                idle_passes: 0,
                wakes_at: Time::ZERO,
                has_seen_work: false,
                priority: 0,
                priority_due_at: Time::ZERO,
            });
            self.nic.daemon = Some(daemon);
        }
        Ok(())
    }

    /// A thread of the program leaves work held. If it is a real-time one, it may now spin.
    #[inline]
    pub(super) fn outrank_caller(&mut self, now: Time) {
        let Some(thread) = self.thread.as_mut().filter(|it| now >= it.priority_due_at) else {
            return;
        };
        thread.priority_due_at = now + thread.nap;
        let callers = priority::own();
        if callers == 0 || callers < thread.priority {
            return;
        }
        thread.priority = callers + 1;
        // Soft-RoCE does its own work at normal priority, so it would stall after every window.
        if self.traits.is_software || !priority::set(&thread.handle, thread.priority) {
            self.fail_open(
                "a real-time thread could keep the pacer's from running. On a hardware NIC, allow \
                 the next priority with `ulimit -r`",
            );
        }
    }

    pub fn take_thread(&mut self) -> Option<Thread> {
        self.thread.take()
    }

    /// One pass of the thread.
    fn run_thread(&mut self, woken: Woken) -> Option<Sleep> {
        let (now, thread) = (self.now(), self.thread.as_mut()?);
        thread.wakes_at = Time::ZERO;
        if woken.has_lost_descriptors && thread.alarms.take().is_some() {
            self.lose_descriptors();
        }
        if let Some(daemon) = &mut self.nic.daemon {
            daemon.wake(now, woken.daemon);
        }
        self.tend_pairings(now);
        if woken.channels {
            self.take_events();
        }
        let (must_nap, is_alone) = self.tend_held_work();
        let (now, clock, has_task) = (self.now(), self.clock(), !self.nic.tasks.is_empty());
        let must_nap = must_nap || has_task;
        let lanes =
            self.nic.busy.iter().map(|&qp| self.nic.cqs[self.nic.qps[qp].send_cq].lanes_due_at);
        let work_due_at = lanes
            .map(|at| at.max(now + clock.to_fabric(NAP)))
            .fold(self.scheduler.deadline(), Time::min);
        let thread = self.thread.as_mut()?;
        thread.idle_passes =
            if must_nap && !is_alone { thread.idle_passes.saturating_add(1) } else { 0 };
        let is_trusted = thread.idle_passes >= NAPS_BEFORE_TRUST && thread.alarms.is_some();
        thread.nap = clock.to_fabric(if is_trusted { NAP * NAPS_BEFORE_TRUST } else { NAP });
        let must_nap = std::mem::take(&mut thread.has_seen_work) || must_nap;
        let for_daemon = match &mut self.nic.daemon {
            Some(daemon) => {
                Some(daemon.deadline()).filter(|_| daemon.sleep(is_alone)).unwrap_or(now)
            }
            None => now + clock.to_fabric(HEARTBEAT_INTERVAL),
        };
        let for_work = if is_alone { work_due_at } else { Time::NEVER };
        let for_nap = if must_nap { now + thread.nap } else { Time::NEVER };
        thread.wakes_at = for_daemon.min(for_work).min(for_nap);
        Some(Sleep {
            alarms: thread.alarms.clone(),
            length: clock.to_wall(thread.wakes_at - now),
            has_task,
        })
    }

    fn take_events(&mut self) {
        let mut ready = [EpollEvent::empty(); 16];
        let alarms = self.thread.as_ref().and_then(|thread| thread.alarms.as_ref());
        let set = alarms.and_then(|alarms| alarms.channels.get());
        let count = set.and_then(|set| set.0.wait(&mut ready, EpollTimeout::ZERO).ok());
        for key in ready[..count.unwrap_or(0)].iter().map(EpollEvent::data) {
            if key != OWN_CHANNEL {
                self.relay(key as i32);
            } else if let Some(event) = self.nic.channels.own().and_then(|own| own.read()) {
                self.on_event(event, Time::ZERO);
            }
        }
    }

    /// Returns whether to come back after a nap, and whether any work waits on the thread alone.
    fn tend_held_work(&mut self) -> (bool, bool) {
        let can_watch = self.thread.as_ref().is_some_and(|thread| thread.alarms.is_some());
        let holders =
            self.scheduler.holders().map(|qp| qp as u32).chain(self.nic.busy.iter().copied());
        let mut cqs: Vec<u32> = holders.map(|qp| self.nic.qps[qp].send_cq).collect();
        cqs.sort_unstable();
        cqs.dedup();
        let (now, period) = (self.now(), self.clock().to_fabric(NAP));
        let (mut must_nap, mut is_alone) = (false, false);
        for handle in cqs {
            let cq = &mut self.nic.cqs[handle];
            if cq.attendance.is_kept(cq.notifier.is_watching(), period, now) {
                must_nap = true;
            } else if can_watch {
                is_alone = true;
                if now >= cq.lanes_due_at {
                    self.drain(handle);
                }
                must_nap |= !self.watch(handle);
            } else {
                must_nap = true;
                self.drain(handle);
            }
        }
        // Limits may have changed.
        let now = self.now();
        self.scheduler.reconsider_all(now, &mut self.nic);
        self.settle(now);
        (must_nap, is_alone)
    }
}
