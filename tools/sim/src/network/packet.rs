//! Simulated packets: what their headers would hold, and no payload.

use crate::endpoint::Notification;
use rocecc::cc::Hop;
use rocecc::units::Time;

#[derive(Debug, Clone)]
pub enum Opcode {
    Data {
        len: u32,
        wants_ack: bool,
    },
    Ack,
    /// Acknowledges like an ACK, and asks for everything after that again.
    Nak,
    /// Between congestion controllers, outside the connection.
    Notification(Box<Notification>),
}

/// An acknowledgement keeps the time, mark and telemetry of the packet that it answers.
#[derive(Debug, Clone)]
pub struct Packet {
    pub opcode: Opcode,
    /// In bytes: where data begins, or how far an acknowledgement reaches.
    pub sequence: u64,
    pub sent_at: Time,
    pub marked: bool,
    pub digest: u16,
    pub hops: Vec<Hop>,
}

impl Packet {
    #[inline]
    pub fn new(opcode: Opcode, sequence: u64) -> Self {
        Self {
            opcode,
            sequence,
            sent_at: Time::NEVER,
            marked: false,
            digest: 0,
            hops: Vec::new(),
        }
    }

    pub fn carrying(notification: Notification) -> Self {
        Self::new(Opcode::Notification(Box::new(notification)), 0)
    }
}

impl rocecc::fabric::Packet for Packet {
    #[inline]
    fn mark(&mut self) {
        self.marked = true;
    }

    #[inline]
    fn stamp(&mut self, hop: Hop) {
        self.hops.push(hop);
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
