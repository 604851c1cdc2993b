//! FACC-style control, after He et al. (doi:10.1186/s13677-025-00830-0). The published description
//! gives the parts but no equations: these are our own.
//!
//! The switch notifies the flows that cause a queue. Nothing is lost, so the bytes in flight beyond
//! what the delivery rate keeps on the wire are queued, and a PI controller holds that backlog at
//! the flow's share of a small reference. Equal backlogs in a FIFO are equal shares.

use super::parameter::given_or;
use super::{Algorithm, Context, Design, Feedback, Fraction, Limits, Path, Positive, Signal};
use crate::units::{Bytes, Rate, Time};
use serde::{Deserialize, Serialize};

/// `C` is the link rate.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    /// The proportional gain. 0.5 oscillates.
    pub k_p: Fraction,
    /// The integral gain.
    pub k_i: Fraction,
    /// The queue that all flows of a port aim for together, at least two packets each.
    /// Default: a quarter of a BDP.
    pub q_ref: Option<Positive<Bytes>>,
    /// Default: `C/1000`.
    pub min_rate: Option<Positive<Rate>>,
}

impl Default for Params {
    fn default() -> Self {
        Self { k_p: Fraction(0.25), k_i: Fraction(0.02), q_ref: None, min_rate: None }
    }
}

impl Design for Params {
    const SIGNAL: Option<Signal> = Some(Signal::Notice);

    fn start(&self, path: &Path, rate: Rate) -> Box<dyn Algorithm> {
        Box::new(Facc::new(*self, path, rate))
    }
}

/// A notice after so many base RTTs without one is new congestion, and caps the rate at once.
const QUIET_RTTS: u64 = 4;
/// An interval with fewer packets gives too rough a delivery rate.
const INTERVAL_PACKETS: u64 = 4;
const MAX_INTEGRAL: f64 = 0.1;
/// The growth per interval without notices, and the window's headroom.
const GROWTH: f64 = 1.25;

#[derive(Clone, Copy)]
struct Notice {
    at: Time,
    flows: u32,
    fair_share: Rate,
}

struct Facc {
    params: Params,
    rate: Rate,
    integral: f64,
    /// From the port that allows least.
    notice: Option<Notice>,
    /// When the current interval began, and what was acknowledged then.
    interval: Option<(Time, Bytes)>,
    /// The delivery rate of the interval before, if that had a notice.
    last_delivery: Option<Rate>,
}

impl Facc {
    fn new(params: Params, path: &Path, rate: Rate) -> Self {
        let rate = path.bound(rate, params.min_rate);
        Self { params, rate, integral: 0.0, notice: None, interval: None, last_delivery: None }
    }

    fn on_notice(&mut self, flow: &Context, flows: u32, port_rate: Rate) {
        let fair_share = port_rate / f64::from(flows);
        let age = self.notice.map(|last| flow.now - last.at);
        // A slow flow's packets, and so its notices, are further apart than an RTT.
        let spacing = flow.path.base_rtt.max(flow.path.mtu / self.rate);
        if age.is_none_or(|age| age > spacing * QUIET_RTTS) {
            self.rate = self.rate.min(fair_share * flow.weight);
        }
        let tighter_port_is_live = self.notice.is_some_and(|last| last.fair_share < fair_share)
            && age.is_some_and(|age| age < flow.path.base_rtt);
        if !tighter_port_is_live {
            self.notice = Some(Notice { at: flow.now, flows, fair_share });
        }
    }

    fn on_ack(&mut self, flow: &Context) {
        let path = &flow.path;
        if flow.in_flight().is_zero() {
            // It has no backlog, and the pause that may follow is no measure of the network.
            (self.interval, self.last_delivery) = (None, None);
            self.rate = self.rate * GROWTH;
            return;
        }
        let (began, acked_before) = *self.interval.get_or_insert((flow.now, flow.acked));
        let (elapsed, acked) = (flow.now - began, flow.acked - acked_before);
        if elapsed < path.base_rtt || acked < path.mtu * INTERVAL_PACKETS {
            return;
        }
        self.interval = Some((flow.now, flow.acked));
        let delivery = acked / elapsed;
        let Some(notice) = self.notice.filter(|notice| notice.at + path.base_rtt >= began) else {
            (self.integral, self.last_delivery) = (0.0, None);
            self.rate = (self.rate * GROWTH).min(self.rate.max(delivery * 2.0));
            return;
        };
        // A rate shows in the deliveries an interval late. Steered by one interval alone, the odd
        // and the even ones would drift apart.
        let delivery = (self.last_delivery.replace(delivery).unwrap_or(delivery) + delivery) / 2.0;
        let backlog = flow.in_flight() - delivery * path.base_rtt;
        let share = given_or(self.params.q_ref, path.bdp() / 4) / u64::from(notice.flows);
        let wanted = share.max(path.mtu * 2).as_f64() * flow.weight;
        let error = ((wanted - backlog.as_f64()) / acked.as_f64()).clamp(-2.0, 1.0);
        if error.abs() < 1.0 {
            let integral = self.integral + *self.params.k_i * error;
            self.integral = integral.clamp(-MAX_INTEGRAL, MAX_INTEGRAL);
        }
        self.rate = delivery * (1.0 + *self.params.k_p * error + self.integral);
    }
}

