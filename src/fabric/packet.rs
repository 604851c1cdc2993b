//! What the fabric knows of a packet, and where it keeps the ones in flight.

use super::routes::{PortId, Tuple};
use crate::cc::Hop;
use crate::units::Time;

/// Priorities run from 0 to 7, and a higher one is served first.
pub const PRIORITIES: usize = 8;

/// A packet's body. The fabric calls these as the packet passes, and reads nothing else of it.
pub trait Packet: Clone {
    /// Sets Congestion Experienced. Called only if [`Header::ecn_capable`].
    fn mark(&mut self);

    /// Appends an INT record. Called only for [`Telemetry::Int`].
    fn stamp(&mut self, _hop: Hop) {}

    /// Keeps the larger of `code` and the packet's own. Called only for [`Telemetry::Pint`].
    fn digest(&mut self, _code: u16) {}

    /// The packet's first bit leaves its host.
    fn leave_host(&mut self, _now: Time) {}
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Kind {
    /// A connected QP's payload: it counts for utilisation, and FACC watches it.
    #[default]
    Data,
    /// Leaves its host before everything else.
    Ack,
    /// Probes and feedback.
    Control,
    /// Not RoCE, such as ARP. Random loss spares it.
    Other,
}

/// What a packet asks of the switches on its way.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Telemetry {
    #[default]
    None,
    Int,
    Pint,
}

/// The fields that switches act on.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Header {
    pub tuple: Tuple,
    /// Tells apart the QPs between two hosts: the destination QPN will do.
    pub qp: u32,
    /// Bytes on the wire. For a real frame, add [`FRAMING`](super::FRAMING) to its length.
    pub size: u32,
    pub priority: u8,
    pub kind: Kind,
    pub ecn_capable: bool,
    pub telemetry: Telemetry,
}

impl Header {
    #[inline]
    pub(super) fn class(&self) -> usize {
        usize::from(self.priority) % PRIORITIES
    }

    #[inline]
    pub(super) fn flow(&self) -> u64 {
        u64::from(self.tuple.src) << 48 | u64::from(self.tuple.dst) << 32 | u64::from(self.qp)
    }
}

pub(super) type PacketId = u32;
pub(super) const NONE: u32 = u32::MAX;

/// What forwarding reads. Bodies lie apart, so that a queue's packets stay in the cache.
#[derive(Clone, Copy)]
pub(super) struct Meta {
    pub header: Header,
    /// The next packet of the queue or of the free list.
    next: PacketId,
    /// The port that sent it last, or [`NONE`].
    pub ingress: PortId,
}

pub(super) struct Store<P> {
    pub meta: Vec<Meta>,
    bodies: Vec<Option<P>>,
    free: PacketId,
}

impl<P> Store<P> {
    pub fn new() -> Self {
        Self {
            meta: Vec::new(),
            bodies: Vec::new(),
            free: NONE,
        }
    }

    #[inline]
    pub fn insert(&mut self, header: Header, body: P) -> PacketId {
        let meta = Meta {
            header,
            next: NONE,
            ingress: NONE,
        };
        let id = self.free;
        if let Some(reused) = self.meta.get_mut(id as usize) {
            self.free = reused.next;
            *reused = meta;
            self.bodies[id as usize] = Some(body);
            return id;
        }
        self.meta.push(meta);
        self.bodies.push(Some(body));
        self.meta.len() as PacketId - 1
    }

    #[inline]
    pub fn remove(&mut self, id: PacketId) -> P {
        self.meta[id as usize].next = self.free;
        self.free = id;
        self.bodies[id as usize]
            .take()
            .expect("a packet is removed once")
    }

    #[inline]
    pub fn body(&mut self, id: PacketId) -> &mut P {
        self.bodies[id as usize]
            .as_mut()
            .expect("a packet in flight has a body")
    }
}

/// A first-in, first-out list threaded through the [`Store`].
#[derive(Clone, Copy)]
pub(super) struct Fifo {
    head: PacketId,
    tail: PacketId,
}

impl Fifo {
    pub const EMPTY: Self = Self {
        head: NONE,
        tail: NONE,
    };

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.head == NONE
    }

    #[inline]
    pub fn push(&mut self, meta: &mut [Meta], id: PacketId) {
        meta[id as usize].next = NONE;
        if self.is_empty() {
            self.head = id;
        } else {
            meta[self.tail as usize].next = id;
        }
        self.tail = id;
    }

    #[inline]
    pub fn pop(&mut self, meta: &[Meta]) -> Option<PacketId> {
        let id = self.head;
        self.head = meta.get(id as usize)?.next;
        Some(id)
    }

    pub fn iter<'a>(&self, meta: &'a [Meta]) -> impl Iterator<Item = &'a Meta> {
        std::iter::successors(meta.get(self.head as usize), |item| {
            meta.get(item.next as usize)
        })
    }
}
