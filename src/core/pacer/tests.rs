use super::*;
use crate::units::wire_bytes;
use proptest::prelude::*;

const MTU: Bytes = Bytes::kib(4);
const LINK: Rate = Rate::gbps(25.0);
const RTT: Span = Span::micros(10);
const LINE_RATE: Grant = Grant { rate: LINK, chunk: Bytes::kib(16), ..Grant::unlimited(LINK) };

fn pacer(slots: u32, grant: Grant) -> Pacer<usize> {
    let mut pacer = Pacer::new(Config { mtu: MTU, slots, wake_slack: Span::ZERO });
    pacer.set_grant(grant);
    pacer
}

fn write(size: Bytes) -> Demand {
    Demand { size, splittable: true, signalled: true }
}

/// What a pacer did over an empty path.
#[derive(Default)]
struct Log {
    posts: Vec<(Time, usize, Chunk)>,
    reports: Vec<Progress>,
    most_in_flight: Bytes,
    most_slots: usize,
    end: Time,
}

fn run(mut pacer: Pacer<usize>, mut cap: Cap, demands: &[Demand]) -> Log {
    demands.iter().enumerate().for_each(|(index, demand)| pacer.push(index, *demand));
    let (mut log, mut link_free, mut retired) = (Log::default(), Time::ZERO, 0);
    let mut completions = VecDeque::new();
    loop {
        let now = log.end;
        let wake = pacer.poll(now, &mut cap, |request, chunk| {
            link_free = link_free.max(now) + wire_bytes(chunk.len, MTU) / LINK;
            log.posts.push((now, *request, chunk));
            if chunk.signalled {
                completions.push_back((link_free + RTT, log.posts.len()));
            }
        });
        let Progress { sent, acked, .. } = pacer.progress();
        log.most_in_flight = log.most_in_flight.max(sent - acked);
        log.most_slots = log.most_slots.max(log.posts.len() - retired);
        if let Some((at, posts)) = completions.pop_front_if(|(at, _)| *at <= wake) {
            (log.end, retired) = (at, posts);
            log.reports.push(pacer.complete(at, Span::ZERO));
        } else if wake == Time::NEVER {
            return log;
        } else {
            log.end = wake;
        }
    }
}

fn goodput(grant: Grant, cap: Cap) -> f64 {
    let size = Bytes::mib(8);
    (size / run(pacer(128, grant), cap, &[write(size)]).end.since_zero()).as_gbps()
}

#[test]
fn rate_window_and_cap_each_set_the_goodput() {
    let near =
        |actual: f64, expected: f64| assert!((actual / expected - 1.0).abs() < 0.01, "{actual}");
    near(goodput(LINE_RATE, Cap::default()), 25.0 * 4096.0 / 4178.0);
    near(
        goodput(Grant { rate: Rate::gbps(5.0), ..LINE_RATE }, Cap::default()),
        5.0 * 4096.0 / 4178.0,
    );
    near(goodput(LINE_RATE, Cap::new(Rate::gbps(3.0))), 3.0);
    // A quarter of a packet per round trip.
    near(
        goodput(Grant { window: Bytes::kib(1), ..LINE_RATE }, Cap::default()),
        1024.0 * 8.0 / 10e3,
    );
}

#[test]
fn chunks_shrink_to_one_packet() {
    let chunk = |grant| pacer(8, grant).chunk();
    assert_eq!(chunk(LINE_RATE), Bytes::kib(16));
    assert_eq!(chunk(Grant { rate: LINK / 2.0, ..LINE_RATE }), Bytes::kib(8));
    assert_eq!(chunk(Grant { rate: LINK / 100.0, ..LINE_RATE }), MTU);
    assert_eq!(chunk(Grant { window: MTU, ..LINE_RATE }), MTU);
}

#[test]
fn an_rtt_leaves_out_the_flows_own_queue_and_line_rate_is_not_throttling() {
    for grant in [LINE_RATE, Grant { rate: Rate::UNLIMITED, ..LINE_RATE }] {
        let log = run(pacer(128, grant), Cap::default(), &[write(Bytes::mib(1))]);
        assert!(log.reports.iter().all(|report| report.sample.unwrap().rtt == RTT));
        assert_eq!(log.reports.last().unwrap().throttled, Span::ZERO);
    }
}

