use std::collections::BTreeSet;
use std::net::IpAddr;

use rand::{Rng, SeedableRng};
use rand_pcg::Pcg32;

use super::*;
use crate::cc::Path;
use crate::paths::Tally;
use crate::units::{Bytes, Rate, Span, Time};

fn ip(kind: u8, number: usize) -> IpAddr {
    IpAddr::from([10, 0, kind, number as u8])
}

/// An exam across three switches, on a path that loses the probes for which `loses` says so.
/// Returns what it found, and the times of its traces to the second switch.
fn examine(
    budget: &mut TraceBudget,
    now: &mut Time,
    loses: impl Fn(u16) -> bool,
) -> (Examined, Vec<Time>) {
    let pace =
        Pace { probe_gap: Span::millis(1), patience: Span::millis(50), trace_gap: Span::secs(1) };
    let (mut exam, mut peer, mut traces) = (Exam::new(1, pace, *now), Count::default(), Vec::new());
    while exam.deadline() != Time::NEVER {
        *now = exam.deadline().max(*now);
        while let Some((probe, hop_limit)) = exam.pop_probe(budget, *now) {
            traces.extend((hop_limit == 2).then_some(*now));
            match hop_limit {
                2.. if loses(probe.number) => {}
                1..=3 => exam.on_expiry(ip(1, hop_limit.into()), *now),
                _ => peer.take(probe).into_iter().for_each(|answer| exam.on_answer(answer, *now)),
            }
        }
    }
    (exam.finish(), traces)
}

#[test]
fn an_exam_counts_gaps_and_traces_no_faster_than_linux_answers() {
    let (budget, now) = (&mut TraceBudget::default(), &mut (Time::ZERO + Span::secs(9)));
    let (lossy, _) = examine(budget, now, |number| matches!(number, 20 | 100..=130 | 200));
    let switches = [1, 2, 3].map(|it| Some(ip(1, it))).into();
    assert_eq!(lossy, Examined { switches, is_complete: true, probes: 256, gaps: 3 });
    let (silent, _) = examine(budget, now, |_| true);
    assert_eq!(silent, Examined { switches: vec![Some(ip(1, 1))], ..Examined::default() });
    let traces =
        Vec::from_iter((0..30).flat_map(|round| examine(budget, now, |_| round % 2 == 0).1));
    for count in 6..traces.len() {
        assert!(
            traces.windows(count + 1).all(|it| it[count] - it[0] >= Span::secs(count as u64 - 5))
        );
    }
}

const SPINES: usize = 4;

fn found(racks: usize, bad: &[(Fault, usize, usize)], switches_answer: bool) -> Vec<FaultyLink> {
    found_among_old_exams(racks, bad, switches_answer, (0, 0))
}

/// One host in each rack, with four paths over each spine to every other. `bad` has each faulty
/// trunk's rack and spine. The first `old` paths to each peer were examined when only the first
/// `old_faults` had begun.
fn found_among_old_exams(
    racks: usize,
    bad: &[(Fault, usize, usize)],
    switches_answer: bool,
    (old, old_faults): (usize, usize),
) -> Vec<FaultyLink> {
    let path = |from: usize, to: usize, number: usize| {
        let spine = number % SPINES;
        let (bad, age_s) = if number < old { (&bad[..old_faults], 60.0) } else { (bad, 5.0) };
        let fault_at = |rack| bad.iter().find(|it| (it.1, it.2) == (rack, spine)).map(|it| it.0);
        let has = |fault| [from, to].iter().any(|&rack| fault_at(rack) == Some(fault));
        let reached = [from, to]
            .iter()
            .position(|&it| fault_at(it) == Some(Fault::Silent))
            .map_or(3, |it| it + 1);
        let switches =
            [ip(1, from), ip(2, spine), ip(1, to)].map(|it| switches_answer.then_some(it));
        let is_complete = reached == 3;
        let examined = Examined {
            switches: switches[..if switches_answer || is_complete { reached } else { 0 }].into(),
            is_complete,
            probes: 256 * u16::from(is_complete),
            gaps: 5 * u16::from(has(Fault::Lossy) && is_complete),
        };
        let (relative_time, slowdown) = if has(Fault::Slow) { (1.8, 4.5) } else { (1.0, 1.2) };
        PathState {
            peer: ip(0, to),
            source_port: number as u16,
            posts: 9,
            relative_time: Some(relative_time),
            slowdown: Some(slowdown),
            has_stalled: !is_complete,
            age_s,
            examined,
        }
    };
    let survey = |from: usize| {
        let others = || (0..racks).filter(move |&to| to != from);
        let speed = |to| PeerSpeed { peer: ip(0, to), paths: 16, slowdown: 1.2, load: 0.9 };
        let paths = others().flat_map(|to| (0..16).map(move |number| path(from, to, number)));
        (
            [ip(0, from)],
            Survey { peers: others().map(speed).collect(), paths: paths.collect(), waiting: 0 },
        )
    };
    let surveys = Vec::from_iter((0..racks).map(survey));
    locate(&Vec::from_iter(surveys.iter().map(|(addresses, survey)| Surveyed {
        addresses,
        survey,
        port_load: 0.0,
    })))
}

