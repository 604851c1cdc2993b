//! DCTCP (Alizadeh et al., SIGCOMM 2010): cut in proportion to the share of marked bytes.
//!
//! As in the HPCC simulator it acts on the rate, with a window in proportion, and has no slow
//! start. It counts bytes rather than packets, because one completion covers several.

use super::parameter::given_or;
use super::{
    Algorithm, Context, Design, Feedback, Fraction, Limits, Marking, Path, Positive, Round, Signal,
    Weights,
};
use crate::units::{Bytes, Rate};
use serde::{Deserialize, Serialize};

/// `C` is the link rate and `T` the base RTT.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// The weight of each round in `alpha`, the average marked share.
    pub g: Fraction,
    /// The increase per round. Default: one packet per `T`, at most `C/25`.
    pub rate_ai: Option<Positive<Rate>>,
    /// Default: `C/1000`.
    pub min_rate: Option<Positive<Rate>>,
}

impl Default for Params {
    fn default() -> Self {
        Self { g: Fraction(1.0 / 16.0), rate_ai: None, min_rate: None }
    }
}

impl Design for Params {
    const SIGNAL: Option<Signal> = Some(Signal::Echo);
    const WEIGHTS: Weights = Weights::AsSeveralFlows;

    fn start(&self, path: &Path, rate: Rate) -> Box<dyn Algorithm> {
        Box::new(Dctcp::new(*self, path, rate))
    }

    fn marking(path: &Path) -> Marking {
        Marking::step(path.full_window().max(path.mtu * 4))
    }

    fn published(_: Rate) -> Self {
        Self {
            rate_ai: Some(Positive(Rate::mbps(615.0))),
            min_rate: Some(Positive(Rate::gbps(1.0))),
            ..Self::default()
        }
    }
}

struct Dctcp {
    params: Params,
    rate: Rate,
    alpha: f64,
    round: Round,
    /// What was acknowledged when this round began; none before the first ACK.
    acked_before: Option<Bytes>,
    marked_in_round: Bytes,
    marked_since_ack: bool,
    /// The round after a cut, in which further marks are old news.
    cutting: Option<Round>,
}

impl Dctcp {
    fn new(params: Params, path: &Path, rate: Rate) -> Self {
        Self {
            params,
            rate: path.bound(rate, params.min_rate),
            alpha: 1.0,
            round: Round::default(),
            acked_before: None,
            marked_in_round: Bytes::ZERO,
            marked_since_ack: false,
            cutting: None,
        }
    }

    fn on_ack(&mut self, flow: &Context) {
        let path = &flow.path;
        let round_ended = self.round.advance(flow);
        if round_ended && let Some(before) = self.acked_before.replace(flow.acked) {
            let share =
                (std::mem::take(&mut self.marked_in_round) / (flow.acked - before)).min(1.0);
            self.alpha += *self.params.g * (share - self.alpha);
        }
        self.cutting.take_if(|round| round.is_over(flow));
        let one_packet = path.mtu / path.base_rtt;
        if std::mem::take(&mut self.marked_since_ack) && self.cutting.is_none() {
            // A slow flow hears nothing until its next packet, so halving it for a few marks in a
            // row would starve it. A cut adds at most one round trip to the gap between packets.
            let least_kept = one_packet / (one_packet + self.rate);
            self.rate = self.rate * (1.0 - self.alpha / 2.0).max(least_kept);
            self.cutting = Some(Round::begin(flow));
        }
        if round_ended && self.cutting.is_none() {
            let increase = given_or(self.params.rate_ai, one_packet.min(path.link_rate / 25.0));
            self.rate = self.rate + increase * flow.weight;
        }
        self.rate = path.bound(self.rate, self.params.min_rate);
    }
}

impl Algorithm for Dctcp {
    fn on_feedback(&mut self, flow: &Context, feedback: Feedback<'_>) {
        match feedback {
            Feedback::Marked(bytes) if !bytes.is_zero() => {
                self.marked_in_round += bytes;
                self.marked_since_ack = true;
            }
            Feedback::Ack { .. } => self.on_ack(flow),
            _ => {}
        }
    }

    fn limits(&self, path: &Path) -> Limits {
        Limits::windowed(self.rate.min(path.link_rate), path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cc::tests::{ACK, REFERENCE, assert_gbps, assert_near, progressed};

    #[test]
    fn a_quarter_marked_moves_alpha_and_cuts_once() {
        let mut dctcp = Dctcp::new(Params::default(), &REFERENCE, REFERENCE.link_rate);
        dctcp.on_feedback(&progressed(100_000, 1000), ACK);
        dctcp.alpha = 0.5;
        for acked in [101_000, 102_000] {
            dctcp.on_feedback(&progressed(200_000, acked), Feedback::Marked(Bytes::new(25_000)));
            dctcp.on_feedback(&progressed(200_000, acked), ACK);
            assert_near(dctcp.alpha, 0.484375);
            assert_eq!(dctcp.limits(&REFERENCE).window, Bytes::new(75_781));
        }
    }

    #[test]
    fn below_a_packet_a_round_trip_each_mark_adds_a_round_trip_between_packets() {
        let mut dctcp = Dctcp::new(Params::default(), &REFERENCE, Rate::gbps(1.0));
        for round in 1..=7 {
            let flow = progressed(round * 1000, round * 1000);
            dctcp.on_feedback(&flow, Feedback::Marked(Bytes::new(1000)));
            dctcp.on_feedback(&flow, ACK);
            assert_gbps(dctcp.rate, 1.0 / (round + 1) as f64);
        }
    }

    #[test]
    fn clean_rounds_decay_alpha_and_add_a_packet_each() {
        let mut dctcp = Dctcp::new(Params::default(), &REFERENCE, Rate::gbps(50.0));
        for round in 1..=11 {
            dctcp.on_feedback(&progressed(round * 1000, round * 1000), ACK);
        }
        assert_near(dctcp.alpha, 0.524460);
        assert_gbps(dctcp.rate, 61.0);
    }
}