#[test]
fn a_late_poll_gives_no_sample_but_counts_the_bytes() {
    let mut pacer = pacer(8, LINE_RATE);
    pacer.admit(write(MTU), Time::ZERO, &mut Cap::default()).unwrap();
    let progress = pacer.complete(Time::ZERO + RTT * 6, RTT * 5);
    assert_eq!((progress.sample, progress.late_samples, progress.acked), (None, 1, MTU));
}

#[test]
fn the_fast_path_never_overtakes_the_queue_or_a_gate() {
    let (mut cap, gate) = (Cap::default(), Time::ZERO + RTT);
    let mut pacer = pacer(8, Grant { not_before: gate, ..LINE_RATE });
    assert_eq!(pacer.admit(write(MTU), Time::ZERO, &mut cap), None);
    pacer.push(0, write(MTU));
    assert_eq!(pacer.poll(Time::ZERO, &mut cap, |_, _| panic!("gated")), gate);
    assert_eq!(pacer.admit(write(MTU), gate, &mut cap), None);
}

#[test]
fn a_higher_rate_shortens_the_gap_under_way() {
    let mut cap = Cap::default();
    let mut pacer = pacer(8, Grant { rate: Rate::mbps(1.0), ..LINE_RATE });
    pacer.admit(write(MTU), Time::ZERO, &mut cap).unwrap();
    assert!(pacer.ready_at(&cap) > Time::ZERO + Span::millis(30));
    pacer.set_grant(LINE_RATE);
    assert!(pacer.ready_at(&cap) < Time::ZERO + Span::micros(1));
}

proptest! {
    #![proptest_config(crate::testing::seeded(256))]

    #[test]
    fn every_byte_goes_once_in_order_within_the_limits(
        demands in prop::collection::vec((0..200_000u64, any::<bool>(), any::<bool>()), 1..30),
        gbps in 0.05..30.0,
        window in 1..300_000u64,
        slots in 1..40u32,
    ) {
        let demands: Vec<_> = (demands.into_iter())
            .map(|(size, splittable, signalled)| Demand { size: Bytes::new(size), splittable, signalled })
            .collect();
        let grant = Grant { rate: Rate::gbps(gbps), window: Bytes::new(window), ..LINE_RATE };
        let log = run(pacer(slots, grant), Cap::default(), &demands);

        let (mut request, mut offset, mut wire) = (0, Bytes::ZERO, Bytes::ZERO);
        for &(at, index, chunk) in &log.posts {
            prop_assert_eq!((index, chunk.offset), (request, offset));
            prop_assert!(wire <= grant.rate * (at.since_zero() + MTU / LINK) + Bytes::new(64));
            wire += wire_bytes(chunk.len, MTU);
            offset += chunk.len;
            prop_assert!(chunk.last || demands[index].splittable);
            if chunk.last {
                prop_assert_eq!(offset, demands[index].size);
                prop_assert!(chunk.signalled || !demands[index].signalled);
                (request, offset) = (request + 1, Bytes::ZERO);
            }
        }
        prop_assert_eq!(request, demands.len());
        let largest = log.posts.iter().map(|post| post.2.len).max().unwrap_or_default();
        prop_assert!(log.most_in_flight < grant.window + largest);
        prop_assert!(log.most_slots <= slots as usize);
    }

    #[test]
    fn timers_fire_each_flows_last_deadline_in_order(
        sets in prop::collection::vec((0..6usize, 0..50u64), 0..200),
    ) {
        let (mut timers, mut last) = (Timers::default(), std::collections::BTreeMap::new());
        for (flow, at) in sets {
            timers.set(flow, Time::from_ticks(at));
            last.insert(flow, at);
            if at % 7 == 0 {
                prop_assert_eq!(Some(timers.earliest().ticks()), last.values().min().copied());
            }
        }
        let mut expected: Vec<_> = last.into_iter().map(|(flow, at)| (at, flow)).collect();
        expected.sort_unstable();
        let fired: Vec<_> = std::iter::from_fn(|| timers.pop_due(Time::from_ticks(50))).collect();
        prop_assert_eq!(fired, expected.iter().map(|due| due.1).collect::<Vec<_>>());
    }
}
