use super::*;
use std::collections::BTreeSet;
use std::net::Ipv4Addr;

const LINK: Rate = Rate::gbps(100.0);
const BASE_RTT: Span = Span::micros(10);
const MTU: Bytes = Bytes::kib(4);
const SPINES: u16 = 8;

fn address(number: u32) -> IpAddr {
    Ipv4Addr::from_bits(0x0a00_0000 + number).into()
}

fn steering(seed: u64) -> Steering {
    Steering::new(Paths { mode: Mode::Move, ..Paths::default() }, LINK, Span::millis(1), seed)
}

fn spine(label: Label) -> u16 {
    label.get() % SPINES
}

fn place(steering: &mut Steering, id: FlowId, own: u32, are_answered: bool) -> Label {
    let peer = address(9000 + id as u32);
    steering.place(id, Ends { own: address(own), peer, mtu: MTU }, Time::ZERO);
    loop {
        match steering.pop_action() {
            Some(Action::Take(_, label)) => return label,
            Some(Action::Trace(_, label)) if are_answered => {
                steering.on_trace(peer, label, address(spine(label).into()), Time::ZERO);
            }
            Some(_) => {}
            None => {
                let due = steering.deadline();
                steering.on_timer(due);
            }
        }
    }
}

#[test]
fn a_hosts_qps_and_a_racks_hosts_take_different_spines() {
    let mut host = steering(1);
    let mut of_qps: Vec<u16> = (0..16).map(|id| spine(place(&mut host, id, 5, true))).collect();
    of_qps.sort_unstable();
    assert_eq!(of_qps, [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7]);
    for step in [1, 2, 8, 256] {
        let first = |host: u32| spine(place(&mut steering(host.into()), 0, 1 + host * step, true));
        assert_eq!((0..8).map(first).collect::<BTreeSet<_>>().len(), 8, "a step of {step}");
    }
}

#[test]
fn silent_switches_soon_cost_a_connection_no_wait() {
    let mut host = steering(1);
    (0..100).for_each(|id| _ = place(&mut host, id, 5, false));
    host.place(100, Ends { own: address(5), peer: address(6), mtu: MTU }, Time::ZERO);
    assert!(matches!(host.pop_action(), Some(Action::Take(100, _))));
}

/// One flow on a made-up fabric.
struct Case {
    /// The share of the link that it gets, and its queue.
    speed: f64,
    queue: Span,
    /// What a probe meets on each spine, alone and behind a train.
    delay: fn(u16, bool) -> Span,
    /// It sends for so long in each millisecond.
    burst: Span,
}

const COLLIDING: Case = Case {
    speed: 0.5,
    queue: Span::micros(5),
    delay: |spine, has_train| if spine == 3 || !has_train { Span::ZERO } else { Span::micros(3) },
    burst: Span::micros(500),
};

/// Returns its first move and how long that took, and the packets of its trains.
fn run(case: Case, seed: u64) -> (Option<(Label, Span)>, u32) {
    let (mut steering, mut acked, step) = (steering(seed), Bytes::ZERO, Span::micros(2));
    let (mut reply, mut train, mut packets) = (None::<(Time, Label, Span)>, None, 0);
    place(&mut steering, 0, 2, true);
    steering.watch(0, MTU);
    for tick in 1..100_000 {
        let (now, phase) = (Time::ZERO + step * tick, step * (tick % 500));
        if phase <= case.burst {
            acked += LINK * case.speed * step;
            let backlog = if phase == case.burst { Bytes::ZERO } else { MTU };
            let sample = Some(crate::pacer::Sample { rtt: BASE_RTT + case.queue, size: MTU });
            let progress = Progress { sent: acked, acked, backlog, sample, ..Progress::default() };
            steering.on_progress(0, &progress, || Some(BASE_RTT), now);
        }
        if let Some((_, label, round_trip)) = reply.take_if(|&mut (at, ..)| at <= now) {
            steering.on_reply(0, label, round_trip, now);
        }
        steering.on_timer(now);
        match steering.pop_action() {
            Some(Action::Take(_, label)) => return (Some((label, step * tick)), packets),
            Some(Action::Train(_, label, count)) => {
                (train, packets) = (Some(label), packets + count)
            }
            Some(Action::Probe(_, label)) => {
                let delay = (case.delay)(spine(label), train.take() == Some(label));
                let round_trip = BASE_RTT + MTU / LINK + delay;
                reply = Some((now + round_trip, label, round_trip));
            }
            _ => {}
        }
    }
    (None, packets)
}

#[test]
fn a_colliding_flow_moves_to_the_one_free_path_in_its_jobs_pause() {
    for seed in 0..8 {
        let (label, took) = run(COLLIDING, seed).0.unwrap();
        let phase = took - Span::millis((took / Span::millis(1)) as u64);
        assert!(spine(label) == 3 && phase > COLLIDING.burst, "seed {seed}: {label:?} at {phase}");
    }
}

#[test]
fn a_flow_that_never_pauses_moves_all_the_same() {
    let (moved, _) = run(Case { burst: Span::secs(1), ..COLLIDING }, 1);
    assert_eq!(moved.map(|(label, _)| spine(label)), Some(3));
}

#[test]
fn flows_that_collide_move_at_different_times_and_none_waits_long() {
    for (burst, most) in [(COLLIDING.burst, Span::millis(5)), (Span::secs(1), Span::millis(8))] {
        let took = |seed| run(Case { burst, ..COLLIDING }, seed).0.unwrap().1;
        let mut times: Vec<Span> = (0..200).map(took).collect();
        times.sort_unstable();
        assert!(times[199] <= most, "bursts of {burst}: {}", times[199]);
        let together = times.chunk_by(|&early, &late| late - early < Span::micros(500));
        assert!(together.map(<[Span]>::len).max() < Some(130), "bursts of {burst}");
    }
}

#[test]
fn nothing_moves_that_has_nothing_to_gain() {
    assert_eq!(run(Case { speed: 0.95, ..COLLIDING }, 1), (None, 0), "at full speed");
    assert_eq!(run(Case { queue: Span::ZERO, ..COLLIDING }, 1), (None, 0), "under a cap");
    let at_the_receiver = Case { delay: |_, _| Span::micros(5), ..COLLIDING };
    assert_eq!(run(at_the_receiver, 1), (None, 0));
    let all_full = Case { delay: |_, has_train| Span::micros(3) * has_train.into(), ..COLLIDING };
    let (moved, packets) = run(all_full, 1);
    assert!(moved.is_none() && packets > 0);
    assert!(MTU * u64::from(packets) / LINK < Span::millis(200) / 100, "{packets} packets");
}

#[test]
fn the_trains_of_a_crowd_take_little_from_its_receiver() {
    let delay = |_, has_train: bool| Span::micros(3) * has_train.into();
    let (moved, packets) = run(Case { speed: 1.0 / 64.0, delay, ..COLLIDING }, 1);
    let delivered = LINK * (1.0 / 64.0) * Span::millis(100);
    assert!(moved.is_none() && MTU * u64::from(packets) * 100 < delivered, "{packets} packets");
}
