//! One rank's part in transfers, message by message.
//!
//! As in NCCL, nothing goes to a peer that has not reached the transfer, so members first tell each
//! other by notes that they are ready. Neighbours in a server need each other's data, so they also
//! end together.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::graph::{Graph, Seat, Slices, Transfer};
use crate::workload::rank::Io;
use crate::workload::{Message, Via};
use rocecc_core::units::{Bytes, Span};

pub const NOTE: Bytes = Bytes::new(64);

/// A group, and the number of one of its transfers. Only recent numbers need to differ.
type Name = (usize, u16);

/// The end of a tag: one of these, or else the channel of data.
const READY: u8 = u8::MAX;
const DONE: u8 = u8::MAX - 1;

fn tag((group, number): Name, kind: u8) -> u64 {
    (group as u64) << 24 | u64::from(number) << 8 | u64::from(kind)
}

fn split_tag(tag: u64) -> (Name, u8) {
    (((tag >> 24) as usize, (tag >> 8) as u16), tag as u8)
}

pub enum Progress {
    /// The peers are ready, and data has begun to move.
    Moving,
    /// [`Exchanges::on_timer`] is due after this time.
    Sleep(Span),
    Ended,
}

/// The messages of one transfer. Some may come before this rank has begun it.
#[derive(Default)]
struct Counts {
    ready: usize,
    done: usize,
    unacknowledged: usize,
    /// By channel: the data sent and received.
    channels: Vec<(u64, u64)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    AwaitingPeers,
    Starting,
    Moving,
    AwaitingNeighbours,
}

struct Exchange {
    seat: Seat,
    name: Name,
    transfer: Transfer,
    phase: Phase,
    is_on_nvlink: bool,
    neighbours: usize,
    /// How many notes say that the peers are ready.
    awaited: usize,
    /// How many messages each channel is to receive.
    expected: u64,
    /// In a ring, the next rank and what each channel sends it.
    ring: Option<(usize, Slices)>,
}

pub struct Exchanges {
    graph: Arc<Graph>,
    channels: usize,
    /// By stream: how many transfers it has begun, and the one under way.
    streams: Vec<(u16, Option<Exchange>)>,
    counts: BTreeMap<Name, Counts>,
}

impl Exchanges {
    pub fn new(graph: Arc<Graph>, streams: usize, channels: usize) -> Self {
        let streams = (0..streams).map(|_| (0, None)).collect();
        Self { graph, channels, streams, counts: BTreeMap::new() }
    }

    pub fn begin(&mut self, seat: Seat, transfer: Transfer, io: &mut Io<'_>) {
        let (traffic, member) = (self.graph.traffic(seat.group, transfer), seat.member);
        let ranks = &self.graph.groups[seat.group].ranks;
        let (begun, exchange) = &mut self.streams[seat.stream];
        *begun = begun.wrapping_add(1);
        let name = (seat.group, *begun);
        if !self.graph.is_eager {
            let peers = traffic.waiting_for(member);
            peers.for_each(|peer| send(io, ranks[peer], tag(name, READY), NOTE, Via::Note));
        }
        let successor = traffic.receivers(member).next().filter(|_| transfer.collective.is_ring());
        let ring = successor.map(|successor| (ranks[successor], traffic.slices(self.channels)));
        let channels = &mut self.counts.entry(name).or_default().channels;
        channels.resize(if ring.is_some() { self.channels } else { 1 }, (0, 0));
        *exchange = Some(Exchange {
            seat,
            name,
            transfer,
            phase: Phase::AwaitingPeers,
            is_on_nvlink: false,
            neighbours: traffic.neighbours(member).count(),
            awaited: traffic.awaited_by(member).count(),
            expected: ring.map_or(traffic.senders(member).count() as u64, |(_, it)| it.count),
            ring,
        });
    }

    /// Returns the message's group.
    pub fn on_sent(&mut self, tag: u64) -> usize {
        let (name, kind) = split_tag(tag);
        if let Some(counts) = self.counts.get_mut(&name).filter(|_| kind < DONE) {
            counts.unacknowledged -= 1;
        }
        name.0
    }

    /// Returns the message's group.
    pub fn on_received(&mut self, tag: u64) -> usize {
        let (name, kind) = split_tag(tag);
        let Counts { ready, done, channels, .. } = self.counts.entry(name).or_default();
        match kind {
            READY => *ready += 1,
            DONE => *done += 1,
            channel => {
                channels.resize(channels.len().max(usize::from(channel) + 1), (0, 0));
                channels[usize::from(channel)].1 += 1;
            }
        }
        name.0
    }

    /// Returns whether the timer was an exchange's.
    pub fn on_timer(&mut self, stream: usize) -> bool {
        self.streams[stream].1.as_mut().map(|exchange| exchange.is_on_nvlink = false).is_some()
    }

    /// Sends what the stream's transfer can send. Call it until there is no more progress.
    pub fn progress(&mut self, stream: usize, io: &mut Io<'_>) -> Option<Progress> {
        let exchange = self.streams[stream].1.as_mut()?;
        let Exchange { seat: Seat { group, member, .. }, name, neighbours, .. } = *exchange;
        let (counts, traffic) =
            (self.counts.get_mut(&name)?, self.graph.traffic(group, exchange.transfer));
        let (ranks, is_local) =
            (&self.graph.groups[group].ranks, self.graph.groups[group].is_local());
        if exchange.phase == Phase::AwaitingPeers {
            if !self.graph.is_eager && counts.ready < exchange.awaited {
                return None;
            }
            exchange.phase = Phase::Starting;
            return Some(Progress::Moving);
        }
        if exchange.phase == Phase::Starting {
            for to in traffic.receivers(member).filter(|_| exchange.ring.is_none()) {
                counts.unacknowledged += 1;
                send(io, ranks[to], tag(name, 0), traffic.part(member, to), Via::Shared);
            }
            let time = traffic.nvlink_time();
            (exchange.phase, exchange.is_on_nvlink) = (Phase::Moving, !time.is_zero());
            if exchange.is_on_nvlink {
                return Some(Progress::Sleep(time));
            }
        }
        if exchange.phase == Phase::Moving {
            if let Some((successor, slices)) = exchange.ring {
                for (channel, (sent, received)) in (0..).zip(&mut counts.channels) {
                    while *sent < slices.count.min(*received + slices.lead) {
                        (*sent, counts.unacknowledged) = (*sent + 1, counts.unacknowledged + 1);
                        send(io, successor, tag(name, channel), slices.size, Via::Ring(channel));
                    }
                }
            }
            let awaits_data = counts.channels.iter().any(|it| it.1 < exchange.expected);
            if awaits_data || counts.unacknowledged > 0 || exchange.is_on_nvlink {
                return None;
            }
            exchange.phase = Phase::AwaitingNeighbours;
            for peer in traffic.neighbours(member).filter(|_| !is_local) {
                send(io, ranks[peer], tag(name, DONE), NOTE, Via::Note);
            }
        }
        if !is_local && counts.done < neighbours {
            return None;
        }
        self.counts.remove(&name);
        self.streams[stream].1 = None;
        Some(Progress::Ended)
    }
}

fn send(io: &mut Io<'_>, to: usize, tag: u64, size: Bytes, via: Via) {
    io.post(to, Message { tag, size, data: Vec::new() }, via);
}
