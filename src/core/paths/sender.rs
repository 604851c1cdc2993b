//! The sending side of a connection with lanes. To the scheduler it is one QP.
//!
//! A large request is cut into a *body*, whose chunks take the fastest lanes, and a [`TAIL`] on the
//! program's QP. The order that verbs promise is kept by these rules:
//!
//! - A body overtakes only other large requests of the same kind, and only what it does not overlap.
//! - A tail waits until all that came before it is acknowledged. The tail of a WRITE with immediate
//!   need not, if the receiver [withholds](super::Terms::withholds) its completion instead.
//! - Everything else waits for the lanes too, and goes on the program's QP.
//! - Requests finish in order, each once all of its posts have completed.
//!
//! What fails on a lane is sent again on the program's QP. A bad key then fails there just as it
//! would have, and a lane that has lost its path costs no data.

use super::choice::{Choice, Latest};
use super::lane::{DOUBLINGS, Lane, State};
use super::signals::Signals;
use super::{Descriptor, LARGE, LaneId, MAX_LANES, MAX_POSTS, MAX_PROBES, OWN, TAIL};
use crate::pacer::Chunk;
use crate::units::{Bytes, Rate, Span, Time};
use std::collections::VecDeque;

/// A QP that has left so many probes unanswered is given another path before each further one.
const PROBES_BEFORE_MOVING: u8 = 3;
/// After so many small posts in a row it runs empty, so that its driver can bypass it.
const SMALL_STREAK: u32 = 64;
/// A lane with so many times the best one's RTT counts as avoided.
const AVOIDED: u64 = 3;
/// How often a connection in use probes its idle lanes.
const CHECK_EVERY: Span = Span::secs(2);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Write,
    Read,
    /// Whatever cannot be split, such as a SEND.
    Other,
}

/// What the receiver does with the completion of a request that is split.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Immediate {
    /// There is none, or its length does not matter.
    Untouched,
    Restored,
    /// It restores the length, and withholds the completion until the body has landed.
    Withheld,
}

/// What a sender must know of a request.
#[derive(Debug, Clone, Copy)]
pub struct Shape {
    pub verb: Verb,
    pub size: Bytes,
    /// The addresses that it writes to. A READ with several buffers gives the span of them all.
    pub destination: (u64, u64),
    pub immediate: Immediate,
    /// Its first chunk overtakes nothing: it has a fence, or follows posts that bypassed the sender.
    pub is_fenced: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Post {
    /// For [`Sender::complete`].
    pub id: u32,
    pub lane: LaneId,
    /// Counts from the first request that was pushed.
    pub request: u32,
    pub chunk: Chunk,
    /// Goes to the peer's mailbox before the chunk, on the same QP.
    pub descriptor: Option<Descriptor>,
    /// Goes there after it. If the chunk's last packet is lost, this makes the peer report the gap.
    pub mark: Option<u32>,
}

/// A QP is to get a new source port, at both ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Move {
    pub lane: LaneId,
    /// The lane whose ports it takes, or else random ones. A receiver reports a gap only once, so on
    /// a path that worked in one direction only, the lost data would wait for the QP's timeout.
    pub like: Option<LaneId>,
}

/// What the driver must do.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Action {
    Post(Post),
    /// Post a request that carries nothing, and pass its completion to [`Sender::complete_probe`].
    Probe(LaneId, Verb),
    Move(Move),
    /// The oldest request is complete.
    Finish,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Role {
    Body,
    /// The end of a body that a tail or a small request waits for. On the program's QP, it keeps
    /// the link busy while the lanes are acknowledged.
    Closing,
    Tail,
    EarlyTail,
    InOrder,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    Waiting,
    Sent,
    Done,
}

#[derive(Debug)]
struct Entry {
    post: Post,
    role: Role,
    verb: Verb,
    size: Bytes,
    destination: (u64, u64),
    stage: Stage,
    sent_at: Time,
}

