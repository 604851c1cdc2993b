//! Seeded runs of the sender, the mailbox and the handshake, with events in random order.

use super::*;
use crate::pacer::{Chunk, Sharing};
use crate::units::{Rate, Span, Time};
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg32;
use std::collections::VecDeque;
use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

const LANES: usize = 4;

/// Bytes of a request that are pushed and not acknowledged.
#[derive(Debug)]
struct Piece {
    request: usize,
    bytes: Range<u64>,
    post: Option<Post>,
}

/// The QPs under a sender. Each completes in order, and fails for good.
#[derive(Default)]
struct Wire {
    shapes: Vec<Shape>,
    pieces: Vec<Piece>,
    /// `None` is a probe.
    queues: [VecDeque<Option<Post>>; LANES + 1],
    has_failed: [bool; LANES + 1],
    finished: usize,
    overtakings: usize,
    failed_posts: usize,
}

fn draw_shape(random: &mut Pcg32) -> Shape {
    let verb = [Verb::Write, Verb::Write, Verb::Write, Verb::Read, Verb::Other];
    let immediate = [Immediate::Untouched, Immediate::Restored, Immediate::Withheld];
    let verb = verb[random.random_range(0..verb.len())];
    let size = random.random_range(TAIL.get()..5 * LARGE.get());
    let start = random.random_range(0..16 * LARGE.get());
    Shape {
        verb,
        size: Bytes::new(size),
        destination: (start, start + size),
        immediate: immediate[if verb == Verb::Write { random.random_range(0..3) } else { 0 }],
        is_fenced: random.random_ratio(1, 10),
    }
}

/// As the pacer cuts it, which leaves room for a tail.
fn draw_chunk(shape: &Shape, offset: Bytes, random: &mut Pcg32) -> Chunk {
    let (len, rest) = (Bytes::kib(random.random_range(4..100)), shape.size - offset);
    let last = shape.verb == Verb::Other || len + TAIL > rest;
    let next = random.random_bool(0.7).then_some(LARGE);
    let sharing = Sharing {
        nic_wait: Span::micros(random.random_range(0..20)),
        flows: random.random_range(0..20),
        keeps_lane: random.random_ratio(1, 8),
    };
    let len = if last { rest } else { len };
    Chunk { offset, len, last, signalled: random.random(), next, sharing }
}

impl Wire {
    fn take_actions(&mut self, sender: &mut Sender, now: Time) {
        while let Some(action) = sender.pop_action() {
            match action {
                Action::Post(post) => self.post(post),
                Action::Probe(lane, _) => self.queues[lane].push_back(None),
                Action::Move(Move { lane, .. }) => sender.note_move(lane, now),
                Action::Finish => {
                    assert!(self.pieces.iter().all(|piece| piece.request > self.finished));
                    self.finished += 1;
                }
            }
        }
    }

    fn post(&mut self, post: Post) {
        let (request, start) = (post.request as usize, post.chunk.offset.get());
        let bytes = start..start + post.chunk.len.get();
        let is_next = |it: &Piece| it.request == request && it.bytes.start == start;
        let index = self.pieces.iter().position(is_next).expect("these bytes are due");
        let piece = &mut self.pieces[index];
        assert!(piece.post.replace(post).is_none() && bytes.end <= piece.bytes.end);
        let rest = bytes.end..std::mem::replace(&mut piece.bytes, bytes).end;
        if !rest.is_empty() {
            self.pieces.insert(index + 1, Piece { request, bytes: rest, post: None });
        }
        assert!(post.lane == OWN || !post.chunk.last, "only the program's QP ends a request");
        for earlier in &self.pieces[..index] {
            if earlier.post.is_none_or(|it| it.lane != post.lane) {
                self.check_overtaking(&self.pieces[index], earlier);
                self.overtakings += 1;
            }
        }
        self.queues[post.lane].push_back(Some(post));
    }

    fn check_overtaking(&self, later: &Piece, earlier: &Piece) {
        let [(shape, from, to), (other, other_from, other_to)] = [later, earlier].map(|piece| {
            let shape = self.shapes[piece.request];
            (shape, shape.destination.0 + piece.bytes.start, shape.destination.0 + piece.bytes.end)
        });
        assert!(shape.verb == other.verb && shape.verb != Verb::Other);
        assert!(shape.size >= LARGE && other.size >= LARGE);
        assert!(from >= other_to || other_from >= to, "{later:?} overlaps {earlier:?}");
        assert!(!shape.is_fenced || later.bytes.start > 0);
        if let Some(tail) = later.post.filter(|post| post.chunk.last) {
            assert_eq!(shape.immediate, Immediate::Withheld);
            let mark = earlier.post.and_then(|post| post.mark).expect("the receiver can await it");
            assert!(mark < tail.descriptor.unwrap().marks);
        }
    }

