//! Control loops that share a spinning thread while they are busy.
//!
//! Each loop has a thread on which it sleeps. The first to become busy spins on its own thread, and
//! the others are moved there until all are quiet. So a host spins one core, or more only if one
//! falls behind, and an idle host none.

mod group;
#[cfg(test)]
mod tests;

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::mpsc::{self, Sender, SyncSender};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollCreateFlags};
use rocecc_client::clock::monotonic;
use tracing::debug;

use group::Group;
pub use group::thread_cpu_time;

/// A spinning thread that shares its CPU waits whole time slices for it, far longer than a sleeping
/// one takes to wake. If it gets under this share of a trial, all loops sleep for a rest.
const LEAST_CPU_SHARE: f64 = 0.8;
const TRIAL: Duration = Duration::from_millis(100);
const REST: Duration = Duration::from_secs(1);

/// A control loop, as a spinning thread drives it. Times are on the monotonic clock.
pub trait Loop: Send {
    /// Readable when [`serve_events`](Self::serve_events) has work.
    fn descriptor(&self) -> BorrowedFd<'_>;
    fn serve_events(&mut self);
    fn has_reports(&self) -> bool;
    /// Reads reports, which may have waited for `since_last`, and runs timers.
    fn poll(&mut self, now: Duration, since_last: Duration);
    /// Follows every loop's poll. What waits for the round's stores to reach other cores goes here,
    /// so that they are waited for once.
    fn end_round(&mut self) {}
    /// Called about every millisecond, with the time since the last call.
    fn review(&mut self, elapsed: Duration) -> Need;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Spinning,
    Nothing,
    /// It has business on its own thread.
    Leaving,
}

/// A loop on another's thread, and the way back to its own.
struct Guest<L> {
    control_loop: L,
    home: SyncSender<Departure<L>>,
}

struct Departure<L> {
    control_loop: L,
    /// The place of the group that it should join next, if any.
    next: Option<usize>,
}

struct State<L> {
    /// The way into each group that is spinning.
    groups: Vec<Option<Sender<Guest<L>>>>,
    resting_until: Duration,
    /// How long groups have spun in this trial, and for how much of that they had a CPU.
    spun: Duration,
    ran: Duration,
}

/// The spinning threads of one daemon.
pub struct Spinners<L>(Mutex<State<L>>);

/// What a thread needs to spin for others: one poller over all their descriptors.
pub struct Host(Epoll);

impl Host {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?))
    }

    /// Spins for one loop alone until it needs nothing.
    pub fn spin_alone<L: Loop>(&self, control_loop: L) -> L {
        Group::new(self, control_loop).spin(None)
    }
}

impl<L: Loop> Spinners<L> {
    pub fn new(most_threads: usize) -> Self {
        Self(Mutex::new(State {
            groups: (0..most_threads).map(|_| None).collect(),
            resting_until: Duration::ZERO,
            spun: Duration::ZERO,
            ran: Duration::ZERO,
        }))
    }

    fn state(&self) -> MutexGuard<'_, State<L>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn are_available(&self) -> bool {
        let state = self.state();
        !state.groups.is_empty() && monotonic() >= state.resting_until
    }

    /// Has the loop spun, here or on another thread, and gives it back when that ends. `None` if
    /// the other thread panicked.
    pub fn spin(&self, host: &Host, control_loop: L) -> Option<L> {
        let mut departure = Departure { control_loop, next: Some(0) };
        while let Some(place) = departure.next {
            let control_loop = departure.control_loop;
            let mut state = self.state();
            if let Some(group) = state.groups.get(place)? {
                let (home, returned) = mpsc::sync_channel(1);
                group.send(Guest { control_loop, home }).ok()?;
                drop(state);
                departure = returned.recv().ok()?;
            } else {
                let (entrance, arrivals) = mpsc::channel();
                state.groups[place] = Some(entrance);
                drop(state);
                let sharing = group::Sharing::new(self, place, arrivals);
                return Some(Group::new(host, control_loop).spin(Some(sharing)));
            }
        }
        Some(departure.control_loop)
    }

    fn free_place(&self) -> Option<usize> {
        self.state().groups.iter().position(Option::is_none)
    }

    /// Counts a stretch of spinning. False if all groups should stop for a rest.
    fn account(&self, spun: Duration, ran: Duration, now: Duration) -> bool {
        let mut state = self.state();
        (state.spun, state.ran) = (state.spun + spun, state.ran + ran);
        if state.spun >= TRIAL {
            let share = state.ran.div_duration_f64(state.spun);
            if share < LEAST_CPU_SHARE {
                debug!("spinning got {:.0}% of a CPU; sleeping for {REST:?}", 100.0 * share);
                state.resting_until = now + REST;
            }
            (state.spun, state.ran) = Default::default();
        }
        now >= state.resting_until
    }
}
