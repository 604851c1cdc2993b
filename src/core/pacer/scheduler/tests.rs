//! The scheduler on a virtual clock, over a link whose only queue is the sender's own.

use super::*;
use crate::units::wire_bytes;
use proptest::prelude::*;

const MTU: Bytes = Bytes::kib(4);
const LINK: Rate = Rate::gbps(25.0);
const RTT: Span = Span::micros(10);
const START: Time = Time::from_ticks(Span::secs(100).ticks());
const LINE_RATE: Grant = Grant { rate: LINK, chunk: Bytes::kib(16), ..Grant::unlimited(LINK) };

#[derive(Debug, Clone, Copy)]
struct Posted {
    at: Time,
    qp: usize,
    request: usize,
    chunk: Chunk,
}

struct Nic {
    now: Time,
    grants: Vec<Grant>,
    cap: Rate,
    has_room: bool,
    link_free: Time,
    posts: Vec<Posted>,
    unrung: usize,
    completions: VecDeque<(Time, usize)>,
    reports: Vec<(usize, Progress)>,
}

impl Driver<usize> for Nic {
    fn grant(&mut self, qp: usize) -> Option<Grant> {
        Some(self.grants[qp])
    }

    fn cap(&mut self) -> Rate {
        self.cap
    }

    fn has_room(&mut self, _: usize) -> bool {
        self.has_room
    }

    fn post(&mut self, qp: usize, request: &mut usize, chunk: Chunk) {
        self.link_free = self.link_free.max(self.now) + wire_bytes(chunk.len, MTU) / LINK;
        self.posts.push(Posted { at: self.now, qp, request: *request, chunk });
        self.completions.extend(chunk.signalled.then_some((self.link_free + RTT, qp)));
        self.unrung += 1;
    }

    fn ring_doorbell(&mut self, _: usize) {
        assert!(std::mem::take(&mut self.unrung) > 0);
    }

    fn report(&mut self, qp: usize, progress: Progress) {
        self.reports.push((qp, progress));
    }
}

struct Rig {
    scheduler: Scheduler<usize>,
    keys: Vec<FlowKey>,
    nic: Nic,
    requests: usize,
}

impl Rig {
    fn new(grants: &[Grant], cap: Rate) -> Self {
        let mut scheduler = Scheduler::default();
        let config = Config { mtu: MTU, slots: 256, wake_slack: Span::ZERO };
        let keys = (0..grants.len()).map(|qp| scheduler.add(qp, config)).collect();
        let nic = Nic {
            now: START,
            grants: grants.to_vec(),
            cap,
            has_room: true,
            link_free: START,
            posts: Vec::new(),
            unrung: 0,
            completions: VecDeque::new(),
            reports: Vec::new(),
        };
        Self { scheduler, keys, nic, requests: 0 }
    }

    fn alone(grant: Grant) -> Self {
        Self::new(&[grant], Rate::UNLIMITED)
    }

    /// Returns whether any of it went at once.
    fn submit(&mut self, qp: usize, work: Work) -> bool {
        let (request, now) = (self.requests, self.nic.now);
        self.requests += 1;
        self.scheduler.submit(self.keys[qp], request, work, now, &mut self.nic);
        assert_eq!(self.nic.unrung, 0);
        self.nic.posts.last().is_some_and(|post| post.request == request)
    }

    fn write(&mut self, qp: usize, size: Bytes) -> bool {
        self.submit(qp, Demand { size, splittable: true, signalled: true }.into())
    }

    fn run_until(&mut self, end: Time) {
        loop {
            let completion = self.nic.completions.front().map_or(Time::NEVER, |next| next.0);
            let next = completion.min(self.scheduler.deadline());
            if next >= end {
                self.nic.now = if end == Time::NEVER { self.nic.now } else { end };
                return;
            }
            self.nic.now = self.nic.now.max(next);
            if let Some((at, qp)) = self.nic.completions.pop_front_if(|_| completion == next) {
                self.scheduler.complete(self.keys[qp], at, Span::ZERO);
            }
            self.scheduler.run(self.nic.now, &mut self.nic);
            assert_eq!(self.nic.unrung, 0);
        }
    }

    fn wait(&mut self, span: Span) {
        self.run_until(self.nic.now + span);
    }

    fn sent(&self, qp: usize) -> Bytes {
        self.nic.posts.iter().filter(|post| post.qp == qp).map(|post| post.chunk.len).sum()
    }

