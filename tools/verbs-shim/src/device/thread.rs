//! The thread that releases held work while the program sleeps, and keeps in touch with the daemon.

use super::Device;
use crate::lock::Guard;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};
use rocecc::client::Client;
use rocecc::units::Time;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

/// While the program polls it releases its own work, and the thread only looks in this often.
pub const NAP: Duration = Duration::from_micros(100);

/// In the set of channels, the library's own. The others go by their descriptors.
const OWN_CHANNEL: u64 = u64::MAX;

/// What the thread sleeps on.
struct Alarms {
    doorbell: EventFd,
    daemon: OwnedFd,
    channels: Epoll,
}

pub struct Service {
    pub(super) client: Client,
    alarms: Arc<Alarms>,
    thread: Option<JoinHandle<()>>,
    /// When the thread next looks, unless it is woken.
    wakes_at: Time,
}

impl Service {
    pub fn new(client: Client) -> io::Result<Self> {
        let alarms = Alarms {
            doorbell: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            daemon: client.fd().ok_or(nix::Error::EMFILE)?.try_clone_to_owned()?,
            channels: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
        };
        Ok(Self { client, alarms: Arc::new(alarms), thread: None, wakes_at: Time::ZERO })
    }

    pub(super) fn channels(&self) -> &Epoll {
        &self.alarms.channels
    }

    /// Makes sure that the thread looks no later than `time`.
    #[inline]
    pub(super) fn wake_by(&mut self, time: Time) {
        if time < self.wakes_at {
            self.wakes_at = Time::ZERO;
            // It refuses only when full, and then it has rung already.
            let _ = self.alarms.doorbell.write(1);
        }
    }

    /// Closes a forked child's copies. The thread is not there to be detached.
    pub(super) fn leave_to_parent(mut self) {
        std::mem::forget(self.thread.take());
    }

    /// Ends the thread. The device must be unlocked.
    pub fn stop(mut self) {
        self.wake_by(Time::ZERO);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

/// One sleep of the thread.
struct Sleep {
    alarms: Arc<Alarms>,
    length: Duration,
}

/// Which alarms rang.
#[derive(Default, Clone, Copy)]
struct Woken {
    daemon: bool,
    channels: bool,
}

/// The thread's body. It ends when the device has no service.
pub fn serve<'a>(lock: impl Fn() -> Guard<'a, Device>) {
    // The default would make every deadline 50 us late.
    let _ = nix::sys::prctl::set_timerslack(1);
    let mut woken = Woken::default();
    loop {
        let Some(sleep) = lock().look(woken) else {
            return;
        };
        woken = sleep.take();
    }
}

impl Sleep {
    fn take(self) -> Woken {
        let alarms = &*self.alarms;
        let fds = [alarms.doorbell.as_fd(), alarms.daemon.as_fd(), alarms.channels.0.as_fd()];
        let mut fds = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let _ = ppoll(&mut fds, Some(self.length.into()), None);
        let [doorbell, daemon, channels] = fds.map(|fd| fd.any() == Some(true));
        if doorbell {
            let _ = alarms.doorbell.read();
        }
        Woken { daemon, channels }
    }
}

impl Device {
    pub fn has_service(&self) -> bool {
        self.service.is_some()
    }

    /// `spawn` starts a thread that runs [`serve`] on this device.
    pub fn start(
        &mut self,
        mut service: Service,
        spawn: impl FnOnce() -> io::Result<JoinHandle<()>>,
    ) -> io::Result<()> {
        if self.service.is_none() {
            let readable = EpollEvent::new(EpollFlags::EPOLLIN, OWN_CHANNEL);
            service.channels().add(&self.own_channel, readable)?;
            service.thread = Some(spawn()?);
            self.service = Some(service);
        }
        Ok(())
    }

    pub fn take_service(&mut self) -> Option<Service> {
        self.service.take()
    }

    /// One pass of the thread.
    fn look(&mut self, woken: Woken) -> Option<Sleep> {
        let (service, now) = (self.service.as_mut()?, self.ticker.now());
        service.wakes_at = Time::ZERO;
        service.client.wake(now, woken.daemon);
        if woken.channels {
            self.take_events();
        }
        let now = self.ticker.now();
        let (wakes_at, is_throttled) = self.tend_held_work(now);
        let service = self.service.as_mut()?;
        service.wakes_at = match service.client.sleep(is_throttled) {
            true => wakes_at.min(service.client.deadline()),
            false => now,
        };
        Some(Sleep {
            alarms: Arc::clone(&service.alarms),
            length: (self.ticker.clock()).to_wall(service.wakes_at - self.ticker.now()),
        })
    }

    fn take_events(&mut self) -> Option<()> {
        let mut ready = [EpollEvent::empty(); 16];
        let set = self.service.as_ref()?.channels();
        let count = set.wait(&mut ready, EpollTimeout::ZERO).ok()?;
        for key in ready[..count].iter().map(EpollEvent::data) {
            if key != OWN_CHANNEL {
                self.relay(key as i32);
            } else if let Ok(event) = self.own_channel.read()
                && self.on_event(event, Time::ZERO).is_none()
            {
                event.acknowledge();
            }
        }
        Some(())
    }

    /// Returns when to look again, and whether any work waits on the thread alone.
    fn tend_held_work(&mut self, now: Time) -> (Time, bool) {
        let holding: Vec<u32> = self.holding.iter().copied().collect();
        let mut cqs = Vec::new();
        for handle in holding {
            // Limits may have changed.
            self.pump(handle, now);
            cqs.extend(self.qps.get(handle).map(|qp| qp.send_cq));
        }
        self.run_timers_and_line(now);
        cqs.sort_unstable();
        cqs.dedup();
        let (mut must_nap, mut is_alone) = (false, false);
        for handle in cqs {
            let cq = self.cqs.get(handle);
            if cq
                .is_some_and(|cq| std::mem::take(&mut cq.is_attended) && !cq.notifier.is_watching())
            {
                must_nap = true;
            } else {
                is_alone = true;
                must_nap |= self.watch(handle, now) != Some(true);
            }
        }
        let wakes_at = if must_nap { now + self.nap } else { Time::NEVER };
        let due_at = if is_alone { self.due_at } else { Time::NEVER };
        (wakes_at.min(due_at), is_alone)
    }
}
