//! A reliable connection as a NIC runs it: packets in order, cumulative ACKs and go-back-N.

use super::packet::{Opcode, Packet};
use rocecc_core::units::{Bytes, PACKET_OVERHEAD, Span};
use rocecc_model::fabric::ACK_SIZE;
use rocecc_model::scenario::Transport;
use std::collections::{BTreeMap, VecDeque};

/// What differs between kinds of NIC.
#[derive(Debug, Clone, Copy)]
pub struct Rules {
    pub mtu: u32,
    /// What headers add to a packet's payload.
    pub overhead: u32,
    /// An ACK without the telemetry that it echoes, and the least that it is padded to.
    pub ack_size: u32,
    pub padded_ack_size: u32,
    /// An ACK is asked for at the end of each post, and after this many packets without one.
    pub ack_every: u32,
    /// The most bytes that may be unacknowledged.
    pub window: u64,
    /// How long the sender waits for an acknowledgement before it goes back.
    pub timeout: Span,
}

impl Rules {
    pub fn roce(transport: Transport, mtu: u32) -> Self {
        let (ack_every, window) = match transport {
            Transport::Hardware => (16, u64::MAX),
            // The kernel's RXE_MAX_PKT_PER_ACK and RXE_MAX_UNACKED_PSNS.
            Transport::Rxe => (64, 128 * u64::from(mtu)),
        };
        Self {
            mtu,
            overhead: PACKET_OVERHEAD.get() as u32,
            ack_size: ACK_SIZE.get() as u32,
            padded_ack_size: 0,
            ack_every,
            window,
            // Verbs' timeout code 14.
            timeout: Span::nanos(4096 << 14),
        }
    }
}

/// Makes room for one, where a push would make it for four: a large all-to-all has a million
/// connections, most with a single entry.
#[inline]
pub fn reserve_first<T>(queue: &mut VecDeque<T>) {
    if queue.capacity() == 0 {
        queue.reserve_exact(1);
    }
}

#[derive(Clone, Copy)]
struct Post {
    end: u64,
    signalled: bool,
}

/// The sending side. Positions count payload bytes from the start of the connection.
#[derive(Default)]
pub struct Sender {
    /// Work requests not yet acknowledged in full, and which of them `next` lies in.
    posts: VecDeque<Post>,
    cursor: usize,
    posted: u64,
    next: u64,
    acked: u64,
    /// How far it has ever sent.
    highest: u64,
    /// The end of the furthest packet that asked for an ACK.
    asked: u64,
    since_ack_request: u32,
    pub retransmits: u64,
}

impl Sender {
    pub fn post(&mut self, size: Bytes, signalled: bool) {
        self.posted += size.get();
        reserve_first(&mut self.posts);
        self.posts.push_back(Post { end: self.posted, signalled });
    }

    /// How many work requests its send queue holds.
    pub fn outstanding(&self) -> usize {
        self.posts.len()
    }

    #[inline]
    pub fn sent(&self) -> Bytes {
        Bytes::new(self.next)
    }

    #[inline]
    pub fn acked(&self) -> Bytes {
        Bytes::new(self.acked)
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.next < self.posted
    }

    #[inline]
    pub fn awaits_ack(&self) -> bool {
        self.acked < self.asked
    }

    /// The next packet, unless none waits or the transport's window is shut.
    #[inline]
    pub fn next_packet(&mut self, rules: &Rules) -> Option<Packet> {
        let post = self.posts.get(self.cursor).filter(|_| self.next - self.acked < rules.window)?;
        let sequence = self.next;
        let len = (post.end - sequence).min(rules.mtu.into()) as u32;
        self.next += u64::from(len);
        let last = self.next == post.end;
        self.cursor += usize::from(last);
        self.retransmits += u64::from(sequence < self.highest);
        self.highest = self.highest.max(self.next);
        self.since_ack_request += 1;
        let wants_ack = last || self.since_ack_request >= rules.ack_every;
        if wants_ack {
            (self.since_ack_request, self.asked) = (0, self.asked.max(self.next));
        }
        let opcode = if wants_ack { Opcode::DataWantingAck } else { Opcode::Data };
        Some(Packet::new(opcode, sequence, len))
    }

