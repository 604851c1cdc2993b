//! The library's [`Sender`] over simulated QPs. Every message is a WRITE with immediate, to a receiver
//! that polls, as NCCL's and most collective libraries' are.

use super::library::Verbs;
use super::{Flow, Userspace};
use crate::endpoint::{Wakeup, place};
use crate::network::{Alarm, Happening, Hosts, QpId};
use rocecc_core::host::Traits;
use rocecc_core::pacer::Chunk;
use rocecc_core::paths::{
    Action, Immediate, LARGE, Label, LaneId, MAX_LANES, Mode, Move, PathReport, Post, Sender,
    Shape, Verb, lanes_for,
};
use rocecc_core::units::{Bytes, Span, Time};
use rocecc_model::fabric::{NodeId, Tuple};
use std::collections::VecDeque;

/// The payloads of a mark and of a descriptor.
const MARK: Bytes = Bytes::new(4);
const DESCRIPTOR: Bytes = Bytes::new(12);
/// A clear-to-send is this long.
const LONGEST_NOTE: Bytes = Bytes::new(64);
/// A token is a post's id, or this and a lane.
const PROBE: u64 = 1 << 32;
/// How often the library reports on a connection's paths.
const REPORT_GAP: Span = Span::millis(500);

pub struct Multipath {
    pub sender: Sender,
    /// The program's QP, and then its lanes.
    qps: Vec<QpId>,
    /// From the oldest unfinished one, which is the sender's request `first`.
    messages: VecDeque<Message>,
    first: u32,
    /// How many of them the scheduler has released in full, and how many have arrived.
    released: usize,
    arrived: usize,
    next_address: u64,
    is_bulk: bool,
    timer: Wakeup,
    reported_at: Time,
}

struct Message {
    token: u64,
    shape: Shape,
    /// Its posts on their way, and one more until the last has been made.
    travelling: u32,
    unacknowledged: Bytes,
}

/// What a host's thread has yet to see of a connection with lanes.
pub enum News {
    Completion(u64, Time),
    Timer,
}

impl Multipath {
    pub fn add_message(&mut self, size: Bytes, token: u64) {
        let start = self.next_address;
        self.next_address += size.get();
        let (destination, immediate) = ((start, self.next_address), Immediate::Withheld);
        let shape = Shape { verb: Verb::Write, size, destination, immediate, is_fenced: false };
        self.messages.push_back(Message { token, shape, travelling: 1, unacknowledged: size });
    }

    pub fn push(&mut self, chunk: Chunk, now: Time) {
        self.sender.push(&self.messages[self.released].shape, chunk, now);
        self.released += usize::from(chunk.last);
    }

    fn message_of(&mut self, post: &Post) -> &mut Message {
        &mut self.messages[post.request.wrapping_sub(self.first) as usize]
    }

    /// Does all that the sender asks.
    pub fn flush(&mut self, hosts: &mut Hosts, moves: &mut VecDeque<(Time, QpId, Option<QpId>)>) {
        let host = hosts.qps[self.qps[0]].header.tuple.src;
        let mut last_lane = None;
        while let Some(action) = self.sender.pop_action() {
            let (lane, sizes, token): (LaneId, _, _) = match action {
                Action::Post(post) => {
                    self.message_of(&post).travelling += u32::from(!post.chunk.last);
                    let [descriptor, mark] =
                        [post.descriptor.map(|_| DESCRIPTOR), post.mark.map(|_| MARK)];
                    (post.lane, [descriptor, Some(post.chunk.len), mark], post.id.into())
                }
                Action::Probe(lane, _) => {
                    (lane, [Some(Bytes::new(1)), None, None], PROBE | lane as u64)
                }
                Action::Move(Move { lane, like }) => {
                    let done_at = hosts.now() + hosts.model.move_delay;
                    moves.push_back((done_at, self.qps[lane], like.map(|it| self.qps[it])));
                    hosts.set_alarm(done_at, Alarm::Move, 0);
                    continue;
                }
                Action::Finish => {
                    let message = self.messages.pop_front().expect("a request has its message");
                    self.first = self.first.wrapping_add(1);
                    (self.released, self.arrived) = (self.released - 1, self.arrived - 1);
                    hosts.tell(host, Happening::Acknowledged(message.token));
                    continue;
                }
            };
            let qp = self.qps[lane];
            sizes.iter().flatten().for_each(|&size| hosts.qps[qp].sender.post(size, false));
            hosts.expect_message(qp, sizes.into_iter().flatten().sum(), token);
            if last_lane.replace(lane) != Some(lane) {
                hosts.ring_doorbell(host);
            }
            hosts.transmit(qp);
        }
        self.timer.request(hosts, self.sender.deadline(), Alarm::Lanes, self.qps[0]);
    }

