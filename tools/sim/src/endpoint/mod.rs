//! Where the algorithm runs: in the NIC, as the papers have it, or in userspace, as rocecc does.

pub mod nic;
pub mod userspace;

use crate::network::{Alarm, Connection, Hosts, Packet, QpId};
use rocecc_core::cc::Limits;
use rocecc_core::host::{Host, Transmit};
use rocecc_core::units::{Bytes, Rate, Span, Time};
use rocecc_model::fabric::{Header, NodeId};
use rocecc_model::report::Run;

/// What daemons and switches tell a host.
#[derive(Debug, Clone)]
pub enum Notification {
    Daemon(Box<Transmit>),
    Notice { flows: u32, port_rate: Rate },
}

/// The congestion control of all hosts. It decides when a connection's bytes go to its NIC.
pub trait Endpoint {
    fn open(&mut self, hosts: &mut Hosts, qp: QpId, connection: &Connection);
    fn close(&mut self, _hosts: &mut Hosts, _qp: QpId) {}

    /// The set-up is over, and traffic begins.
    fn begin(&mut self, _hosts: &mut Hosts) {}

    fn visit_daemons(
        &mut self,
        _hosts: &mut Hosts,
        _visit: impl FnMut(usize, &mut Host<u32>, Time),
    ) {
    }

    /// A round of the host's thread, up to `unwatched` after the one before.
    fn poll(&mut self, _hosts: &mut Hosts, _host: NodeId, _unwatched: Span) {}

    /// The application has a message to send, and is to hear of it by this token.
    fn submit(&mut self, hosts: &mut Hosts, qp: QpId, size: Bytes, token: u64);

    /// Whether another message would begin to go at once. While the connection's `room_wanted` is
    /// set, the endpoint calls [`Hosts::report_room`] when that changes.
    fn has_room(&mut self, hosts: &mut Hosts, qp: QpId) -> bool;

    /// A data packet began to leave at `at`, so the port has room for the next.
    fn departed(&mut self, hosts: &mut Hosts, qp: QpId, at: Time);

    /// The sender has gone back after a timeout, or its firmware lets it go on.
    fn resume(&mut self, hosts: &mut Hosts, qp: QpId);

    /// So much payload reached the receiver with a CE mark.
    fn marked(&mut self, _hosts: &mut Hosts, _qp: QpId, _payload: Bytes) {}

    /// `ack` acknowledged `newly` more bytes, and completed so many signalled posts.
    fn acknowledged(
        &mut self,
        hosts: &mut Hosts,
        qp: QpId,
        ack: &mut Packet,
        newly: Bytes,
        completions: u32,
    );

    /// Takes the [`Hosts::lane_happenings`] of the connection `qp`, and returns the payload that
    /// they acknowledge.
    fn take_lane_happenings(&mut self, _hosts: &mut Hosts, _qp: QpId) -> Bytes {
        Bytes::ZERO
    }

    /// A packet with a [`Notification`] has arrived.
    fn notified(&mut self, hosts: &mut Hosts, header: &Header, packet: Packet);

    fn alarm(&mut self, hosts: &mut Hosts, alarm: Alarm, index: usize);

    /// What the connection is held to now.
    fn limits(&self, hosts: &Hosts, qp: QpId) -> Limits;

    fn add_figures(&self, _run: &mut Run) {}
}

/// Puts a connection's state at its place, which is at most one past the last.
pub fn place<T>(table: &mut Vec<T>, qp: QpId, state: T) {
    match table.get_mut(qp) {
        Some(old) => *old = state,
        None => table.push(state),
    }
}

/// One owner's timer, of which at most one useful instance is pending.
#[derive(Debug, Clone, Copy)]
pub struct Wakeup(Time);

impl Default for Wakeup {
    fn default() -> Self {
        Self::UNSET
    }
}

impl Wakeup {
    pub const UNSET: Self = Self(Time::NEVER);

    /// Makes sure of an alarm by `at`. One that is already due sooner will do, as its owner then
    /// asks again.
    #[inline]
    pub fn request(&mut self, hosts: &mut Hosts, at: Time, alarm: Alarm, index: usize) {
        if self.bring_forward(at) {
            hosts.set_alarm(at, alarm, index);
        }
    }

    /// [`Wakeup::request`] for a caller that sets the alarm itself, if this says so.
    #[inline]
    pub fn bring_forward(&mut self, at: Time) -> bool {
        let is_sooner = at < self.0;
        self.0 = self.0.min(at);
        is_sooner
    }

    /// Whether the alarm that rang is the one asked for, and not a superseded one.
    #[inline]
    pub fn rang(&mut self, now: Time) -> bool {
        let due = self.0 <= now;
        if due {
            *self = Self::UNSET;
        }
        due
    }
}