    /// A flow that has been posting small requests in a hurry, and has credit left.
    fn on_credit() -> Self {
        let mut rig = Self::alone(LINE_RATE);
        (0..3).for_each(|_| assert!(rig.write(0, Bytes::new(600))));
        assert!(!rig.nic.posts[2].chunk.signalled, "it went on credit");
        rig
    }
}

#[test]
fn flows_share_a_cap_evenly_and_keep_to_it() {
    let mut rig = Rig::new(&[LINE_RATE; 3], Rate::gbps(3.0));
    (0..3).for_each(|qp| _ = rig.write(qp, Bytes::mib(8)));
    rig.wait(Span::millis(20));
    for qp in 0..3 {
        let gbps = (rig.sent(qp) / Span::millis(20)).as_gbps();
        assert!((gbps - 1.0).abs() < 0.02, "{gbps}");
    }
}

#[test]
fn credit_does_not_outlive_a_gate_a_grant_or_a_cap() {
    let size = Bytes::new(600);
    assert!(Rig::on_credit().write(0, size));

    let mut gated = Rig::on_credit();
    gated.nic.grants[0].not_before = START + RTT * 5;
    assert!(!gated.write(0, size));
    gated.run_until(Time::NEVER);
    assert_eq!(gated.nic.posts[3].at, START + RTT * 5);

    let mut slowed = Rig::on_credit();
    slowed.nic.grants[0].rate = Rate::mbps(1.0);
    assert!(!slowed.write(0, size));

    let mut capped = Rig::on_credit();
    capped.nic.cap = Rate::mbps(1.0);
    assert!(!(capped.write(0, size) && capped.write(0, size)));
}

#[test]
fn what_went_on_credit_is_reported_with_the_next_request() {
    let mut rig = Rig::on_credit();
    rig.write(0, Bytes::kib(64));
    rig.run_until(Time::NEVER);
    assert_eq!(rig.nic.reports.last().unwrap().1.acked, rig.sent(0));
}

#[test]
fn no_gate_holds_a_flow_for_good() {
    let mut far = Rig::alone(Grant { not_before: Time::NEVER, ..LINE_RATE });
    far.write(0, Bytes::mib(1));
    far.run_until(Time::NEVER);
    assert_eq!((far.nic.posts[0].at, far.sent(0)), (START + MAX_GATE, Bytes::mib(1)));

    let mut receding = Rig::alone(Grant { not_before: START + Span::secs(2), ..LINE_RATE });
    receding.write(0, Bytes::mib(1));
    for _ in 0..6 {
        receding.wait(Span::secs(1));
        receding.nic.grants[0].not_before = receding.nic.now + Span::secs(2);
        receding.scheduler.reconsider_all(receding.nic.now, &mut receding.nic);
    }
    assert_eq!((receding.nic.posts[0].at, receding.sent(0)), (START + MAX_GATE, Bytes::mib(1)));
}

#[test]
fn control_messages_pass_the_data_that_has_used_up_the_cap() {
    let gated = Grant { not_before: START + Span::secs(1), ..LINE_RATE };
    let mut rig = Rig::new(&[LINE_RATE, LINE_RATE, gated], Rate::gbps(1.0));
    rig.write(0, Bytes::mib(64));
    for _ in 0..300 {
        rig.wait(Span::micros(150));
        assert!(rig.write(1, Bytes::new(64)) && rig.write(2, Bytes::new(64)));
    }
    assert!(!rig.write(0, Bytes::new(64)), "a QP keeps its order");
}

#[test]
fn a_stream_of_small_messages_gets_no_more_than_its_cap() {
    let mut rig = Rig::new(&[LINE_RATE], Rate::mbps(100.0));
    while rig.nic.now < START + Span::millis(50) {
        while !rig.scheduler.holds_work() {
            rig.write(0, Bytes::new(64));
        }
        rig.wait(Span::micros(1));
    }
    let ratio = (rig.sent(0) / Span::millis(50)) / Rate::mbps(100.0);
    assert!((0.98..1.04).contains(&ratio), "{ratio}");
}

#[test]
fn a_window_of_reads_fits_the_places_that_the_nic_has_for_them() {
    let window = Bytes::kib(128);
    for (places, chunk) in [(1, window), (4, window / 4), (16, LINE_RATE.chunk)] {
        let mut rig = Rig::alone(Grant { window, ..LINE_RATE });
        let demand = Demand { size: Bytes::mib(1), splittable: true, signalled: true };
        rig.submit(0, Work { demand, concurrency: NonZeroU8::new(places) });
        rig.run_until(Time::NEVER);
        assert!(rig.nic.posts.iter().all(|post| post.chunk.len == chunk), "{places}");
    }
}

