//! Every member sends an equal part to every other, all at once.

use super::Message;
use super::rank::{Io, Pattern};
use crate::scenario::Job;
use rocecc_core::units::Bytes;

pub(super) struct Member {
    rank: usize,
    ranks: usize,
    size: Bytes,
    unacknowledged: usize,
    /// By the parity of the iteration: no peer gets more than one ahead.
    received: [usize; 2],
}

/// What goes to the peer `distance` ranks ahead. The parts add up to `size`, but none is empty.
pub(super) fn part(size: Bytes, ranks: usize, distance: usize) -> Bytes {
    let peers = ranks as u64 - 1;
    Bytes::new((size.get() / peers + u64::from(distance as u64 <= size.get() % peers)).max(1))
}

impl Member {
    pub fn new(job: &Job, rank: usize) -> Self {
        Self { rank, ranks: job.hosts.len(), size: job.size, unacknowledged: 0, received: [0; 2] }
    }
}

impl Pattern for Member {
    fn begin(&mut self, io: &mut Io<'_>) {
        self.unacknowledged = self.ranks - 1;
        // Each starts with its successor, so that no host is everyone's first.
        for distance in 1..self.ranks {
            let peer = (self.rank + distance) % self.ranks;
            io.send(peer, io.iteration as u64, part(self.size, self.ranks, distance));
        }
    }

    fn ended(&mut self, io: &mut Io<'_>) -> bool {
        let received = &mut self.received[io.iteration % 2];
        let ended = self.unacknowledged == 0 && *received == self.ranks - 1;
        if ended {
            *received = 0;
        }
        ended
    }

    fn on_sent(&mut self, _id: u64, _io: &mut Io<'_>) {
        self.unacknowledged -= 1;
    }

    fn on_received(&mut self, _from: usize, message: Message, _io: &mut Io<'_>) {
        self.received[(message.tag % 2) as usize] += 1;
    }
}
