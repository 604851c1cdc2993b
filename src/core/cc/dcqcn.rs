//! DCQCN (Zhu et al., SIGCOMM 2015): cut the rate at a CNP, and recover on a timer.
//!
//! `form = "paper"` follows the paper's flow chart. `form = "nic"` is the law of ConnectX-4 and
//! later NICs as the HPCC simulator models it: a CNP only raises flags, which timers act on.

use super::parameter::given_or;
use super::{
    Algorithm, Context, Design, Feedback, Fraction, Limits, Path, Positive, Signal, Weights,
};
use crate::units::{Bytes, Rate, Span, Time};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Form {
    #[default]
    #[serde(alias = "Paper", alias = "PAPER")]
    Paper,
    #[serde(alias = "Nic", alias = "NIC")]
    Nic,
}

/// `C` is the link rate and `T` the base RTT.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Params {
    pub form: Form,
    /// The weight of each period in `alpha`, the estimate of how often CNPs come.
    pub g: Fraction,
    /// `F`: increase steps before the target rate itself grows.
    pub fast_recovery: u32,
    /// `R_AI`. Default: `C/100`.
    pub rate_ai: Option<Positive<Rate>>,
    /// `R_HAI`. Default: 10 times `rate_ai`.
    pub rate_hai: Option<Positive<Rate>>,
    /// The receiver sends at most one CNP in this time. Default: `2T`.
    pub cnp_interval: Option<Positive<Span>>,
    /// The period of `alpha`. Default: 1.15 times `cnp_interval`.
    pub alpha_timer: Option<Positive<Span>>,
    /// The period of increase steps. Default: 1.15 times `cnp_interval`.
    pub increase_timer: Option<Positive<Span>>,
    /// Bytes sent that also count as an increase step. Default: none in the NIC form, else two full
    /// windows, so that a flow that was cut too deeply reaches `rate_hai` within a few round trips.
    pub byte_counter: Option<Positive<Bytes>>,
    /// NIC form: the period of cuts. Default: `cnp_interval`.
    pub decrease_timer: Option<Positive<Span>>,
    /// Whether each of several cuts in a row lowers the target rate, as in the paper.
    pub clamp_target: bool,
    /// Also limit the bytes in flight, in proportion to the rate ("DCQCN+win").
    pub window: bool,
    /// Without `window`, the most to have in flight, because a cut cannot reach what is already
    /// posted. Default: two full windows behind a pacer, and no limit in a NIC.
    pub max_in_flight: Option<Positive<Bytes>>,
    /// Default: `C/1000`.
    pub min_rate: Option<Positive<Rate>>,
}

impl Default for Params {
    fn default() -> Self {
        Self {
            form: Form::Paper,
            g: Fraction(1.0 / 64.0),
            fast_recovery: 1,
            rate_ai: None,
            rate_hai: None,
            cnp_interval: None,
            alpha_timer: None,
            increase_timer: None,
            byte_counter: None,
            decrease_timer: None,
            clamp_target: false,
            window: false,
            max_in_flight: None,
            min_rate: None,
        }
    }
}

impl Params {
    /// The defaults of ConnectX-4 and later, from NVIDIA's "DCQCN CC Parameters".
    pub fn connectx() -> Self {
        Self {
            form: Form::Nic,
            g: Fraction(5.0 / 1024.0),
            rate_ai: Some(Positive(Rate::mbps(5.0))),
            rate_hai: Some(Positive(Rate::mbps(50.0))),
            cnp_interval: Some(Positive(Span::micros(4))),
            alpha_timer: Some(Positive(Span::micros(1))),
            increase_timer: Some(Positive(Span::micros(300))),
            byte_counter: Some(Positive(Bytes::mib(2))),
            decrease_timer: Some(Positive(Span::micros(4))),
            min_rate: Some(Positive(Rate::mbps(1.0))),
            ..Self::default()
        }
    }

