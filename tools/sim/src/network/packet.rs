//! Simulated packets: what their headers would hold, and no payload.

use crate::endpoint::Notification;
use rocecc_core::cc::Hop;
use rocecc_core::units::Time;
use smallvec::SmallVec;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Opcode {
    Data,
    /// Data that asks for an acknowledgement.
    DataWantingAck,
    Ack,
    /// Acknowledges like an ACK, and asks for everything after that again.
    Nak,
    /// Between congestion controllers, outside the connection.
    Notification,
}

/// An acknowledgement keeps the time, mark and telemetry of the packet that it answers.
#[derive(Debug, Clone)]
pub struct Packet {
    pub opcode: Opcode,
    /// In bytes: where data begins, or how far an acknowledgement reaches.
    pub sequence: u64,
    pub len: u32,
    pub sent_at: Time,
    pub marked: bool,
    pub digest: u16,
    pub extras: Option<Box<Extras>>,
}

/// What few packets have, kept apart so that the others stay small.
#[derive(Debug, Clone, Default)]
pub struct Extras {
    pub hops: SmallVec<[Hop; 3]>,
    pub notification: Option<Notification>,
}

impl Packet {
    #[inline]
    pub fn new(opcode: Opcode, sequence: u64, len: u32) -> Self {
        Self { opcode, sequence, len, sent_at: Time::NEVER, marked: false, digest: 0, extras: None }
    }

    pub fn carrying(notification: Notification) -> Self {
        let extras = Extras { hops: SmallVec::new(), notification: Some(notification) };
        Self { extras: Some(Box::new(extras)), ..Self::new(Opcode::Notification, 0, 0) }
    }

    pub fn notification(&mut self) -> Option<&mut Notification> {
        self.extras.as_mut()?.notification.as_mut()
    }

    #[inline]
    pub fn hops(&mut self) -> &mut [Hop] {
        self.extras.as_mut().map_or(&mut [], |extras| &mut extras.hops)
    }
}

impl rocecc_model::fabric::Packet for Packet {
    #[inline]
    fn mark(&mut self) {
        self.marked = true;
    }

    #[inline]
    fn stamp(&mut self, hop: Hop) {
        self.extras.get_or_insert_default().hops.push(hop);
    }

    #[inline]
    fn digest(&mut self, code: u16) {
        self.digest = self.digest.max(code);
    }

    #[inline]
    fn leave_host(&mut self, now: Time) {
        self.sent_at = self.sent_at.min(now);
    }
}