impl Algorithm for Facc {
    fn on_feedback(&mut self, flow: &Context, feedback: Feedback<'_>) {
        match feedback {
            Feedback::Notice { flows, port_rate } => self.on_notice(flow, flows.max(1), port_rate),
            Feedback::Ack { .. } => self.on_ack(flow),
            _ => {}
        }
        self.rate = flow.path.bound(self.rate, self.params.min_rate);
    }

    fn limits(&self, path: &Path) -> Limits {
        Limits { rate: self.rate.min(path.link_rate), window: path.full_window().scale(GROWTH) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cc::tests::{ACK, REFERENCE, assert_gbps, assert_near, at_micros, progressed};

    const ONE_OF_FOUR: Feedback = Feedback::Notice { flows: 4, port_rate: REFERENCE.link_rate };

    /// 25,000 B are delivered in 8 us, and `in_flight` remain.
    fn after_one_interval(notified: bool, in_flight: u64) -> Facc {
        let mut facc = Facc::new(Params::default(), &REFERENCE, Rate::gbps(30.0));
        facc.on_feedback(&progressed(1000, 0), ACK);
        if notified {
            facc.on_feedback(&at_micros(1.0), ONE_OF_FOUR);
            assert_gbps(facc.rate, 25.0);
        }
        let (acked, sent) = (Bytes::new(25_000), Bytes::new(25_000 + in_flight));
        facc.on_feedback(&Context { sent, acked, ..at_micros(8.0) }, ACK);
        facc
    }

    #[test]
    fn the_backlog_steers_the_rate() {
        let cases = [(40_000, -0.007, 22.6375), (125_000, 0.0, 12.5), (28_000, 0.0026, 25.8775)];
        for (in_flight, integral, rate) in cases {
            let facc = after_one_interval(true, in_flight);
            assert_near(facc.integral, integral);
            assert_gbps(facc.rate, rate);
        }
    }

    /// The port delivers in each round trip what the flow sent in the one before.
    #[test]
    fn a_rate_that_alternates_settles() {
        let mut facc = Facc::new(Params::default(), &REFERENCE, Rate::gbps(20.0));
        let (mut acked, mut sent) = (Bytes::ZERO, Rate::gbps(25.0) * REFERENCE.base_rtt);
        facc.on_feedback(&Context { sent, acked, ..at_micros(0.0) }, ACK);
        let mut rates = Vec::new();
        for round in 1..=30 {
            (acked, sent) = (sent, sent + facc.rate * REFERENCE.base_rtt);
            let now = at_micros(0.0).now + REFERENCE.base_rtt * round;
            let flow = Context { now, sent, acked, ..at_micros(0.0) };
            facc.on_feedback(&flow, Feedback::Notice { flows: 1, port_rate: REFERENCE.link_rate });
            facc.on_feedback(&flow, ACK);
            rates.push(facc.rate);
        }
        assert!(rates[10..].is_sorted(), "with no backlog, it only grows: {rates:?}");
    }

    #[test]
    fn a_pause_between_messages_is_not_taken_for_a_slow_network() {
        let mut facc = after_one_interval(true, 28_000);
        facc.on_feedback(&Context { now: at_micros(16.0).now, ..progressed(53_000, 53_000) }, ACK);
        facc.on_feedback(&at_micros(1000.0), ONE_OF_FOUR);
        facc.on_feedback(
            &Context { now: at_micros(1001.0).now, ..progressed(90_000, 60_000) },
            ACK,
        );
        assert_gbps(facc.rate, 25.0);
    }

    #[test]
    fn a_flow_with_no_notice_grows_whatever_its_backlog() {
        assert_gbps(after_one_interval(false, 125_000).rate, 37.5);
    }
}