impl Entry {
    #[inline]
    fn may_overtake(&self, earlier: &Self) -> bool {
        let is_apart = self.destination.0 >= earlier.destination.1
            || earlier.destination.0 >= self.destination.1;
        let is_allowed = match self.role {
            Role::Body | Role::Closing => earlier.role != Role::InOrder,
            Role::EarlyTail => earlier.role == Role::Body && earlier.stage == Stage::Sent,
            Role::Tail | Role::InOrder => false,
        };
        is_allowed && is_apart && self.verb == earlier.verb
    }
}

#[derive(Debug)]
pub struct Sender {
    /// The program's QP, and then the lanes.
    lanes: Vec<Lane>,
    uses_lanes: bool,
    latest: Latest,
    link_rate: Rate,
    least_rtt: Span,
    /// Of the last answer on any of them.
    latest_rtt: Span,
    /// Every post from the oldest unfinished one, whose id is `first`.
    log: VecDeque<Entry>,
    first: u32,
    waiting: usize,
    signals: Signals,
    /// A post waits that nothing later can overtake.
    is_blocked: bool,
    requests: u32,
    marks: u32,
    small_streak: u32,
    /// When the idle lanes are next probed, if there is a large request.
    check_at: Time,
    deadline: Time,
    actions: VecDeque<Action>,
}

impl Shape {
    fn destination_of(&self, chunk: Chunk) -> (u64, u64) {
        let (start, end) = self.destination;
        let from = start.saturating_add(chunk.offset.get());
        match end - start == self.size.get() {
            true => (from, from.saturating_add(chunk.len.get())),
            false => (start, end),
        }
    }
}

impl Sender {
    pub fn new(lanes: usize, link_rate: Rate) -> Self {
        let mut lanes = vec![Lane::default(); 1 + lanes.min(MAX_LANES)];
        lanes[OWN].state = State::Working;
        Self {
            uses_lanes: lanes.len() > 1,
            lanes,
            link_rate,
            latest: Latest::default(),
            least_rtt: Span::MAX,
            latest_rtt: Span::ZERO,
            log: VecDeque::new(),
            first: 0,
            waiting: 0,
            signals: Signals::default(),
            is_blocked: false,
            requests: 0,
            marks: 0,
            small_streak: 0,
            check_at: Time::ZERO,
            deadline: Time::NEVER,
            actions: VecDeque::new(),
        }
    }

    /// While this is off, new chunks go on the program's QP.
    #[inline]
    pub fn use_lanes(&mut self, is_on: bool) {
        self.uses_lanes = is_on && self.lanes.len() > 1;
    }

    #[inline]
    pub fn spreads(&self, shape: &Shape) -> bool {
        self.uses_lanes && shape.verb != Verb::Other && shape.size >= LARGE
    }

    /// Whether a chunk may be pushed, if the program's QP has `slots` for work requests.
    #[inline]
    pub fn has_room(&self, slots: usize) -> bool {
        // A chunk makes two posts at most, and a post two work requests.
        let fits = self.log.len() + 2 <= MAX_POSTS.min(slots / 2);
        self.log.is_empty() || (fits && !self.is_blocked && self.small_streak < SMALL_STREAK)
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.log.is_empty()
    }

    /// Takes the next chunk that the scheduler has released.
    pub fn push(&mut self, shape: &Shape, chunk: Chunk, now: Time) {
        let is_spread = self.spreads(shape);
        self.small_streak =
            if is_spread || self.log.is_empty() { 0 } else { self.small_streak + 1 };
        if is_spread && now >= self.check_at {
            self.check_lanes(shape.verb, now);
        }
        let is_early = shape.immediate == Immediate::Withheld;
        let is_awaited = chunk.next.map_or(!is_early, |next| next < LARGE);
        let role = match is_spread && !(shape.is_fenced && chunk.offset.is_zero()) {
            false => Role::InOrder,
            true if is_awaited
                && (shape.size - chunk.offset) / self.link_rate <= self.least_rtt =>
            {
                Role::Closing
            }
            true => Role::Body,
        };
        let needs_length = shape.immediate != Immediate::Untouched && !chunk.offset.is_zero();
        if !(chunk.last && (is_spread || needs_length)) {
            self.append(shape, chunk, role, None, now);
        } else {
            let has_body = chunk.len > TAIL;
            if has_body {
                let body = Chunk { len: chunk.len - TAIL, last: false, ..chunk };
                self.append(shape, body, role, None, now);
            }
            let signalled = chunk.signalled && !has_body;
            let tail = Chunk { offset: shape.size - TAIL, len: TAIL, signalled, ..chunk };
            let role = match (is_spread, is_early) {
                (false, _) => Role::InOrder,
                (true, false) => Role::Tail,
                (true, true) => Role::EarlyTail,
            };
            let descriptor = Descriptor { len: shape.size.get() as u32, marks: 0 };
            let is_described = shape.immediate != Immediate::Untouched;
            self.append(shape, tail, role, is_described.then_some(descriptor), now);
        }
        self.requests = self.requests.wrapping_add(chunk.last.into());
    }

