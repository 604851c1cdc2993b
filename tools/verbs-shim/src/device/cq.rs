//! What the library keeps of a CQ.

use super::attendance::Attendance;
use crate::abi::{Extras, Wc};
use crate::provider::RawCq;
use crate::queue::{Expected, Immediates, Notifier, Retired};
use rocecc_core::units::Time;
use std::collections::VecDeque;

/// Added to every CQ, for the completions that the program did not ask for.
pub const SPARE_COMPLETIONS: u32 = 1024;

pub struct Cq {
    pub raw: RawCq,
    /// The descriptor of the program's channel, if it gave one.
    pub channel: Option<i32>,
    /// What its creator does with immediates.
    pub immediates: Immediates,
    /// The QPs whose receives wait for the rest of a message.
    pub withholding: Vec<u32>,
    /// No lane of its QPs needs a probe before this.
    pub lanes_due_at: Time,
    /// How many of the library's QPs send to it.
    pub senders: u32,
    pub room: Room,
    /// The program's completions that were polled for it, oldest first.
    pub stash: VecDeque<(Wc, Extras)>,
    /// The completion at which the program's extended poll stands, while one is under way.
    pub current: Option<(Wc, Extras)>,
    pub notifier: Notifier,
    /// Its channel counts it as filtered.
    pub is_routed: bool,
    /// Completions to come that the scheduler awaits.
    pub timed: u32,
    /// Requests of its QPs that are not posted in full.
    pub held: usize,
    /// No completion now in it came before this time.
    pub polled_at: Time,
    /// The same, but for the time that a thread slept on it, as a completion would have woken that.
    pub watched_at: Time,
    pub attendance: Attendance,
}

/// How the CQ's entries are spent.
pub struct Room {
    /// The size that the program asked for, and what it has beyond that.
    pub asked: u32,
    pub spare: u32,
    /// What its paced QPs would add if they all failed.
    pub reserved: u32,
    /// Completions to come that the program did not ask for.
    pub hidden: u32,
    /// A QP waits for one of those to make way.
    pub is_awaited: bool,
}

impl Cq {
    pub fn new(raw: RawCq, asked: u32, channel: Option<i32>, immediates: Immediates) -> Self {
        let spare = raw.size().saturating_sub(asked);
        Self {
            raw,
            channel,
            immediates,
            withholding: Vec::new(),
            lanes_due_at: Time::NEVER,
            senders: 0,
            room: Room { asked, spare, reserved: 0, hidden: 0, is_awaited: false },
            stash: VecDeque::new(),
            current: None,
            notifier: Notifier::default(),
            is_routed: false,
            timed: 0,
            held: 0,
            polled_at: Time::ZERO,
            watched_at: Time::ZERO,
            attendance: Attendance::new(channel.is_some()),
        }
    }

    /// Call it before a post. While there was nothing to time, polls did not read the clock.
    #[inline(always)]
    pub fn begin_timing(&mut self, now: Time) {
        if self.timed == 0 {
            (self.polled_at, self.watched_at) = (now, now);
        }
    }

    #[inline(always)]
    pub fn expect(&mut self, expected: Expected) {
        self.room.hidden += u32::from(expected.hidden);
        self.timed += u32::from(expected.timed);
    }

    #[inline(always)]
    pub fn forget(&mut self, posts: Retired) {
        self.room.hidden -= posts.hidden;
        self.timed -= posts.signals;
    }

    /// Makes room for a QP's `slots` where the provider can resize a CQ. Elsewhere its QPs share
    /// what is spare. False if nothing is.
    pub fn reserve(&mut self, slots: u32, max_size: u32) -> bool {
        let needed = self.room.reserved + slots;
        let ample = self.room.asked.saturating_add(needed + self.room.reserved).min(max_size);
        if needed > self.room.spare && ample > self.raw.size() {
            self.resize(self.room.asked, ample);
        }
        self.room.reserved = if self.room.spare > 0 { needed } else { self.room.reserved };
        self.room.spare > 0
    }

    /// Returns the provider's answer.
    pub fn resize(&mut self, asked: u32, size: u32) -> i32 {
        let errno = self.raw.resize(size);
        if errno == 0 {
            // With none to spare, held work would never go.
            let least = u32::from(self.room.reserved > 0);
            self.room.spare = self.raw.size().saturating_sub(asked).max(least);
            self.room.asked = asked;
        }
        errno
    }
}