    fn counts_bytes(&self) -> bool {
        self.form == Form::Paper || self.byte_counter.is_some()
    }

    fn cnp_interval(&self, path: &Path) -> Span {
        given_or(self.cnp_interval, path.base_rtt * 2)
    }

    /// Timers outlast the CNP interval, or a congested flow would recover between two CNPs.
    fn timer(&self, given: Option<Positive<Span>>, path: &Path) -> Span {
        given_or(given, self.cnp_interval(path).scale(1.15))
    }
}

impl Design for Params {
    const SIGNAL: Option<Signal> = Some(Signal::Cnp);
    const WEIGHTS: Weights = Weights::AsSeveralFlows;

    fn start(&self, path: &Path, rate: Rate) -> Box<dyn Algorithm> {
        Box::new(Dcqcn::new(*self, path, rate))
    }

    fn published(link_rate: Rate) -> Self {
        Self {
            form: Form::Nic,
            g: Fraction(1.0 / 256.0),
            rate_ai: Some(Positive(link_rate / 5000.0)),
            alpha_timer: Some(Positive(Span::micros(1))),
            decrease_timer: Some(Positive(Span::micros(4))),
            increase_timer: Some(Positive(Span::micros(300))),
            min_rate: Some(Positive(Rate::gbps(1.0))),
            ..Self::default()
        }
    }
}

/// Bounds the work of one late timer. The default recovery takes about 100 steps.
const MAX_CATCH_UP: u32 = 1024;

struct Dcqcn {
    params: Params,
    rate: Rate,
    target: Rate,
    alpha: f64,
    /// The start of `alpha`'s current period; none before the first CNP.
    alpha_since: Option<Time>,
    /// NIC form: a CNP came in `alpha`'s current period.
    notified: bool,
    /// NIC form: the ticks of the decrease timer count from here.
    first_cnp: Time,
    cut_at: Time,
    increase_at: Time,
    timer_steps: u32,
    byte_steps: u32,
    /// Where the byte counter last restarted.
    counted_from: Option<Bytes>,
}

impl Dcqcn {
    fn new(params: Params, path: &Path, rate: Rate) -> Self {
        let rate = path.bound(rate, params.min_rate);
        Self {
            params,
            rate,
            target: rate,
            alpha: 1.0,
            alpha_since: None,
            notified: false,
            first_cnp: Time::ZERO,
            cut_at: Time::NEVER,
            increase_at: Time::NEVER,
            timer_steps: 0,
            byte_steps: 0,
            counted_from: None,
        }
    }

    /// Applies the periods that have ended all at once, so that `alpha` needs no timer.
    fn age_alpha(&mut self, now: Time, path: &Path) {
        let Some(since) = self.alpha_since else {
            return;
        };
        let period = self.params.timer(self.params.alpha_timer, path);
        let periods = (now - since).ticks() / period.ticks().max(1);
        if periods > 0 {
            let g = *self.params.g;
            let first = self.alpha * (1.0 - g) + if self.notified { g } else { 0.0 };
            self.alpha = first * (1.0 - g).powi((periods - 1).min(1 << 20) as i32);
            self.notified = false;
            self.alpha_since = Some(since + period * periods);
        }
    }

    fn on_cnp(&mut self, flow: &Context) {
        self.on_timer(flow);
        self.age_alpha(flow.now, &flow.path);
        if self.params.form == Form::Paper {
            self.cut(flow.now, flow);
            self.alpha += *self.params.g * (1.0 - self.alpha);
            self.alpha_since = Some(flow.now);
            return;
        }
        self.notified = self.alpha_since.is_some();
        if self.alpha_since.is_none() {
            (self.alpha_since, self.first_cnp) = (Some(flow.now), flow.now);
        }
        let period = given_or(self.params.decrease_timer, self.params.cnp_interval(&flow.path));
        let ticks = (flow.now - self.first_cnp).ticks() / period.ticks().max(1);
        self.cut_at = self.first_cnp + period * (ticks + 1);
    }

