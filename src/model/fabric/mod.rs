//! The switch model that the lab and the simulator share.
//!
//! A [`Fabric`] is a graph of store-and-forward switches and the hosts' NICs. It is generic over
//! the [`Packet`] and reads no clock: [`Fabric::poll`] runs it up to the time that it is given,
//! and [`Fabric::send`] hands it a packet at the time that it has reached.
//!
//! ```
//! use rocecc_model::fabric::{Cable, Config, Event, Fabric, Header, Packet, Topology, Tuple};
//! use rocecc_core::units::{Bytes, Rate, Span, Time};
//!
//! #[derive(Clone)]
//! struct Frame;
//! impl Packet for Frame {
//!     fn mark(&mut self) {}
//! }
//!
//! let topology = Topology::star(2, Cable::new(Rate::gbps(100.0), Span::micros(1)));
//! let mut fabric = Fabric::new(&Config::new(topology, Bytes::kib(4)))?;
//! let tuple = Tuple { src: 0, dst: 1, ..Tuple::default() };
//! fabric.send(Header { tuple, size: 1000, ..Header::default() }, Frame);
//! assert!(matches!(fabric.poll(Time::NEVER), Some(Event::Delivered { .. })));
//! assert_eq!(fabric.now(), Time::ZERO + Span::nanos(2160));
//! # Ok::<(), rocecc_model::fabric::TopologyError>(())
//! ```

mod adaptive;
mod agenda;
mod buffer;
mod config;
mod expiry;
mod facc;
mod fault;
mod firmware;
mod forward;
mod inspect;
mod packet;
mod pint;
mod port;
mod routes;
mod scenario;
mod stats;
mod topology;

pub use adaptive::Routing;
pub use config::{Config, Pfc};
pub use expiry::{Expiry, IcmpLimits};
pub use fault::{Damage, Fault};
pub use firmware::Limiter;
pub use inspect::Totals;
pub use packet::{Header, Kind, PRIORITIES, Packet, Telemetry};
pub use rocecc_core::cc::Hop;
pub use rocecc_core::wire::{PINT_BASE, pint_load};
pub use routes::{Path, PortId, Routes, Tuple, hpcc_address};
pub use scenario::ACK_SIZE;
pub use stats::{PortStats, Sample};
pub use topology::{Cable, Link, MAX_NODES, NodeId, Topology, TopologyError};

use agenda::Agenda;
use packet::{Fifo, Store};
use rand::SeedableRng;
use rand_pcg::Pcg64Mcg;
use rocecc_core::units::{Bytes, Rate, Span, Time};
use std::collections::VecDeque;
use std::collections::hash_map::{Entry, HashMap};

/// What the wire adds to an Ethernet frame as a TAP device gives it: preamble, checksum and gap.
pub const FRAMING: u32 = 24;
const PAUSE_FRAME: u32 = 60 + FRAMING;

/// Something for the fabric's driver to act on. It happened at [`Fabric::now`].
#[derive(Debug, Clone)]
pub enum Event<P> {
    /// A packet has reached the host `header.tuple.dst`.
    Delivered { header: Header, packet: P },
    /// The data packet that [`Fabric::offer`] was given for `qp` began to leave at `at`.
    Departed { qp: u32, at: Time },
    /// A timer of [`Fabric::set_timer`] is due.
    Timer(u32),
    /// A switch wants a sender told. Build the packet, and send it from the switch.
    Notice(Notice),
    /// With [`Config::tap`]: a copy of a packet that leaves a switch.
    Forwarded { port: PortId, packet: P },
    /// With [`Config::tap`]: a pause or a resume leaves a switch.
    Pause { port: PortId, priority: u8, pause: bool },
}

/// FACC's word to the sender of a flow that congests a port.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Notice {
    pub switch: NodeId,
    /// The packet that prompted it.
    pub about: Header,
    /// How many flows share the port.
    pub flows: u32,
    pub rate: Rate,
}

/// What the agenda holds, each with a number: a packet, a port, a token, a fault, or a port and a priority.
#[derive(Clone, Copy)]
enum Step {
    ReachSwitch,
    ReachHost,
    Serve,
    Timer,
    Pause,
    Resume,
    Fault,
}

impl Step {
    const BITS: u32 = 3;

    #[inline]
    fn of(self, number: u32) -> u32 {
        number << Self::BITS | self as u32
    }

    #[inline]
    fn split(event: u32) -> (Self, u32) {
        let step = match event % (1 << Self::BITS) {
            0 => Self::ReachSwitch,
            1 => Self::ReachHost,
            2 => Self::Serve,
            3 => Self::Timer,
            4 => Self::Pause,
            5 => Self::Resume,
            _ => Self::Fault,
        };
        (step, event >> Self::BITS)
    }
}

/// Hosts' NICs, links and switches, with the packets now in them.
pub struct Fabric<P> {
    agenda: Agenda,
    store: Store<P>,
    routes: Routes,
    ports: Vec<port::Port>,
    pools: Vec<buffer::Pool>,
    /// For each QP that has a packet at its NIC's port, the packets behind that one.
    backlogs: HashMap<u64, Fifo>,
    departures: VecDeque<(u32, Time)>,
    outbox: VecDeque<Event<P>>,
    sampler: stats::Sampler,
    pint: Option<pint::Encoder>,
    adaptive: Option<Box<adaptive::Adaptive>>,
    faults: Option<Box<fault::Schedule>>,
    rng: Pcg64Mcg,
    lossless: u8,
    spares_acks: bool,
    tap: bool,
    whole_nanoseconds: bool,
    discarded: Bytes,
    warning: Option<String>,
}