    fn on_arrival(&mut self, hosts: &mut Hosts, id: u32) {
        let post = *self.sender.find(id).expect("a post arrives before it completes");
        self.message_of(&post).travelling -= 1;
        while let Some(message) = self.messages.get(self.arrived).filter(|it| it.travelling == 0) {
            self.arrived += 1;
            hosts.tell(hosts.qps[self.qps[0]].header.tuple.dst, Happening::Arrived(message.token));
        }
    }

    /// Returns the payload that is acknowledged. A tail may repeat some of its body.
    fn on_acknowledgement(&mut self, id: u32) -> Bytes {
        let post = *self.sender.find(id).expect("a post completes once");
        let message = self.message_of(&post);
        let payload = post.chunk.len.min(message.unacknowledged);
        message.unacknowledged -= payload;
        payload
    }
}

impl Userspace {
    /// For an idle connection's first large message. Setting lanes up takes real hosts some tens of
    /// milliseconds, once. So a job's lasting connections get them at once, and no other does.
    ///
    /// NCCL's clear-to-sends share a data QP and its lanes, so theirs here count against no limit. They
    /// serve only to rescue the QP, and are left out unless a link loses packets.
    pub(super) fn open_lanes(&mut self, hosts: &mut Hosts, qp: QpId, size: Bytes) {
        let is_bulk = size >= LARGE;
        if !(is_bulk || self.has_faults && size <= LONGEST_NOTE) {
            return;
        }
        let (tuple, priority) = (hosts.qps[qp].header.tuple, hosts.qps[qp].header.priority);
        let ends = [tuple.src, tuple.dst].map(|host| host as usize);
        let in_use = self.libraries[ends[0]].lanes.max(self.libraries[ends[1]].lanes);
        let count = if is_bulk { lanes_for(in_use) } else { MAX_LANES };
        if is_bulk {
            ends.iter().for_each(|&host| self.libraries[host].lanes += count);
        }
        self.flows[qp].may_have_lanes = false;
        let Some((key, id)) = self.flows[qp].paced.filter(|_| count > 0) else {
            return;
        };
        let traits = Traits { lanes: count as u8, ..Traits::default() };
        if is_bulk {
            self.daemons[ends[0]].host.describe(id as usize, traits);
        }
        let mut qps = vec![qp];
        for _ in 0..count {
            let src_port = Label::draw(&mut self.random).source_port();
            let lane = *qps.push_mut(hosts.open(Tuple { src_port, ..tuple }, priority));
            place(&mut self.flows, lane, Flow::default());
        }
        qps.iter().for_each(|&lane| hosts.qps[lane].owner = Some(qp as u32));
        let scheduler = &self.libraries[ends[0]].scheduler;
        self.flows[qp].multipath = Some(Box::new(Multipath {
            sender: Sender::new(count, scheduler.grant(key).link_rate),
            qps,
            messages: VecDeque::new(),
            first: 0,
            released: 0,
            arrived: 0,
            next_address: 0,
            is_bulk,
            timer: Wakeup::UNSET,
            reported_at: hosts.now(),
        }));
        self.follow_paths_setting(ends[0], qp);
    }

    /// A job that is only observed keeps its lanes, but does not use them.
    pub(super) fn follow_paths_setting(&mut self, host: usize, qp: QpId) {
        if let Flow { multipath: Some(multipath), paced: Some((key, id)), .. } = &mut self.flows[qp]
        {
            let daemon = &self.daemons[host].host;
            let limits =
                daemon.process(daemon.flow(*id as usize).process).limits(daemon.settings());
            multipath.sender.use_lanes(limits.paths.mode == Mode::Move);
            self.libraries[host]
                .scheduler
                .set_spread(*key, limits.paths.mode == Mode::Move && multipath.is_bulk);
        }
    }

    pub(super) fn hear_from_lanes(&mut self, hosts: &mut Hosts, qp: QpId) -> Bytes {
        let (mut payload, now) = (Bytes::ZERO, hosts.now());
        while let Some(happening) = hosts.lane_happenings.pop_front()
            && let Some(multipath) = &mut self.flows[qp].multipath
        {
            match happening {
                Happening::Arrived(token @ ..PROBE) => multipath.on_arrival(hosts, token as u32),
                Happening::Acknowledged(token) => {
                    if token < PROBE {
                        payload += multipath.on_acknowledgement(token as u32);
                    }
                    self.tell_thread(hosts, qp, News::Completion(token, now));
                }
                _ => {}
            }
        }
        payload
    }

