//! The pacer: the one place where a rate and a window are enforced.
//!
//! A [`Pacer`] is one QP's queue of opaque requests. It says what to post and when to ask again,
//! and never sleeps or reads a clock. Its driver does four things:
//!
//! 1. hands it the daemon's latest [`Grant`];
//! 2. offers each request to [`Pacer::admit`], and gives it to [`Pacer::push`] if that declines;
//! 3. posts what [`Pacer::poll`] releases, as one batch, and polls again at the time it returns,
//!    or after a completion or a new grant;
//! 4. calls [`Pacer::complete`] for each signalled chunk, in order, and reports the [`Progress`].
//!
//! A device's flows share one [`Cap`] and one set of [`Timers`]. rocecc's own programs leave all of
//! this to one scheduler for each device.

mod cap;
mod grant;
mod meter;
mod nic_queue;
pub mod scheduler;
mod timers;

pub use cap::Cap;
pub use grant::Grant;
pub use meter::{Progress, Sample};
pub use timers::Timers;

use crate::units::{Bytes, Rate, Span, Time};
use meter::Meter;
use std::collections::VecDeque;
use std::num::NonZeroU8;
use std::ops::ControlFlow;

/// What stays the same for a QP's life.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Config {
    pub mtu: Bytes,
    /// How many posts the send queue holds. A slot is free once a later completion is polled.
    pub slots: u32,
    /// How late the driver may wake: zero if it spins. The pacer runs this far ahead of its rate,
    /// so that the link is not idle meanwhile.
    pub wake_slack: Span,
}

/// What the pacer must know of a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Demand {
    pub size: Bytes,
    /// False for what must be posted whole, such as a SEND.
    pub splittable: bool,
    /// The caller wants a completion for the last chunk.
    pub signalled: bool,
}

/// A part of a request, or all of it, to post now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Chunk {
    pub offset: Bytes,
    pub len: Bytes,
    /// The request ends with this chunk.
    pub last: bool,
    /// Post it signalled, and call [`Pacer::complete`] when it completes.
    pub signalled: bool,
    /// How much can be split of the request that waits behind this one, if one does.
    pub next: Option<Bytes>,
    pub sharing: Sharing,
}

/// How a chunk's flow shares its NIC, for the choice of a lane.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Sharing {
    /// The work that the NIC has.
    pub nic_wait: Span,
    /// How many flows with lanes have posts under way.
    pub flows: u32,
    /// See [`Grant::keeps_lane`].
    pub keeps_lane: bool,
}

impl Chunk {
    /// A request that goes at once.
    #[inline]
    pub fn whole(len: Bytes, signalled: bool) -> Self {
        Self {
            offset: Bytes::ZERO,
            len,
            last: true,
            signalled,
            next: None,
            sharing: Sharing::default(),
        }
    }
}

/// One QP's paced queue of requests of type `R`.
#[derive(Debug)]
pub struct Pacer<R> {
    meter: Meter,
    queue: VecDeque<Queued<R>>,
    /// How much of the first request is posted.
    offset: Bytes,
    backlog: Bytes,
}

#[derive(Debug)]
struct Queued<R> {
    request: R,
    demand: Demand,
    /// How many of its chunks the NIC works on at once, if that is limited.
    concurrency: Option<NonZeroU8>,
}

impl<R> Pacer<R> {
    /// Unlimited until it gets a grant.
    pub fn new(config: Config) -> Self {
        Self {
            meter: Meter::new(config),
            // Left to itself it would begin with four, and a simulation has a million of them.
            queue: VecDeque::with_capacity(1),
            offset: Bytes::ZERO,
            backlog: Bytes::ZERO,
        }
    }

    /// Cheap when nothing changed. Poll afterwards: the deadline may have moved.
    #[inline]
    pub fn set_grant(&mut self, grant: Grant) {
        self.meter.set_grant(grant);
    }

    pub fn grant(&self) -> Grant {
        self.meter.grant()
    }

    /// The fast path. With nothing queued and the limits open, accounts for the request as posted
    /// and returns its one chunk. It copies nothing and does not allocate.
    #[inline]
    pub fn admit(&mut self, demand: Demand, now: Time, cap: &mut Cap) -> Option<Chunk> {
        let fits = !demand.splittable || demand.size <= self.meter.chunk();
        if !(fits && self.queue.is_empty() && self.meter.ready_at(cap) <= now) {
            return None;
        }
        let signalled = self.meter.post(demand.size, Some(demand), now, cap);
        Some(Chunk {
            sharing: self.meter.sharing(cap, now),
            ..Chunk::whole(demand.size, signalled)
        })
    }

    /// After an [`admit`](Self::admit) at `now`: how many bytes, in how many posts, may follow
    /// without asking, if none is larger than a [`chunk`](Self::chunk). Reading a clock costs as
    /// much as posting a request.
    #[inline]
    pub fn credit(&self, now: Time, cap: &Cap) -> (Bytes, u32) {
        if self.queue.is_empty() && self.meter.ready_at(cap) <= now {
            self.meter.credit(now, cap)
        } else {
            (Bytes::ZERO, 0)
        }
    }

