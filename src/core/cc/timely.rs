//! TIMELY (Mittal et al., SIGCOMM 2015): steer the rate by the RTT and its gradient.
//!
//! The original law has no unique fixed point, so its shares can be arbitrarily unfair. The default
//! is the patched law (Zhu et al., CoNEXT 2016), with a fixed window added.

use super::parameter::given_or;
use super::{
    Algorithm, Context, Design, Feedback, Fraction, Limits, Path, Positive, Round, Signal,
};
use crate::units::{Bytes, Rate, Span};
use serde::{Deserialize, Serialize};

/// `C` is the link rate, and `T` the base RTT plus half a chunk's time.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// Between the thresholds, blend increase and decrease by the gradient.
    pub patched: bool,
    /// The weight of the newest RTT difference.
    pub alpha: Fraction,
    /// The strength of a cut.
    pub beta: Fraction,
    /// The strength of the patched law's cut between the thresholds.
    pub patched_beta: Fraction,
    /// Below this RTT the rate only rises. Default: `1.5T`.
    pub t_low: Option<Positive<Span>>,
    /// Above this RTT the rate only falls. Default: `4.5T`.
    pub t_high: Option<Positive<Span>>,
    /// Divides the RTT difference to give the gradient. Default: `T`.
    pub min_rtt: Option<Positive<Span>>,
    /// The increase per round. Default: `C/100`.
    pub delta: Option<Positive<Rate>>,
    /// The increase after five in a row. Default: 5 times `delta`.
    pub rate_hai: Option<Positive<Rate>>,
    /// Keep at most 1.5 times a full window in flight.
    pub window: bool,
    /// Default: `C/1000`.
    pub min_rate: Option<Positive<Rate>>,
}

impl Default for Params {
    fn default() -> Self {
        Self {
            patched: true,
            alpha: Fraction(0.875),
            beta: Fraction(0.3),
            patched_beta: Fraction(0.08),
            t_low: None,
            t_high: None,
            min_rtt: None,
            delta: None,
            rate_hai: None,
            window: true,
            min_rate: None,
        }
    }
}

impl Design for Params {
    const SIGNAL: Option<Signal> = Some(Signal::Rtt);

    fn start(&self, path: &Path, rate: Rate) -> Box<dyn Algorithm> {
        Box::new(Timely::new(*self, path, rate))
    }

    fn published(link_rate: Rate) -> Self {
        Self {
            patched: false,
            beta: Fraction(0.8),
            patched_beta: Fraction(0.008),
            t_low: Some(Positive(Span::micros(50))),
            t_high: Some(Positive(Span::micros(500))),
            min_rtt: Some(Positive(Span::micros(20))),
            delta: Some(Positive(link_rate / 1000.0)),
            window: false,
            min_rate: Some(Positive(Rate::gbps(1.0))),
            ..Self::default()
        }
    }
}

const INCREASES_BEFORE_HYPER: u32 = 5;

struct Timely {
    params: Params,
    rate: Rate,
    round: Round,
    previous_rtt: Option<Span>,
    /// The smoothed change in RTT, in seconds. It is signed.
    difference: f64,
    increases: u32,
}

impl Timely {
    fn new(params: Params, path: &Path, rate: Rate) -> Self {
        Self {
            params,
            rate: path.bound(rate, params.min_rate),
            round: Round::default(),
            previous_rtt: None,
            difference: 0.0,
            increases: 0,
        }
    }

    fn update(&mut self, flow: &Context, previous: Span, rtt: Span) {
        let (params, path) = (&self.params, &flow.path);
        let unit = path.base_rtt + path.chunk / 2 / path.link_rate;
        let t_low = given_or(params.t_low, unit.scale(1.5));
        let t_high = given_or(params.t_high, unit.scale(4.5));
        let change = rtt.as_secs_f64() - previous.as_secs_f64();
        self.difference += *params.alpha * (change - self.difference);
        let gradient = self.difference / given_or(params.min_rtt, unit).as_secs_f64();
        let delta = given_or(params.delta, path.link_rate / 100.0);

        let increases = std::mem::take(&mut self.increases);
        let rate = if rtt < t_low || (rtt <= t_high && gradient <= 0.0 && !params.patched) {
            self.increases = increases.saturating_add(1);
            let hyper = increases >= INCREASES_BEFORE_HYPER;
            let step = if hyper { given_or(params.rate_hai, delta * 5.0) } else { delta };
            self.rate + step * flow.weight
        } else if rtt > t_high {
            self.rate * (1.0 - *params.beta * (1.0 - t_high / rtt))
        } else if params.patched {
            let blend = (2.0 * gradient + 0.5).clamp(0.0, 1.0);
            let cut = *params.patched_beta * blend * ((rtt - t_low) / t_low);
            delta * (flow.weight * (1.0 - blend)) + self.rate * (1.0 - cut)
        } else {
            self.rate * (1.0 - *params.beta * gradient)
        };
        self.rate = path.bound(rate, params.min_rate);
    }
}

impl Algorithm for Timely {
    fn on_feedback(&mut self, flow: &Context, feedback: Feedback<'_>) {
        if let Feedback::Ack { rtt: Some(rtt) } = feedback
            && self.round.advance(flow)
            && let Some(previous) = self.previous_rtt.replace(rtt)
        {
            self.update(flow, previous, rtt);
        }
    }

    fn limits(&self, path: &Path) -> Limits {
        Limits {
            rate: self.rate.min(path.link_rate),
            window: if self.params.window { path.full_window().scale(1.5) } else { Bytes::MAX },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cc::tests::{REFERENCE, assert_gbps, progressed};

    /// The rate that 50 Gb/s becomes after one round for each RTT.
    fn rate_after(patched: bool, rtts_us: &[f64]) -> Rate {
        let params = Params { patched, ..Params::published(REFERENCE.link_rate) };
        let mut timely = Timely::new(params, &REFERENCE, Rate::gbps(50.0));
        for (round, rtt) in (1..).zip(rtts_us) {
            let rtt = Some(Span::from_secs_f64(rtt * 1e-6));
            timely.on_feedback(&progressed(round, round), Feedback::Ack { rtt });
        }
        timely.rate
    }

    #[test]
    fn the_original_law_in_each_of_its_regions() {
        assert_gbps(rate_after(false, &[100.0]), 50.0);
        assert_gbps(rate_after(false, &[100.0, 104.0]), 43.0);
        assert_gbps(rate_after(false, &[100.0, 1000.0]), 30.0);
        assert_gbps(rate_after(false, &[100.0, 40.0]), 50.1);
        assert_gbps(rate_after(false, &[40.0; 7]), 51.0);
    }

    #[test]
    fn the_patched_law_blends_by_gradient() {
        for (gradient, rate) in [(-0.25, 50.1), (0.0, 49.85), (0.25, 49.6)] {
            assert_gbps(rate_after(true, &[100.0 - gradient * 20.0 / 0.875, 100.0]), rate);
        }
        assert_gbps(rate_after(true, &[62.5, 62.5]), 50.0);
    }
}
