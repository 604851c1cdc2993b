//! The hosts' NICs on their fabric: everything below congestion control.

use super::packet::{Extras, Opcode, Packet};
use super::transport::{Receiver, Rules, Sender};
use super::{Alarm, Happening};
use rocecc::fabric::{Fabric, Header, Kind, Telemetry, Tuple};
use rocecc::units::{Bytes, Time};
use std::collections::VecDeque;

/// A connection's place in [`Hosts::qps`]. A closed one's place is given out again.
pub type QpId = usize;

/// Packets carry a connection's place in so many bits, and above them a count of its reuses, which
/// tells apart the late packets of a closed connection.
const PLACE_BITS: u32 = 24;

/// Both ends of a connection that carries data one way.
#[derive(Default)]
pub struct Qp {
    /// Of its data packets; `size` is their overhead.
    pub header: Header,
    pub sender: Sender,
    pub receiver: Receiver,
    pub is_open: bool,
    /// Whether a packet of it waits at the port.
    pub offered: bool,
    /// Whether the driver waits to hear of room for another message.
    pub room_wanted: bool,
    /// The end and the token of each unacknowledged message. The first `arrived` have arrived.
    messages: VecDeque<(u64, u64)>,
    arrived: usize,
    submitted: u64,
    /// When the wait for an acknowledgement began, if the timer runs.
    pub waiting_since: Option<Time>,
}

pub struct Hosts {
    pub fabric: Fabric<Packet>,
    pub rules: Rules,
    pub qps: Vec<Qp>,
    free: VecDeque<QpId>,
    pub(super) happenings: VecDeque<Happening>,
    retransmits_of_closed: u64,
    #[expect(clippy::vec_box, reason = "it is the boxes that are kept for reuse")]
    spare_extras: Vec<Box<Extras>>,
}

impl Hosts {
    pub fn new(fabric: Fabric<Packet>, rules: Rules) -> Self {
        Self {
            fabric,
            rules,
            qps: Vec::new(),
            free: VecDeque::new(),
            happenings: VecDeque::new(),
            retransmits_of_closed: 0,
            spare_extras: Vec::new(),
        }
    }

    #[inline]
    pub fn now(&self) -> Time {
        self.fabric.now()
    }

    pub fn retransmits(&self) -> u64 {
        self.retransmits_of_closed + self.qps.iter().map(|qp| qp.sender.retransmits).sum::<u64>()
    }

    pub(super) fn open(&mut self, tuple: Tuple, priority: u8) -> QpId {
        let id = self.free.pop_front().unwrap_or_else(|| {
            let header = Header { qp: self.qps.len() as u32, ..Header::default() };
            self.qps.push(Qp { header, ..Qp::default() });
            self.qps.len() - 1
        });
        let qp = &mut self.qps[id];
        let size = self.rules.overhead;
        qp.header = Header { tuple, priority, size, ecn_capable: true, ..qp.header };
        qp.is_open = true;
        id
    }

    pub(super) fn close(&mut self, id: QpId) {
        let qp = &mut self.qps[id];
        self.retransmits_of_closed += qp.sender.retransmits;
        let header = Header { qp: qp.header.qp.wrapping_add(1 << PLACE_BITS), ..Header::default() };
        *qp = Qp { header, ..Qp::default() };
        self.free.push_back(id);
    }

    /// The open connection that a packet's `qp` field names.
    #[inline]
    pub fn find(&self, number: u32) -> Option<QpId> {
        let id = (number % (1 << PLACE_BITS)) as usize;
        self.qps.get(id).is_some_and(|qp| qp.header.qp == number && qp.is_open).then_some(id)
    }

    #[inline]
    pub fn set_alarm(&mut self, at: Time, alarm: Alarm, index: usize) {
        self.fabric.set_timer(at, alarm.token(index));
    }