    /// Accounts for what was posted on credit, before any other request. The pacer awaits no
    /// completion for it.
    #[inline]
    pub fn charge_credit(&mut self, size: Bytes, posts: u32, cap: &mut Cap) {
        self.meter.charge_credit(size, posts, cap);
    }

    /// Queues a request behind the others.
    pub fn push(&mut self, request: R, demand: Demand) {
        self.enqueue(request, demand, None);
    }

    #[inline]
    fn enqueue(&mut self, request: R, demand: Demand, concurrency: Option<NonZeroU8>) {
        self.backlog += demand.size;
        self.queue.push_back(Queued { request, demand, concurrency });
    }

    /// Requests that were queued to go whole may be split after all, where `may_split` says so.
    fn allow_splitting(&mut self, may_split: impl Fn(&R) -> bool) {
        for Queued { request, demand, .. } in &mut self.queue {
            demand.splittable |= may_split(request);
        }
    }

    /// Hands `post` each chunk that may go now, and drops each request after its last chunk.
    /// Returns when to poll again: [`Time::NEVER`] if only a push or a completion can change things.
    pub fn poll(&mut self, now: Time, cap: &mut Cap, mut post: impl FnMut(&mut R, Chunk)) -> Time {
        loop {
            if let ControlFlow::Break(next) = self.release_chunk(now, cap, &mut post) {
                return next;
            }
        }
    }

    /// One step of [`Pacer::poll`].
    #[inline(always)]
    fn release_chunk(
        &mut self,
        now: Time,
        cap: &mut Cap,
        post: impl FnOnce(&mut R, Chunk),
    ) -> ControlFlow<Time> {
        let splittable = |it: &Queued<R>| it.demand.size * u64::from(it.demand.splittable);
        let next = self.queue.get(1).map(splittable);
        let Some(Queued { request, demand, concurrency }) = self.queue.front_mut() else {
            return ControlFlow::Break(Time::NEVER);
        };
        let ready_at = self.meter.ready_at(cap);
        if ready_at > now {
            self.meter.stall(now);
            return ControlFlow::Break(ready_at);
        }
        let (offset, rest) = (self.offset, demand.size - self.offset);
        let len = match (demand.splittable, *concurrency) {
            (false, _) => rest,
            (true, None) => rest.min(self.meter.chunk()),
            (true, Some(concurrency)) => rest.min(self.meter.chunk_among(concurrency)),
        };
        let last = len == rest;
        let signalled = self.meter.post(len, last.then_some(*demand), now, cap);
        post(
            request,
            Chunk { offset, len, last, signalled, next, sharing: self.meter.sharing(cap, now) },
        );
        self.backlog -= len;
        self.offset += len;
        if last {
            self.offset = Bytes::ZERO;
            self.queue.pop_front();
            if self.queue.is_empty() {
                self.meter.rest();
            }
        }
        ControlFlow::Continue(())
    }

    /// The oldest signalled chunk completed: at `at` by the NIC's timestamp, or else by the poll.
    ///
    /// `unwatched` is how long the completion may have waited unseen: the time since the previous
    /// poll, or zero with a timestamp or when the completion itself woke the driver.
    #[inline]
    pub fn complete(&mut self, at: Time, unwatched: Span) -> Progress {
        self.meter.complete(at, unwatched, &mut Cap::default());
        self.progress()
    }

    /// The counts so far, with the sample of the last completion if nothing was posted since.
    #[inline]
    pub fn progress(&self) -> Progress {
        self.meter.progress(self.backlog)
    }

    /// When a request pushed behind nothing would begin to go: [`Time::NEVER`] if the window is
    /// shut. With [`Pacer::chunk`] it lets a caller choose among several QPs.
    #[inline]
    pub fn ready_at(&self, cap: &Cap) -> Time {
        self.meter.ready_at(cap)
    }

    /// The size of a chunk under the current grant.
    #[inline]
    pub fn chunk(&self) -> Bytes {
        self.meter.chunk()
    }

    /// Requests not yet posted in full.
    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// Signalled chunks whose completions are still to come.
    pub fn awaited(&self) -> usize {
        self.meter.awaited()
    }

    /// Gives up the queue, as when the QP fails. Each request comes with how much of it was posted.
    pub fn drain(&mut self) -> impl Iterator<Item = (R, Bytes)> + '_ {
        self.backlog = Bytes::ZERO;
        self.meter.rest();
        let mut posted = std::mem::take(&mut self.offset);
        self.queue.drain(..).map(move |queued| (queued.request, std::mem::take(&mut posted)))
    }
}

/// The largest chunk for a link unless one is configured: about 650 ns of it, from 16 to 64 KiB.
pub fn default_chunk(link_rate: Rate) -> Bytes {
    let chunk = (link_rate * Span::nanos(650)).clamp(Bytes::kib(16), Bytes::kib(64));
    Bytes::new(chunk.get().next_power_of_two())
}

#[cfg(test)]
mod tests;
