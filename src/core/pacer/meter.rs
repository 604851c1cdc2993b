//! One flow's accounts: what is in flight, when the next chunk may go, and what its RTT was.

use super::nic_queue::LONGEST_WAIT;
use super::{Cap, Config, Demand, Grant, Sharing, default_chunk};
use crate::paths::{LARGE, TAIL};
use crate::units::{Bytes, Rate, Span, Time, wire_bytes};
use std::collections::VecDeque;
use std::num::NonZeroU8;

/// A flow's cumulative counts, so that a lost report loses a sample but no bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Progress {
    pub sent: Bytes,
    pub acked: Bytes,
    /// What waits in the pacer now.
    pub backlog: Bytes,
    /// How long requests have waited on the limits.
    pub throttled: Span,
    /// RTT samples dropped because the application polled too late.
    pub late_samples: u64,
    pub sample: Option<Sample>,
    /// How much of the sample its post may have waited for the other flows of its own NIC.
    pub nic_wait: Span,
}

/// The time from when a post's last byte is estimated to have left, to its completion, less what
/// may be the application's own delay in polling.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sample {
    pub rtt: Span,
    /// The size of the post.
    pub size: Bytes,
}

/// A signalled post.
#[derive(Debug, Clone, Copy, Default)]
struct Post {
    size: Bytes,
    /// The flow's counts up to and including this post.
    sent: Bytes,
    posts: u64,
    departs_at: Time,
    /// How much later it departs for the posts of other flows.
    nic_wait: Span,
}

/// How long a post takes, at the granted rate and at the link's.
#[derive(Debug, Clone, Copy, Default)]
struct Price {
    size: Option<Bytes>,
    paced: Span,
    on_link: Span,
}

/// A completion was seen late if more than one part in this many of its RTT may be the
/// application's own delay.
const UNWATCHED_SHARE: u64 = 4;
/// A driver that comes late for held work may make up this much of the time lost.
const MAX_CATCH_UP: Span = Span::micros(64);
/// The longest that a window below one post delays the next, beyond the post's time at its rate.
const MAX_WINDOW_DELAY: Span = Span::millis(100);
/// With no window to keep moving, a sample per so many bytes is enough.
const MAX_UNSIGNALLED: Bytes = Bytes::kib(256);
/// Larger chunks would leave too few to share out among lanes.
const LANE_CHUNK: Bytes = Bytes::kib(64);
/// The NIC's window leaves every flow so many chunks in flight.
const LEAST_CHUNKS: u64 = 3;

#[derive(Debug)]
pub(super) struct Meter {
    config: Config,
    grant: Grant,
    chunk: Bytes,
    /// How far ahead of its rate the flow may run.
    lead: Span,
    signal_every: Bytes,
    /// Ticks per byte on the wire, at the granted rate and at the link's.
    paced_cost: f64,
    link_cost: f64,
    /// What the latest size of post costs. The next is nearly always as large.
    price: Price,
    /// When the latest post began by the rate's reckoning, so that a new rate can apply to the gap
    /// that is under way.
    paced_from: Time,
    paced_until: Time,
    latest: Post,
    latest_at: Time,
    last_signalled: Post,
    last_completed: Post,
    awaited: VecDeque<Post>,
    rtt: Span,
    /// The least RTT of a full packet as the polls saw it. The truth can only be less.
    least_rtt: Span,
    sample: Option<Sample>,
    nic_wait: Span,
    is_spread: bool,
    /// It is one of the NIC's `spread_flows`.
    is_counted: bool,
    /// What had completed at the last report.
    reported: Bytes,
    /// Since when held work has been free to go, as far as the flow's own limits go.
    due_since: Time,
    stalled_since: Option<Time>,
    throttled: Span,
    late_samples: u64,
}

#[inline]
fn ticks(bytes: f64, cost: f64) -> Span {
    // Through i64, which is one instruction.
    Span::from_ticks((bytes * cost + 0.5) as i64 as u64)
}

impl Meter {
    pub fn new(config: Config) -> Self {
        Self {
            config: Config { slots: config.slots.max(1), ..config },
            grant: Grant::UNLIMITED,
            chunk: Bytes::MAX,
            lead: config.wake_slack,
            signal_every: MAX_UNSIGNALLED,
            paced_cost: 0.0,
            link_cost: 0.0,
            price: Price::default(),
            paced_from: Time::ZERO,
            paced_until: Time::ZERO,
            latest: Post::default(),
            latest_at: Time::ZERO,
            last_signalled: Post::default(),
            last_completed: Post::default(),
            awaited: VecDeque::with_capacity(1),
            rtt: Span::ZERO,
            least_rtt: Span::MAX,
            sample: None,
            nic_wait: Span::ZERO,
            is_spread: false,
            is_counted: false,
            reported: Bytes::ZERO,
            due_since: Time::NEVER,
            stalled_since: None,
            throttled: Span::ZERO,
            late_samples: 0,
        }
    }