    /// Returns how many signals the scheduler gets.
    fn complete(&mut self, lane: LaneId, sender: &mut Sender, now: Time) -> u32 {
        let has_failed = self.has_failed[lane];
        match self.queues[lane].pop_front() {
            None => {}
            Some(None) => sender.complete_probe(lane, has_failed, now),
            Some(Some(post)) => {
                let index = self.pieces.iter().position(|it| it.post == Some(post)).unwrap();
                self.pieces[index].post = None;
                self.failed_posts += usize::from(has_failed);
                if !has_failed {
                    self.pieces.remove(index);
                }
                return sender.complete(post.id, has_failed, now);
            }
        }
        0
    }
}

#[test]
fn a_sender_keeps_the_order_of_verbs_whichever_lanes_are_slow_or_fail() {
    const REQUESTS: usize = 40;
    let (mut overtakings, mut failed_posts) = (0, 0);
    for seed in 0..300 {
        let mut random = Pcg32::seed_from_u64(seed);
        let shapes = Vec::from_iter((0..REQUESTS).map(|_| draw_shape(&mut random)));
        let mut wire = Wire { shapes, ..Wire::default() };
        let mut sender = Sender::new(LANES, Rate::gbps(100.0));
        let (mut now, mut request, mut offset, mut signals) = (Time::ZERO, 0, Bytes::ZERO, 0);
        let window = 1 << random.random_range(1..7);
        while wire.finished < REQUESTS {
            now += Span::micros(random.random_range(0..20));
            assert!(now < Time::ZERO + Span::micros(1_000_000), "seed {seed} hangs");
            let lane = random.random_range(0..=LANES);
            let is_busy = lane != OWN && !wire.queues[lane].is_empty();
            wire.has_failed[lane] |= is_busy && random.random_ratio(1, 30);
            let has_room = wire.pieces.len() < window && sender.has_room(2 * MAX_POSTS);
            if request < REQUESTS && has_room && random.random() {
                let shape = wire.shapes[request];
                let chunk = draw_chunk(&shape, offset, &mut random);
                let end = offset + chunk.len;
                wire.pieces.push(Piece { request, bytes: offset.get()..end.get(), post: None });
                sender.push(&shape, chunk, now);
                signals += u32::from(chunk.signalled);
                (request, offset) =
                    if chunk.last { (request + 1, Bytes::ZERO) } else { (request, end) };
            } else {
                signals -= wire.complete(lane, &mut sender, now);
            }
            if sender.deadline() <= now {
                sender.on_timer(now);
            }
            wire.take_actions(&mut sender, now);
            assert!(wire.finished <= request && wire.pieces.len() <= MAX_POSTS);
            assert_eq!(sender.awaited(), signals);
        }
        assert!(sender.is_idle() && wire.pieces.is_empty());
        overtakings += wire.overtakings;
        failed_posts += wire.failed_posts;
    }
    assert!(overtakings > 1000 && failed_posts > 100, "{overtakings} {failed_posts}");
}

#[test]
fn a_connection_that_keeps_to_one_lane_probes_the_others_now_and_then() {
    let (mut sender, mut probes) = (Sender::new(LANES, Rate::mbps(10.0)), [0; LANES + 1]);
    let (destination, immediate) = ((0, LARGE.get()), Immediate::Untouched);
    let shape = Shape { verb: Verb::Write, size: LARGE, destination, immediate, is_fenced: false };
    for tenth in 0..70 {
        let now = Time::ZERO + Span::millis(100 * tenth);
        sender.push(&shape, Chunk { next: Some(LARGE), ..Chunk::whole(LARGE, true) }, now);
        while let Some(action) = sender.pop_action() {
            match action {
                Action::Post(post) => _ = sender.complete(post.id, false, now + Span::millis(1)),
                Action::Probe(lane, _) => {
                    probes[lane] += 1;
                    sender.complete_probe(lane, false, now + Span::millis(1));
                }
                _ => {}
            }
        }
    }
    assert_eq!(probes, [0, 1, 4, 4, 4]);
}

fn memory(descriptors: u32) -> Vec<AtomicU32> {
    (0..Mailbox::words(descriptors)).map(|_| AtomicU32::new(0)).collect()
}

fn deliver(note: Note, from: Mailbox, to: Mailbox) {
    for word in 0..note.len / 4 {
        to.0[note.to / 4 + word].store(from.0[note.from / 4 + word].load(Relaxed), Relaxed);
    }
}

#[test]
fn a_mailbox_gives_each_tail_its_own_descriptor_or_none() {
    const ROOM: u32 = 8;
    let (near, far, mut random) = (memory(0), memory(ROOM), Pcg32::seed_from_u64(1));
    let (near, far, mut unpolled) = (Mailbox(&near), Mailbox(&far), VecDeque::new());
    for nth in (0..2000).map(|step: u32| step.wrapping_sub(1000)) {
        let descriptor = Descriptor { len: random.random_range(1..1 << 31), marks: nth };
        let descriptor = random.random_bool(0.6).then_some(descriptor);
        if let Some(it) = descriptor {
            deliver(near.send_descriptor(random.random(), nth, it, ROOM), near, far);
        }
        unpolled.push_back((nth, descriptor));
        while unpolled.len() == ROOM as usize || random.random_ratio(1, 3) {
            let Some((nth, sent)) = unpolled.pop_front() else { break };
            assert_eq!(far.take_descriptor(nth), sent);
        }
    }
    assert_eq!(near.take_descriptor(0), None);
}