    fn cut(&mut self, at: Time, flow: &Context) {
        if self.params.clamp_target || self.timer_steps + self.byte_steps > 0 {
            self.target = self.rate;
        }
        self.rate = flow.path.bound(self.rate * (1.0 - self.alpha / 2.0), self.params.min_rate);
        (self.timer_steps, self.byte_steps, self.counted_from) = (0, 0, Some(flow.sent));
        self.increase_at = at + self.params.timer(self.params.increase_timer, &flow.path);
    }

    fn increase(&mut self, flow: &Context) {
        let (params, link_rate) = (&self.params, flow.path.link_rate);
        let byte_steps = if params.counts_bytes() { self.byte_steps } else { self.timer_steps };
        // The NIC form looks at its counts before it adds this step.
        let [least, most] = [self.timer_steps.min(byte_steps), self.timer_steps.max(byte_steps)]
            .map(|steps| steps.saturating_sub((params.form == Form::Nic).into()));
        let additive = given_or(params.rate_ai, link_rate / 100.0);
        if least > params.fast_recovery {
            self.target = self.target + given_or(params.rate_hai, additive * 10.0) * flow.weight;
        } else if most >= params.fast_recovery {
            self.target = self.target + additive * flow.weight;
        }
        self.target = self.target.min(link_rate);
        self.rate = (self.rate + self.target) / 2.0;
        // Halving the gap never closes it, and a recovered flow should cost no timer.
        if self.rate >= link_rate * 0.9999 {
            (self.rate, self.increase_at) = (link_rate, Time::NEVER);
        }
    }

    fn on_ack(&mut self, flow: &Context) {
        if self.rate >= flow.path.link_rate {
            return;
        }
        if self.increase_at == Time::NEVER {
            // Taken over below line rate: recover as after a cut.
            self.increase_at = flow.now + self.params.timer(self.params.increase_timer, &flow.path);
        }
        let counted = flow.sent - *self.counted_from.get_or_insert(flow.sent);
        let step = given_or(self.params.byte_counter, flow.path.full_window() * 2);
        if self.params.counts_bytes() && counted >= step {
            self.counted_from = Some(flow.sent);
            self.byte_steps = self.byte_steps.saturating_add(1);
            self.increase(flow);
        }
    }
}

impl Algorithm for Dcqcn {
    fn on_feedback(&mut self, flow: &Context, feedback: Feedback<'_>) {
        match feedback {
            Feedback::Cnp => self.on_cnp(flow),
            Feedback::Ack { .. } => self.on_ack(flow),
            _ => {}
        }
    }

    fn limits(&self, path: &Path) -> Limits {
        let rate = self.rate.min(path.link_rate);
        if self.params.window {
            return Limits::windowed(rate, path);
        }
        let most = if path.is_chunked() { path.full_window() * 2 } else { Bytes::MAX };
        Limits { rate, window: given_or(self.params.max_in_flight, most) }
    }

    fn deadline(&self) -> Time {
        self.cut_at.min(self.increase_at)
    }

    fn on_timer(&mut self, flow: &Context) {
        for _ in 0..MAX_CATCH_UP {
            let due = self.deadline();
            if due > flow.now {
                return;
            }
            if due == self.cut_at {
                self.cut_at = Time::NEVER;
                self.age_alpha(due, &flow.path);
                self.cut(due, flow);
            } else {
                self.increase_at += self.params.timer(self.params.increase_timer, &flow.path);
                self.timer_steps = self.timer_steps.saturating_add(1);
                self.increase(flow);
            }
        }
        self.increase_at = self.increase_at.max(flow.now + flow.path.base_rtt);
    }

