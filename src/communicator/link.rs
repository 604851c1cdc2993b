//! One reliable connection, driven through its pacer.

use crate::client::{Client, FlowId, Registration};
use crate::pacer::{self, Cap, Chunk, Demand, Pacer};
use crate::units::{Bytes, Span, Time};
use crate::verbs::{self, Memory, Mtu, QueuePair, Remote, Write};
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
#[derive(Debug, Clone, Copy)]
pub struct WorkId {
    pub link: usize,
    pub is_receive: bool,
    pub ends_request: bool,
}

impl From<WorkId> for u64 {
    fn from(id: WorkId) -> u64 {
        (id.link as u64) << 2 | u64::from(id.is_receive) << 1 | u64::from(id.ends_request)
    }
}

impl From<u64> for WorkId {
    fn from(id: u64) -> Self {
        Self { link: (id >> 2) as usize, is_receive: id & 2 != 0, ends_request: id & 1 != 0 }
    }
}

/// What a communicator's links share.
pub struct Pacing {
    pub client: Option<Client>,
    pub cap: Cap,
    /// In place of the daemon's chunk.
    pub chunk: Option<Bytes>,
}

/// No device takes a longer message than this, and most take no more.
const MAX_CHUNK: Bytes = Bytes::mib(1024);

pub struct Link {
    pub peer: usize,
    pub mtu: Mtu,
    pub registration: Registration,
    index: usize,
    qp: QueuePair,
    flow: Option<FlowId>,
    config: pacer::Config,
    /// Holds the requests' serial numbers.
    pacer: Pacer<usize>,
    /// Every request not yet complete, oldest first.
    requests: VecDeque<Request>,
    completed: usize,
    batch: Vec<(usize, Chunk)>,
}

impl Link {
    pub fn new(
        index: usize,
        peer: usize,
        qp: QueuePair,
        mtu: Mtu,
        registration: Registration,
        config: pacer::Config,
    ) -> Self {
        let (requests, batch) = Default::default();
        let pacer = Pacer::new(config);
        Self {
            peer,
            mtu,
            registration,
            index,
            qp,
            flow: None,
            config,
            pacer,
            requests,
            completed: 0,
            batch,
        }
    }

    /// Makes the link a new flow at the daemon. It must be idle.
    pub fn register(&mut self, pacing: &mut Pacing) {
        self.pacer = Pacer::new(self.config);
        if let Some(client) = &mut pacing.client {
            self.flow.take().into_iter().for_each(|old| client.deregister(old));
            self.flow = Some(client.register(self.registration));
        }
    }

    pub fn expect_immediate(&self) -> Result<(), verbs::Error> {
        self.qp.expect_immediate(
            WorkId { link: self.index, is_receive: true, ends_request: false }.into(),
        )
    }

    pub fn is_idle(&self) -> bool {
        self.requests.is_empty()
    }

    /// Whether the pacer holds work back.
    pub fn is_backlogged(&self) -> bool {
        self.pacer.queued() > 0
    }

    /// When a new request would begin to go.
    pub fn has_room_at(&mut self, pacing: &mut Pacing) -> Time {
        if self.is_backlogged() {
            return Time::NEVER;
        }
        self.read_grant(pacing);
        self.pacer.ready_at(&pacing.cap)
    }

    pub fn push(&mut self, request: Request, pacing: &mut Pacing) {
        let size = Bytes::new(request.range.len() as u64);
        let serial = self.completed + self.requests.len();
        self.pacer.push(serial, Demand { size, splittable: true, signalled: true });
        if self.is_idle() {
            self.report(pacing);
        }
        self.requests.push_back(request);
    }

    /// Posts what the pacer releases, as one batch. Returns whether that was anything, and when the
    /// pacer may release more.
    pub fn post(&mut self, now: Time, pacing: &mut Pacing) -> Result<(bool, Time), verbs::Error> {
        self.read_grant(pacing);
        let batch = &mut self.batch;
        let next =
            self.pacer.poll(now, &mut pacing.cap, |serial, chunk| batch.push((*serial, chunk)));
        let has_posted = !batch.is_empty();
        self.qp.post(batch.drain(..).map(|(serial, chunk)| {
            let request = &self.requests[serial - self.completed];
            let offset = chunk.offset.get() as usize;
            let start = request.range.start + offset;
            Write {
                id: WorkId { link: self.index, is_receive: false, ends_request: chunk.last }.into(),
                from: &request.memory,
                range: start..start + chunk.len.get() as usize,
                to: request.to.offset(offset),
                immediate: request.immediate.filter(|_| chunk.last),
                signalled: chunk.signalled,
            }
        }))?;
        Ok((has_posted, next))
    }

    /// Takes a signalled chunk's completion, and returns the request if that was its last.
    pub fn complete(
        &mut self,
        id: WorkId,
        at: Time,
        unwatched: Span,
        pacing: &mut Pacing,
    ) -> Option<Request> {
        self.pacer.complete(at, unwatched);
        self.report(pacing);
        let request = id.ends_request.then(|| self.requests.pop_front())??;
        self.completed += 1;
        Some(request)
    }

    fn read_grant(&mut self, pacing: &mut Pacing) {
        let mut grant = match (&mut pacing.client, self.flow) {
            (Some(client), Some(flow)) => client.grant(flow),
            _ => pacer::Grant::UNLIMITED,
        };
        grant.chunk = pacing.chunk.unwrap_or(grant.chunk).min(MAX_CHUNK);
        self.pacer.set_grant(grant);
    }

    fn report(&self, pacing: &mut Pacing) {
        if let (Some(client), Some(flow)) = (&mut pacing.client, self.flow) {
            client.report(flow, self.pacer.progress());
        }
    }
}