/// Events fall on whole nanoseconds, and never early.
#[inline]
fn nanos_up(time: Time) -> u64 {
    time.ticks().div_ceil(Span::TICKS_PER_NANO)
}

impl<P: Packet> Fabric<P> {
    pub fn new(config: &Config) -> Result<Self, TopologyError> {
        let routes = Routes::new(&config.topology, config.path_seed)?;
        let ports = port::build(config);
        let (pools, warning) = port::pools(config, &ports);
        Ok(Self {
            agenda: Agenda::new(),
            store: Store::new(),
            routes,
            ports,
            pools,
            backlogs: HashMap::new(),
            departures: VecDeque::new(),
            outbox: VecDeque::new(),
            sampler: stats::Sampler::new(2 * config.topology.links.len()),
            pint: config.pint_base.map(pint::Encoder::new),
            adaptive: None,
            faults: None,
            rng: Pcg64Mcg::seed_from_u64(config.seed),
            lossless: config.pfc.map_or(0, |pfc| pfc.lossless),
            spares_acks: config.pfc.is_some_and(|pfc| !pfc.pauses_acks),
            tap: config.tap,
            whole_nanoseconds: config.whole_nanoseconds,
            discarded: Bytes::ZERO,
            warning,
        })
    }

    /// Where the fabric had to depart from its [`Config`], for the user.
    pub fn warning(&self) -> Option<&str> {
        self.warning.as_deref()
    }

    pub fn routes(&self) -> &Routes {
        &self.routes
    }

    /// The time that the fabric has reached.
    #[inline]
    pub fn now(&self) -> Time {
        Time::from_ticks(self.agenda.now() * Span::TICKS_PER_NANO)
    }

    /// When [`Self::poll`] next has work to do.
    pub fn next_deadline(&self) -> Option<Time> {
        if !self.outbox.is_empty() {
            return Some(self.now());
        }
        self.agenda.next_time().map(|nanos| Time::ZERO + Span::nanos(nanos))
    }

    /// Hands a packet to the node `header.tuple.src`: a host or, for a notice, a switch. A host's
    /// NIC sends ACKs first, then serves its QPs in turn. A packet with no route is discarded.
    pub fn send(&mut self, header: Header, packet: P) {
        if header.kind != Kind::Data {
            return self.offer(header, packet);
        }
        let id = self.store.insert(header, packet);
        let Some(egress) = self.routes.next_hop(header.tuple.src, &header.tuple) else {
            return self.discard(id);
        };
        match self.backlogs.entry(header.flow()) {
            Entry::Occupied(backlog) => backlog.into_mut().push(&mut self.store.slots, id),
            Entry::Vacant(backlog) => {
                backlog.insert(Fifo::EMPTY);
                self.enqueue(egress, id, &header);
                self.arm(egress);
            }
        }
    }

    /// [`Self::send`] for a driver that keeps each QP's backlog itself. It offers one data packet
    /// per QP, and the next after [`Event::Departed`]. A driver uses one or the other for data.
    #[inline]
    pub fn offer(&mut self, header: Header, packet: P) {
        let id = self.store.insert(header, packet);
        match self.routes.next_hop(header.tuple.src, &header.tuple) {
            Some(egress) => self.enqueue(egress, id, &header),
            None => self.discard(id),
        }
    }

    /// Asks for an [`Event::Timer`] with `token` (below 2^29), at the first whole nanosecond from `at`.
    #[inline]
    pub fn set_timer(&mut self, at: Time, token: u32) {
        self.agenda.push(nanos_up(at), Step::Timer.of(token));
    }

    /// Runs until there is an event to report. When there is none by `until`, the fabric has
    /// reached that time (unless it is [`Time::NEVER`]), and what is sent next is sent then.
    #[inline(always)]
    pub fn poll(&mut self, until: Time) -> Option<Event<P>> {
        let limit = until.since_zero().as_nanos();
        loop {
            if let Some((qp, at)) = self.departures.pop_front() {
                return Some(Event::Departed { qp, at });
            }
            if !self.outbox.is_empty() {
                return self.outbox.pop_front();
            }
            let Some(step) = self.agenda.pop(limit) else {
                if until != Time::NEVER {
                    self.agenda.advance(limit);
                }
                return None;
            };
            if self.now() >= self.sampler.next {
                self.sample();
            }
            self.store.warm(Step::split(self.agenda.guess_next()).1);
            match Step::split(step) {
                (Step::ReachSwitch, id) => self.reach_switch(id),
                (Step::Serve, port) => self.serve(port),
                (Step::ReachHost, id) => {
                    let header = self.store.slots[id as usize].header;
                    return Some(Event::Delivered { header, packet: self.store.remove(id) });
                }
                (Step::Timer, token) => return Some(Event::Timer(token)),
                (Step::Pause, queue) => self.set_paused(queue, true),
                (Step::Resume, queue) => self.set_paused(queue, false),
                (Step::Fault, index) => self.apply_faults(index as usize, self.now()),
            }
        }
    }

    #[cold]
    fn sample(&mut self) {
        let now = self.now();
        while now >= self.sampler.next {
            let (at, thin) = self.sampler.step(now);
            for port in self.ports.iter_mut().filter(|port| port.stats.on_switch) {
                port.stats.sample(at);
                if thin {
                    port.stats.thin();
                }
            }
        }
    }
}

#[cfg(test)]
mod tests;
