//! The default law. A flow that delivers `1/n` of its link, per unit of weight, steers its window so
//! that the queue is `unit * sqrt(n)`. The flows at a bottleneck all see one queue, so they settle at
//! rates in proportion to their weights. With no queue, the window grows until it limits nothing.
//!
//! Traffic that does not yield would starve such a flow. So when a queue stays longer than all the
//! known senders would keep it, the flow *falls back* for a while: it keeps its part of half the link,
//! on one lane.

use super::Params;
use super::gauge::{Gauge, Reading};
use crate::cc::parameter::given_or;
use crate::cc::{Algorithm, Context, Feedback, Limits, Path, Surroundings};
use crate::units::{Bytes, PACKET_OVERHEAD, Rate, Span, Time};

/// Shorter paths take this for their base RTT, so that the flows of one cluster agree on a target.
const COMMON_RTT: Span = Span::micros(10);
/// The queue that a flow at line rate aims at, as a share of that RTT. It adds room for bursts.
const UNIT_QUEUE: f64 = 0.25;
/// Below a full window, the growth per round trip once a whole window has met no queue.
const FAST_GROWTH: f64 = 0.5;
/// A window is at most two full ones, and so much time's work for the NIC while the program is away.
const STALL_COVER: Span = Span::micros(100);
/// The rate only spreads a window over its round trip, and must not be what limits the flow.
const PACING_GAIN: f64 = 1.25;
/// A queue is long at the first multiple of what the known senders keep, or the second number of
/// senders, since a flow cannot know of those in the core.
const LONG_QUEUE: (f64, u32) = (1.5, 4);
/// It falls back after so many round trips behind a long queue, and for so many times that long.
const PATIENCE: u64 = 8;
const FALLBACK_LASTS: f64 = 32.0;
/// More in flight than this is past a switch's pause threshold, and gains nothing.
const MOST_IN_FALLBACK: Bytes = Bytes::mib(4);

pub(super) struct Adaptive {
    params: Params,
    surroundings: Surroundings,
    gauge: Gauge,
    /// In bytes. Whole numbers would erase the increase of a large window.
    window: f64,
    /// Bytes acknowledged in a row with no queue.
    unqueued: Bytes,
    /// For how long the queue has been long.
    borne: Span,
    /// The rate that it keeps, and for how many more times its patience, which grows with the queue.
    fallback: Option<(Rate, f64)>,
    /// When the flow, if it stays idle, gives up its cover against stalls.
    cover_ends: Time,
}

impl Adaptive {
    pub fn new(params: Params, path: &Path, rate: Rate) -> Self {
        let rate = path.bound(rate, params.min_rate);
        Self {
            params,
            surroundings: Surroundings::default(),
            gauge: Gauge::new(rate),
            window: path.window_at(rate).as_f64(),
            unqueued: Bytes::ZERO,
            borne: Span::ZERO,
            fallback: None,
            cover_ends: Time::NEVER,
        }
    }

    /// The queue that so many flows of weight 1 keep.
    #[inline]
    fn target(&self, path: &Path, sharers: f64) -> Span {
        let Params { target, fs_max, fs_range, .. } = self.params;
        let unit = match target {
            Some(target) => (*target - path.base_rtt).max(path.mtu / path.link_rate),
            None => {
                let bursts = (path.chunk / 2 / path.link_rate).max(COMMON_RTT.scale(UNIT_QUEUE));
                let usual = path.base_rtt.max(COMMON_RTT).scale(UNIT_QUEUE) + bursts;
                usual.scale(self.surroundings.queue_scale)
            }
        };
        let sharers = fs_max.map_or(sharers, |fs_max| sharers * (*fs_max / path.full_window()));
        unit.scale(sharers.max(1.0).sqrt()).min(fs_range.map_or(Span::MAX, |range| unit + range))
    }

