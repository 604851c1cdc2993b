//! What the switch learns from the packets that enter and leave it.

use super::figures::Host;
use super::packet::Packet;
use rocecc_core::units::{Bytes, Rate, Span, Time};
use rocecc_core::wire::{Bth, Opcode};
use rocecc_model::fabric::{Header, Kind};
use rocecc_model::report::Line;
use std::collections::{BTreeMap, HashMap};

const PSN_MASK: u32 = 0xff_ffff;
/// A rate sample spans this much payload, so that one packet more or less hardly shows.
const RATE_SAMPLE: u64 = 64 * 1024;
/// Entries for QPs that have ended, and for ACKs that were lost, are forgotten beyond this.
const MAX_ENTRIES: usize = 1 << 16;

type Hosts = (u32, u32);

pub struct Observer {
    pub hosts: Vec<Host>,
    pub cnps: u64,
    pub retransmits: u64,
    /// By sender and receiver.
    pairs: BTreeMap<Hosts, Pair>,
    /// By hosts, destination QPN and whether the data answers a READ, which has numbers of its own.
    highest_psn: HashMap<(Hosts, u32, bool), u32>,
    /// When each packet that awaits its ACK left its host, by hosts and PSN.
    unacknowledged: HashMap<(Hosts, u32), Time>,
    /// The first and the last data packet.
    active: Option<(Time, Time)>,
    /// The bytes of feedback on each host's link in each direction, up to the last data packet and since.
    feedback: Vec<Feedback>,
    recent_feedback: Vec<(usize, Feedback)>,
}

#[derive(Clone, Copy, Default)]
struct Feedback {
    cnps: Bytes,
    /// Probes, their replies, echoes and notices.
    probes: Bytes,
}

struct Pair {
    since: Time,
    payload: u64,
    rate: Line,
    rtt: Line,
}

impl Observer {
    pub fn new(hosts: usize) -> Self {
        Self {
            hosts: vec![Host::default(); hosts],
            cnps: 0,
            retransmits: 0,
            pairs: BTreeMap::new(),
            highest_psn: HashMap::new(),
            unacknowledged: HashMap::new(),
            active: None,
            feedback: vec![Feedback::default(); 2 * hosts],
            recent_feedback: Vec::new(),
        }
    }

    pub fn sent(&mut self, header: &Header, packet: &Packet) {
        self.hosts[header.tuple.src as usize].sent.count(header, packet);
        match packet.frame.bth() {
            Some(bth) if bth.opcode == Opcode::CNP => self.cnps += 1,
            Some(bth) if header.kind == Kind::Data => {
                self.check_sequence((header.tuple.src, header.tuple.dst), bth)
            }
            _ => {}
        }
    }

    pub fn delivered(&mut self, now: Time, header: &Header, packet: &Packet) {
        let (src, dst) = (header.tuple.src, header.tuple.dst);
        self.hosts[dst as usize].received.count(header, packet);
        match (header.kind, packet.frame.bth()) {
            (Kind::Data, Some(bth)) => {
                self.note_data(now, (src, dst), packet);
                if bth.ack_request {
                    forget_if_full(&mut self.unacknowledged);
                    self.unacknowledged.insert(((src, dst), bth.psn), packet.left_host);
                }
            }
            (Kind::Ack, Some(bth)) => {
                let sent = self.unacknowledged.remove(&((dst, src), bth.psn));
                if let Some((sent, pair)) = sent.zip(self.pairs.get_mut(&(dst, src))) {
                    pair.rtt.push(now, (now - sent).as_micros_f64());
                }
            }
            (Kind::Control, bth)
                if self.active.is_some() && self.recent_feedback.len() < MAX_ENTRIES =>
            {
                let size = Bytes::new(header.size.into());
                let bytes = match bth {
                    Some(bth) if bth.opcode == Opcode::CNP => {
                        Feedback { cnps: size, probes: Bytes::ZERO }
                    }
                    _ => Feedback { cnps: Bytes::ZERO, probes: size },
                };
                self.recent_feedback
                    .extend([(2 * src as usize, bytes), (2 * dst as usize + 1, bytes)]);
            }
            _ => {}
        }
    }

