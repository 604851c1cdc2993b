//! One rank's way through its [`Graph`].

mod account;
mod exchange;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

pub use account::{StepRecord, Timed, Track};
pub(super) use exchange::NOTE;

use super::rank::{Io, Pattern};
use super::{Action, Message, RankRecord};
use crate::graph::{Graph, Mark, Op, Program, Seat, Transfer};
use account::Account;
use exchange::{Exchanges, Progress};
use rocecc_core::units::Time;

#[derive(Clone, Copy, Default)]
struct Stream {
    finished: usize,
    /// When its next node began, if it has.
    since: Option<Time>,
    /// What that node's time counts as, for now.
    track: Option<Track>,
    seat: Option<Seat>,
}

pub(super) struct Member {
    graph: Arc<Graph>,
    program: Arc<Program>,
    streams: Vec<Stream>,
    unfinished: u64,
    /// With the stream that waits for each.
    timers: BinaryHeap<Reverse<(Time, usize)>>,
    /// `None` if the engine carries out whole transfers.
    exchanges: Option<Exchanges>,
    account: Account,
}

impl Member {
    /// With `channels` to each peer it sends messages. Without, it leaves transfers to the engine.
    pub fn new(graph: Arc<Graph>, rank: usize, channels: Option<usize>) -> Self {
        let plan = &graph.ranks[rank];
        let mut streams = vec![Stream::default(); plan.program.streams.len()];
        plan.seats.iter().for_each(|&seat| streams[seat.stream].seat = Some(seat));
        Self {
            program: plan.program.clone(),
            exchanges: channels
                .map(|channels| Exchanges::new(graph.clone(), streams.len(), channels)),
            streams,
            unfinished: 0,
            timers: BinaryHeap::new(),
            account: Account::new(rank == 0),
            graph,
        }
    }

    fn stream_of(&self, group: usize) -> Option<usize> {
        self.streams.iter().position(|it| it.seat.is_some_and(|seat| seat.group == group))
    }

    /// Begins every node that waits for nothing any more.
    fn advance(&mut self, io: &mut Io<'_>) {
        loop {
            let unfinished = self.unfinished;
            for index in 0..self.streams.len() {
                while let Some(op) = self.ready(index) {
                    self.start(index, op, io);
                }
            }
            if self.unfinished == unfinished {
                return;
            }
        }
    }

    fn ready(&self, index: usize) -> Option<Op> {
        let stream = &self.streams[index];
        let node =
            self.program.streams[index].get(stream.finished).filter(|_| stream.since.is_none())?;
        let is_past = |it: &Mark| self.streams[it.stream as usize].finished >= it.count as usize;
        node.after.iter().all(is_past).then_some(node.op)
    }

    fn start(&mut self, index: usize, op: Op, io: &mut Io<'_>) {
        self.streams[index].since = Some(io.now);
        let end = match op {
            Op::Compute(time) => {
                self.count_as(index, Track::Compute, io.now);
                io.now + time
            }
            Op::Until(at) => at,
            Op::Transfer(transfer) => return self.start_transfer(index, transfer, io),
        };
        if end > io.now { self.sleep(index, end, io) } else { self.finish(index, io.now) }
    }

    fn start_transfer(&mut self, index: usize, transfer: Transfer, io: &mut Io<'_>) {
        let seat = self.streams[index].seat.expect("a stream with transfers has a group");
        // The wait for a collective's other members is part of it. That for a send is the bubble.
        if !transfer.collective.is_point_to_point() {
            self.count_as_transfer(index, io.now);
        }
        match &mut self.exchanges {
            Some(exchanges) => exchanges.begin(seat, transfer, io),
            None => return io.act(Action::Join { group: seat.group, transfer }),
        }
        self.follow_exchange(index, io);
    }

    fn follow_exchange(&mut self, index: usize, io: &mut Io<'_>) {
        while let Some(progress) = self.exchanges.as_mut().and_then(|it| it.progress(index, io)) {
            match progress {
                Progress::Moving => self.count_as_transfer(index, io.now),
                Progress::Sleep(time) => self.sleep(index, io.now + time, io),
                Progress::Ended => self.finish(index, io.now),
            }
        }
    }

    fn sleep(&mut self, index: usize, until: Time, io: &mut Io<'_>) {
        self.timers.push(Reverse((until, index)));
        io.wake(until);
    }

    fn count_as_transfer(&mut self, index: usize, now: Time) {
        if let Stream { seat: Some(seat), track: None, .. } = self.streams[index] {
            self.count_as(index, Track::Transfer(self.graph.groups[seat.group].role), now);
        }
    }

    fn count_as(&mut self, index: usize, track: Track, now: Time) {
        self.streams[index].track = Some(track);
        self.account.begin(track, now);
    }

    fn finish(&mut self, index: usize, now: Time) {
        let stream = &mut self.streams[index];
        (stream.finished, self.unfinished) = (stream.finished + 1, self.unfinished - 1);
        let (since, track) = (stream.since.take(), stream.track.take());
        track.into_iter().for_each(|track| self.account.end(track, now));
        if let (true, Some(seat), Some(since), Some(Track::Transfer(_))) =
            (self.graph.is_sample, stream.seat, since, track)
        {
            self.account.record.transfers.push(Timed {
                what: seat.group,
                from: since.since_zero(),
                to: now.since_zero(),
            });
        }
    }

    fn after_news(&mut self, group: usize, io: &mut Io<'_>) {
        if let Some(index) = self.stream_of(group).filter(|&it| self.streams[it].since.is_some()) {
            self.follow_exchange(index, io);
            if self.streams[index].since.is_none() {
                self.advance(io);
            }
        }
    }
}

impl Pattern for Member {
    fn begin(&mut self, io: &mut Io<'_>) {
        self.streams.iter_mut().for_each(|stream| stream.finished = 0);
        self.unfinished = self.program.nodes();
        self.account.record.timeline.clear();
        self.advance(io);
    }

    fn ended(&mut self, _io: &mut Io<'_>) -> bool {
        self.unfinished == 0
    }

    fn on_sent(&mut self, id: u64, io: &mut Io<'_>) {
        if let Some(group) = self.exchanges.as_mut().map(|it| it.on_sent(id)) {
            self.after_news(group, io);
        }
    }

    fn on_received(&mut self, _from: usize, message: Message, io: &mut Io<'_>) {
        if let Some(group) = self.exchanges.as_mut().map(|it| it.on_received(message.tag)) {
            self.after_news(group, io);
        }
    }

    fn on_timer(&mut self, io: &mut Io<'_>) {
        let Some(Reverse((_, index))) = self.timers.pop() else { return };
        if self.exchanges.as_mut().is_some_and(|exchanges| exchanges.on_timer(index)) {
            self.follow_exchange(index, io);
        } else {
            self.finish(index, io.now);
        }
        self.advance(io);
    }

    fn on_transfer(&mut self, group: usize, has_ended: bool, io: &mut Io<'_>) {
        let Some(index) = self.stream_of(group) else { return };
        self.count_as_transfer(index, io.now);
        if has_ended {
            self.finish(index, io.now);
            self.advance(io);
        }
    }

    fn audit(&self, record: &mut RankRecord) {
        record.step = Some(self.account.record.clone());
    }
}
