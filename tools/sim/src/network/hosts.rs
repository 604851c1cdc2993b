//! The hosts' NICs on their fabric: everything below congestion control.

use super::packet::{Extras, Opcode, Packet};
use super::retransmission::{FIRST_ADAPTIVE_WAIT, Timer, Waits};
use super::thread::Thread;
use super::transport::{Receiver, Rules, Sender, reserve_first};
use super::{Alarm, Happening};
use crate::endpoint::Wakeup;
use rocecc_core::cc;
use rocecc_core::units::{Bytes, Span, Time};
use rocecc_model::fabric::{Fabric, Header, Kind, Limiter, NodeId, Telemetry, Tuple};
use rocecc_model::scenario::{Firmware, Host};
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
    /// The connection with lanes that it belongs to, which may be itself.
    pub owner: Option<u32>,
    /// The size on the wire of its packet that waits at the port, or zero.
    offered: u32,
    limiter: Option<Box<(Limiter, Wakeup)>>,
    /// Whether the driver waits to hear of room for another message.
    pub room_wanted: bool,
    /// The end and the token of each unacknowledged message. The first `arrived` have arrived.
    messages: VecDeque<(u64, u64)>,
    arrived: usize,
    submitted: u64,
    pub(super) timer: Timer,
}

impl Qp {
    pub fn is_idle(&self) -> bool {
        self.messages.is_empty()
    }

    #[inline]
    pub fn waits_at_port(&self) -> bool {
        self.offered > 0
    }
}

pub struct Hosts {
    pub fabric: Fabric<Packet>,
    pub rules: Rules,
    pub qps: Vec<Qp>,
    pub model: Host,
    waits: Waits,
    /// Whether NICs place packets that come early, and so learn of a loss only by the timeout.
    pub(super) accepts_reordering: bool,
    /// None where every program sees everything at once.
    threads: Vec<Thread>,
    /// How many happenings wait for a thread to see them.
    pub unseen: usize,
    free: VecDeque<QpId>,
    pub(super) happenings: VecDeque<Happening>,
    /// Those of QPs that have an `owner`, which are for the endpoint.
    pub lane_happenings: VecDeque<Happening>,
    retransmits_of_closed: u64,
    /// By host, the CNPs that its firmware has had since its daemon last read them.
    pub cnps: Vec<u64>,
    #[expect(clippy::vec_box, reason = "it is the boxes that are kept for reuse")]
    spare_extras: Vec<Box<Extras>>,
}

impl Hosts {
    pub fn new(fabric: Fabric<Packet>, rules: Rules) -> Self {
        Self {
            fabric,
            rules,
            qps: Vec::new(),
            model: Host::default(),
            waits: Waits { first: rules.timeout, last: rules.timeout },
            accepts_reordering: false,
            threads: Vec::new(),
            unseen: 0,
            free: VecDeque::new(),
            happenings: VecDeque::new(),
            lane_happenings: VecDeque::new(),
            retransmits_of_closed: 0,
            cnps: Vec::new(),
            spare_extras: Vec::new(),
        }
    }

    pub(super) fn equip(&mut self, model: Host, hosts: usize, base_rtt: Span, seed: u64) {
        (self.model, self.cnps) = (model, vec![0; hosts]);
        self.rules.timeout = model.qp_timeout.unwrap_or(self.rules.timeout);
        let (adaptive, last) = (FIRST_ADAPTIVE_WAIT.max(base_rtt * 8), self.rules.timeout);
        self.waits =
            Waits { first: if model.retransmits_adaptively() { adaptive } else { last }, last };
        if [model.poll_interval, model.post_cost, model.stall].iter().any(|span| !span.is_zero()) {
            let thread = |host| Thread::new(&model, seed.rotate_left(24) ^ host as u64);
            self.threads = (0..hosts).map(thread).collect();
        }
    }

    #[inline]
    pub fn now(&self) -> Time {
        self.fabric.now()
    }

    pub fn retransmits(&self) -> u64 {
        self.retransmits_of_closed + self.qps.iter().map(|qp| qp.sender.retransmits).sum::<u64>()
    }