    #[inline]
    pub fn set_grant(&mut self, grant: Grant) {
        if grant != self.grant {
            self.change_grant(grant);
        }
    }

    fn change_grant(&mut self, grant: Grant) {
        if self.grant == Grant::unlimited(self.grant.link_rate) {
            // The latest post went whole while nothing was limited, and is not paid for afterwards.
            (self.price, self.latest.size) = (Price::default(), Bytes::ZERO);
        }
        self.grant = grant;
        self.size_chunk();
        self.signal_every = (grant.window / 4).min(MAX_UNSIGNALLED);
        self.paced_cost = Span::TICKS_PER_SEC / grant.rate.bytes_per_second().max(1.0);
        self.link_cost = Span::TICKS_PER_SEC / grant.link_rate.bytes_per_second().max(1.0);
        // A packet's time keeps the NIC from running dry between two posts.
        self.lead = self.config.wake_slack + ticks(self.config.mtu.as_f64(), self.link_cost);
        if let Some(size) = self.price.size {
            self.reprice(size);
            self.paced_until = self.paced_from + self.price.paced;
        }
    }

    #[inline]
    pub fn set_spread(&mut self, is_spread: bool) {
        if std::mem::replace(&mut self.is_spread, is_spread) != is_spread {
            self.size_chunk();
        }
    }

    fn size_chunk(&mut self) {
        let chunk = self.grant.chunk_in_force(self.config.mtu);
        self.chunk = chunk;
        if self.is_spread && chunk < Bytes::MAX {
            // Each chunk on a lane costs a mark and an ACK, so a low rate does not shrink it.
            // Behind a competitor's long queue a burst does no harm, and each mark may draw a CNP.
            let least = match default_chunk(self.grant.link_rate) {
                usual if self.grant.keeps_lane && self.grant.chunk >= usual => {
                    usual.max(self.grant.window / 4)
                }
                usual => usual.min(self.grant.chunk),
            };
            let packets = least.min(self.grant.window / 2).get() / self.config.mtu.get().max(1);
            self.chunk = chunk.max(self.config.mtu * packets).min(LANE_CHUNK);
        }
    }

    /// Whether completions are worth a report. With lanes they come more often than one is needed.
    #[inline]
    pub fn has_news(&mut self) -> bool {
        let is_due = !self.is_spread
            || self.awaited.is_empty()
            || self.last_completed.sent - self.reported >= self.signal_every;
        if is_due {
            self.reported = self.last_completed.sent;
        }
        is_due
    }

    #[inline]
    fn reprice(&mut self, size: Bytes) {
        let bytes = wire_bytes(size, self.config.mtu).as_f64();
        let [paced, on_link] = [self.paced_cost, self.link_cost].map(|cost| ticks(bytes, cost));
        self.price = Price { size: Some(size), paced, on_link };
    }

    pub fn grant(&self) -> Grant {
        self.grant
    }

    #[inline]
    pub fn chunk(&self) -> Bytes {
        self.chunk
    }

    /// The chunk for a NIC that works on only so many at once, as it does on READs. That many must
    /// hold all that may be in flight, or the wait for a place would pass for RTT.
    pub fn chunk_among(&self, concurrency: NonZeroU8) -> Bytes {
        let in_flight = match self.grant.window {
            Bytes::MAX => self.grant.rate.min(self.grant.link_rate) * self.rtt * 2,
            window => window,
        };
        let mtu = self.config.mtu.max(Bytes::new(1));
        let packets = in_flight.get().div_ceil(mtu.get() * u64::from(concurrency.get()));
        self.chunk.max(mtu * packets)
    }

    #[inline]
    pub fn sharing(&self, cap: &Cap, now: Time) -> Sharing {
        let (nic_wait, flows) = (cap.nic.empty_at() - now, cap.nic.spread_flows);
        Sharing { nic_wait, flows, keeps_lane: self.grant.keeps_lane }
    }