    fn notification_gap(&self, path: &Path) -> Span {
        self.params.cnp_interval(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cc::tests::{REFERENCE, assert_gbps, assert_near, at_micros};

    fn paper() -> Dcqcn {
        let params = Params {
            g: Fraction(1.0 / 256.0),
            fast_recovery: 5,
            rate_ai: Some(Positive(Rate::mbps(100.0))),
            alpha_timer: Some(Positive(Span::micros(55))),
            increase_timer: Some(Positive(Span::micros(55))),
            clamp_target: true,
            ..Params::default()
        };
        Dcqcn::new(params, &REFERENCE, REFERENCE.link_rate)
    }

    fn nic() -> Dcqcn {
        Dcqcn::new(Params::published(REFERENCE.link_rate), &REFERENCE, REFERENCE.link_rate)
    }

    #[test]
    fn paper_form_cuts_twice_then_recovers() {
        let mut dcqcn = paper();
        for (rate, target) in [(50.0, 100.0), (25.0, 50.0)] {
            dcqcn.on_feedback(&at_micros(0.0), Feedback::Cnp);
            assert_gbps(dcqcn.rate, rate);
            assert_gbps(dcqcn.target, target);
        }
        for (step, rate) in (1..).zip([37.5, 43.75, 46.875, 48.4375, 49.26875, 49.734375]) {
            dcqcn.on_timer(&at_micros(55.0 * f64::from(step)));
            assert_gbps(dcqcn.rate, rate);
        }
    }

    #[test]
    fn paper_form_cuts_before_it_updates_alpha() {
        let mut dcqcn = Dcqcn { rate: Rate::gbps(80.0), alpha: 0.5, ..paper() };
        dcqcn.on_feedback(&at_micros(0.0), Feedback::Cnp);
        assert_gbps(dcqcn.rate, 60.0);
        assert_near(dcqcn.alpha, 0.501953125);
    }

    #[test]
    fn nic_form_cuts_on_its_timer_then_recovers() {
        let mut dcqcn = nic();
        dcqcn.on_feedback(&at_micros(0.0), Feedback::Cnp);
        assert_gbps(dcqcn.rate, 100.0);
        for (now, rate) in [(4.0, 50.7767), (304.0, 75.3883), (604.0, 87.6942), (904.0, 93.8471)] {
            assert_eq!(dcqcn.deadline(), at_micros(now).now);
            dcqcn.on_timer(&at_micros(now));
            assert_gbps(dcqcn.rate, rate);
        }
    }

    #[test]
    fn nic_form_keeps_its_target_over_cuts_in_a_row() {
        let mut dcqcn = nic();
        dcqcn.on_feedback(&at_micros(0.0), Feedback::Cnp);
        dcqcn.on_feedback(&at_micros(4.5), Feedback::Cnp);
        dcqcn.on_timer(&at_micros(8.0));
        assert_near(dcqcn.alpha, 0.973035);
        assert_gbps(dcqcn.rate, 26.0729);
        assert_gbps(dcqcn.target, 100.0);
    }

    #[test]
    fn nic_form_raises_its_target_in_stages() {
        let (rate, target) = (Rate::gbps(20.0), Rate::gbps(40.0));
        let mut dcqcn = Dcqcn { rate, target, increase_at: Time::ZERO, ..nic() };
        for (now, rate, target) in
            [(0.0, 30.0, 40.0), (300.0, 35.01, 40.02), (600.0, 37.615, 40.22)]
        {
            dcqcn.on_timer(&at_micros(now));
            assert_gbps(dcqcn.rate, rate);
            assert_gbps(dcqcn.target, target);
        }
    }

    #[test]
    fn an_idle_flow_recovers_and_then_needs_no_timer() {
        let mut dcqcn = Dcqcn::new(Params::default(), &REFERENCE, REFERENCE.link_rate);
        dcqcn.on_feedback(&at_micros(0.0), Feedback::Cnp);
        dcqcn.on_timer(&at_micros(1e6));
        assert_eq!((dcqcn.rate, dcqcn.deadline()), (REFERENCE.link_rate, Time::NEVER));
    }
}
