//! Many senders and one receiver, which asks for the next iteration once it has all of this one.

use super::Message;
use super::rank::{Io, Pattern};
use crate::scenario::Job;
use rocecc_core::units::{Bytes, Time};

pub(super) const REQUEST: Bytes = Bytes::new(64);

pub(super) struct Sender {
    receiver: usize,
    size: Bytes,
    iterations: usize,
    began: Time,
    sent: usize,
    requests: usize,
}

impl Sender {
    pub fn new(job: &Job) -> Self {
        Self {
            receiver: job.hosts.len() - 1,
            size: job.size,
            iterations: job.iterations,
            began: Time::ZERO,
            sent: 0,
            requests: 0,
        }
    }
}

impl Pattern for Sender {
    fn begin(&mut self, io: &mut Io<'_>) {
        self.began = io.now;
        io.send(self.receiver, io.iteration as u64, self.size);
    }

    fn ended(&mut self, io: &mut Io<'_>) -> bool {
        self.sent > io.iteration && (self.requests > io.iteration || self.sent == self.iterations)
    }

    fn on_sent(&mut self, _id: u64, io: &mut Io<'_>) {
        self.sent += 1;
        *io.record.sending.get_or_insert_default() += io.now - self.began;
    }

    fn on_received(&mut self, _from: usize, _request: Message, _io: &mut Io<'_>) {
        self.requests += 1;
    }
}

pub(super) struct Receiver {
    senders: usize,
    iterations: usize,
    received: usize,
}

impl Receiver {
    pub fn new(job: &Job) -> Self {
        Self { senders: job.hosts.len() - 1, iterations: job.iterations, received: 0 }
    }
}

impl Pattern for Receiver {
    fn begin(&mut self, _io: &mut Io<'_>) {}

    fn computes(&self) -> bool {
        false
    }

    fn ended(&mut self, io: &mut Io<'_>) -> bool {
        let next = io.iteration + 1;
        let ended = self.received == next * self.senders;
        if ended && next < self.iterations {
            (0..self.senders).for_each(|sender| io.send(sender, next as u64, REQUEST));
        }
        ended
    }

    fn on_received(&mut self, _from: usize, _message: Message, _io: &mut Io<'_>) {
        self.received += 1;
    }
}
