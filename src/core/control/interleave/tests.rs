use super::*;
use crate::control::Policy;
use crate::control::tests::Rig;
use crate::units::Rate;

const RTT: Span = Span::micros(10);
const CHUNK: Bytes = Bytes::kib(16);

fn rig(interleave: Interleave, clock: Span) -> Rig {
    let mut rig = Rig::new(Settings { interleave, ..Settings::new(Rate::gbps(25.0)) });
    rig.wait(clock);
    rig
}

/// A phase of `chunks`, one per RTT, and then a silence.
fn iterate(rig: &mut Rig, flow: FlowId, chunks: u64, pause: Span) {
    rig.deliver(flow, Bytes::ZERO, RTT, CHUNK * chunks);
    for left in (0..chunks).rev() {
        rig.wait(RTT);
        rig.deliver(flow, CHUNK, RTT, CHUNK * left);
    }
    rig.wait(pause);
}

/// Carries what `from` has announced so far to `to`.
fn relay(from: &mut Rig, to: &mut Rig) {
    for output in from.seen.extract_if(.., |output| matches!(output, Output::Announce(_))) {
        let Output::Announce(bytes) = output else {
            continue;
        };
        assert!(to.controller.on_announcement(&bytes, to.now));
    }
    to.wait(Span::ZERO);
}

fn class(rig: &Rig) -> Option<u8> {
    rig.seen.iter().find_map(|output| match output {
        Output::Class(_, class) => Some(*class),
        _ => None,
    })
}

#[test]
fn a_period_is_learnt_from_traffic_and_irregular_traffic_has_none() {
    let mut rig = rig(Interleave::Off, Span::ZERO);
    let flow = rig.add("job", Policy::default());
    (0..4).for_each(|_| iterate(&mut rig, flow, 20, Span::micros(300)));
    let rhythm =
        Rhythm { period: Span::micros(500), communication: Span::micros(200), bytes: CHUNK * 20 };
    assert_eq!(rig.controller.rhythm(0), Some(rhythm));
    for chunks in [5, 40, 12] {
        iterate(&mut rig, flow, chunks, Span::micros(300));
    }
    assert_eq!(rig.controller.rhythm(0), None);
}

#[test]
fn jobs_get_distinct_classes_and_a_job_has_one_on_every_host() {
    let [mut a, mut b, mut late] = [0, 5, 77].map(|s| rig(Interleave::Priority, Span::secs(s)));
    a.add("a", Policy::default());
    b.add("b", Policy::default());
    relay(&mut a, &mut b);
    relay(&mut b, &mut a);
    a.wait(Span::millis(1));
    b.wait(Span::millis(1));
    assert!(class(&a).is_some() && class(&b).is_some() && class(&a) != class(&b));

    for (early, name) in [(&mut a, "a"), (&mut b, "b")] {
        early.seen.retain(|output| matches!(output, Output::Class(..)));
        late.seen.clear();
        late.add(name, Policy::default());
        relay(&mut late, early);
        relay(early, &mut late);
        late.wait(Span::millis(1));
        assert_eq!(class(&late), class(early));
    }
}

#[test]
fn a_slot_means_the_same_on_a_clock_that_is_hours_apart() {
    let slot_at = |now: Time| slots::Slot {
        ready: now - RTT,
        start: now + RTT * 3,
        length: RTT * 9,
        begun: false,
    };
    let (here, there) = (Time::ZERO + Span::secs(1), Time::ZERO + Span::secs(90_000));
    let job = JobKey::of("train");
    let bytes = Announcement { job, news: News::Slot(slot_at(here)) }.to_bytes(here);
    assert_eq!(
        Announcement::parse(&bytes, there),
        Some(Announcement { job, news: News::Slot(slot_at(there)) })
    );
    assert_eq!(Announcement::parse(&bytes[..bytes.len() - 1], there), None);
}
