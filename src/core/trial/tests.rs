use std::time::Duration;

use rand::{Rng, SeedableRng};
use rand_pcg::Pcg32;

use super::*;
use crate::control::interleave::JobKey;
use crate::units::{Bytes, Span, Time};

/// Each slot's goodput is off by about 1%.
fn pairs(speedup: f64, count: usize, random: &mut Pcg32) -> Vec<Arms> {
    let mut noisy = || 1.0 + (0..3).map(|_| random.random_range(-0.01..0.01)).sum::<f64>();
    (0..count).map(|_| Arms { enforced: (1.0 + speedup) * noisy(), observed: noisy() }).collect()
}

#[test]
fn the_interval_holds_however_often_it_is_looked_at() {
    let mut random = Pcg32::seed_from_u64(1);
    for truth in [0.0, 0.03, -0.2] {
        let ever_misses = |_: &u32| {
            let pairs = pairs(truth, 60, &mut random);
            let intervals =
                (1..=60).filter_map(|count| Estimate::of(pairs[..count].to_vec())?.interval);
            intervals.into_iter().any(|(low, high)| !(low..=high).contains(&truth))
        };
        let misses = (0..1_000).filter(ever_misses).count();
        assert!((10..=55).contains(&misses), "{truth}: {misses} of 1,000");
    }
}

#[test]
fn verdicts_follow_the_truth_and_outlast_a_checkpoint() {
    let mut random = Pcg32::seed_from_u64(2);
    let mut verdict = |speedup, count| {
        let mut pairs = pairs(speedup, count, &mut random);
        pairs[0].enforced = 0.0;
        Estimate::of(pairs).unwrap().verdict()
    };
    let verdicts = [verdict(0.03, 30), verdict(-0.05, 30), verdict(0.0, 200), verdict(0.5, 4)];
    assert_eq!(verdicts, [Verdict::Gain, Verdict::Harm, Verdict::NoEffect, Verdict::Unknown]);
    assert_eq!(Estimate::of([Arms::default(), Arms { enforced: f64::NAN, observed: 1.0 }]), None);
}

#[test]
fn each_pair_has_one_slot_of_each_kind_in_an_order_that_the_name_decides() {
    let order = |job| {
        let schedule = Schedule::new(JobKey::of(job), Duration::from_secs(1_200));
        assert_eq!(schedule.slot, Duration::from_secs(20));
        let first = schedule.slot_at(Duration::from_secs(1_800_000_000));
        let pair = |pair: u64| [0, 1].map(|slot| schedule.is_enforced(first + 2 * pair + slot));
        assert!((0..1_000).map(pair).all(|[a, b]| a != b));
        Vec::from_iter((0..1_000).map(|it| pair(it)[0]))
    };
    assert!((450..550).contains(&order("4711").into_iter().filter(|&it| it).count()));
    assert_ne!(order("4711"), order("4712"));
}

#[test]
fn the_meter_counts_whole_iterations_wherever_the_slot_cuts_them() {
    let mut random = Pcg32::seed_from_u64(3);
    let at = |micros: u64| Time::ZERO + Span::micros(micros);
    for _ in 0..200 {
        let (start, length) = (random.random_range(0..1_000), random.random_range(4_100..9_000));
        let mut meter = Meter::new(at(start), Span::micros(length));
        // Three unequal bursts in every millisecond.
        let bursts = (0..12)
            .flat_map(|it| [(0, 1), (90, 5), (200, 2)].map(|(t, kib)| (it * 1_000 + t, kib)));
        for (time, kib) in bursts.filter(|it| (start..start + length).contains(&it.0)) {
            meter.count(Bytes::kib(kib), true, at(time));
        }
        let (rate, iteration) = meter.finish(at(start + length));
        assert_eq!((rate.round(), iteration), (8_192e3, Some(8_192.0)));
    }
    let mut stream = Meter::new(at(0), Span::millis(1));
    (0..1_000).for_each(|time| stream.count(Bytes::new(50), false, at(time)));
    assert_eq!(stream.finish(at(1_000)), (50e6, None));
}
