//! The messages that daemons send each other, and that a FACC switch sends them.

use super::shares::SharesMessage;
use super::{PathProbe, Telemetry, TrafficClass, TrialNews};
use crate::cc::Signal;
use crate::units::{Bytes, Rate, Span, Time};

pub const VERSION: u8 = 1;
/// The UDP port of every message but probes and replies, which are UD sends.
pub const CONTROL_PORT: u16 = 14791;
/// A daemon sends from one of these ports, which only a privileged process can bind. Any user can
/// bind [`CONTROL_PORT`] on a host whose daemon is not running.
pub const PRIVILEGED_PORTS: std::ops::Range<u16> = 1..1024;
/// The key of the daemons' UD queue pairs. Its top bit is clear, so it needs no privilege.
pub const QKEY: u32 = 0x5243_4343;
/// The longest body of an announcement: it fits any Ethernet MTU.
pub const MAX_ANNOUNCEMENT: usize = 1200;
pub const MAX_OFFER: usize = 512;

#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    Hello(Hello),
    Probe(Probe),
    /// A probe as it arrived, sent back.
    Reply(Probe),
    Echo(Echo),
    Notice(Notice),
    /// News for the other daemons, which only `control` reads.
    Announcement(Vec<u8>),
    /// A diagnostic tool asks what becomes of a UD packet on its way to a daemon.
    Check(Check),
    Checked(Check),
    Pairing(Pairing),
    Shares(SharesMessage),
    Trial(TrialNews),
    PathProbe(PathProbe),
    PathAnswer(PathProbe),
}

/// What the library at one end of a connection says to the library at the other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pairing {
    pub flow: FlowKey,
    /// The sender's owner. Anyone can register any QP number, so only the same user is believed.
    pub uid: u32,
    /// Daemons do not read it.
    pub offer: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Check {
    /// Pairs an answer with its question.
    pub number: u32,
    /// As sent; in the answer, as it arrived.
    pub class: TrafficClass,
    /// The RoCE MTU of the port that sent this message.
    pub mtu: u16,
}

/// Tells a peer where to send probes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Hello {
    /// The daemon's UD queue pair.
    pub qpn: u32,
    pub wants_answer: bool,
    /// The rate at which flows to the hello's sender may start.
    pub budget: Option<Rate>,
}

/// With the packet's addresses, this names a flow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FlowKey {
    /// The QP that sends the data.
    pub sender_qpn: u32,
    pub receiver_qpn: u32,
}

/// Measures a flow's path, and subscribes the flow to feedback from the receiver.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Probe {
    pub flow: FlowKey,
    pub wants: Signal,
    /// The least time that the receiver should leave between two CNPs or echoes.
    pub gap: Span,
    /// On the sender's clock, which nobody else reads.
    pub sent_at: Time,
    /// It travels in the control class, to measure the path without its queues.
    pub baseline: bool,
    /// In a reply: the probe arrived with a CE mark.
    pub marked: bool,
    pub telemetry: Telemetry,
    pub leg: Leg,
    /// In a reply: the time from the probe's arrival until the reply was sent.
    pub turnaround: Span,
}

/// A flow that reads needs to know the way from its peer, not the way there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Leg {
    #[default]
    OneWay,
    /// In place of a reply, it asks for a probe that comes back along the data's way.
    Outward,
    Return,
}

/// The receiver's count of a flow's marked payload. It is cumulative, so a loss costs nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Echo {
    pub flow: FlowKey,
    pub marked: Bytes,
}

/// A switch tells a sender that its flow is one of `flows` that congest a port.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Notice {
    /// Where the flow's packets go: all that a switch can know of it.
    pub receiver: std::net::IpAddr,
    pub receiver_qpn: u32,
    pub flows: u32,
    pub port_rate: Rate,
}
