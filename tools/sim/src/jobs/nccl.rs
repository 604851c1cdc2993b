//! A collective's connections to one peer, driven as NCCL drives them.
//!
//! What waits for the peer goes in messages of up to 512 KiB, each divided evenly over the QPs.
//! Eight may be in flight, and each needs a clear-to-send, which the receiver gives as it takes an
//! earlier message.

use super::channel::Token;
use crate::endpoint::Endpoint;
use crate::network::{Network, QpId};
use rocecc_core::units::Bytes;
use smallvec::SmallVec;
use std::collections::VecDeque;

const LARGEST_MESSAGE: Bytes = Bytes::kib(512);
const MOST_IN_FLIGHT: usize = 8;

/// The transfers that end with some messages.
pub type Ended = SmallVec<[usize; 2]>;

struct Message {
    ended: Ended,
    /// How many of its parts have yet to arrive, and to be acknowledged.
    travelling: u8,
    unacknowledged: u8,
}

#[derive(Default)]
pub struct Pipeline {
    /// Each transfer that waits, with how much of it is left.
    waiting: VecDeque<(usize, Bytes)>,
    /// In flight, in order. The first has the number `retired`, and `delivered` have arrived.
    messages: VecDeque<Message>,
    retired: u8,
    delivered: u8,
    /// Messages that the receiver has not yet answered with another clear-to-send.
    uncleared: u8,
}

impl Pipeline {
    pub fn push(&mut self, transfer: usize, size: Bytes) {
        self.waiting.push_back((transfer, size.max(Bytes::new(1))));
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.messages.is_empty() && self.uncleared == 0
    }

    /// Posts what may go.
    pub fn flush(
        &mut self,
        network: &mut Network<'_, impl Endpoint>,
        channel: usize,
        qps: &[QpId],
    ) {
        while !self.waiting.is_empty()
            && self.messages.len().max(self.uncleared.into()) < MOST_IN_FLIGHT
        {
            let (size, ended) = self.take_message();
            let number = self.retired.wrapping_add(self.messages.len() as u8);
            let parts = size.get().min(qps.len() as u64);
            for (nth, &qp) in (0..parts).zip(qps) {
                let part = Bytes::new((size.get() + nth) / parts);
                network.send(qp, part, Token::Part { channel, number }.into());
            }
            let parts = parts as u8;
            self.messages.push_back(Message { ended, travelling: parts, unacknowledged: parts });
            self.uncleared += 1;
        }
    }

    fn take_message(&mut self) -> (Bytes, Ended) {
        let (mut size, mut ended) = (Bytes::ZERO, Ended::new());
        while size < LARGEST_MESSAGE
            && let Some((transfer, left)) = self.waiting.front_mut()
        {
            let taken = (*left).min(LARGEST_MESSAGE - size);
            (size, *left) = (size + taken, *left - taken);
            if left.is_zero() {
                ended.push(*transfer);
                self.waiting.pop_front();
            }
        }
        (size, ended)
    }

    fn message(&mut self, number: u8) -> &mut Message {
        &mut self.messages[usize::from(number.wrapping_sub(self.retired))]
    }

    /// The receiver has seen a part. Returns the transfers that it now has whole, and how many
    /// messages it has taken.
    pub fn on_arrival(&mut self, number: u8) -> (Ended, u8) {
        self.message(number).travelling -= 1;
        let (mut ended, before) = (Ended::new(), self.delivered);
        while let Some(message) = self.messages.get(self.delivered.into())
            && message.travelling == 0
        {
            ended.extend_from_slice(&message.ended);
            self.delivered += 1;
        }
        (ended, self.delivered - before)
    }

    pub fn on_acknowledgement(&mut self, number: u8) {
        self.message(number).unacknowledged -= 1;
    }

    pub fn on_clear_to_send(&mut self) {
        self.uncleared -= 1;
    }

    /// The transfers that both ends have finished with.
    pub fn retire(&mut self) -> Ended {
        let mut ended = Ended::new();
        while self.delivered > 0
            && let Some(message) = self.messages.pop_front_if(|it| it.unacknowledged == 0)
        {
            ended.extend(message.ended);
            (self.retired, self.delivered) = (self.retired.wrapping_add(1), self.delivered - 1);
        }
        ended
    }
}