    pub fn open(&mut self, tuple: Tuple, priority: u8) -> QpId {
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
        if qp.waits_at_port() || !qp.sender.has_unsent() {
            return None;
        }
        if let Some((limiter, wakeup)) = qp.limiter.as_deref_mut()
            && let Some(at) = limiter.holds_until(self.fabric.now())
        {
            if wakeup.bring_forward(at) {
                self.set_alarm(at, Alarm::Firmware, id);
            }
            return None;
        }
        if !qp.sender.awaits_ack() {
            qp.timer.restart(self.fabric.now());
        }
        let mut packet = qp.sender.next_packet(&self.rules)?;
        if qp.header.telemetry == Telemetry::Int {
            packet.extras = self.spare_extras.pop();
        }
        let header = Header { size: qp.header.size + packet.len, ..qp.header };
        qp.offered = header.size;
        self.arm_timer(id);
        self.fabric.offer(header, packet);
        Some(Bytes::new(header.size.into()))
    }

    #[inline]
    pub(super) fn on_departure(&mut self, id: QpId, at: Time) {
        let qp = &mut self.qps[id];
        let size = std::mem::take(&mut qp.offered);
        if let Some((limiter, _)) = qp.limiter.as_deref_mut() {
            limiter.on_departure(at, Bytes::new(size.into()));
        }
    }

    pub(super) fn firmware_rang(&mut self, id: QpId) -> bool {
        let now = self.now();
        self.qps[id].limiter.as_deref_mut().is_some_and(|(_, wakeup)| wakeup.rang(now))
    }

    /// The path as a NIC that paces each packet sees it.
    pub fn path(&self, id: QpId) -> cc::Path {
        let header = &self.qps[id].header;
        let route = self.fabric.routes().path(&header.tuple).expect("the ends are connected");
        let [mtu, overhead, ack] =
            [self.rules.mtu, header.size, self.rules.ack_size].map(|size| Bytes::new(size.into()));
        let base_rtt = route.round_trip(mtu + overhead, ack);
        cc::Path { link_rate: route.cables[0].rate, base_rtt, mtu, chunk: Bytes::ZERO }
    }

    pub fn report_room(&mut self, id: QpId) {
        self.qps[id].room_wanted = false;
        self.happenings.push_back(Happening::Room(id));
    }

    pub fn expect_message(&mut self, id: QpId, size: Bytes, token: u64) {
        let qp = &mut self.qps[id];
        qp.submitted += size.get();
        reserve_first(&mut qp.messages);
        qp.messages.push_back((qp.submitted, token));
    }

    /// Answers a data packet, and reports the messages that it completes.
    #[inline]
    pub(super) fn receive(&mut self, id: QpId, mut packet: Packet) {
        let qp = &mut self.qps[id];
        // The answer to a marked packet stands for the CNP.
        let wants_ack = packet.opcode == Opcode::DataWantingAck
            || (packet.marked && self.model.firmware != Firmware::None);
        let receive = match self.accepts_reordering {
            true => Receiver::receive_in_any_order,
            false => Receiver::receive,
        };
        let Some(answer) = receive(&mut qp.receiver, packet.sequence, packet.len, wants_ack) else {
            return;
        };
        let expected = qp.receiver.expected;
        while let qp = &mut self.qps[id]
            && let Some(&(_, token)) = qp.messages.get(qp.arrived).filter(|it| it.0 <= expected)
        {
            qp.arrived += 1;
            let receiver = qp.header.tuple.dst;
            self.pass_on(id, receiver, Happening::Arrived(token));
        }
        let qp = &self.qps[id];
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
        qp.timer.restart(self.fabric.now());
        if matches!(packet.opcode, Opcode::Nak) {
            qp.sender.go_back();
        }
        while let qp = &mut self.qps[id]
            && let Some((_, token)) = qp.messages.pop_front_if(|it| it.0 <= packet.sequence)
        {
            qp.arrived -= 1;
            let sender = qp.header.tuple.src;
            self.pass_on(id, sender, Happening::Acknowledged(token));
        }
        if packet.marked && self.model.firmware != Firmware::None {
            self.notify_firmware(id);
        }
        self.arm_timer(id);
        completions
    }

    #[inline]
    fn notify_firmware(&mut self, id: QpId) {
        let mut limiter = (self.qps[id].limiter.take()).unwrap_or_else(|| {
            Box::new((Limiter::new(&self.model.dcqcn, self.path(id)), Wakeup::UNSET))
        });
        let is_cnp = limiter.0.on_mark(self.now());
        self.cnps[self.qps[id].header.tuple.src as usize] += u64::from(is_cnp);
        self.qps[id].limiter = Some(limiter);
    }

