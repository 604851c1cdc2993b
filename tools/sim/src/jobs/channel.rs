//! The connections from one rank to another, and how a program shares its transfers among them.

use super::nccl::Pipeline;
use crate::endpoint::Endpoint;
use crate::network::{Network, QpId};
use rocecc_core::collective::Paths;
use rocecc_core::units::Bytes;
use smallvec::SmallVec;
use std::collections::VecDeque;

/// What the network is given with a message, and hands back with its news.
#[derive(Debug, Clone, Copy)]
pub enum Token {
    /// A transfer that goes as one message.
    Whole(usize),
    /// One QP's part of a message of a [`Pipeline`].
    Part { channel: usize, number: u8 },
}

impl From<Token> for u64 {
    fn from(token: Token) -> Self {
        match token {
            Token::Whole(transfer) => (transfer as u64) << 1,
            Token::Part { channel, number } => (channel as u64) << 9 | u64::from(number) << 1 | 1,
        }
    }
}

impl From<u64> for Token {
    fn from(bits: u64) -> Self {
        match bits & 1 {
            0 => Self::Whole((bits >> 1) as usize),
            _ => Self::Part { channel: (bits >> 9) as usize, number: (bits >> 1) as u8 },
        }
    }
}

pub struct Channel {
    pub qps: SmallVec<[QpId; 2]>,
    pub posting: Posting,
}

pub enum Posting {
    /// Each transfer goes whole and at once, on the only QP.
    Direct,
    /// Each goes whole on one of several.
    Spread(Box<Spreading>),
    /// As NCCL posts. An idle channel has no pipeline.
    Nccl(Option<Box<Pipeline>>),
}

pub struct Spreading {
    paths: Paths,
    /// Each transfer that waits for a QP with room, and its size.
    waiting: VecDeque<(usize, Bytes)>,
}

impl Posting {
    pub fn spread(paths: Paths) -> Self {
        Self::Spread(Box::new(Spreading { paths, waiting: VecDeque::new() }))
    }
}

impl Channel {
    /// `id` is the channel's own number.
    pub fn send(
        &mut self,
        network: &mut Network<'_, impl Endpoint>,
        id: usize,
        transfer: usize,
        size: Bytes,
    ) {
        match &mut self.posting {
            Posting::Direct => network.send(self.qps[0], size, Token::Whole(transfer).into()),
            Posting::Spread(spreading) => {
                spreading.waiting.push_back((transfer, size));
                if spreading.waiting.len() > 1 {
                    return;
                }
            }
            Posting::Nccl(pipeline) => pipeline.get_or_insert_default().push(transfer, size),
        }
        self.flush(network, id);
    }

    /// Posts what there is room for. The network reports when there is more.
    pub fn flush(&mut self, network: &mut Network<'_, impl Endpoint>, id: usize) {
        match &mut self.posting {
            Posting::Spread(spreading) => {
                while let Some(&(transfer, size)) = spreading.waiting.front()
                    && let Some(path) =
                        spreading.paths.choose(|path| network.ask_for_room(self.qps[path]))
                {
                    spreading.waiting.pop_front();
                    network.send(self.qps[path], size, Token::Whole(transfer).into());
                }
            }
            Posting::Nccl(slot) => {
                slot.take_if(|pipeline| pipeline.is_idle());
                if let Some(pipeline) = slot {
                    pipeline.flush(network, id, &self.qps);
                }
            }
            Posting::Direct => {}
        }
    }

    pub fn pipeline(&mut self) -> &mut Pipeline {
        match &mut self.posting {
            Posting::Nccl(Some(pipeline)) => pipeline,
            _ => unreachable!("only a pipeline with messages under way gets news of them"),
        }
    }
}
