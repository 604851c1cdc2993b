//! The default law. It keeps Swift's idea, a delay target that rises as a flow's share falls, and
//! steers to the target in proportion where Swift saws around it.

use super::Params;
use super::contest::Contest;
use super::gauge::{Gauge, Reading};
use super::target::Target;
use crate::cc::parameter::given_or;
use crate::cc::{Algorithm, Context, Feedback, Limits, Path, Surroundings};
use crate::units::{Bytes, PACKET_OVERHEAD, Rate, Span, Time};

/// A queue under this share of the target's unit is none: acknowledgements that wait behind the
/// other direction's chunks make about half as much.
const EMPTY_QUEUE: f64 = 0.75;
/// The growth per round trip once a whole window met no queue.
const FAST_GROWTH: f64 = 0.5;
/// In full windows: what a flow may have in flight whatever its host does.
const ORDINARY_WINDOW: f64 = 2.0;
/// A flow that meets no queue comes to keep so much time's work in its NIC, which then goes on
/// sending while the program's thread is away.
const STALL_COVER: Span = Span::micros(100);
/// Behind twice its target, a window is cut at once to this many times what its rate needs.
const MOST_EXCESS: f64 = 1.1;
/// The rate only spreads a window over its round trip, and must not be what limits the flow.
const PACING_GAIN: f64 = 1.25;

/// What follows from the path, which changes far more rarely than completions come.
struct Scale {
    path: Path,
    target: Target,
    empty: Span,
    full_window: f64,
    least_rate: Rate,
    least_window: Bytes,
}

impl Scale {
    #[cold]
    fn new(params: &Params, path: &Path) -> Self {
        let (target, least_rate) =
            (Target::new(params, path), path.bound(Rate::ZERO, params.min_rate));
        Self {
            path: *path,
            target,
            empty: target.unit.scale(EMPTY_QUEUE),
            full_window: path.full_window().as_f64(),
            least_rate,
            least_window: path.window_at(least_rate),
        }
    }
}

pub(super) struct Adaptive {
    params: Params,
    scale: Scale,
    /// In bytes. Whole numbers would erase the increase of a large window.
    window: f64,
    surroundings: Surroundings,
    gauge: Gauge,
    /// Bytes acknowledged in a row with no queue.
    unqueued: Bytes,
    contest: Contest,
    /// When the flow, if it stays idle, gives up its cover against stalls.
    cover_ends: Time,
}

impl Adaptive {
    pub fn new(params: Params, path: &Path, rate: Rate) -> Self {
        let rate = path.bound(rate, params.min_rate);
        Self {
            params,
            scale: Scale::new(&params, path),
            window: path.window_at(rate).as_f64(),
            surroundings: Surroundings::default(),
            gauge: Gauge::new(path, rate),
            unqueued: Bytes::ZERO,
            contest: Contest::default(),
            cover_ends: Time::NEVER,
        }
    }

    #[inline]
    fn window_in_force(&self) -> f64 {
        self.contest.claim().map_or(self.window, |claim| claim.window.max(self.window))
    }

    /// The share by which the window changes in a round trip that shows `queue` throughout.
    #[inline]
    fn step(&self, path: &Path, queue: Span, target: Span) -> f64 {
        let is_path_free = self.unqueued.as_f64() > self.window.max(path.mtu.as_f64() * 3.0);
        if is_path_free && self.window < self.scale.full_window {
            return FAST_GROWTH;
        }
        let error = (target.as_secs_f64() - queue.as_secs_f64())
            / (path.base_rtt + self.gauge.queue.max(target)).as_secs_f64();
        let most = given_or(self.params.ai, Bytes::MAX).as_f64() / self.window;
        (error * *self.params.beta / 2.0).min(most).max(-*self.params.max_mdf)
    }

    #[inline]
    fn steer(&mut self, flow: &Context, reading: &Reading, target: Span) {
        let (path, in_flight) = (&flow.path, reading.in_flight.as_f64());
        let part = (reading.acked.as_f64() / self.window.max(in_flight)).min(1.0);
        // A decision shows in the samples a round trip and a loop delay later. Acting for less in
        // the meantime keeps the loop steady however slow the daemon is.
        let damping = reading.spacing / (reading.spacing + self.surroundings.loop_delay);
        let step = self.step(path, reading.queue, target) * part * damping;
        // A window that the program does not fill says nothing of the path.
        if step < 0.0 || in_flight * 2.0 >= self.window || self.window < self.scale.full_window {
            self.window *= 1.0 + step;
        }
        if reading.queue.min(self.gauge.queue) > target * 2 {
            let needed = reading.rate * (path.base_rtt + target);
            self.window = self.window.min(needed.as_f64() * MOST_EXCESS);
        }
    }

    fn on_ack(&mut self, flow: &Context, sample: Option<Span>) {
        let (path, window) = (&flow.path, self.window_in_force());
        if *path != self.scale.path {
            self.scale = Scale::new(&self.params, path);
        }
        let Scale { target, empty, full_window, least_rate, least_window, .. } = self.scale;
        let mut reading = self.gauge.read(flow, sample, window, self.surroundings.link_bound);
        reading.rate = reading.rate.max(least_rate);
        let is_empty = reading.queue < empty;
        self.unqueued = if is_empty { self.unqueued + reading.acked } else { Bytes::ZERO };
        let smoothed = Reading { queue: self.gauge.queue, ..reading };
        self.contest.update(flow, &smoothed, target, &self.surroundings);
        let sharers = flow.weight * (path.link_rate / reading.rate);
        self.steer(flow, &reading, target.among(sharers));

        let cover = reading.rate * STALL_COVER.max(self.gauge.stall);
        let most = full_window * ORDINARY_WINDOW + cover.as_f64();
        let least = match self.contest.claim() {
            Some(claim) => path.window_at(claim.rate.min(reading.rate)),
            // Fewer samples than one a round trip would only put off the verdict.
            None if self.contest.is_near() => reading.acked.min(path.chunk).max(path.mtu),
            None => least_window,
        };
        self.window = self.window.min(most).max(least.as_f64());
        self.cover_ends = match flow.in_flight().is_zero() {
            true => flow.now + STALL_COVER + reading.spacing * 8,
            false => Time::NEVER,
        };
    }
}

impl Algorithm for Adaptive {
    fn on_feedback(&mut self, flow: &Context, feedback: Feedback<'_>) {
        if let Feedback::Ack { rtt } = feedback {
            self.on_ack(flow, rtt);
        }
    }

    fn limits(&self, path: &Path) -> Limits {
        let spread =
            Bytes::from_f64(self.window * PACING_GAIN) / (path.base_rtt + self.gauge.queue);
        let rate = self.contest.claim().map_or(spread, |claim| claim.rate.max(spread));
        let headers = (path.mtu + PACKET_OVERHEAD) / path.mtu;
        Limits {
            rate: path.bound(rate * headers, self.params.min_rate),
            window: Bytes::from_f64(self.window_in_force()).max(Bytes::new(1)),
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
                self.window = self.window.min(self.scale.full_window * ORDINARY_WINDOW);
            }
        }
    }

    fn set_surroundings(&mut self, surroundings: Surroundings) {
        self.surroundings = surroundings;
    }

    fn is_competing(&self) -> Option<bool> {
        Some(self.contest.has_rival())
    }

    fn is_window_enough(&self) -> bool {
        true
    }
}