const FAULTS: [Fault; 3] = [Fault::Silent, Fault::Lossy, Fault::Slow];

#[test]
fn any_two_faulty_trunks_are_named_and_no_other() {
    let mut random = Pcg32::seed_from_u64(1);
    for _ in 0..300 {
        let mut draw = || {
            (
                FAULTS[random.random_range(0..3)],
                random.random_range(0..5),
                random.random_range(0..SPINES),
            )
        };
        let bad = [draw(), draw()];
        if (bad[0].1, bad[0].2) != (bad[1].1, bad[1].2) {
            let links = found(5, &bad, true);
            let is_named = |&(fault, rack, spine): &_| {
                links.iter().any(|it| {
                    (it.fault, it.is_certain) == (fault, true)
                        && it.switches == [ip(1, rack), ip(2, spine)]
                })
            };
            assert!(links.len() == 2 && bad.iter().all(is_named), "{bad:?}: {links:?}");
        }
    }
}

#[test]
fn a_trunk_is_named_although_it_was_found_sound_before_it_failed() {
    for fault in [Fault::Silent, Fault::Lossy] {
        for bad in [&[(fault, 0, 1)][..], &[(fault, 0, 1), (fault, 2, 3)]] {
            let links = found_among_old_exams(3, bad, true, (2 * SPINES, bad.len() - 1));
            let mut named = Vec::from_iter(links.into_iter().map(|it| (it.switches, it.fault)));
            named.sort_by_key(|(switches, _)| switches.clone());
            let expected = bad.iter().map(|it| (vec![ip(1, it.1), ip(2, it.2)], fault));
            assert_eq!(named, Vec::from_iter(expected));
        }
    }
}

#[test]
fn stalled_paths_to_one_peer_do_not_take_all_the_exams() {
    let (mut evidence, mut random) = (Evidence::default(), Pcg32::seed_from_u64(1));
    let (now, mtu) = (Time::ZERO + Span::secs(99), Bytes::kib(4));
    let idle = Path { link_rate: Rate::gbps(400.0), base_rtt: Span::micros(9), mtu, chunk: mtu };
    let stalled = Tally { is_silent: true, ..Tally::default() };
    for peer in 0..4 {
        evidence.add(ip(0, peer), &[(); 16].map(|()| (random.random(), stalled)), &idle, now);
    }
    let examine = |_| {
        let path = evidence.worst_suspect(now).unwrap();
        evidence.record(path, now, Examined::default());
        path.0
    };
    assert_eq!(BTreeSet::from_iter((0..16).map(examine)).len(), 4);
}

#[test]
fn paths_whose_acks_wait_at_a_slow_trunk_name_no_other_of_its_rack() {
    // Seven hosts send to rack 0. Four have data on the slow trunk, to spine 0, and three only ACKs.
    let survey = |from: usize| {
        let switches = [ip(1, from), ip(2, usize::from(from > 4)), ip(1, 0)].map(Some).into();
        let path = PathState {
            peer: ip(0, 0),
            source_port: 1,
            posts: 25,
            relative_time: Some(1.5),
            slowdown: Some(30.0),
            has_stalled: false,
            age_s: 1.0,
            examined: Examined { switches, is_complete: true, probes: 256, gaps: 0 },
        };
        let speed = PeerSpeed { peer: ip(0, 0), paths: 16, slowdown: 1.2, load: 0.9 };
        Survey { peers: vec![speed], paths: vec![path], waiting: 0 }
    };
    let surveys = Vec::from_iter((1..=7).map(survey));
    let surveyed = |survey| Surveyed { addresses: &[], survey, port_load: 0.0 };
    let links = locate(&Vec::from_iter(surveys.iter().map(surveyed)));
    assert_eq!(Vec::from_iter(links.iter().map(|it| &it.switches[..])), [[ip(1, 0), ip(2, 0)]]);
}

#[test]
fn what_cannot_be_told_apart_is_named_together() {
    let [link] = &found(2, &[(Fault::Lossy, 0, 1)], true)[..] else { panic!("not one link") };
    assert_eq!((&link.switches[..], link.is_certain), (&[ip(1, 0), ip(1, 1), ip(2, 1)][..], false));
    for fault in FAULTS {
        let [link] = &found(3, &[(fault, 0, 1)], false)[..] else {
            panic!("{fault}: not one link")
        };
        assert!(link.switches.is_empty() && link.hosts.is_empty() && !link.is_certain);
        assert!(link.paths.iter().all(|it| it.2.is_some_and(|port| port % 4 == 1)));
    }
}