#[test]
fn a_message_has_landed_just_when_all_of_its_marks_have() {
    for first in [0, u32::MAX / 2 - 500, u32::MAX - 500] {
        let (near, far, mut random) = (memory(0), memory(0), Pcg32::seed_from_u64(first.into()));
        let (near, far) = (Mailbox(&near), Mailbox(&far));
        let number = |step: usize| first.wrapping_add(step as u32);
        let send = |mark: u32| near.send_mark(mark, mark);
        (1..=MAX_POSTS as u32).for_each(|back| deliver(send(first.wrapping_sub(back)), near, far));
        let (mut under_way, mut sent, mut asked, mut known) = (Vec::new(), 0, 0, first);
        while sent < 2000 {
            let oldest = under_way.first().map_or(sent, |&(step, _)| step);
            if random.random_ratio(1, 40) {
                // A receiver may be far behind.
                asked = random.random_range(asked..=sent);
            }
            assert_eq!(far.has_landed(&mut known, number(asked)), asked <= oldest);
            if sent - oldest < MAX_POSTS && (under_way.is_empty() || random.random_bool(0.6)) {
                under_way.push((sent, send(number(sent))));
                sent += 1;
            } else {
                deliver(under_way.remove(random.random_range(0..under_way.len())).1, near, far);
            }
        }
    }
}

fn terms(nonce: u32) -> Terms {
    let lanes = (1..=nonce % 17).map(|lane| nonce * 100 + lane).collect();
    Terms { lanes, address: 4096, key: nonce, descriptors: 8, withholds: nonce > 1 }
}

fn end(nonce: u32) -> Handshake {
    Handshake::new(&terms(nonce), NonZeroU32::new(nonce).unwrap())
}

/// Both ends repeat their offers, which come late, twice or never.
fn exchange(ends: &mut [Handshake; 2], mut under_way: Vec<(usize, Offer)>, seed: u64) {
    let mut random = Pcg32::seed_from_u64(seed);
    while ends.iter().any(Handshake::is_open) || !under_way.is_empty() {
        let from = random.random_range(0..2);
        if ends[from].is_open() && random.random_ratio(1, 4) {
            under_way.push((1 - from, ends[from].offer()));
        } else if !under_way.is_empty() {
            let (to, offer) = under_way.swap_remove(random.random_range(0..under_way.len()));
            under_way.extend(random.random_ratio(1, 5).then_some((to, offer)));
            if random.random_bool(0.7) {
                let (answer, moves) = ends[to].receive(Offer::parse(&offer.to_bytes()).unwrap());
                under_way.extend(answer.map(|answer| (1 - to, answer)));
                assert!(moves.is_empty());
            }
        }
    }
}

#[test]
fn both_ends_agree_although_offers_are_lost_and_repeated() {
    for seed in 0..300 {
        let mut ends = [end(1), end(16)];
        exchange(&mut ends, Vec::new(), seed);
        assert_eq!(ends.map(|it| it.agreed()), [Some(terms(16)), Some(terms(1))]);
    }
}

#[test]
fn an_offer_of_an_earlier_connection_is_never_agreed_to() {
    for seed in 0..300 {
        let mut earlier = [end(3), end(4)];
        exchange(&mut earlier, Vec::new(), seed);
        let mut ends = [end(1), end(2)];
        exchange(&mut ends, vec![(0, earlier[1].offer())], seed);
        // An end that heard it first has connected its lanes to QPs that are gone.
        let agreed = ends.map(|it| it.agreed());
        assert!(agreed == [None, None] || agreed == [Some(terms(2)), Some(terms(1))]);
    }
}

#[test]
fn a_request_to_move_is_followed_once_although_it_is_lost_or_repeated() {
    let mut ends = [end(1), end(2)];
    exchange(&mut ends, Vec::new(), 0);
    let moves = [Move { lane: OWN, like: Some(3) }, Move { lane: MAX_LANES, like: None }];
    let [_lost, offer] = moves.map(|it| ends[0].ask_to_move(it)[1]);
    assert_eq!(ends[1].receive(offer).1, moves);
    assert!(ends[1].receive(offer).1.is_empty());
}

#[test]
fn a_short_or_empty_offer_is_refused() {
    let bytes = end(1).offer().to_bytes();
    assert!(Offer::parse(&bytes[..bytes.len() - 1]).is_none());
    assert!(Offer::parse(&vec![0; bytes.len()]).is_none());
}
