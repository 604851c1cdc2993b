//! The connections from one rank to another, and which of them takes the next piece.

use crate::endpoint::Endpoint;
use crate::network::{Network, QpId};
use rocecc::collective::Paths;
use rocecc::units::Bytes;
use std::collections::VecDeque;

pub struct Channel {
    qps: Vec<QpId>,
    paths: Paths,
    /// The size and token of each piece that waits for a connection with room.
    waiting: VecDeque<(Bytes, u64)>,
}

impl Channel {
    pub fn new(qps: Vec<QpId>, paths: Paths) -> Self {
        Self { qps, paths, waiting: VecDeque::new() }
    }

    pub fn send(&mut self, network: &mut Network<'_, impl Endpoint>, size: Bytes, token: u64) {
        if let [only] = self.qps[..] {
            return network.send(only, size, token);
        }
        self.waiting.push_back((size, token));
        if self.waiting.len() == 1 {
            self.flush(network);
        }
    }

    /// Hands out pieces while there is room. The network reports when there is more.
    pub fn flush(&mut self, network: &mut Network<'_, impl Endpoint>) {
        while let Some(&(size, token)) = self.waiting.front()
            && let Some(path) = self.paths.choose(|path| network.ask_for_room(self.qps[path]))
        {
            self.waiting.pop_front();
            network.send(self.qps[path], size, token);
        }
    }
}
