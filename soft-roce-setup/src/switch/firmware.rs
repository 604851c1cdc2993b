//! `host.firmware`: the hosts' ports hold each QP's packets to the rate of a [`Limiter`].
//!
//! The NICs' CNPs are not frames. One takes the time of an empty path back, as in a class of its own.

use super::packet::Packet;
use rocecc_core::cc::{Path, dcqcn};
use rocecc_core::units::{Bytes, PACKET_OVERHEAD, Time};
use rocecc_model::fabric::{ACK_SIZE, Fabric, Header, Limiter, NodeId};
use std::collections::{HashMap, VecDeque};

pub struct Firmware {
    params: dcqcn::Params,
    mtu: Bytes,
    /// By sender, receiver and destination QPN.
    numbers: HashMap<(NodeId, NodeId, u32), u32>,
    flows: Vec<Flow>,
}

#[derive(Default)]
struct Flow {
    limiter: Option<Limiter>,
    backlog: VecDeque<(Header, Packet)>,
    /// The size on the wire of the one packet that waits at the port.
    offered: Option<Bytes>,
    /// When the earliest timer that will release a packet is due.
    release_at: Option<Time>,
}

/// A timer's token is a flow's number, and below it a bit that says which timer it is.
const RELEASE: u32 = 0;
const CNP: u32 = 1;

impl Firmware {
    pub fn new(params: dcqcn::Params, mtu: Bytes) -> Self {
        Self { params, mtu, numbers: HashMap::new(), flows: Vec::new() }
    }

    /// Makes a data packet ECN-capable, as a NIC with DCQCN does, and puts its flow's number in place
    /// of the QPN, which other hosts use too.
    pub fn adopt(&mut self, header: &mut Header) {
        let key = (header.tuple.src, header.tuple.dst, header.qp);
        header.ecn_capable = true;
        header.qp = *self.numbers.entry(key).or_insert_with(|| {
            self.flows.push(Flow::default());
            self.flows.len() as u32 - 1
        });
    }

    /// Takes a packet whose header has been adopted.
    pub fn send(&mut self, fabric: &mut Fabric<Packet>, header: Header, packet: Packet) {
        self.flows[header.qp as usize].backlog.push_back((header, packet));
        self.release(fabric, header.qp);
    }

    pub fn on_departure(&mut self, fabric: &mut Fabric<Packet>, number: u32, at: Time) {
        let flow = &mut self.flows[number as usize];
        if let Some(size) = flow.offered.take() {
            flow.limiter.iter_mut().for_each(|limiter| limiter.on_departure(at, size));
        }
        self.release(fabric, number);
    }

    pub fn on_delivery(&mut self, fabric: &mut Fabric<Packet>, header: &Header, packet: &Packet) {
        let (flow, now) = (&mut self.flows[header.qp as usize], fabric.now());
        if packet.is_marked
            && let Some(route) = fabric.routes().path(&header.tuple)
        {
            flow.limiter.get_or_insert_with(|| {
                Limiter::new(
                    &self.params,
                    Path {
                        link_rate: route.cables[0].rate,
                        base_rtt: route.round_trip(self.mtu + PACKET_OVERHEAD, ACK_SIZE),
                        mtu: self.mtu,
                        chunk: Bytes::ZERO,
                    },
                )
            });
            fabric.set_timer(now + route.latency(ACK_SIZE), header.qp << 1 | CNP);
        }
    }

    pub fn on_timer(&mut self, fabric: &mut Fabric<Packet>, token: u32) {
        let (flow, now) = (&mut self.flows[token as usize >> 1], fabric.now());
        match &mut flow.limiter {
            Some(limiter) if token & 1 == CNP => _ = limiter.on_mark(now),
            _ => flow.release_at = flow.release_at.filter(|&at| at > now),
        }
        self.release(fabric, token >> 1);
    }

    /// Offers the port the flow's next packet, or sets a timer for when it may go.
    fn release(&mut self, fabric: &mut Fabric<Packet>, number: u32) {
        let flow = &mut self.flows[number as usize];
        if flow.offered.is_some() || flow.backlog.is_empty() {
            return;
        }
        let held = flow.limiter.as_mut().and_then(|it| it.holds_until(fabric.now()));
        if let Some(until) = held {
            if flow.release_at.is_none_or(|at| until < at) {
                flow.release_at = Some(until);
                fabric.set_timer(until, number << 1 | RELEASE);
            }
        } else if let Some((header, packet)) = flow.backlog.pop_front() {
            flow.offered = Some(Bytes::new(header.size.into()));
            fabric.offer(header, packet);
        }
    }
}
