//! A job's messages as RDMA writes. Each direction between two ranks has a ring at the sender and
//! its twin at the receiver; a write's immediate says where in it the message starts.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet, HashMap};

use rocecc::communicator::{self, Communicator, Error};
use rocecc_client::verbs::{Buffer, Remote};
use rocecc_core::units::Bytes;
use rocecc_model::scenario::Kind;
use rocecc_model::workload::{Channel, Message, Workload};

use super::CHECK_LATER;
use super::slots::{ALIGNMENT, Reader, Ring, Writer};

/// A flows job opens up to this many connections to each peer, unless its `qps` asks for more.
const FLOW_PATHS: u64 = 4;
/// An immediate can address this much.
const MAX_RING: usize = communicator::MAX_TAG as usize * ALIGNMENT;

/// Whom one rank exchanges messages with.
pub struct Routes {
    outgoing: BTreeMap<usize, Ring>,
    incoming: BTreeMap<usize, Ring>,
    /// Connections to each peer. The same on every rank.
    pub paths: usize,
}

impl Routes {
    pub fn new(workload: &Workload, rank: usize) -> Self {
        let (job, ranks) = (workload.job(), workload.hosts().len());
        let mut routes =
            Self { outgoing: BTreeMap::new(), incoming: BTreeMap::new(), paths: job.qps };
        let spare = CHECK_LATER / (ranks as u64 - 1);
        for from in 0..ranks {
            for (to, channel) in workload.channels(from) {
                let ring =
                    |channel: &Channel| Ring::new(channel, spare, (from * ranks + to) as u64);
                if from == rank {
                    routes.outgoing.insert(to, ring(&channel));
                } else if to == rank {
                    routes.incoming.insert(from, ring(&channel));
                }
                if matches!(job.kind, Kind::Flows(_)) {
                    routes.paths =
                        routes.paths.max(channel.total.messages.min(FLOW_PATHS) as usize);
                }
            }
        }
        routes
    }

    pub fn peers(&self) -> Vec<usize> {
        Vec::from_iter(BTreeSet::from_iter(
            self.outgoing.keys().chain(self.incoming.keys()).copied(),
        ))
    }
}

/// Refuses what would only get the process killed for want of memory.
pub fn check_memory(bytes: usize) -> Result<(), Error> {
    let ram = nix::sys::sysinfo::sysinfo().map_or(u64::MAX, |system| system.ram_total());
    let (needed, allowed) = (Bytes::new(bytes as u64), Bytes::new(ram.min(MAX_RING as u64)));
    if needed > allowed {
        return Err(Error::Usage(format!(
            "a job needs {needed:.1} of buffers here; allowed: {allowed:.1}. Lower its size"
        )));
    }
    Ok(())
}

struct Outbox {
    buffer: Buffer,
    writer: Writer,
    twin: Remote,
    /// The flows under way on each connection.
    flows: Vec<usize>,
}

/// A message that has not been acknowledged.
struct Sending {
    id: u64,
    to: usize,
    path: Option<usize>,
}

pub struct Mailbox {
    outboxes: BTreeMap<usize, Outbox>,
    inboxes: BTreeMap<usize, (Buffer, Reader)>,
    sending: HashMap<u64, Sending>,
    serial: u64,
    has_shared_a_connection: bool,
}

impl Mailbox {
    /// Every member of the job must call it.
    pub fn open(routes: &Routes, communicator: &mut Communicator) -> Result<Self, Error> {
        let rings = routes.incoming.values().chain(routes.outgoing.values());
        check_memory(rings.fold(0, |sum, ring| ring.capacity.saturating_add(sum)))?;
        let mut inboxes = BTreeMap::new();
        for (&from, &ring) in &routes.incoming {
            inboxes.insert(
                from,
                (Buffer::new(communicator.device(), ring.capacity)?, Reader::new(ring)),
            );
        }
        let offer = |peer| (peer, inboxes.get(&peer).map(|(buffer, _)| buffer.remote()));
        let offers: Vec<_> = routes.peers().into_iter().map(offer).collect();
        let mut outboxes = BTreeMap::new();
        for ((to, _), twin) in offers.iter().zip(communicator.group().exchange(&offers)?) {
            if let Some((&ring, twin)) = routes.outgoing.get(to).zip(twin) {
                let mut buffer = Buffer::new(communicator.device(), ring.capacity)?;
                // SAFETY: no peer is told the key of an outbox, so nothing else writes to it.
                let writer = Writer::new(ring, unsafe { buffer.as_mut_slice() });
                outboxes.insert(*to, Outbox { buffer, writer, twin, flows: vec![0; routes.paths] });
            }
        }
        Ok(Self {
            outboxes,
            inboxes,
            sending: HashMap::new(),
            serial: 0,
            has_shared_a_connection: false,
        })
    }

    pub fn send(
        &mut self,
        communicator: &mut Communicator,
        to: usize,
        id: u64,
        message: &Message,
        is_own_flow: bool,
    ) -> Result<(), Error> {
        let outbox =
            self.outboxes.get_mut(&to).expect("a job sends only on the channels that it declares");
        let path =
            (0..outbox.flows.len()).min_by_key(|&path| outbox.flows[path]).filter(|_| is_own_flow);
        if let Some(path) = path {
            match outbox.flows[path] {
                0 => communicator.renew_flow(to, path)?,
                _ => self.has_shared_a_connection = true,
            }
            outbox.flows[path] += 1;
        }
        // SAFETY: no peer is told the key of an outbox, so nothing else writes to it.
        let range = outbox.writer.write(unsafe { outbox.buffer.as_mut_slice() }, message);
        self.serial += 1;
        self.sending.insert(self.serial, Sending { id, to, path });
        communicator.send(communicator::Message {
            peer: to,
            path,
            from: &outbox.buffer,
            to: outbox.twin.offset(range.start),
            tag: (range.start / ALIGNMENT) as u32,
            range,
            id: self.serial,
        })
    }

    /// Returns the job's own id of the message that has been acknowledged.
    pub fn sent(&mut self, serial: u64) -> u64 {
        let Sending { id, to, path } =
            self.sending.remove(&serial).expect("each message completes once");
        if let Some((outbox, path)) = self.outboxes.get_mut(&to).zip(path) {
            outbox.flows[path] -= 1;
        }
        id
    }

    pub fn take(&mut self, from: usize, tag: u32) -> Result<Message, Error> {
        let message = self
            .inboxes
            .get_mut(&from)
            .and_then(|(buffer, reader)| reader.read(buffer, tag as usize * ALIGNMENT));
        message.ok_or_else(|| {
            Error::Failed(format!("a message from the job's member {from} arrived corrupt"))
        })
    }

    pub fn has_shared_a_connection(&self) -> bool {
        self.has_shared_a_connection
    }

    /// How many of the bytes received were not those sent.
    pub fn wrong(&self) -> u64 {
        self.inboxes.values().map(|(buffer, reader)| reader.wrong(buffer)).sum()
    }
}
