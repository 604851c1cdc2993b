//! Jobs' shares and priorities at a receiver's port, which their senders' rules alone ask for.

use std::time::Duration;

use super::stream::{Plan, Stream};
use super::{flow, lab, pass, shares};
use crate::harness::eventually;

/// How long claims and allotments, and then the algorithms, take to settle.
const SETTLING: u64 = 800;

fn job(job: &'static str, hosts: &[usize]) -> Vec<Stream> {
    hosts.iter().map(|&from| Plan { job, ..Plan::new(from, 0) }.start()).collect()
}

/// The first stream's part of the link, and the others' together.
fn parts(streams: &[Stream], micros: u64) -> (f64, f64) {
    pass(SETTLING);
    let shares = shares(streams, micros);
    println!("{shares:.3?}");
    (shares[0], shares[1..].iter().sum())
}

/// Without the rule the ratio is a third. The simulator's tests check it to within a tenth.
#[test]
fn one_host_with_a_share_of_two_outweighs_three() {
    let lab = lab("--cc swift --set fabric.hosts=5");
    lab.ok("rocecc set --device rxe1 --job large --share 2");
    let streams = Vec::from_iter(job("large", &[1]).into_iter().chain(job("small", &[2, 3, 4])));
    let (large, small) = parts(&streams, 1_000);
    assert!(large + small > 0.9 && (1.5..3.0).contains(&(large / small)), "{large} and {small}");
}

#[test]
fn a_receiver_allots_weights_to_all_its_senders_and_they_lapse_with_its_daemon() {
    let lab = lab("--cc swift");
    lab.ok("rocecc set --max-rate 1G; rocecc set --device rxe1 --job large --share 2");
    let _streams = (job("large", &[1]), job("small", &[2, 3]));
    let await_weights = |expected: [f64; 3]| {
        eventually("the weights", Duration::from_secs(10), || {
            [1, 2, 3].map(|it| flow(it).weight) == expected
        });
    };
    await_weights([2.0, 0.5, 0.5]);
    assert_eq!(lab.metric(0, "rocecc_feedback_dropped_total", &[]), 0.0);
    lab.daemon(0, "kill");
    await_weights([1.0; 3]);
}

#[test]
fn a_background_job_gives_way() {
    let lab = lab("--cc swift");
    lab.ok("rocecc set --job backup --priority background");
    let streams = Vec::from_iter(job("backup", &[1]).into_iter().chain(job("train", &[2])));
    let (background, normal) = parts(&streams, 1_000);
    assert!(normal > 4.0 * background && normal + background > 0.9, "{background} and {normal}");
}

#[test]
fn others_keep_the_queue_short_for_a_latency_job() {
    let lab = lab("--cc swift --set fabric.hosts=5");
    let pings = Plan { job: "rpc", pings: true, ..Plan::new(4, 0) }.start();
    let worst_round_trip = || {
        pass(SETTLING);
        pings.take_worst_round_trip();
        pass(1_000);
        pings.take_worst_round_trip()
    };
    let idle = worst_round_trip();
    let bulk = job("bulk", &[1, 2, 3]);
    let normal = worst_round_trip() / idle;
    lab.ok("rocecc set --device rxe4 --job rpc --priority latency");
    let favoured = worst_round_trip() / idle;
    let used: f64 = shares(&bulk, 300).iter().sum();
    println!(
        "idle {idle}; {normal:.2} times that when normal, {favoured:.2} for latency; bulk has {used:.2}"
    );
    assert!(favoured <= 2.0 && favoured < normal && used > 0.8);
}