    /// The post has completed. Returns how many of its signals the scheduler gets for that.
    pub fn complete(&mut self, id: u32, has_failed: bool, now: Time) -> u32 {
        let index = id.wrapping_sub(self.first) as usize;
        let Some(entry) = self.log.get_mut(index).filter(|it| it.stage == Stage::Sent) else {
            return 0;
        };
        let (Post { lane: id, chunk, .. }, rtt) = (entry.post, now - entry.sent_at);
        let lane = &mut self.lanes[id];
        lane.posts -= 1;
        lane.in_flight -= chunk.len;
        if has_failed {
            lane.state = State::Failed;
        } else {
            lane.answer(rtt, now);
            lane.tally.count(chunk.len, rtt);
        }
        let is_done = !has_failed || id == OWN;
        if is_done {
            entry.stage = Stage::Done;
        } else {
            (entry.stage, entry.role) = (Stage::Waiting, Role::InOrder);
            self.waiting += 1;
        }
        if !has_failed {
            self.note_answer(rtt.min(self.lanes[id].rtt), now);
        }
        while let Some(entry) = self.log.pop_front_if(|entry| entry.stage == Stage::Done) {
            self.first = self.first.wrapping_add(1);
            self.actions.extend(entry.post.chunk.last.then_some(Action::Finish));
        }
        if self.waiting > 0 {
            self.send_waiting(now);
        }
        if is_done && chunk.signalled { self.signals.complete(chunk.len) } else { 0 }
    }

    pub fn complete_probe(&mut self, id: LaneId, has_failed: bool, now: Time) {
        match self.lanes.get_mut(id) {
            Some(lane) if has_failed => lane.state = State::Failed,
            Some(lane) if lane.state == State::Probing => {
                // The wait for a second probe or a move is no RTT, and would slow every lane's timer.
                let is_timed = lane.probes == 0 || self.latest_rtt.is_zero();
                let rtt = if is_timed { now - lane.since } else { self.latest_rtt };
                (lane.state, lane.rtt) = (State::Working, rtt);
                lane.answer(rtt, now);
                self.note_answer(rtt, now);
            }
            _ => {}
        }
    }

    #[inline]
    fn note_answer(&mut self, rtt: Span, now: Time) {
        if self.least_rtt == Span::MAX {
            // The others' timers need an RTT.
            self.deadline = now;
        }
        (self.least_rtt, self.latest_rtt) = (self.least_rtt.min(rtt), rtt);
    }

    /// The request that an unfinished post belongs to, and the QP that has it.
    #[inline]
    pub fn find(&self, id: u32) -> Option<&Post> {
        self.log.get(id.wrapping_sub(self.first) as usize).map(|entry| &entry.post)
    }

    /// The oldest unfinished post.
    pub fn oldest(&self) -> Option<&Post> {
        self.find(self.first)
    }

    /// The QP has a new path. The time that its posts lost on the old one is no RTT, and the idle
    /// lanes may share that path, so they must answer a probe before they carry more.
    #[cold]
    pub fn note_move(&mut self, id: LaneId, now: Time) {
        self.lanes.get_mut(id).into_iter().for_each(|lane| lane.tally.untimed = lane.posts);
        let mut verb = Verb::Other;
        for entry in self.log.iter_mut().filter(|entry| entry.post.lane == id) {
            (entry.sent_at, verb) = (now, entry.verb);
        }
        if verb != Verb::Other {
            self.probe_lanes(verb, now, |_, lane| lane.state == State::Working);
        }
    }