    /// Gives the port the connection's next packet, if it has one and none waits there.
    #[inline]
    pub fn transmit(&mut self, id: QpId) -> Option<Bytes> {
        let qp = &mut self.qps[id];
        if qp.offered {
            return None;
        }
        let mut packet = qp.sender.next_packet(&self.rules)?;
        if qp.header.telemetry == Telemetry::Int {
            packet.extras = self.spare_extras.pop();
        }
        let header = Header { size: qp.header.size + packet.len, ..qp.header };
        qp.offered = true;
        if qp.waiting_since.is_none() {
            let now = self.fabric.now();
            qp.waiting_since = Some(now);
            self.set_alarm(now + self.rules.timeout, Alarm::Timeout, id);
        }
        self.fabric.offer(header, packet);
        Some(Bytes::new(header.size.into()))
    }

    pub fn report_room(&mut self, id: QpId) {
        self.qps[id].room_wanted = false;
        self.happenings.push_back(Happening::Room(id));
    }

    pub(super) fn expect_message(&mut self, id: QpId, size: Bytes, token: u64) {
        let qp = &mut self.qps[id];
        qp.submitted += size.get();
        qp.messages.push_back((qp.submitted, token));
    }

    /// Answers a data packet, and reports the messages that it completes.
    #[inline]
    pub(super) fn receive(&mut self, id: QpId, mut packet: Packet) {
        let qp = &mut self.qps[id];
        let wants_ack = packet.opcode == Opcode::DataWantingAck;
        let Some(answer) = qp.receiver.receive(packet.sequence, packet.len, wants_ack) else {
            return;
        };
        let expected = qp.receiver.expected;
        while let Some(&(_, token)) =
            qp.messages.get(qp.arrived).filter(|(end, _)| *end <= expected)
        {
            qp.arrived += 1;
            self.happenings.push_back(Happening::Arrived(token));
        }
        (packet.opcode, packet.sequence) = (answer, expected);
        let echo = qp.header.size - self.rules.overhead;
        let header = Header {
            tuple: qp.header.tuple.reversed(),
            size: (self.rules.ack_size + echo).max(self.rules.padded_ack_size),
            kind: Kind::Ack,
            ecn_capable: false,
            telemetry: Telemetry::None,
            ..qp.header
        };
        self.fabric.offer(header, packet);
    }

    /// Takes an ACK or a NAK, and returns how many signalled posts it completes.
    #[inline]
    pub(super) fn acknowledge(&mut self, id: QpId, packet: &Packet) -> u32 {
        let qp = &mut self.qps[id];
        let completions = qp.sender.acknowledge(packet.sequence);
        if let Some(since) = &mut qp.waiting_since {
            *since = self.fabric.now();
        }
        if matches!(packet.opcode, Opcode::Nak) {
            qp.sender.go_back();
        }
        while let Some(&(_, token)) = qp.messages.front().filter(|(end, _)| *end <= packet.sequence)
        {
            qp.messages.pop_front();
            qp.arrived -= 1;
            self.happenings.push_back(Happening::Acknowledged(token));
        }
        completions
    }

    /// Keeps a spent acknowledgement's room for telemetry, to save the next packet an allocation.
    #[inline]
    pub(super) fn recycle(&mut self, ack: Packet) {
        if let Some(mut extras) = ack.extras {
            extras.hops.clear();
            self.spare_extras.push(extras);
        }
    }

    /// The retransmission timer fired. Returns whether the sender went back.
    pub(super) fn time_out(&mut self, id: QpId) -> bool {
        let (now, timeout) = (self.now(), self.rules.timeout);
        let qp = &mut self.qps[id];
        let Some(mut since) = qp.waiting_since.filter(|_| qp.sender.has_unacknowledged()) else {
            qp.waiting_since = None;
            return false;
        };
        let expired = now >= since + timeout;
        // A wait on a fabric that has lost nothing is a pause, which sending again would not end.
        let goes_back = expired && self.fabric.has_discarded();
        if expired {
            since = now;
        }
        if goes_back {
            qp.sender.go_back();
        }
        qp.waiting_since = Some(since);
        self.set_alarm(since + timeout, Alarm::Timeout, id);
        goes_back
    }
}
