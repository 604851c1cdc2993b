//! HPCC (Li et al., SIGCOMM 2019): read each switch port's load from in-band telemetry, and scale
//! the rate so that the busiest port runs just under full.

use super::parameter::given_or;
use super::{
    Algorithm, Context, Design, Feedback, Fraction, Hop, Limits, Path, Positive, Round, Signal,
};
use crate::units::{Rate, Span};
use serde::{Deserialize, Serialize};

/// `C` is the link rate.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// The utilisation to aim for.
    pub eta: Fraction,
    /// Additive rounds before an underused path is claimed multiplicatively.
    pub max_stage: u32,
    /// The additive increase, which makes shares converge. Default: `C/100`.
    pub rate_ai: Option<Positive<Rate>>,
    /// React to every sample, not only to the one that ends a round.
    pub fast_react: bool,
    /// Default: `C/1000`.
    pub min_rate: Option<Positive<Rate>>,
}

impl Default for Params {
    fn default() -> Self {
        Self { eta: Fraction(0.95), max_stage: 0, rate_ai: None, fast_react: true, min_rate: None }
    }
}

impl Design for Params {
    const SIGNAL: Option<Signal> = Some(Signal::Int);

    fn start(&self, path: &Path, rate: Rate) -> Box<dyn Algorithm> {
        Box::new(Hpcc::new(*self, path, rate))
    }

    fn published(link_rate: Rate) -> Self {
        Self {
            rate_ai: Some(Positive(link_rate / 2500.0)),
            min_rate: Some(Positive(Rate::gbps(1.0))),
            ..Self::default()
        }
    }
}

/// From a path's utilisation to a rate: the half that HPCC-PINT shares.
pub(super) struct RateLaw {
    params: Params,
    rate: Rate,
    /// Renewed once per round. Scaling `rate` itself at each sample would compound one cut.
    reference: Rate,
    stage: u32,
    /// None before the first sample, which only begins a round.
    round: Option<Round>,
}

impl RateLaw {
    /// Probes bring the first reading later than ACKs would, so a paced flow starts at only a share
    /// of the link: the smaller, the more `samples` a reading takes.
    pub fn new(params: Params, path: &Path, rate: Rate, samples: u8) -> Self {
        let parts = if path.is_chunked() { 1 + samples } else { 1 };
        let blind = path.link_rate / f64::from(parts);
        let rate = path.bound(rate.min(blind), params.min_rate);
        Self { params, rate, reference: rate, stage: 0, round: None }
    }

    pub fn begin(&mut self, flow: &Context) {
        self.round.get_or_insert(Round::begin(flow));
    }

    pub fn update(&mut self, flow: &Context, utilisation: f64) {
        let Some(round) = &mut self.round else {
            return self.begin(flow);
        };
        let (params, round_ended) = (&self.params, round.advance(flow));
        if !(round_ended || params.fast_react) {
            return;
        }
        let multiplicative = utilisation >= *params.eta || self.stage >= params.max_stage;
        let factor = if multiplicative { *params.eta / utilisation.max(1e-3) } else { 1.0 };
        let increase = given_or(params.rate_ai, flow.path.link_rate / 100.0) * flow.weight;
        self.rate = flow.path.bound(self.reference * factor + increase, params.min_rate);
        if round_ended {
            self.reference = self.rate;
            self.stage = if multiplicative { 0 } else { self.stage + 1 };
        }
    }

    pub fn limits(&self, path: &Path) -> Limits {
        Limits::windowed(self.rate.min(path.link_rate), path)
    }
}

struct Hpcc {
    law: RateLaw,
    utilisation: f64,
    previous: Vec<Hop>,
}

impl Hpcc {
    fn new(params: Params, path: &Path, rate: Rate) -> Self {
        Self { law: RateLaw::new(params, path, rate, 2), utilisation: 1.0, previous: Vec::new() }
    }

    /// The busiest hop's utilisation, and the time that the reading covers.
    fn busiest(&self, hops: &[Hop], path: &Path) -> Option<(f64, Span)> {
        if hops.len() != self.previous.len() {
            return None;
        }
        // A counter or clock that ran backwards means another path or a restarted switch.
        let comparable = |(now, before): &(&Hop, &Hop)| {
            now.at > before.at && now.sent >= before.sent && now.rate > Rate::ZERO
        };
        let load = |(now, before): (&Hop, &Hop)| {
            let elapsed = now.at - before.at;
            // Two chunks that meet queue briefly even on a port with room to spare.
            let queue = now.queue.min(before.queue) - path.chunk / 4;
            let demand = queue / path.base_rtt + (now.sent - before.sent) / elapsed;
            (demand / now.rate, elapsed)
        };
        let loads = hops.iter().zip(&self.previous).filter(comparable).map(load);
        loads.max_by(|a, b| a.0.total_cmp(&b.0))
    }
}

impl Algorithm for Hpcc {
    fn on_feedback(&mut self, flow: &Context, feedback: Feedback<'_>) {
        let Feedback::Telemetry(hops) = feedback else {
            return;
        };
        self.law.begin(flow);
        if let Some((load, elapsed)) = self.busiest(hops, &flow.path) {
            let weight = (elapsed / flow.path.base_rtt).min(1.0);
            self.utilisation += weight * (load - self.utilisation);
            self.law.update(flow, self.utilisation);
        }
        hops.clone_into(&mut self.previous);
    }

    fn limits(&self, path: &Path) -> Limits {
        self.law.limits(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cc::tests::{REFERENCE, assert_gbps, assert_near, progressed};
    use crate::units::{Bytes, Time};

    fn hop(sample: u64) -> [Hop; 1] {
        [Hop {
            rate: REFERENCE.link_rate,
            at: Time::ZERO + Span::nanos(800 * sample),
            sent: Bytes::new(10_000 * sample),
            queue: Bytes::new(50_000),
        }]
    }

    #[test]
    fn samples_in_one_round_scale_the_same_reference() {
        let params = Params::published(REFERENCE.link_rate);
        let mut hpcc = Hpcc::new(params, &REFERENCE, REFERENCE.link_rate);
        let expected =
            [(0, 1.0, 100.0), (1, 1.05, 90.5162), (2, 1.095, 86.7980), (2, 1.095, 86.7980)];
        for (sample, utilisation, rate) in expected {
            hpcc.on_feedback(&progressed(100_000, 1000), Feedback::Telemetry(&hop(sample)));
            assert_near(hpcc.utilisation, utilisation);
            assert_gbps(hpcc.limits(&REFERENCE).rate, rate);
        }
    }

    #[test]
    fn max_stage_delays_the_claim_on_an_underused_path() {
        for (max_stage, rate) in [(0, 76.04), (5, 40.04)] {
            let params = Params { max_stage, ..Params::published(REFERENCE.link_rate) };
            let mut law = RateLaw::new(params, &REFERENCE, Rate::gbps(40.0), 2);
            law.begin(&progressed(1000, 0));
            law.update(&progressed(1000, 0), 0.5);
            assert_gbps(law.rate, rate);
        }
    }
}
