//! What the algorithms' test vectors share, and the properties that all algorithms must have.

use super::*;
use crate::units::Bytes;
use proptest::prelude::*;

/// The fabric of the hand-worked vectors: its BDP is 100 packets.
pub const REFERENCE: Path = Path {
    link_rate: Rate::gbps(100.0),
    base_rtt: Span::micros(8),
    mtu: Bytes::new(1000),
    chunk: Bytes::ZERO,
};

pub const ACK: Feedback = Feedback::Ack { rtt: None };

pub fn at_micros(now: f64) -> Context {
    Context::new(Time::ZERO + Span::from_secs_f64(now * 1e-6), REFERENCE)
}

pub fn progressed(sent: u64, acked: u64) -> Context {
    Context { sent: Bytes::new(sent), acked: Bytes::new(acked), ..at_micros(0.0) }
}

#[track_caller]
pub fn assert_near(actual: f64, expected: f64) {
    assert!((actual - expected).abs() <= 2e-6 * expected.abs(), "{actual} is not {expected}");
}

#[track_caller]
pub fn assert_gbps(actual: Rate, expected: f64) {
    assert_near(actual.as_gbps(), expected);
}

#[test]
fn names_parse_in_any_case_and_errors_list_them() {
    assert_eq!(" HPCC_pint".parse(), Ok(Name::HpccPint));
    assert!("bbr".parse::<Name>().unwrap_err().to_string().contains("dcqcn, dctcp"));
}

#[test]
fn parameters_out_of_range_are_refused() {
    let error = |text| toml::from_str::<Params>(text).unwrap_err().to_string();
    assert!(error("dcqcn.g = 2.0").contains("at most 1"));
    assert!(error("dcqcn.increase_timer = '0us'").contains("above zero"));
    assert!(error("hpcc-pint.etta = 0.9").contains("`eta`"));
}

#[test]
fn parameters_survive_a_round_trip() {
    let params = Params::published(Rate::gbps(25.0));
    assert_eq!(toml::from_str(&toml::to_string(&params).unwrap()), Ok(params));
}

/// From zero to absurd, evenly over the orders of magnitude.
fn magnitude() -> impl Strategy<Value = u64> {
    (any::<u64>(), 20..64u32).prop_map(|(bits, shift)| bits >> shift)
}

proptest! {
    #![proptest_config(crate::testing::seeded(128))]

    #[test]
    fn no_feedback_yields_a_zero_or_above_line_rate(
        gbps in 0.01..1600.0,
        rtt_ns in 100..50_000_000u64,
        published: bool,
        events in prop::collection::vec((0..7, magnitude(), magnitude(), magnitude()), 1..200),
    ) {
        let (link_rate, base_rtt) = (Rate::gbps(gbps), Span::nanos(rtt_ns));
        let path = Path { link_rate, base_rtt, chunk: Bytes::kib(16), ..REFERENCE };
        let params = if published { Params::published(link_rate) } else { Params::default() };
        for &name in Name::ALL {
            let mut algorithm = params.start(name, &path, link_rate);
            let mut flow = Context::new(Time::ZERO, path);
            for &(kind, a, b, c) in &events {
                flow.now += Span::from_ticks(a);
                flow.sent += Bytes::new(b);
                flow.acked = flow.sent.min(flow.acked + Bytes::new(c));
                let (rate, queue) = (Rate::bps(b as f64), Bytes::new(c));
                let hops = [Hop { rate, at: Time::from_ticks(a), sent: flow.sent, queue }];
                algorithm.on_timer(&flow);
                prop_assert!(algorithm.deadline() > flow.now, "{}", name);
                algorithm.on_feedback(&flow, match kind {
                    0 => Feedback::Cnp,
                    1 => Feedback::Marked(queue),
                    2 => Feedback::Telemetry(&hops),
                    3 => Feedback::Utilisation(b as f64 / c as f64),
                    4 => Feedback::Notice { flows: c as u32, port_rate: rate },
                    _ => Feedback::Ack { rtt: Some(Span::from_ticks(b)) },
                });
                let Limits { rate, window } = algorithm.limits(&path);
                prop_assert!(rate > Rate::ZERO && rate <= link_rate, "{}: {}", name, rate);
                prop_assert!(window > Bytes::ZERO, "{}", name);
            }
        }
    }
}
