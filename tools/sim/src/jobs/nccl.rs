//! One of NCCL's connections to a peer: a pipeline of whole messages on one QP.
//!
//! Each message needs a clear-to-send. The receiver writes one on a QP of its own whenever it takes
//! an earlier message, and the first few are given at set-up.

use super::channel::Token;
use crate::endpoint::Endpoint;
use crate::network::{Network, QpId};
use rocecc_core::units::Bytes;
use std::collections::VecDeque;

const CLEAR_TO_SEND: Bytes = Bytes::new(64);
/// A transfer uses one connection for each so many bytes, up to all that the peer has.
pub const LEAST_PART: Bytes = Bytes::kib(64);

#[derive(Clone, Copy)]
pub struct Shape {
    pub largest_message: Bytes,
    /// How many messages may be in flight.
    depth: u8,
}

impl Shape {
    pub const ALLREDUCE: Self = Self { largest_message: Bytes::mib(1), depth: 4 };
    pub const POINT_TO_POINT: Self = Self { largest_message: Bytes::kib(128), depth: 8 };
}

pub struct Pipeline {
    /// Its own number, which its tokens bear.
    id: usize,
    data: QpId,
    clear_to_send: QpId,
    shape: Shape,
    /// Each transfer that waits, with how much of it is left.
    waiting: VecDeque<(usize, Bytes)>,
    unacknowledged: u8,
    /// Messages that the receiver has not yet answered with another clear-to-send.
    uncleared: u8,
}

impl Pipeline {
    pub fn new(id: usize, data: QpId, clear_to_send: QpId, shape: Shape) -> Self {
        let waiting = VecDeque::new();
        Self { id, data, clear_to_send, shape, waiting, unacknowledged: 0, uncleared: 0 }
    }

    /// Returns how many messages `size` makes.
    pub fn send(
        &mut self,
        network: &mut Network<'_, impl Endpoint>,
        transfer: usize,
        size: Bytes,
    ) -> u64 {
        self.waiting.push_back((transfer, size));
        self.flush(network);
        size.get().div_ceil(self.shape.largest_message.get()).max(1)
    }

    pub fn on_arrival(&self, network: &mut Network<'_, impl Endpoint>) {
        network.send(self.clear_to_send, CLEAR_TO_SEND, Token::ClearToSend(self.id).into());
    }

    pub fn on_acknowledgement(&mut self, network: &mut Network<'_, impl Endpoint>) {
        self.unacknowledged -= 1;
        self.flush(network);
    }

    pub fn on_clear_to_send(&mut self, network: &mut Network<'_, impl Endpoint>) {
        self.uncleared -= 1;
        self.flush(network);
    }

    fn flush(&mut self, network: &mut Network<'_, impl Endpoint>) {
        while self.unacknowledged.max(self.uncleared) < self.shape.depth
            && let Some((transfer, left)) = self.waiting.front_mut()
        {
            let size = (*left).min(self.shape.largest_message);
            let token = Token::Message { pipeline: self.id, transfer: *transfer };
            network.send(self.data, size, token.into());
            (self.unacknowledged, self.uncleared) = (self.unacknowledged + 1, self.uncleared + 1);
            *left -= size;
            self.waiting.pop_front_if(|(_, left)| left.is_zero());
        }
    }
}