    #[inline]
    fn set_counted(&mut self, is_counted: bool, cap: &mut Cap) {
        let was_counted = std::mem::replace(&mut self.is_counted, is_counted);
        let flows = cap.nic.spread_flows + u32::from(is_counted);
        cap.nic.spread_flows = flows.saturating_sub(was_counted.into());
    }

    /// The flow ends, and its completions will not come.
    pub fn leave(&mut self, cap: &mut Cap) {
        self.set_counted(false, cap);
        cap.nic.awaited -= self.last_signalled.sent - self.last_completed.sent;
    }

    pub fn mtu(&self) -> Bytes {
        self.config.mtu
    }

    pub fn awaited(&self) -> usize {
        self.awaited.len()
    }

    /// Makes it await so many completions, when the driver knows better.
    pub fn await_only(&mut self, completions: usize) {
        self.awaited.resize(completions, self.latest);
    }

    #[inline]
    pub fn in_flight(&self) -> Bytes {
        self.latest.sent - self.last_completed.sent
    }

    #[inline]
    pub fn send_queue_is_full(&self) -> bool {
        self.latest.posts - self.last_completed.posts >= u64::from(self.config.slots)
    }

    #[inline]
    fn window_is_shut(&self) -> bool {
        self.in_flight() >= self.grant.window || self.send_queue_is_full()
    }

    /// When the rate and the cap will have paid for all that was posted.
    #[inline(always)]
    pub fn paid_at(&self, cap: &Cap) -> Time {
        (self.paced_until - self.lead).max(if self.is_short() {
            cap.paid_at
        } else {
            cap.room_at()
        })
    }

    /// Whether it has so little in flight that the NIC's window does not hold it back. The NIC then
    /// mixes many flows packet by packet, where turns of whole chunks would collide at the receivers.
    #[inline(always)]
    pub fn is_short(&self) -> bool {
        self.in_flight() < self.chunk.min(LANE_CHUNK) * LEAST_CHUNKS
    }

    #[inline(always)]
    pub fn ready_at(&self, cap: &Cap) -> Time {
        // With no completion to come, nothing would reopen the window: one chunk may always fly.
        if self.window_is_shut() && !self.awaited.is_empty() {
            return Time::NEVER;
        }
        let mut ready_at = self.paid_at(cap);
        if self.latest.size > self.grant.window {
            // A window below one post is that fraction of a post per round trip.
            let round_trips = self.latest.size / self.grant.window.max(Bytes::new(1));
            let rtt = (self.rtt - self.nic_wait).max(self.least_rtt.min(self.rtt));
            let delay = rtt.scale(round_trips).min(self.price.paced + MAX_WINDOW_DELAY);
            ready_at = ready_at.max(self.latest_at + delay);
        }
        ready_at.max(self.grant.not_before)
    }

    pub fn stall(&mut self, now: Time) {
        self.stalled_since.get_or_insert(now);
        self.due_since = self.ready_at(&Cap::default()).max(now);
    }

    /// No work is held any more, so no time is being lost.
    #[inline]
    pub fn rest(&mut self) {
        self.due_since = Time::NEVER;
    }

    /// Accounts for a post, which may be the `last` of a request, and says whether it is to be signalled.
    #[inline(always)]
    pub fn post(&mut self, size: Bytes, last: Option<Demand>, now: Time, cap: &mut Cap) -> bool {
        self.charge(size, now, cap);
        let signalled =
            last.is_some_and(|it| it.signalled) || self.is_spread || self.signal_is_due(now, cap);
        if signalled {
            self.set_counted(self.is_spread, cap);
            cap.nic.awaited += self.latest.sent - self.last_signalled.sent;
            self.last_signalled = self.latest;
            let mut timed = self.latest;
            // The completion is that of the body, which may not fill a packet without its tail.
            if self.is_spread && size > TAIL && last.is_some_and(|it| it.size >= LARGE) {
                timed.size -= TAIL;
                timed.departs_at = timed.departs_at - ticks(TAIL.as_f64(), self.link_cost);
            }
            self.awaited.push_back(timed);
        }
        signalled
    }