    #[inline]
    fn steer(&mut self, flow: &Context, reading: &Reading, rate: Rate) {
        let (path, Surroundings { loop_delay, nic_wait, .. }) = (&flow.path, self.surroundings);
        let (target, full) =
            (self.target(path, flow.weight * (path.link_rate / rate)), path.full_window());
        let is_empty = reading.queue * 2 < self.target(path, 1.0);
        self.unqueued = if is_empty { self.unqueued + reading.acked } else { Bytes::ZERO };
        let window = Bytes::from_f64(self.window);
        let step = if window < full && self.unqueued > window.max(path.mtu * 3) {
            FAST_GROWTH
        } else {
            let error = (target.as_secs_f64() - reading.queue.as_secs_f64())
                / (path.base_rtt + self.gauge.queue.max(target)).as_secs_f64();
            let most = given_or(self.params.ai, Bytes::MAX).as_f64() / self.window;
            (error * *self.params.beta / 2.0).min(most).max(-*self.params.max_mdf)
        };
        // A window that the program does not fill says nothing of the path.
        if step < 0.0 || reading.in_flight * 2 >= window || window < full {
            // A decision shows a round trip and a loop delay later. Acting for less in the meantime
            // keeps the loop steady however slow the daemon is.
            self.window *=
                1.0 + step * reading.part * (reading.spacing / (reading.spacing + loop_delay));
        }
        let most = match reading.queue.min(self.gauge.queue) > target * 2 {
            true => rate * PACING_GAIN * (path.base_rtt + target + nic_wait),
            false => full * 2 + rate * STALL_COVER,
        };
        // Behind a long queue, fewer samples than one a round trip would only put off the fallback.
        let least = match self.borne.is_zero() {
            true => path.window_at(path.bound(Rate::ZERO, self.params.min_rate)),
            false => path.mtu,
        };
        self.window = self.window.min(most.as_f64()).max(least.as_f64());
    }

    #[inline]
    fn weigh_fallback(&mut self, flow: &Context, elapsed: Span, rate: Rate) {
        let (path, queue) = (&flow.path, self.gauge.queue);
        let Surroundings { own_flows, receiver_flows, loop_delay, .. } = self.surroundings;
        let crowd =
            f64::from((own_flows + receiver_flows).max(LONG_QUEUE.1)) * flow.weight.max(1.0);
        let is_long = queue > self.target(path, crowd).scale(LONG_QUEUE.0);
        let patience = (path.base_rtt.max(COMMON_RTT) + loop_delay) * PATIENCE + queue * 3;
        // These add up to half a link, so a queue that only such flows make still drains.
        let senders = f64::from(own_flows.max(receiver_flows).max(1));
        let fair = path.link_rate * (flow.weight / (flow.weight + 1.0) / senders);
        if let Some((_, left)) = self.fallback {
            let left = left - elapsed / patience * if is_long { 1.0 } else { FALLBACK_LASTS / 2.0 };
            self.fallback = (left > 0.0).then_some((fair, left));
        } else if is_long && rate < fair {
            // A flow in a wide crowd samples seldom, and one sample must not decide.
            self.borne += elapsed.min(patience / 3);
            if self.borne > patience {
                (self.fallback, self.borne) = (Some((fair, FALLBACK_LASTS)), patience / 2);
            }
        } else {
            self.borne -= elapsed * 4;
        }
    }
}

impl Algorithm for Adaptive {
    fn on_feedback(&mut self, flow: &Context, feedback: Feedback<'_>) {
        let Feedback::Ack { rtt } = feedback else { return };
        let reading = self.gauge.read(flow, rtt, self.window, self.surroundings.nic_wait);
        let rate = flow.path.bound(reading.rate, self.params.min_rate);
        self.weigh_fallback(flow, reading.elapsed, rate);
        self.steer(flow, &reading, rate);
        self.cover_ends = match flow.in_flight().is_zero() {
            true => flow.now + STALL_COVER + reading.spacing * 8,
            false => Time::NEVER,
        };
    }

    fn limits(&self, path: &Path) -> Limits {
        let (window, rtt) = (Bytes::from_f64(self.window), path.base_rtt + self.gauge.queue);
        let kept = self.fallback.map_or(Rate::ZERO, |(rate, _)| rate);
        let headers = (path.mtu + PACKET_OVERHEAD) / path.mtu;
        // After a fallback the RTT still holds the flow's wait behind its own firmware's limit.
        let sampling = if self.borne.is_zero() { Rate::ZERO } else { path.mtu / path.base_rtt };
        let rate = (window / rtt * PACING_GAIN).max(kept).max(sampling);
        Limits {
            rate: path.bound(rate * headers, self.params.min_rate),
            // Then the rate paces it, and the window leaves room for a queue that varies.
            window: window.max((kept * rtt * 2).min(MOST_IN_FALLBACK)).max(Bytes::new(1)),
        }
    }

    fn deadline(&self) -> Time {
        self.cover_ends
    }

    /// The path may have filled while the flow was idle.
    fn on_timer(&mut self, flow: &Context) {
        if flow.now >= self.cover_ends {
            self.cover_ends = Time::NEVER;
            if flow.in_flight().is_zero() {
                self.window = self.window.min((flow.path.full_window() * 2).as_f64());
            }
        }
    }

    fn set_surroundings(&mut self, surroundings: Surroundings) {
        self.surroundings = surroundings;
    }

    fn is_competing(&self) -> Option<bool> {
        Some(self.fallback.is_some())
    }

    fn is_window_enough(&self) -> bool {
        true
    }
}
