//! One reliable connection, and the requests that it has yet to complete.

use rocecc_client::verbs::{self, Memory, Mtu, QueuePair, Remote, Write};
use rocecc_client::{FlowId, Registration, Traits};
use rocecc_core::pacer::scheduler::FlowKey;
use rocecc_core::pacer::{self, Chunk};
use std::{collections::VecDeque, ops::Range};

/// A write, before the pacer has cut it into chunks.
pub struct Request {
    pub memory: Memory,
    pub range: Range<usize>,
    pub to: Remote,
    /// Goes with the last chunk.
    pub immediate: Option<u32>,
    pub purpose: Purpose,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Message(u64),
    /// Part of a collective, sent from the caller's memory, which waits for its completion.
    Lent,
    /// Nobody waits for its completion.
    Own,
}

/// What a work request's id says, since a failed completion says nothing else.
#[derive(Debug, Clone, Copy, Default)]
pub struct WorkId {
    pub qp: usize,
    pub is_receive: bool,
    pub ends_request: bool,
    /// The scheduler awaits its completion.
    pub is_timed: bool,
}

impl From<WorkId> for u64 {
    fn from(id: WorkId) -> u64 {
        let flags = [id.is_timed, id.is_receive, id.ends_request];
        flags.into_iter().fold(id.qp as u64, |bits, flag| bits << 1 | u64::from(flag))
    }
}

impl From<u64> for WorkId {
    fn from(id: u64) -> Self {
        let [is_timed, is_receive, ends_request] = [4, 2, 1].map(|bit| id & bit != 0);
        Self { qp: (id >> 3) as usize, is_receive, ends_request, is_timed }
    }
}

pub struct PacedQp {
    pub peer: usize,
    pub mtu: Mtu,
    pub registration: Registration,
    pub config: pacer::Config,
    pub key: FlowKey,
    /// Its name at the daemon.
    pub flow: Option<FlowId>,
    pub traits: Traits,
    index: usize,
    qp: QueuePair,
    /// Every request not yet complete, oldest first.
    requests: VecDeque<Request>,
    completed: usize,
}

impl PacedQp {
    pub fn new(
        (index, key): (usize, FlowKey),
        peer: usize,
        qp: QueuePair,
        mtu: Mtu,
        (registration, traits): (Registration, Traits),
        config: pacer::Config,
    ) -> Self {
        let requests = VecDeque::new();
        Self {
            peer,
            mtu,
            registration,
            config,
            key,
            flow: None,
            traits,
            index,
            qp,
            requests,
            completed: 0,
        }
    }

    pub fn expect_immediate(&self) -> Result<(), verbs::Error> {
        let id = WorkId { qp: self.index, is_receive: true, ..WorkId::default() };
        self.qp.expect_immediate(id.into())
    }

    pub fn is_idle(&self) -> bool {
        self.requests.is_empty()
    }

    /// Returns the request's serial number.
    pub fn push(&mut self, request: Request) -> usize {
        self.requests.push_back(request);
        self.completed + self.requests.len() - 1
    }

    /// Posts chunks of the requests with these serial numbers, as one batch.
    pub fn post(&self, chunks: impl Iterator<Item = (usize, Chunk)>) -> Result<(), verbs::Error> {
        self.qp.post(chunks.map(|(serial, chunk)| {
            let request = &self.requests[serial - self.completed];
            let offset = chunk.offset.get() as usize;
            let start = request.range.start + offset;
            let (ends_request, is_timed) = (chunk.last, chunk.signalled);
            Write {
                id: WorkId { qp: self.index, is_receive: false, ends_request, is_timed }.into(),
                from: &request.memory,
                range: start..start + chunk.len.get() as usize,
                to: request.to.offset(offset),
                immediate: request.immediate.filter(|_| chunk.last),
                signalled: is_timed || ends_request,
            }
        }))
    }

    /// Takes the oldest request, whose last chunk has completed.
    pub fn retire(&mut self) -> Option<Request> {
        self.requests.pop_front().inspect(|_| self.completed += 1)
    }
}