    /// Takes an acknowledgement, and returns how many signalled posts it completes.
    #[inline]
    pub fn acknowledge(&mut self, up_to: u64) -> u32 {
        self.acked = self.acked.max(up_to);
        self.next = self.next.max(self.acked);
        let mut completions = 0;
        while let Some(post) = self.posts.front().filter(|post| post.end <= up_to) {
            completions += u32::from(post.signalled);
            self.posts.pop_front();
            self.cursor = self.cursor.saturating_sub(1);
        }
        completions
    }

    pub fn go_back(&mut self) {
        (self.next, self.cursor) = (self.acked, 0);
    }
}

/// The receiving side.
#[derive(Default)]
pub struct Receiver {
    pub expected: u64,
    /// One NAK is sent for each gap.
    complained: bool,
    /// The ends of packets that came early by their starts, and whether each asked for an ACK.
    #[expect(clippy::box_collection, reason = "few of a million connections need one")]
    early: Option<Box<BTreeMap<u64, (u64, bool)>>>,
}

impl Receiver {
    /// Takes a data packet, and returns what to answer.
    #[inline]
    pub fn receive(&mut self, sequence: u64, len: u32, wants_ack: bool) -> Option<Opcode> {
        if sequence > self.expected {
            return (!std::mem::replace(&mut self.complained, true)).then_some(Opcode::Nak);
        }
        if sequence == self.expected {
            self.expected += u64::from(len);
            self.complained = false;
        }
        wants_ack.then_some(Opcode::Ack)
    }

    /// The same, for a NIC that places packets as they come.
    pub fn receive_in_any_order(
        &mut self,
        sequence: u64,
        len: u32,
        mut wants_ack: bool,
    ) -> Option<Opcode> {
        let end = sequence + u64::from(len);
        if sequence > self.expected {
            self.early.get_or_insert_default().insert(sequence, (end, wants_ack));
            return wants_ack.then_some(Opcode::Ack);
        }
        self.expected = self.expected.max(end);
        while let Some(next) = self.early.as_mut().and_then(|early| early.first_entry())
            && *next.key() <= self.expected
        {
            let (end, has_asked) = next.remove();
            (self.expected, wants_ack) = (self.expected.max(end), wants_ack || has_asked);
        }
        wants_ack.then_some(Opcode::Ack)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sequence numbers of all that may go now, and whether each asks for an ACK.
    fn burst(sender: &mut Sender, rules: &Rules) -> Vec<(u64, bool)> {
        std::iter::from_fn(|| sender.next_packet(rules))
            .map(|packet| (packet.sequence, packet.opcode == Opcode::DataWantingAck))
            .collect()
    }

    #[test]
    fn rxe_stops_at_128_packets_and_asks_for_an_ack_every_64() {
        let (mut sender, rules) = (Sender::default(), Rules::roce(Transport::Rxe, 1024));
        sender.post(Bytes::mib(1), true);
        let packets = burst(&mut sender, &rules);
        assert_eq!(packets.len(), 128);
        assert_eq!(packets.iter().filter(|(_, asks)| *asks).count(), 2);
        sender.acknowledge(64 * 1024);
        assert_eq!(burst(&mut sender, &rules).len(), 64);
    }

    #[test]
    fn a_gap_gets_one_nak_and_everything_after_it_is_sent_again() {
        let (mut sender, rules) = (Sender::default(), Rules::roce(Transport::Hardware, 1000));
        sender.post(Bytes::new(1500), true);
        sender.post(Bytes::new(2000), true);
        assert_eq!(burst(&mut sender, &rules).len(), 4);
        let mut receiver = Receiver::default();
        assert!(receiver.receive(0, 1000, false).is_none());
        assert!(matches!(receiver.receive(1500, 1000, false), Some(Opcode::Nak)));
        assert!(receiver.receive(2500, 1000, true).is_none());
        assert_eq!(sender.acknowledge(receiver.expected), 0);
        sender.go_back();
        assert_eq!(burst(&mut sender, &rules), [(1000, true), (1500, false), (2500, true)]);
        assert_eq!((sender.retransmits, sender.acknowledge(3500)), (3, 2));
    }
}
