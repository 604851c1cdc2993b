//! Where congestion signals come from: one file for each source.
//!
//! Completions, the source that every NIC has, arrive through shared memory in the engine.

mod announcements;
mod budget;
mod check;
mod cnp;
mod echo;
mod hello;
mod marks;
mod notice;
mod pairing;
pub mod port_counters;
mod probe;
mod shares;
mod surveys;
mod telemetry;

use std::net::IpAddr;

use rocecc_client::clock::Clock;
use rocecc_client::config::Config;
use rocecc_core::control::{Controller, FlowId};
use rocecc_core::pacer::Timers;
use rocecc_core::paths::{Label, Steering};
use rocecc_core::wire::shares::SharesMessage;
use rocecc_core::wire::{CONTROL_PORT, Frame, Leg, Message, Opcode, Probe, Trailer};

use crate::engine::clients::Clients;
use crate::engine::flows::Flows;
use crate::engine::shares::Shares;
use crate::engine::stats::{Dropped, Kind, Stats};
use crate::net::{Arrival, Endpoint};
pub use hello::Peers;

/// What the sources remember of one flow.
#[derive(Debug, Default)]
pub struct FlowState {
    probes: probe::Probes,
    echoes: echo::Echoes,
    telemetry: telemetry::History,
    marks: marks::Marks,
    pairing: pairing::PairingState,
    /// CNPs, echoes, marked probes and notices that came for the flow.
    pub congestion_signals: u64,
    /// Those of them that were notices.
    pub notices: u64,
    pub marks_received: u64,
}

/// All that a source works with, at one local address.
pub struct Sources<'a> {
    pub endpoint: &'a mut Endpoint,
    pub peers: &'a mut Peers,
    pub clients: &'a mut Clients,
    pub flows: &'a mut Flows,
    pub controller: &'a mut Controller,
    pub steering: &'a mut Steering,
    /// When each held CNP or echo is due.
    pub held: &'a mut Timers,
    pub shares: &'a mut Shares,
    pub stats: &'a mut Stats,
    pub config: &'a Config,
    pub clock: Clock,
}

impl Sources<'_> {
    /// Acts on a packet, or counts why it was dropped.
    pub fn receive(&mut self, arrival: &Arrival) {
        if let Err(reason) = self.dispatch(arrival) {
            self.stats.dropped[reason as usize] += 1;
        }
    }

    fn dispatch(&mut self, arrival: &Arrival) -> Result<(), Dropped> {
        let parse = |bytes| Message::parse_with_trailer(bytes).or(Err(Dropped::Malformed));
        let kind = match *arrival {
            Arrival::Packet(ref bytes) => return self.on_packet(bytes),
            Arrival::Expiry { at, peer, port } => {
                let label = Label::of_port(port).ok_or(Dropped::Stranger)?;
                self.steering.on_trace(peer, label, at, self.clock.now());
                return Ok(());
            }
            Arrival::Control { from, port, ref bytes }
                if let Some(message) = SharesMessage::parse(bytes) =>
            {
                self.on_shares(from, port, message.or(Err(Dropped::Malformed))?)?
            }
            Arrival::Control { from, port, ref bytes } => match parse(bytes)? {
                (Message::Hello(hello), Trailer { budget: None, .. }) => {
                    self.on_hello(from, port, hello)
                }
                (Message::Notice(notice), _) if port == CONTROL_PORT => {
                    self.on_notice(from, notice)?
                }
                _ if !self.endpoint.is_daemon_port(port) => return Err(Dropped::Stranger),
                (Message::Hello(hello), Trailer { budget: Some(budget), .. }) => {
                    self.on_budget(from, port, hello, budget)
                }
                (Message::Echo(echo), _) => self.on_echo(from, echo)?,
                (Message::Pairing(pairing), _) => self.on_pairing(from, pairing),
                (Message::Announcement(news), _) => self.on_announcement(from, news)?,
                _ => return Err(Dropped::Malformed),
            },
            // Making an address handle for a host that never spoke would block until ARP gives up.
            Arrival::Datagram { from, .. } if !self.peers.is_known(from) => {
                self.greet(from);
                return Err(Dropped::Stranger);
            }
            Arrival::Datagram { from, qpn, class, at, ref bytes } => {
                let (at, marked) = (self.clock.at(at), class.is_marked());
                match parse(bytes)? {
                    (Message::Probe(probe), Trailer { leg: Leg::Return, .. }) => {
                        self.on_reply(from, Probe { marked, ..probe }, at)?
                    }
                    (Message::Probe(probe), Trailer { leg, .. }) => {
                        self.on_probe((from, qpn), Probe { marked, ..probe }, leg, at)
                    }
                    (Message::Reply(reply), Trailer { turnaround, .. }) => {
                        self.on_reply(from, reply, at - turnaround)?
                    }
                    (Message::Check(check), _) => self.on_check(from, qpn, class, check),
                    _ => return Err(Dropped::Malformed),
                }
            }
        };
        self.stats.received[kind as usize] += 1;
        Ok(())
    }

    fn on_packet(&mut self, bytes: &[u8]) -> Result<(), Dropped> {
        let frame = Frame::from_ip(bytes).or(Err(Dropped::Malformed))?;
        let bth = frame.bth().ok_or(Dropped::Malformed)?;
        if frame.destination() != self.endpoint.address() {
            // Another address of the interface, which has its own tap.
        } else if bth.opcode == Opcode::CNP {
            self.on_cnp(&frame, bth)?;
        } else if bth.opcode.is_rc_data() && frame.traffic_class().is_marked() {
            self.on_mark(&frame, bth);
        }
        Ok(())
    }

    /// The flow of the local QP `qpn`, provided that `peer` is its other end.
    fn flow_with(&self, peer: IpAddr, qpn: u32) -> Result<FlowId, Dropped> {
        self.flows.by_own_qpn(self.endpoint.address(), peer, qpn).ok_or(Dropped::Stranger)
    }

    fn count_sent(&mut self, kind: Kind, outcome: std::io::Result<()>) {
        match outcome {
            Ok(()) => self.stats.sent[kind as usize] += 1,
            Err(error) => {
                self.stats.send_errors += 1;
                tracing::debug!(
                    "{}: cannot send a {}: {error}",
                    self.endpoint.address(),
                    kind.label()
                );
            }
        }
    }

    /// Tells the flow's algorithm of congestion.
    fn signal(&mut self, id: FlowId, feedback: rocecc_core::cc::Feedback<'_>) {
        self.flows[id].sources.congestion_signals += 1;
        self.controller.on_feedback(id, feedback, self.clock.now());
    }
}
