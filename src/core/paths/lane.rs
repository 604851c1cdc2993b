//! What a sender knows of one of a connection's QPs.

use super::Tally;
use crate::units::{Bytes, Span, Time};

/// An idle lane's RTT counts half after so many times itself, so that a bad path is tried again.
const FORGETTING: f32 = 32.0;
/// A lane with no answer is probed after so many of its RTTs, but not sooner than this.
const PATIENCE: (u64, Span) = (4, Span::micros(100));
/// A post that needed a probe may have waited for a timeout. It counts for at most so many RTTs.
const MOST_GROWTH: u64 = 4;
/// The wait doubles so many times. After so many attempts, it is left to the QP's own retries.
pub(super) const DOUBLINGS: u8 = 8;
const MAX_ATTEMPTS: u8 = 32;
/// After so many with no answer, the daemon is told that its path is silent.
const SILENT_PROBES: u8 = 3;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) enum State {
    #[default]
    Untried,
    /// It carries nothing until it has answered a probe, so a dead path costs nothing.
    Probing,
    Working,
    Failed,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Lane {
    pub state: State,
    pub in_flight: Bytes,
    pub posts: u8,
    /// How many posts it has had in all, up to 255.
    pub carried: u8,
    /// Probes and moves since its last answer.
    pub probes: u8,
    pub probed_at: Time,
    pub rtt: Span,
    /// When it last answered, or began to wait for an answer.
    pub since: Time,
    pub answered_at: Time,
    pub tally: Tally,
}

impl Lane {
    #[inline]
    pub fn is_usable(&self) -> bool {
        self.state == State::Working && self.probes == 0
    }

    #[inline]
    pub fn post(&mut self, len: Bytes, now: Time) {
        if self.posts == 0 {
            self.since = now;
        }
        self.posts += 1;
        self.carried = self.carried.saturating_add(1);
        self.in_flight += len;
    }

    #[inline]
    pub fn answer(&mut self, rtt: Span, now: Time) {
        let was_stalled = now - rtt < self.probed_at && !self.rtt.is_zero();
        let rtt = if was_stalled { rtt.min(self.rtt * MOST_GROWTH) } else { rtt };
        self.rtt = if self.rtt.is_zero() { rtt } else { (self.rtt * 3 + rtt) / 4 };
        (self.since, self.answered_at, self.probes) = (now, now, 0);
    }

    pub fn take_tally(&mut self) -> Tally {
        let next = Tally { untimed: self.tally.untimed, ..Tally::default() };
        Tally {
            is_silent: self.probes >= SILENT_PROBES,
            ..std::mem::replace(&mut self.tally, next)
        }
    }

    /// Its RTT as it may be now, in ticks.
    #[inline]
    pub fn expected_rtt(&self, least: Span, now: Time) -> f32 {
        let (rtt, silence) = (self.rtt.ticks() as f32, (now - self.since).ticks() as f32);
        match self.posts {
            0 => (rtt / (1.0 + silence / (rtt * FORGETTING + 1.0))).max(least.ticks() as f32),
            _ => rtt.max(silence),
        }
    }

    /// When it is probed or moved, unless it answers.
    pub fn probe_at(&self) -> Time {
        let awaits =
            self.state == State::Probing || (self.posts > 0 && self.state != State::Failed);
        let doublings = self.probes.min(DOUBLINGS);
        let patiences = u64::from(1 + self.probes - doublings) << doublings;
        match awaits && self.probes < MAX_ATTEMPTS && !self.rtt.is_zero() {
            true => self.since + (self.rtt * PATIENCE.0).max(PATIENCE.1) * patiences,
            false => Time::NEVER,
        }
    }
}