    /// Keeps a spent acknowledgement's room for telemetry, to save the next packet an allocation.
    #[inline]
    pub(super) fn recycle(&mut self, ack: Packet) {
        if let Some(mut extras) = ack.extras {
            extras.hops.clear();
            self.spare_extras.push(extras);
        }
    }

    #[inline]
    fn arm_timer(&mut self, id: QpId) {
        let qp = &mut self.qps[id];
        if qp.sender.awaits_ack()
            && let Some(at) = qp.timer.arm(self.waits)
        {
            self.set_alarm(at, Alarm::Timeout, id);
        }
    }

    /// The retransmission timer fired. Returns whether the sender went back.
    pub(super) fn time_out(&mut self, id: QpId) -> bool {
        let (qp, now) = (&mut self.qps[id], self.fabric.now());
        let expired = qp.timer.ring(now, self.waits) && qp.sender.awaits_ack();
        // A wait on a fabric that has lost nothing is a pause, which sending again would not end.
        let goes_back = expired && self.fabric.has_discarded();
        if expired {
            qp.timer.expire(now, self.waits, goes_back);
        }
        if goes_back {
            qp.sender.go_back();
        }
        self.arm_timer(id);
        goes_back
    }
}

/// The programs' threads.
impl Hosts {
    /// Whether programs see things only in their rounds, and not as they happen.
    #[inline]
    pub fn have_threads(&self) -> bool {
        !self.threads.is_empty()
    }

    /// Makes sure of the host's first round from `at` on. Only if they [`Hosts::have_threads`].
    #[inline]
    pub fn wake_thread(&mut self, host: NodeId, at: Time) {
        let thread = &mut self.threads[host as usize];
        let at = thread.next_round(&self.model, at.max(self.fabric.now()));
        if thread.wakeup.bring_forward(at) {
            self.set_alarm(at, Alarm::Thread, host as usize);
        }
    }

    #[inline]
    pub fn ring_doorbell(&mut self, host: NodeId) {
        if let Some(thread) = self.threads.get_mut(host as usize) {
            thread.ring_doorbell(&self.model, self.fabric.now());
        }
    }

    /// When a completion that the NIC made `at` is taken to have come, and how much earlier it may have.
    #[inline]
    pub fn date(&self, at: Time, unwatched: Span) -> (Time, Span) {
        if self.model.timestamps { (at, Span::ZERO) } else { (self.now(), unwatched) }
    }

    #[inline]
    fn pass_on(&mut self, id: QpId, host: NodeId, happening: Happening) {
        match self.qps[id].owner {
            Some(_) => self.lane_happenings.push_back(happening),
            None => self.tell(host, happening),
        }
    }

    /// Tells the driver, once the host's program can know.
    #[inline]
    pub fn tell(&mut self, host: NodeId, happening: Happening) {
        let Some(thread) = self.threads.get_mut(host as usize) else {
            return self.happenings.push_back(happening);
        };
        thread.unseen.push(happening);
        self.unseen += 1;
        self.wake_thread(host, self.now());
    }

    /// Keeps a message for the sender's next round, if it cannot be posted now.
    pub(super) fn defer_if_stalled(&mut self, id: QpId, size: Bytes, token: u64) -> bool {
        let (host, now) = (self.qps[id].header.tuple.src, self.now());
        let Some(thread) = self.threads.get_mut(host as usize) else {
            return false;
        };
        let must_wait = thread.is_stalled(&self.model, now) || !thread.unposted.is_empty();
        if must_wait {
            thread.unposted.push((id, size, token));
            self.wake_thread(host, now);
        }
        must_wait
    }

    /// If a round can begin now, how long a completion may have waited for it.
    pub(super) fn begin_round(&mut self, host: NodeId) -> Option<Span> {
        let (thread, now) = (&mut self.threads[host as usize], self.fabric.now());
        if !thread.wakeup.rang(now) {
            return None;
        }
        let round = thread.begin_round(&self.model, now);
        if let Err(back_at) = round {
            thread.wakeup.bring_forward(back_at);
            self.set_alarm(back_at, Alarm::Thread, host as usize);
        }
        round.ok()
    }

    /// Passes on what the round has seen, and returns the messages that it is to post.
    pub(super) fn end_round(&mut self, host: NodeId) -> Vec<(QpId, Bytes, u64)> {
        let thread = &mut self.threads[host as usize];
        self.unseen -= thread.unseen.len();
        self.happenings.extend(thread.unseen.drain(..));
        std::mem::take(&mut thread.unposted)
    }
}
