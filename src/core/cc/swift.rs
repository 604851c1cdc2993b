//! Swift (Kumar et al., SIGCOMM 2020): a window that grows while the RTT is under a target, and is
//! cut by how far it is over. Small windows get a higher target, which makes shares converge.
//!
//! This file holds that law, which `adaptive = false` selects. The default is in `swift/`: it also
//! stands up to a slow daemon, a late host and traffic that does not yield.
//!
//! Departures: there is no second window for the receiver's delay, which completions do not show,
//! and the window is always paced over the RTT, so that fractions of a packet count. In a simulated
//! NIC, which has no host or daemon to allow for, `adaptive` only reclaims an empty path faster.

mod adaptive;
mod gauge;

use super::parameter::given_or;
use super::{
    Algorithm, Context, Design, Feedback, Fraction, Limits, Path, Positive, Signal, Weights,
};
use crate::units::{Bytes, PACKET_OVERHEAD, Rate, Span, Time};
use serde::{Deserialize, Serialize};

/// `C` is the link rate and `T` the base RTT.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// The target RTT of a large window. Default: `1.25T` (published law: `1.5T`) plus half a
    /// chunk's time, for which the default law takes at least 2.5 us.
    pub target: Option<Positive<Span>>,
    /// The most that small windows add to the target. Default: no limit (published law: `T` plus
    /// half a chunk's time).
    pub fs_range: Option<Span>,
    /// The window at which that addition ends. Default: a full window.
    pub fs_max: Option<Positive<Bytes>>,
    /// The most increase per RTT. Default: no limit (published law: one packet, at most a
    /// sixteenth of a full window).
    pub ai: Option<Positive<Bytes>>,
    /// The strength of a cut.
    pub beta: Fraction,
    /// The largest cut.
    pub max_mdf: Fraction,
    /// Also called `adaptive`. False gives the published law, with none of rocecc's additions.
    #[serde(alias = "adaptive")]
    pub fast_increase: bool,
    /// Default: `C/1000`.
    pub min_rate: Option<Positive<Rate>>,
}

impl Default for Params {
    fn default() -> Self {
        Self {
            target: None,
            fs_range: None,
            fs_max: None,
            ai: None,
            beta: Fraction(0.8),
            max_mdf: Fraction(0.5),
            fast_increase: true,
            min_rate: None,
        }
    }
}

impl Design for Params {
    const SIGNAL: Option<Signal> = Some(Signal::Rtt);
    const WEIGHTS: Weights = Weights::Proportional;

    fn start(&self, path: &Path, rate: Rate) -> Box<dyn Algorithm> {
        if self.fast_increase && path.is_chunked() {
            return Box::new(adaptive::Adaptive::new(*self, path, rate));
        }
        Box::new(Swift::new(*self, path, rate))
    }
}

/// The window, in packets, at which flow scaling adds all of its range.
const FS_MIN_PACKETS: f64 = 0.1;
/// In full windows. Above one, a jittery but idle path still runs at line rate.
const MAX_WINDOW: f64 = 2.0;
/// An RTT within this share of the way from base to target shows no queue.
const EMPTY_QUEUE: f64 = 0.25;
const FAST_GROWTH: f64 = 0.5;

/// The parameters as they work out on one path, which changes far more rarely than ACKs come.
struct Scale {
    path: Path,
    /// RTTs under this show no queue.
    empty: Span,
    base_target: Span,
    fs_range: Span,
    fs_max: f64,
    fs_min_excess: f64,
    ai: f64,
    min_window: f64,
    max_window: f64,
}

impl Scale {
    #[cold]
    fn new(params: &Params, path: &Path) -> Self {
        let half_chunk = path.chunk / 2 / path.link_rate;
        let base_target = given_or(params.target, path.base_rtt.scale(1.5) + half_chunk);
        let fs_max = given_or(params.fs_max, path.full_window()).max(path.mtu).as_f64();
        Self {
            path: *path,
            empty: path.base_rtt + (base_target - path.base_rtt).scale(EMPTY_QUEUE),
            base_target,
            fs_range: params.fs_range.unwrap_or(path.base_rtt + half_chunk),
            fs_max,
            fs_min_excess: excess(fs_max, path.mtu.as_f64() * FS_MIN_PACKETS),
            ai: given_or(params.ai, path.mtu.min(path.full_window() / 16)).as_f64(),
            min_window: path.window_at(path.bound(Rate::ZERO, params.min_rate)).as_f64(),
            max_window: path.full_window().as_f64() * MAX_WINDOW,
        }
    }

    fn target(&self, window: f64) -> Span {
        let share = excess(self.fs_max, window) / self.fs_min_excess;
        self.base_target + self.fs_range.scale(share.clamp(0.0, 1.0))
    }
}

fn excess(fs_max: f64, window: f64) -> f64 {
    (fs_max / window).sqrt() - 1.0
}