#[test]
fn the_daemon_hears_of_a_start_and_of_each_poll_once() {
    let mut rig = Rig::alone(Grant { rate: Rate::UNLIMITED, ..LINE_RATE });
    for _ in 0..3 {
        rig.write(0, MTU);
        rig.nic.now += Span::micros(2);
    }
    assert_eq!(rig.nic.reports.len(), 1);
    for (at, qp) in std::mem::take(&mut rig.nic.completions) {
        rig.scheduler.complete(rig.keys[qp], at, Span::ZERO);
    }
    rig.scheduler.run(START + RTT * 2, &mut rig.nic);
    let [_, (_, last)] = rig.nic.reports[..] else { panic!("{:?}", rig.nic.reports) };
    assert_eq!((last.acked, last.sample.unwrap().rtt), (MTU * 3, RTT));
}

#[test]
fn a_poll_finds_a_better_grant_before_the_old_deadline() {
    let mut rig = Rig::alone(Grant { rate: Rate::mbps(1.0), ..LINE_RATE });
    rig.write(0, MTU * 2);
    rig.wait(RTT * 2);
    rig.nic.grants[0] = LINE_RATE;
    rig.scheduler.run(rig.nic.now, &mut rig.nic);
    assert_eq!(rig.sent(0), MTU * 2);
}

#[test]
fn a_flow_without_room_waits_to_be_reconsidered() {
    let mut rig = Rig::alone(LINE_RATE);
    rig.nic.has_room = false;
    assert!(!rig.write(0, MTU) && rig.scheduler.deadline() == Time::NEVER);
    rig.nic.has_room = true;
    rig.scheduler.reconsider(rig.keys[0], START, &mut rig.nic);
    assert_eq!(rig.sent(0), MTU);
}

#[test]
fn exempt_flows_send_all_at_once_and_removed_ones_nothing() {
    let mut rig = Rig::new(&[LINE_RATE; 3], Rate::mbps(1.0));
    (0..3).for_each(|qp| _ = rig.write(qp, Bytes::mib(1)));
    rig.scheduler.exempt(rig.keys[0], START, &mut rig.nic);
    assert_eq!((rig.sent(0), rig.sent(1)), (Bytes::mib(1), Bytes::ZERO));
    assert_eq!(rig.scheduler.remove(rig.keys[1]), [1]);
    rig.scheduler.exempt_all(|_| 0);
    rig.scheduler.reconsider_all(START, &mut rig.nic);
    assert_eq!((rig.sent(1), rig.sent(2)), (Bytes::ZERO, Bytes::mib(1)));
    assert!(!rig.scheduler.holds_work());
}

proptest! {
    #![proptest_config(crate::testing::seeded(256))]

    #[test]
    fn every_byte_of_every_flow_goes_once_and_in_order_whatever_the_limits_do(
        steps in prop::collection::vec(
            (0..3usize, 0..17u32, any::<bool>(), 0..3u64, 0..12u8, 1..200_000u64), 1..60),
    ) {
        let mut rig = Rig::new(&[LINE_RATE; 3], Rate::UNLIMITED);
        let mut sizes = Vec::new();
        for (qp, magnitude, signalled, pause, change, amount) in steps {
            let now = rig.nic.now;
            match change {
                0 => rig.nic.grants[qp].window = Bytes::new(amount),
                1 => rig.nic.grants[qp].rate = Rate::mbps(amount as f64 / 8.0 + 10.0),
                2 => rig.nic.grants[qp].not_before = now + Span::nanos(amount),
                3 => rig.nic.cap = Rate::mbps(amount as f64 / 8.0 + 10.0),
                _ => {}
            }
            let size = Bytes::new(amount % (1 << magnitude));
            rig.submit(qp, Demand { size, splittable: amount % 4 > 0, signalled }.into());
            sizes.push((qp, size));
            rig.wait(Span::micros(pause * pause * pause));
        }
        rig.run_until(Time::NEVER);
        prop_assert!(!rig.scheduler.holds_work());
        for qp in 0..3 {
            let mut posts = rig.nic.posts.iter().filter(|post| post.qp == qp);
            for (request, &(_, size)) in sizes.iter().enumerate().filter(|(_, own)| own.0 == qp) {
                let mut offset = Bytes::ZERO;
                for post in posts.by_ref() {
                    prop_assert_eq!((post.request, post.chunk.offset), (request, offset));
                    offset += post.chunk.len;
                    if post.chunk.last {
                        break;
                    }
                }
                prop_assert_eq!(offset, size);
            }
            prop_assert!(posts.next().is_none());
        }
    }
}
