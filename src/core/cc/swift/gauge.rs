//! Smooths a flow's completions into the queue that it meets and the rate that it delivers.

use crate::cc::Context;
use crate::units::{Bytes, Rate, Span, Time};

/// A flow is taken to deliver at least this much of its window per round trip. One that its program
/// leaves idle would otherwise seem starved, and heed no queue.
const LEAST_USE: f64 = 0.7;
/// A silence of four round trips and this much more is a pause, which does not count in the rate.
const LEAST_PAUSE: Span = Span::micros(50);

/// What one report showed.
pub(super) struct Reading {
    pub acked: Bytes,
    /// What was in flight until it came.
    pub in_flight: Bytes,
    /// How much of a window it acknowledged.
    pub part: f64,
    pub queue: Span,
    /// How long the flow has had work since the one before.
    pub elapsed: Span,
    /// The time to expect between two windows' completions.
    pub spacing: Span,
    pub rate: Rate,
}

#[derive(Default)]
pub(super) struct Gauge {
    /// The smoothed RTT, whatever its causes, and the part of it that is the fabric's queue.
    rtt: Span,
    pub queue: Span,
    rate: Rate,
    acked: Option<Bytes>,
    acked_at: Time,
    had_work: bool,
    /// A time in which nothing completed, and the last byte that was in flight during it. A queue
    /// delays completions but keeps them coming, so it is no part of the queue.
    silence: (Span, Bytes),
    /// What was acknowledged since the rate was last worked out, and when that was.
    counted: (Bytes, Time),
}

impl Gauge {
    pub fn new(rate: Rate) -> Self {
        Self { rate, ..Self::default() }
    }

    #[inline]
    pub fn read(
        &mut self,
        flow: &Context,
        sample: Option<Span>,
        window: f64,
        nic_wait: Span,
    ) -> Reading {
        let (path, now) = (&flow.path, flow.now);
        let before = self.acked.replace(flow.acked);
        let acked = before.map_or(path.mtu, |before| flow.acked - before);
        let (in_flight, rtt) = (flow.in_flight() + acked, self.rtt.max(path.base_rtt));
        // With a window under one post, so many round trips pass between two completions.
        let spacing = rtt.scale((acked.min(path.chunk).max(path.mtu).as_f64() / window).max(1.0));
        let gap = now - std::mem::replace(&mut self.acked_at, now);
        let had_work = std::mem::replace(&mut self.had_work, !flow.in_flight().is_zero());
        let is_resuming = before.is_none() || gap > spacing * 4 + LEAST_PAUSE;
        let elapsed = if is_resuming && !had_work { Span::ZERO } else { gap };
        if is_resuming {
            self.counted = (Bytes::ZERO, now);
        } else {
            // Completions come in batches, so a count ends only where a new batch begins.
            let span = now - gap - self.counted.1;
            if span >= rtt && !gap.is_zero() {
                self.rate = (self.rate + (self.counted.0 / span).min(path.link_rate)) / 2.0;
                self.counted = (Bytes::ZERO, now - gap);
            }
            self.counted.0 += acked;
        }

        if had_work && gap > (spacing + nic_wait) * 2 {
            self.silence = (self.silence.0.max(gap - spacing), flow.sent);
        } else if flow.acked > self.silence.1 {
            self.silence.0 = Span::ZERO;
        }
        // A completion that was seen too late to give a sample shows no queue that this would not hide.
        let queue = sample.map_or(self.queue / 2, |rtt| rtt - path.base_rtt - self.silence.0);
        let part = (acked.as_f64() / window.max(in_flight.as_f64())).min(1.0);
        let fresh = if before.is_none() { 1.0 } else { (part.max(elapsed / rtt) * 2.0).min(1.0) };
        self.queue = self.queue.scale(1.0 - fresh) + queue.scale(fresh);
        self.rtt = rtt.scale(1.0 - fresh) + sample.unwrap_or(path.base_rtt + queue).scale(fresh);
        let used = Bytes::from_f64(window.min(in_flight.as_f64()) * LEAST_USE);
        let rate = self.rate.max(used / (self.rtt.max(path.base_rtt) + nic_wait));
        Reading { acked, in_flight, part, queue, elapsed, spacing, rate }
    }
}
