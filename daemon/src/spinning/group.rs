//! One spinning thread, and the loops that it serves in rounds.

use std::sync::mpsc::{Receiver, SyncSender};
use std::time::Duration;

use nix::sys::epoll::{EpollEvent, EpollFlags, EpollTimeout};
use nix::time::{ClockId, clock_gettime};
use rocecc_client::clock::monotonic;

use super::{Departure, Guest, Host, Loop, Need, Spinners};

/// Checking a ring is far quicker than reading the clock, during which a report would wait.
const CHECKS_PER_READING: usize = 64;
/// How often it makes the system call that checks sockets and commands.
const EVENT_GAP: Duration = Duration::from_micros(10);
const REVIEW_GAP: Duration = Duration::from_millis(1);
/// It spins on for so many quiet reviews, which bridges the gaps inside a collective.
const QUIET_REVIEWS: u32 = 3;
/// It has fallen behind when its mean round is this long, for so many reviews in a row.
const SLOW_ROUND: Duration = Duration::from_micros(2);
const SLOW_REVIEWS: u32 = 10;
/// After so long, a further group hands its loops back to the first. Only trying shows whether that
/// one can keep up by now.
const LEASE: Duration = Duration::from_secs(2);

pub(super) struct Group<'a, L> {
    host: &'a Host,
    /// The thread's own loop, then its guests.
    loops: Vec<L>,
    homes: Vec<SyncSender<Departure<L>>>,
}

/// A group's place among the daemon's spinners.
pub(super) struct Sharing<'a, L> {
    spinners: &'a Spinners<L>,
    place: usize,
    arrivals: Receiver<Guest<L>>,
    cpu_time: Duration,
    slow_reviews: u32,
    began: Duration,
}

impl<'a, L> Sharing<'a, L> {
    pub fn new(spinners: &'a Spinners<L>, place: usize, arrivals: Receiver<Guest<L>>) -> Self {
        let cpu_time = thread_cpu_time();
        Self { spinners, place, arrivals, cpu_time, slow_reviews: 0, began: monotonic() }
    }
}

/// What happened between two reviews.
struct Stretch {
    end: Duration,
    length: Duration,
    rounds: u32,
}

impl<'a, L: Loop> Group<'a, L> {
    pub fn new(host: &'a Host, own: L) -> Self {
        Self { host, loops: vec![own], homes: Vec::new() }
    }

    /// Returns the thread's own loop, after sending the others home.
    pub fn spin(mut self, mut sharing: Option<Sharing<'_, L>>) -> L {
        if self.watch(0) {
            self.spin_until_quiet(&mut sharing);
        }
        if let Some(Sharing { spinners, place, arrivals, .. }) = sharing {
            spinners.state().groups[place] = None;
            arrivals.try_iter().for_each(|guest| self.admit(guest));
        }
        self.send_away(self.homes.len(), None);
        let own = self.loops.swap_remove(0);
        let _ = self.host.0.delete(own.descriptor());
        own
    }

    fn spin_until_quiet(&mut self, sharing: &mut Option<Sharing<'_, L>>) {
        let (mut reviewed_at, mut quiet_reviews) = (monotonic(), 0);
        let (mut now, mut last_round) = (reviewed_at, Duration::ZERO);
        while quiet_reviews < QUIET_REVIEWS {
            let mut rounds = 0;
            while now < reviewed_at + REVIEW_GAP {
                let events_due = now + EVENT_GAP;
                while now < events_due {
                    self.round(now, last_round);
                    let start = std::mem::replace(&mut now, monotonic());
                    (last_round, rounds) = (now - start, rounds + 1);
                }
                if let Some(guest) = sharing.as_ref().and_then(|it| it.arrivals.try_recv().ok()) {
                    self.admit(guest);
                }
                self.serve_events();
                // The loops have read the clock themselves, and must not see it go back.
                let start = std::mem::replace(&mut now, monotonic());
                last_round += now - start;
            }
            let length = now - std::mem::replace(&mut reviewed_at, now);
            let stretch = Stretch { end: now, length, rounds };
            quiet_reviews += 1;
            for control_loop in &mut self.loops {
                match control_loop.review(length) {
                    Need::Spinning => quiet_reviews = 0,
                    Need::Nothing => {}
                    Need::Leaving => return,
                }
            }
            if sharing.as_mut().is_some_and(|sharing| !self.balance(sharing, &stretch)) {
                return;
            }
        }
    }

    #[inline]
    fn round(&mut self, now: Duration, since_last: Duration) {
        for _ in 0..CHECKS_PER_READING.div_ceil(self.loops.len()) {
            // With no early exit, the rings' cache misses overlap.
            if self.loops.iter().fold(false, |any, each| any | each.has_reports()) {
                break;
            }
        }
        self.loops.iter_mut().for_each(|each| each.poll(now, since_last));
        self.loops.iter_mut().for_each(L::end_round);
    }

    fn serve_events(&mut self) {
        let mut events = [EpollEvent::empty(); 8];
        let count = self.host.0.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        for event in &events[..count] {
            self.loops[event.data() as usize].serve_events();
        }
    }

    /// Sends half of the loops to a new group if this one is behind. False if it should stop.
    fn balance(&mut self, sharing: &mut Sharing<'_, L>, stretch: &Stretch) -> bool {
        let is_slow = stretch.length > SLOW_ROUND * stretch.rounds;
        sharing.slow_reviews = if is_slow { sharing.slow_reviews + 1 } else { 0 };
        if sharing.slow_reviews >= SLOW_REVIEWS
            && let Some(place) = sharing.spinners.free_place()
        {
            self.send_away(self.loops.len() / 2, Some(place));
            sharing.slow_reviews = 0;
        }
        let has_lapsed = sharing.place > 0 && stretch.end > sharing.began + LEASE;
        let cpu_time_before = std::mem::replace(&mut sharing.cpu_time, thread_cpu_time());
        let ran = sharing.cpu_time - cpu_time_before;
        sharing.spinners.account(stretch.length, ran, stretch.end) && !has_lapsed
    }

    fn admit(&mut self, Guest { control_loop, home }: Guest<L>) {
        self.loops.push(control_loop);
        self.homes.push(home);
        if !self.watch(self.loops.len() - 1) {
            self.send_away(1, None);
        }
    }

    fn watch(&self, index: usize) -> bool {
        let readable = EpollEvent::new(EpollFlags::EPOLLIN, index as u64);
        self.host.0.add(self.loops[index].descriptor(), readable).is_ok()
    }

    /// The guests that came last go first, so the others keep their indices.
    fn send_away(&mut self, count: usize, next: Option<usize>) {
        let loops = self.loops.drain(self.loops.len() - count..);
        for (control_loop, home) in loops.zip(self.homes.drain(self.homes.len() - count..)) {
            let _ = self.host.0.delete(control_loop.descriptor());
            // Its thread does nothing but wait for this.
            let _ = home.send(Departure { control_loop, next });
        }
    }
}

pub fn thread_cpu_time() -> Duration {
    // Linux always has this clock.
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::ZERO, Duration::from)
}
