//! A communicator's connections, driven by the scheduler that `rocecc run` uses too.

use super::paced_qp::{PacedQp, Request, WorkId};
use rocecc_client::verbs::{self, Mtu, QueuePair};
use rocecc_client::{Client, Registration, Traits};
use rocecc_core::pacer::scheduler::{Driver, Scheduler};
use rocecc_core::pacer::{self, Chunk, Demand, Grant, Progress};
use rocecc_core::units::{Bytes, Rate, Span, Time};

/// No device takes a longer message than this, and most take no more.
const MAX_CHUNK: Bytes = Bytes::mib(1024);

pub struct Pacing {
    /// Holds the requests' serial numbers.
    scheduler: Scheduler<usize>,
    nic: Nic,
}

/// The connections and the daemon.
struct Nic {
    qps: Vec<PacedQp>,
    client: Option<Client>,
    /// In place of the daemon's chunk.
    chunk: Option<Bytes>,
    batch: Vec<(usize, Chunk)>,
    /// The first post that failed, after which nothing is posted.
    failure: Option<verbs::Error>,
}

impl Driver<usize> for Nic {
    fn grant(&mut self, qp: usize) -> Option<Grant> {
        let grant = match (&mut self.client, self.qps[qp].flow) {
            (Some(client), Some(flow)) => client.grant(flow),
            _ => Grant::UNLIMITED,
        };
        Some(Grant { chunk: self.chunk.unwrap_or(grant.chunk).min(MAX_CHUNK), ..grant })
    }

    fn cap(&mut self) -> Rate {
        self.client.as_ref().map_or(Rate::UNLIMITED, Client::cap)
    }

    fn has_room(&mut self, _: usize) -> bool {
        self.failure.is_none()
    }

    fn post(&mut self, _: usize, serial: &mut usize, chunk: Chunk) {
        self.batch.push((*serial, chunk));
    }

    fn ring_doorbell(&mut self, qp: usize) {
        if let Err(error) = self.qps[qp].post(self.batch.drain(..)) {
            self.failure = Some(error);
        }
    }

    fn report(&mut self, qp: usize, progress: Progress) {
        if let (Some(client), Some(flow)) = (&mut self.client, self.qps[qp].flow) {
            client.add_report(flow, progress);
        }
    }
}

impl Pacing {
    pub fn new(client: Option<Client>, chunk: Option<Bytes>) -> Self {
        let nic = Nic { qps: Vec::new(), client, chunk, batch: Vec::new(), failure: None };
        Self { scheduler: Scheduler::default(), nic }
    }

    pub fn client(&self) -> Option<&Client> {
        self.nic.client.as_ref()
    }

    pub fn client_mut(&mut self) -> Option<&mut Client> {
        self.nic.client.as_mut()
    }

    pub fn qps(&self) -> &[PacedQp] {
        &self.nic.qps
    }

    /// The connection is unpaced until it is registered.
    pub fn add(
        &mut self,
        peer: usize,
        qp: QueuePair,
        mtu: Mtu,
        registration: (Registration, Traits),
        config: pacer::Config,
    ) -> &mut PacedQp {
        let index = self.nic.qps.len();
        let key = self.scheduler.add(index, config);
        self.nic.qps.push_mut(PacedQp::new((index, key), peer, qp, mtu, registration, config))
    }

    /// Makes an idle connection a new flow, here and at the daemon.
    pub fn register(&mut self, index: usize) {
        let qp = &mut self.nic.qps[index];
        self.scheduler.remove(qp.key);
        qp.key = self.scheduler.add(index, qp.config);
        if let Some(client) = &mut self.nic.client {
            qp.flow.take().into_iter().for_each(|old| client.deregister(old));
            qp.flow = Some(client.register_with(qp.registration, qp.traits));
        }
    }

    pub fn holds_work(&self) -> bool {
        self.scheduler.holds_work()
    }

    /// When [`Pacing::run`] may next have something to post.
    pub fn deadline(&self) -> Time {
        self.scheduler.deadline()
    }

    /// When a new request would begin to go.
    pub fn room_at(&mut self, index: usize, now: Time) -> Time {
        self.scheduler.room_at(self.nic.qps[index].key, now, &mut self.nic)
    }

    pub fn submit(
        &mut self,
        index: usize,
        request: Request,
        now: Time,
    ) -> Result<(), verbs::Error> {
        let size = Bytes::new(request.range.len() as u64);
        let demand = Demand { size, splittable: true, signalled: true };
        let qp = &mut self.nic.qps[index];
        let (key, serial) = (qp.key, qp.push(request));
        self.scheduler.submit(key, serial, demand.into(), now, &mut self.nic);
        self.finish()
    }

    /// Takes a write's completion, and returns the request if that was its last chunk.
    pub fn complete(&mut self, id: WorkId, at: Time, unwatched: Span) -> Option<Request> {
        let qp = &mut self.nic.qps[id.qp];
        if id.is_timed {
            self.scheduler.complete(qp.key, at, unwatched);
        }
        id.ends_request.then(|| qp.retire())?
    }

    /// Reports completions, and posts what may go now.
    pub fn run(&mut self, now: Time) -> Result<(), verbs::Error> {
        if let Some(client) = &mut self.nic.client {
            client.service(now);
        }
        self.scheduler.run(now, &mut self.nic);
        self.finish()
    }

    /// After a sleep, in which the daemon may have changed any of them.
    pub fn read_all_grants(&mut self, now: Time) -> Result<(), verbs::Error> {
        self.scheduler.reconsider_all(now, &mut self.nic);
        self.finish()
    }

    fn finish(&mut self) -> Result<(), verbs::Error> {
        if let Some(client) = &mut self.nic.client {
            client.announce_reports();
        }
        self.nic.failure.take().map_or(Ok(()), Err)
    }
}