    pub fn feedback_share(&self, link: Rate) -> f64 {
        self.largest_share(link, |bytes| bytes.cnps + bytes.probes)
    }

    pub fn probe_share(&self, link: Rate) -> f64 {
        self.largest_share(link, |bytes| bytes.probes)
    }

    fn largest_share(&self, link: Rate, counted: fn(&Feedback) -> Bytes) -> f64 {
        let most = self.feedback.iter().map(counted).max().unwrap_or(Bytes::ZERO);
        self.active
            .filter(|(first, last)| first < last)
            .map_or(0.0, |(first, last)| most / (last - first) / link)
    }

    /// Goodput and round trip between each two hosts.
    pub fn lines(&self) -> (Vec<Line>, Vec<Line>) {
        self.pairs.values().map(|pair| (pair.rate.clone(), pair.rtt.clone())).unzip()
    }

    fn check_sequence(&mut self, hosts: Hosts, bth: Bth) {
        forget_if_full(&mut self.highest_psn);
        let key = (hosts, bth.destination_qpn, bth.opcode.is_read_response());
        match self.highest_psn.get(&key) {
            Some(&highest) if !follows(bth.psn, highest) => self.retransmits += 1,
            _ => drop(self.highest_psn.insert(key, bth.psn)),
        }
    }

    fn note_data(&mut self, now: Time, hosts: Hosts, packet: &Packet) {
        self.active = Some((self.active.map_or(now, |(first, _)| first), now));
        for (link, recent) in self.recent_feedback.drain(..) {
            // A switch's notice has no host's link at its source.
            if let Some(bytes) = self.feedback.get_mut(link) {
                bytes.cnps += recent.cnps;
                bytes.probes += recent.probes;
            }
        }
        let pair = self.pairs.entry(hosts).or_insert_with(|| {
            let line = Line::new(format!("host{} to host{}", hosts.0, hosts.1));
            Pair { since: packet.left_host, payload: 0, rate: line.clone(), rtt: line }
        });
        pair.payload += packet.payload();
        if pair.payload >= RATE_SAMPLE {
            pair.rate.push(
                now,
                (Bytes::new(pair.payload) / (now - pair.since).max(Span::nanos(1))).as_gbps(),
            );
            (pair.since, pair.payload) = (now, 0);
        }
    }
}

impl super::figures::Traffic {
    fn count(&mut self, header: &Header, packet: &Packet) {
        self.packets += 1;
        if header.kind == Kind::Data {
            self.data_packets += 1;
            self.payload_bytes += packet.payload();
        }
        self.feedback_packets += u64::from(header.kind == Kind::Control);
    }
}

/// Sequence numbers have 24 bits, and wrap.
fn follows(psn: u32, earlier: u32) -> bool {
    (1..=PSN_MASK / 2).contains(&(psn.wrapping_sub(earlier) & PSN_MASK))
}

fn forget_if_full<K, V>(map: &mut HashMap<K, V>) {
    if map.len() >= MAX_ENTRIES {
        map.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_sequence_number_seen_before_is_a_retransmission() {
        let mut observer = Observer::new(2);
        let write = |psn, destination_qpn| Bth {
            opcode: Opcode(0x07),
            pad: 0,
            destination_qpn,
            ack_request: false,
            psn,
        };
        for (psn, qpn) in [(PSN_MASK - 1, 1), (PSN_MASK, 1), (0, 1), (0, 2), (1, 1)] {
            observer.check_sequence((0, 1), write(psn, qpn));
        }
        assert_eq!(observer.retransmits, 0);
        for psn in [PSN_MASK, 0, 1, 2] {
            observer.check_sequence((0, 1), write(psn, 1));
        }
        assert_eq!(observer.retransmits, 3);
    }
}