    /// When [`Sender::on_timer`] next has work, or earlier.
    #[inline]
    pub fn deadline(&self) -> Time {
        if self.log.is_empty() { Time::NEVER } else { self.deadline }
    }

    /// Probes the QPs that have stalled. Call it only once their completions have been polled.
    pub fn on_timer(&mut self, now: Time) {
        for id in 0..self.lanes.len() {
            let lane = &mut self.lanes[id];
            // A queue that all of them share is no fault of this one's.
            if lane.rtt.is_zero() || lane.probe_at() <= now {
                lane.rtt = lane.rtt.max(self.latest_rtt);
            }
            if lane.probe_at() <= now {
                self.rescue(id, now);
            }
        }
        self.deadline = self.lanes.iter().map(Lane::probe_at).fold(Time::NEVER, Time::min);
    }

    fn rescue(&mut self, id: LaneId, now: Time) {
        let lane = &mut self.lanes[id];
        (lane.probes, lane.probed_at) = (lane.probes + 1, now);
        let Lane { probes, posts, .. } = *lane;
        let Some(verb) = self.verb_for_probe(id) else { return };
        let witness = self.working_lane(id, now);
        // The probe that follows a move has to find both ends moved.
        let is_due = probes > PROBES_BEFORE_MOVING && probes.is_multiple_of(2);
        // If no other has answered either, the fabric may only be paused.
        let is_alone = witness.is_some() || probes > DOUBLINGS;
        if (is_due && is_alone) || probes > MAX_PROBES {
            return self
                .actions
                .push_back(Action::Move(Move { lane: id, like: witness.filter(|_| posts > 0) }));
        }
        self.actions.push_back(Action::Probe(id, verb));
        if witness.is_none() && posts > 0 && probes >= PROBES_BEFORE_MOVING {
            self.probe_idle_lanes(id, now);
        }
    }

    /// The peer may allow only what the program does.
    fn verb_for_probe(&self, id: LaneId) -> Option<Verb> {
        let is_own = |entry: &&Entry| entry.stage == Stage::Sent && entry.post.lane == id;
        let stalled = self.log.iter().find(is_own).or(self.log.front())?;
        Some(stalled.verb).filter(|verb| *verb != Verb::Other)
    }

    /// A lane whose path works although `stalled` is silent, for [`Move::like`]. Only an answer that
    /// came well into the silence shows that.
    pub fn working_lane(&self, stalled: LaneId, now: Time) -> Option<LaneId> {
        let since = self.lanes.get(stalled)?.since;
        let answered = (1..self.lanes.len()).filter(|&other| {
            self.lanes[other].is_usable()
                && self.lanes[other].answered_at > since + (now - since) / 4
        });
        answered.max_by_key(|&other| self.lanes[other].answered_at)
    }

    /// Their answers will show a [working lane](Sender::working_lane).
    #[cold]
    pub fn probe_idle_lanes(&mut self, stalled: LaneId, now: Time) {
        if let Some(verb) = self.verb_for_probe(stalled) {
            self.probe_lanes(verb, now, |_, it| {
                matches!(it.state, State::Working | State::Untried)
            });
        }
    }

    #[inline]
    pub fn pop_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// How many of the scheduler's signals are still to come.
    pub fn awaited(&self) -> u32 {
        self.signals.awaited()
    }

    /// What the QP's path has shown since the last call.
    pub fn take_tally(&mut self, id: LaneId) -> super::Tally {
        self.lanes.get_mut(id).map(Lane::take_tally).unwrap_or_default()
    }

    /// A bit for each lane, from the lowest, that is dead, silent or much slower than the best.
    pub fn avoided(&self) -> u16 {
        let working = || self.lanes[1..].iter().filter(|lane| lane.state == State::Working);
        let best = working().map(|lane| lane.rtt).min().unwrap_or_default();
        let is_avoided = |lane: &Lane| {
            lane.state == State::Failed || lane.probes > 1 || lane.rtt > best * AVOIDED
        };
        self.lanes[1..].iter().rfold(0, |bits, lane| bits << 1 | u16::from(is_avoided(lane)))
    }