    pub(super) fn ring_lanes(&mut self, hosts: &mut Hosts, qp: QpId) {
        if self.flows[qp].multipath.as_mut().is_some_and(|it| it.timer.rang(hosts.now())) {
            self.tell_thread(hosts, qp, News::Timer);
        }
    }

    fn tell_thread(&mut self, hosts: &mut Hosts, qp: QpId, news: News) {
        let host = hosts.qps[qp].header.tuple.src;
        self.libraries[host as usize].lane_news.push((qp, news));
        hosts.unseen += 1;
        match hosts.have_threads() {
            true => hosts.wake_thread(host, hosts.now()),
            false => self.run_round(hosts, host, Span::ZERO),
        }
    }

    /// The part of a thread's round that comes before the scheduler's. Returns the connections.
    pub(super) fn poll_lanes(
        &mut self,
        hosts: &mut Hosts,
        host: NodeId,
        unwatched: Span,
    ) -> Vec<QpId> {
        let (library, now) = (&mut self.libraries[host as usize], hosts.now());
        let mut touched = Vec::new();
        hosts.unseen -= library.lane_news.len();
        for (qp, news) in library.lane_news.drain(..) {
            let Flow { multipath: Some(multipath), paced: Some((key, _)), .. } =
                &mut self.flows[qp]
            else {
                continue;
            };
            match news {
                News::Completion(token @ PROBE.., _) => {
                    multipath.sender.complete_probe((token - PROBE) as LaneId, false, now);
                }
                News::Completion(id, at) => {
                    for _ in 0..multipath.sender.complete(id as u32, false, now) {
                        let (at, unwatched) = hosts.date(at, unwatched);
                        library.scheduler.complete(*key, at, unwatched);
                    }
                }
                News::Timer => {}
            }
            touched.extend((!touched.contains(&qp)).then_some(qp));
        }
        for &qp in &touched {
            if let Some(multipath) = &mut self.flows[qp].multipath {
                if multipath.sender.deadline() <= now {
                    multipath.sender.on_timer(now);
                }
                multipath.flush(hosts, &mut self.outbox.moves);
                if now - multipath.reported_at >= REPORT_GAP {
                    multipath.reported_at = now;
                    self.report_paths(hosts, qp, None);
                }
            }
        }
        touched
    }

    /// Tells the daemon what a connection's paths have shown: all, or one that is found `silent`.
    fn report_paths(&mut self, hosts: &Hosts, qp: QpId, silent: Option<QpId>) {
        let Flow { multipath: Some(multipath), paced: Some((_, id)), .. } = &mut self.flows[qp]
        else {
            return;
        };
        let lanes =
            multipath.qps.iter().enumerate().filter(|it| silent.is_none_or(|qp| qp == *it.1));
        let tallies = lanes.map(|(lane, &qp)| {
            let mut tally = multipath.sender.take_tally(lane);
            tally.is_silent |= silent.is_some();
            (hosts.qps[qp].header.tuple.src_port, tally)
        });
        let report = PathReport { tallies: tallies.collect(), is_stalled: false };
        let daemon = &mut self.daemons[hosts.qps[qp].header.tuple.src as usize];
        daemon.host.on_path_report(*id as usize, report, daemon.clock.read(hosts.now()));
    }

    /// Both ends take their new source port at the same moment.
    pub(super) fn end_moves(&mut self, hosts: &mut Hosts) {
        while let Some((_, qp, like)) =
            self.outbox.moves.pop_front_if(|(at, ..)| *at <= hosts.now())
        {
            let owner = hosts.qps[qp].owner.map_or(qp, |owner| owner as QpId);
            self.report_paths(hosts, owner, Some(qp));
            hosts.qps[qp].header.tuple.src_port = match like {
                Some(like) => hosts.qps[like].header.tuple.src_port,
                None => Label::draw(&mut self.random).source_port(),
            };
            self.moves += 1;
            if let Some(multipath) = &mut self.flows[owner].multipath
                && let Some(lane) = multipath.qps.iter().position(|&it| it == qp)
            {
                multipath.sender.note_move(lane, hosts.now());
                multipath.flush(hosts, &mut self.outbox.moves);
            }
        }
    }
}

impl Verbs<'_> {
    #[inline]
    pub fn multipath(&mut self, qp: QpId) -> Option<&mut Multipath> {
        self.flows[qp].multipath.as_deref_mut()
    }
}
