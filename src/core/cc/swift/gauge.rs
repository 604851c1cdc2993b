//! What a flow's completions say of its path, with its own host's delay taken out.

use crate::cc::{Context, Path};
use crate::units::{Bytes, Rate, Span, Time};

/// A flow is taken to deliver at least this much of its window per round trip. One that its program
/// leaves idle would otherwise seem starved, and heed no queue.
const LEAST_USE: f64 = 0.7;
/// A stall is remembered for about so many round trips.
const STALL_MEMORY: f64 = 64.0;

/// What one completion showed.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    pub acked: Bytes,
    /// What was in flight until it came.
    pub in_flight: Bytes,
    /// The queue that it met.
    pub queue: Span,
    /// How much of a round trip's evidence it is, up to one.
    pub weight: f64,
    /// How long the flow has had work since the one before.
    pub elapsed: Span,
    /// The time to expect between two windows' completions.
    pub spacing: Span,
    /// The rate at which the flow delivers.
    pub rate: Rate,
}

pub(super) struct Gauge {
    /// The smoothed RTT, whatever its causes, and the part of it that is the fabric's queue.
    rtt: Span,
    pub queue: Span,
    /// The longest recent time in which nothing completed, which a window must outlast.
    pub stall: Span,
    /// Such a time, and the last byte that was in flight during it. A queue delays completions but
    /// keeps them coming, so it is no part of the queue.
    silence: (Span, Bytes),
    acked: Option<Bytes>,
    acked_at: Time,
    had_work: bool,
    rate: Rate,
    counted: Bytes,
    counted_since: Time,
}

impl Gauge {
    pub fn new(path: &Path, rate: Rate) -> Self {
        Self {
            rtt: path.base_rtt,
            queue: Span::ZERO,
            stall: Span::ZERO,
            silence: (Span::ZERO, Bytes::ZERO),
            acked: None,
            acked_at: Time::ZERO,
            had_work: false,
            rate,
            counted: Bytes::ZERO,
            counted_since: Time::ZERO,
        }
    }

    /// From the rate `link_bound` on, the flow waits only in its own NIC.
    #[inline]
    pub fn read(
        &mut self,
        flow: &Context,
        sample: Option<Span>,
        window: f64,
        link_bound: Option<Rate>,
    ) -> Reading {
        let path = &flow.path;
        let before = self.acked.replace(flow.acked);
        let acked = before.map_or(path.mtu, |before| flow.acked - before);
        // With a window under one post, so many round trips pass between two completions.
        let post = acked.min(path.chunk).max(path.mtu);
        let spacing = self.rtt.scale((post.as_f64() / window).max(1.0));
        let gap = flow.now - std::mem::replace(&mut self.acked_at, flow.now);
        let had_work = std::mem::replace(&mut self.had_work, !flow.in_flight().is_zero());
        let is_resuming = before.is_none() || gap > spacing * 4 + self.stall * 2;
        if is_resuming {
            (self.counted, self.counted_since) = (Bytes::ZERO, flow.now);
        } else {
            self.count(flow, acked, gap);
        }
        let elapsed = if is_resuming && !had_work { Span::ZERO } else { gap };

        let in_flight = (flow.in_flight() + acked).max(Bytes::new(1));
        let part = acked.as_f64() / window.max(in_flight.as_f64());
        let weight = if before.is_none() { 1.0 } else { part.max(elapsed / self.rtt).min(1.0) };
        self.stall = self.stall.scale(1.0 - part.min(1.0) / STALL_MEMORY);
        if had_work && gap > spacing * 2 {
            self.stall = self.stall.max(gap - spacing);
            self.silence = (self.silence.0.max(gap - spacing), flow.sent);
        } else if flow.acked > self.silence.1 {
            self.silence.0 = Span::ZERO;
        }

        let queue = match sample {
            _ if link_bound.is_some_and(|from| self.rate >= from) => Span::ZERO,
            Some(rtt) => rtt - path.base_rtt - self.silence.0,
            // One that was seen too late to give a sample shows no queue that the host's delay
            // would not hide.
            None => self.queue / 2,
        };
        let rtt = sample.unwrap_or(path.base_rtt + queue).max(path.base_rtt);
        let fresh = (weight * 2.0).min(1.0);
        self.rtt = self.rtt.scale(1.0 - fresh) + rtt.scale(fresh);
        self.queue = self.queue.scale(1.0 - fresh) + queue.scale(fresh);
        let used = Bytes::from_f64(window.min(in_flight.as_f64()) * LEAST_USE) / self.rtt;
        let rate = self.rate.max(used).min(path.link_rate);
        Reading { acked, in_flight, queue, weight, elapsed, spacing, rate }
    }

    /// Completions come in batches, so a count ends only where a new batch begins.
    #[inline]
    fn count(&mut self, flow: &Context, acked: Bytes, gap: Span) {
        let span = flow.now - gap - self.counted_since;
        if span >= self.rtt && !gap.is_zero() {
            self.rate = (self.rate + (self.counted / span).min(flow.path.link_rate)) / 2.0;
            (self.counted, self.counted_since) = (Bytes::ZERO, flow.now - gap);
        }
        self.counted += acked;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cc::tests::{REFERENCE, at_micros};

    /// The queue that it reads when, with ten packets in flight, each of `acks` gives the time
    /// since the one before and the RTT, in microseconds.
    fn queues(acks: impl IntoIterator<Item = (u64, u64)>) -> Vec<Span> {
        let (mut gauge, mut flow) = (Gauge::new(&REFERENCE, Rate::gbps(10.0)), at_micros(0.0));
        let read = |(gap, rtt)| {
            flow.now += Span::micros(gap);
            flow.acked += REFERENCE.mtu;
            flow.sent = flow.acked + REFERENCE.mtu * 9;
            gauge.read(&flow, Some(Span::micros(rtt)), 10_000.0, None).queue
        };
        acks.into_iter().map(read).collect()
    }

    #[test]
    fn a_delay_in_which_nothing_completes_is_no_queue_unless_it_lasts() {
        let (steady, stall) = ([(1, 8); 20], [(500, 500)]);
        let read = queues([&steady[..], &stall, &[(1, 500); 9], &steady].concat());
        assert!(read.iter().all(|queue| queue.is_zero()), "{read:?}");
        let read = queues([&steady[..], &stall, &[(50, 500); 11]].concat());
        assert_eq!(read.last(), Some(&Span::micros(492)));
    }
}
