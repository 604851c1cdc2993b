//! The thread of a host's program: when it polls, what its doorbells cost it, and its stalls.
//!
//! It works in rounds, one in each poll interval. A round polls every CQ and posts all that is due.

use super::{Happening, QpId};
use crate::endpoint::Wakeup;
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg32;
use rocecc_core::units::{Bytes, Span, Time};
use rocecc_model::scenario::Host;
use std::ops::Range;

pub struct Thread {
    pub wakeup: Wakeup,
    /// What has happened since its last round.
    pub unseen: Vec<Happening>,
    /// The messages that came due while it was stalled, each with its token.
    pub unposted: Vec<(QpId, Bytes, u64)>,
    /// Where in the poll interval its rounds fall.
    phase: Span,
    /// The stall under way, or else the next. They depend on the seed alone, not on the traffic.
    stall: Range<Time>,
    random: Pcg32,
    /// When it began and will end the doorbells that it has been given.
    busy: Range<Time>,
    /// When it last polled, if a round has had to wait since.
    away_since: Option<Time>,
}

impl Thread {
    pub fn new(host: &Host, seed: u64) -> Self {
        let mut random = Pcg32::seed_from_u64(seed);
        let mut thread = Self {
            wakeup: Wakeup::UNSET,
            unseen: Vec::new(),
            unposted: Vec::new(),
            phase: host.poll_interval.scale(random.random()),
            stall: Time::NEVER..Time::NEVER,
            random,
            busy: Time::ZERO..Time::ZERO,
            away_since: None,
        };
        if !host.stall.is_zero() {
            thread.draw_stall(host, Time::ZERO);
        }
        thread
    }

    fn draw_stall(&mut self, host: &Host, after: Time) {
        let start = after + host.stall_every.scale(-(1.0 - self.random.random::<f64>()).ln());
        self.stall = start..start + host.stall;
    }

    pub fn is_stalled(&mut self, host: &Host, now: Time) -> bool {
        while now >= self.stall.end {
            self.draw_stall(host, self.stall.end);
        }
        now >= self.stall.start
    }

    /// The first round from `at` on, stalls aside.
    #[inline]
    pub fn next_round(&self, host: &Host, at: Time) -> Time {
        let interval = host.poll_interval.ticks();
        if interval == 0 || at == Time::NEVER {
            return at;
        }
        let rounds = (at - self.phase).ticks().div_ceil(interval);
        Time::from_ticks(rounds * interval) + self.phase
    }

    #[inline]
    pub fn ring_doorbell(&mut self, host: &Host, now: Time) {
        if self.busy.end <= now {
            self.busy = now..now;
        }
        self.busy.end += host.post_cost;
    }

    /// Begins a round, and returns the time since the one before. If the thread is stalled or still
    /// posting, the error is when it will be back.
    pub fn begin_round(&mut self, host: &Host, now: Time) -> Result<Span, Time> {
        let away = match self.is_stalled(host, now) {
            true => self.stall.start - host.poll_interval..self.stall.end,
            false => self.busy.clone(),
        };
        if away.end > now {
            self.away_since.get_or_insert(away.start);
            return Err(away.end);
        }
        let away = self.away_since.take().map_or(Span::ZERO, |since| now - since);
        Ok(away.max(host.poll_interval))
    }
}
