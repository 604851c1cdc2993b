//! What the fabric knows of a packet, and where it keeps the ones in flight.

use super::routes::{PortId, Tuple};
use rocecc_core::cc::Hop;
use rocecc_core::units::Time;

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

/// A packet in flight. A small one takes one cache line.
#[repr(align(64))]
pub(super) struct Slot<P> {
    pub header: Header,
    /// The next packet of the queue or of the free list.
    pub next: PacketId,
    /// The port that sent it last, or [`NONE`].
    pub ingress: PortId,
    body: Option<P>,
}

pub(super) struct Store<P> {
    pub slots: Vec<Slot<P>>,
    free: PacketId,
}

impl<P> Store<P> {
    pub fn new() -> Self {
        Self { slots: Vec::new(), free: NONE }
    }

    #[inline(always)]
    pub fn insert(&mut self, header: Header, body: P) -> PacketId {
        if self.free as usize >= self.slots.len() {
            self.grow();
        }
        let id = self.free;
        let slot = &mut self.slots[id as usize];
        self.free = slot.next;
        (slot.header, slot.ingress, slot.body) = (header, NONE, Some(body));
        id
    }

    /// Brings a packet into the cache ahead of need. Any number will do for `id`.
    #[inline(always)]
    pub fn warm(&self, id: PacketId) {
        rocecc_core::prefetch::prefetch(self.slots.as_ptr().wrapping_add(id as usize));
    }

    #[cold]
    fn grow(&mut self) {
        self.free = self.slots.len() as PacketId;
        self.slots.push(Slot { header: Header::default(), next: NONE, ingress: NONE, body: None });
    }

    #[inline]
    pub fn remove(&mut self, id: PacketId) -> P {
        let slot = &mut self.slots[id as usize];
        slot.next = std::mem::replace(&mut self.free, id);
        slot.body.take().expect("a packet is removed once")
    }

    #[inline]
    pub fn body(&mut self, id: PacketId) -> &mut P {
        self.slots[id as usize].body.as_mut().expect("a packet in flight has a body")
    }
}

/// A first-in, first-out list threaded through the [`Store`].
#[derive(Clone, Copy)]
pub(super) struct Fifo {
    head: PacketId,
    tail: PacketId,
}

impl Fifo {
    pub const EMPTY: Self = Self { head: NONE, tail: NONE };

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.head == NONE
    }

    #[inline]
    pub fn push<P>(&mut self, slots: &mut [Slot<P>], id: PacketId) {
        slots[id as usize].next = NONE;
        if self.is_empty() {
            self.head = id;
        } else {
            slots[self.tail as usize].next = id;
        }
        self.tail = id;
    }

    #[inline]
    pub fn pop<P>(&mut self, slots: &[Slot<P>]) -> Option<PacketId> {
        let id = self.head;
        self.head = slots.get(id as usize)?.next;
        Some(id)
    }

    pub fn iter<'a, P>(&self, slots: &'a [Slot<P>]) -> impl Iterator<Item = &'a Slot<P>> {
        std::iter::successors(slots.get(self.head as usize), |item| slots.get(item.next as usize))
    }
}