    /// Probes the lanes that have never answered, or not lately. A path that has fallen silent is then
    /// found by every connection that has it, and before it is given data.
    #[cold]
    fn check_lanes(&mut self, verb: Verb, now: Time) {
        self.check_at = now + CHECK_EVERY;
        let latest = self.latest.lane;
        self.probe_lanes(verb, now, |id, lane| match lane.state {
            State::Untried => true,
            State::Working => id != latest && now - lane.answered_at >= CHECK_EVERY / 2,
            _ => false,
        });
    }

    #[cold]
    fn probe_lanes(&mut self, verb: Verb, now: Time, is_wanted: impl Fn(LaneId, &Lane) -> bool) {
        let lanes = self.lanes.iter_mut().enumerate().skip(1);
        for (id, lane) in lanes.filter(|(id, lane)| lane.posts == 0 && is_wanted(*id, lane)) {
            (lane.state, lane.since) = (State::Probing, now);
            self.deadline = self.deadline.min(lane.probe_at());
            self.actions.push_back(Action::Probe(id, verb));
        }
    }

    #[inline]
    fn append(
        &mut self,
        shape: &Shape,
        chunk: Chunk,
        role: Role,
        descriptor: Option<Descriptor>,
        now: Time,
    ) {
        let (id, request) = (self.first.wrapping_add(self.log.len() as u32), self.requests);
        self.log.push_back(Entry {
            post: Post { id, lane: OWN, request, chunk, descriptor, mark: None },
            role,
            verb: shape.verb,
            size: shape.size,
            destination: shape.destination_of(chunk),
            stage: Stage::Waiting,
            sent_at: now,
        });
        if chunk.signalled {
            self.signals.expect(chunk.len);
        }
        self.waiting += 1;
        self.try_to_send(self.log.len() - 1, now);
    }

    fn send_waiting(&mut self, now: Time) {
        self.is_blocked = false;
        let mut is_behind = false;
        for index in 0..self.log.len() {
            let Entry { stage, role, .. } = self.log[index];
            if stage == Stage::Waiting && !(is_behind && role == Role::Tail) {
                is_behind |= !self.try_to_send(index, now);
            }
        }
    }

    #[inline]
    fn try_to_send(&mut self, index: usize, now: Time) -> bool {
        let Some(id) = self.route(index, now) else {
            self.is_blocked |= !matches!(self.log[index].role, Role::Tail | Role::EarlyTail);
            return false;
        };
        let (entry, lane) = (&mut self.log[index], &mut self.lanes[id]);
        (entry.stage, entry.sent_at, entry.post.lane) = (Stage::Sent, now, id);
        if id != OWN {
            self.latest.note(id, entry.post.chunk.len);
        }
        if id != OWN && entry.verb == Verb::Write {
            entry.post.mark = Some(self.marks);
            self.marks = self.marks.wrapping_add(1);
        }
        entry.post.descriptor.iter_mut().for_each(|it| it.marks = self.marks);
        lane.post(entry.post.chunk.len, now);
        self.deadline = self.deadline.min(lane.probe_at());
        self.waiting -= 1;
        self.actions.push_back(Action::Post(entry.post));
        true
    }

    /// The QP for a post. One that may not overtake another can still follow it on the same QP.
    #[inline]
    fn route(&self, index: usize, now: Time) -> Option<LaneId> {
        let entry = &self.log[index];
        let mut only = (entry.role != Role::Body).then_some(OWN);
        for earlier in self.log.range(..index) {
            if earlier.stage != Stage::Done && !entry.may_overtake(earlier) {
                let lane = earlier.post.lane;
                if earlier.stage == Stage::Waiting || *only.get_or_insert(lane) != lane {
                    return None;
                }
            }
        }
        let Self { ref lanes, latest, least_rtt, link_rate, .. } = *self;
        let choice = Choice { lanes, latest, least_rtt, link_rate, now };
        Some(only.unwrap_or_else(|| match lanes[OWN].state {
            State::Working => choice.lane_for(entry.post.chunk, entry.size),
            _ => OWN,
        }))
    }
}