    #[inline]
    fn charge(&mut self, size: Bytes, now: Time, cap: &mut Cap) {
        if let Some(since) = self.stalled_since.take() {
            // Waiting only for the link to carry the previous post is not throttling.
            self.throttled += now - since.max(self.latest.departs_at);
        }
        let lateness = (now - self.due_since).min(MAX_CATCH_UP);
        cap.charge(size, now, self.lead.max(lateness));
        if self.price.size != Some(size) {
            self.reprice(size);
        }
        self.paced_from = self.paced_until.max(now - lateness);
        self.paced_until = self.paced_from + self.price.paced;
        let departs_at = self.latest.departs_at.max(now) + self.price.on_link;
        cap.nic.add(self.price.on_link, now);
        if self.is_spread && self.grant.window < Bytes::MAX {
            cap.nic.fill_window(self.price.on_link.max(self.lead) * 2, now);
        }
        self.latest = Post {
            size,
            sent: self.latest.sent + size,
            posts: self.latest.posts + 1,
            departs_at,
            nic_wait: cap.nic.empty_at() - departs_at,
        };
        self.latest_at = now;
        self.sample = None;
    }

    /// A chunk, or what the rate would let go at `now` anyway, up to the next signal. Never more
    /// than the window and the send queue have room for.
    #[inline]
    pub fn credit(&self, now: Time, cap: &Cap) -> (Bytes, u32) {
        let room = self.grant.window - self.in_flight();
        let in_flight = (self.latest.posts - self.last_completed.posts) as u32;
        let slots = self.config.slots.saturating_sub(in_flight);
        let mut bytes = self.chunk.min(MAX_UNSIGNALLED / 4);
        if cap.rate() == Rate::UNLIMITED {
            let by_rate = self.grant.rate * (now + self.lead - self.paced_until);
            let to_signal = self.signal_every - (self.latest.sent - self.last_signalled.sent);
            bytes = bytes.max(by_rate.min(to_signal));
        }
        (bytes.min(room), slots.min(self.config.slots / 4))
    }

    /// Counts the posts as made together with the latest, which is the earliest they can have been.
    #[inline]
    pub fn charge_credit(&mut self, size: Bytes, posts: u32, cap: &mut Cap) {
        self.charge(size, self.latest_at, cap);
        self.latest.posts += u64::from(posts.saturating_sub(1));
    }

    /// Whether the post just charged needs a completion: to keep the window and the send queue
    /// moving, or because the next would have to wait.
    #[inline]
    fn signal_is_due(&self, now: Time, cap: &Cap) -> bool {
        self.latest.sent - self.last_signalled.sent >= self.signal_every
            || (self.latest.posts - self.last_signalled.posts) * 2 >= u64::from(self.config.slots)
            || self.window_is_shut()
            || self.ready_at(cap) > now
    }

    #[inline]
    pub fn complete(&mut self, at: Time, unwatched: Span, cap: &mut Cap) {
        self.sample = None;
        let Some(post) = self.awaited.pop_front() else {
            return;
        };
        cap.nic.awaited -= post.sent - self.last_completed.sent;
        let unsent = ticks(cap.nic.awaited.as_f64(), self.link_cost) - self.least_rtt;
        cap.nic.limit_overhead(unsent, at);
        self.last_completed = post;
        let rtt = at - post.departs_at;
        // A NIC serves its QPs in turn, so later posts of other flows may have gone first as well.
        let others = cap.nic.empty_at() - self.latest.departs_at.max(at);
        self.nic_wait = post.nic_wait.max(others).min(LONGEST_WAIT);
        if self.awaited.is_empty() {
            self.set_counted(false, cap);
            cap.nic.limit(at + LONGEST_WAIT);
        }
        if rtt.is_zero() {
            // The link is faster than its stated rate, so later estimates are ahead as well.
            cap.nic.limit(at);
            self.latest.departs_at = self.latest.departs_at - (post.departs_at - at);
            return;
        }
        // The completion came at some time since the poll before. Taking the earliest never reads
        // the host's delay as a queue. A sample still stays above the least RTT that was seen, so
        // that it cannot pull the base RTT below the truth.
        let (earliest, is_late) = (rtt - unwatched, unwatched * UNWATCHED_SHARE > rtt);
        if post.size >= self.config.mtu {
            self.least_rtt = self.least_rtt.min(rtt);
        }
        if is_late && earliest < self.least_rtt {
            self.late_samples += 1;
        } else {
            self.rtt = earliest.max(self.least_rtt.min(rtt));
            self.sample = Some(Sample { rtt: self.rtt, size: post.size });
        }
    }

    #[inline]
    pub fn progress(&self, backlog: Bytes) -> Progress {
        Progress {
            sent: self.latest.sent,
            acked: self.last_completed.sent,
            backlog,
            throttled: self.throttled,
            late_samples: self.late_samples,
            sample: self.sample,
            nic_wait: self.nic_wait,
        }
    }
}