struct Swift {
    params: Params,
    scale: Scale,
    /// In bytes. Whole numbers would erase the increase of a large window.
    window: f64,
    rtt: Span,
    last_cut: Option<Time>,
    acked: Option<Bytes>,
    /// Bytes acknowledged in a row with no queue.
    unqueued: f64,
}

impl Swift {
    fn new(params: Params, path: &Path, rate: Rate) -> Self {
        Self {
            params,
            scale: Scale::new(&params, path),
            window: path.window_at(path.bound(rate, params.min_rate)).as_f64(),
            rtt: path.base_rtt,
            last_cut: None,
            acked: None,
            unqueued: 0.0,
        }
    }

    fn increase(&self, flow: &Context, acked: f64) -> f64 {
        let mtu = flow.path.mtu.as_f64();
        let additive = self.scale.ai * flow.weight * acked / self.window.max(mtu);
        if self.params.fast_increase && self.unqueued > self.window.max(mtu * 3.0) {
            return additive.max(acked.min(self.window) * FAST_GROWTH);
        }
        additive
    }

    fn on_rtt(&mut self, flow: &Context, rtt: Span, acked: f64) {
        if flow.path != self.scale.path {
            self.scale = Scale::new(&self.params, &flow.path);
        }
        let (params, scale) = (&self.params, &self.scale);
        self.unqueued = if rtt < scale.empty { self.unqueued + acked } else { 0.0 };
        self.rtt = rtt.max(flow.path.base_rtt);
        let target = match rtt < scale.base_target {
            true => scale.base_target,
            // Flows settle at one target, so their windows settle in proportion to their weights.
            false => scale.target(self.window / flow.weight),
        };
        if rtt < target {
            self.window += self.increase(flow, acked);
        } else if self.last_cut.is_none_or(|at| flow.now - at >= rtt) {
            self.window *= 1.0 - (*params.beta * ((rtt - target) / rtt)).min(*params.max_mdf);
            self.last_cut = Some(flow.now);
        }
        self.window = self.window.max(scale.min_window).min(scale.max_window);
    }
}

impl Algorithm for Swift {
    fn on_feedback(&mut self, flow: &Context, feedback: Feedback<'_>) {
        if let Feedback::Ack { rtt } = feedback {
            let acked =
                self.acked.replace(flow.acked).map_or(flow.path.mtu, |was| flow.acked - was);
            if let Some(rtt) = rtt {
                self.on_rtt(flow, rtt, acked.as_f64());
            }
        }
    }

    fn limits(&self, path: &Path) -> Limits {
        let window = Bytes::from_f64(self.window).max(Bytes::new(1));
        let headers = (path.mtu + PACKET_OVERHEAD) / path.mtu;
        Limits { rate: path.bound(window / self.rtt * headers, self.params.min_rate), window }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cc::tests::{REFERENCE, assert_near, at_micros};

    fn textbook(packets: f64) -> Swift {
        let params = Params {
            target: Some(Positive(Span::micros(20))),
            fs_range: Some(Span::micros(100)),
            ..Params::default()
        };
        Swift { window: packets * 1000.0, ..Swift::new(params, &REFERENCE, REFERENCE.link_rate) }
    }

    fn ack(swift: &mut Swift, now_us: f64, rtt_us: u64) {
        let acked = swift.acked.unwrap_or_default() + REFERENCE.mtu;
        let rtt = Some(Span::micros(rtt_us));
        swift.on_feedback(&Context { acked, ..at_micros(now_us) }, Feedback::Ack { rtt });
    }

    #[test]
    fn small_windows_get_a_higher_target() {
        for (packets, target) in [(100.0, 20.0), (25.0, 23.2655), (1.0, 49.3899), (0.1, 120.0)] {
            let swift = textbook(packets);
            assert_near(swift.scale.target(swift.window).as_micros_f64(), target);
        }
    }

    #[test]
    fn one_ack_moves_the_window() {
        for (packets, rtt, after) in [(100.0, 25, 84.0), (100.0, 100, 50.0), (25.0, 22, 25.04)] {
            let mut swift = textbook(packets);
            ack(&mut swift, 0.0, rtt);
            assert_near(swift.window / 1000.0, after);
        }
    }

    #[test]
    fn it_cuts_at_most_once_per_rtt() {
        let mut swift = textbook(100.0);
        for (now, after) in [(0.0, 50.0), (99.0, 50.0), (100.0, 25.0)] {
            ack(&mut swift, now, 100);
            assert_near(swift.window / 1000.0, after);
        }
    }

    #[test]
    fn an_empty_path_is_reclaimed_faster_than_a_queued_one() {
        let window_after = |rtt| {
            let mut swift = textbook(10.0);
            (0..100).for_each(|_| ack(&mut swift, 0.0, rtt));
            swift.window
        };
        assert!(window_after(8) > 1.8 * window_after(15));
    }
}
