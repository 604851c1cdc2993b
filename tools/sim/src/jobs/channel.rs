//! The connections from one rank to another, and how a program shares its transfers among them.

use crate::endpoint::Endpoint;
use crate::network::{Network, QpId};
use rocecc_core::collective::Paths;
use rocecc_core::units::Bytes;
use std::collections::VecDeque;
use std::ops::Range;

/// What the network is given with a message, and hands back with its news.
#[derive(Debug, Clone, Copy)]
pub enum Token {
    /// A transfer that goes as one message.
    Whole(usize),
    /// One of a transfer's messages on an NCCL connection.
    Message {
        pipeline: usize,
        transfer: usize,
    },
    ClearToSend(usize),
}

impl From<Token> for u64 {
    fn from(token: Token) -> Self {
        let (kind, pipeline, transfer) = match token {
            Token::Whole(transfer) => (0, 0, transfer),
            Token::Message { pipeline, transfer } => (1, pipeline, transfer),
            Token::ClearToSend(pipeline) => (2, pipeline, 0),
        };
        (transfer as u64) << 32 | (pipeline as u64) << 2 | kind
    }
}

impl From<u64> for Token {
    fn from(bits: u64) -> Self {
        let (pipeline, transfer) = ((bits as u32 >> 2) as usize, (bits >> 32) as usize);
        match bits & 3 {
            0 => Self::Whole(transfer),
            1 => Self::Message { pipeline, transfer },
            _ => Self::ClearToSend(pipeline),
        }
    }
}

pub enum Channel {
    /// Each transfer goes whole and at once, on the only QP.
    Direct(QpId),
    /// Each goes whole on one of several.
    Spread(Box<Spreading>),
    /// The numbers of NCCL's pipelines.
    Nccl(Range<usize>),
}

pub struct Spreading {
    qps: Vec<QpId>,
    paths: Paths,
    /// Each transfer that waits for a QP with room, and its size.
    waiting: VecDeque<(usize, Bytes)>,
}

impl Spreading {
    pub fn new(qps: Vec<QpId>, paths: Paths) -> Self {
        Self { qps, paths, waiting: VecDeque::new() }
    }

    pub fn send(&mut self, network: &mut Network<'_, impl Endpoint>, transfer: usize, size: Bytes) {
        self.waiting.push_back((transfer, size));
        if self.waiting.len() == 1 {
            self.flush(network);
        }
    }

    /// Posts what there is room for. The network reports when there is more.
    pub fn flush(&mut self, network: &mut Network<'_, impl Endpoint>) {
        while let Some(&(transfer, size)) = self.waiting.front()
            && let Some(path) = self.paths.choose(|path| network.ask_for_room(self.qps[path]))
        {
            self.waiting.pop_front();
            network.send(self.qps[path], size, Token::Whole(transfer).into());
        }
    }
}
