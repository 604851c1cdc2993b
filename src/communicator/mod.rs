//! Collectives and messages over real verbs, paced by the daemon.
//!
//! Ranks first find each other over TCP, which gives each a [`Group`]. A [`Communicator`] then
//! connects them by RDMA. If any rank fails, every call on every rank returns the same [`Error`].
//!
//! ```no_run
//! use rocecc::collective::Operation;
//! use rocecc::communicator::{Communicator, Group, Meeting, Options};
//! use rocecc::verbs::{Device, DeviceFilter, GidPreference, Sysfs};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let ports = Sysfs::from_env().usable_ports(&DeviceFilter::default())?;
//! let device = Device::open(&ports[0], &GidPreference::default())?;
//! let group = Group::meet(Meeting::from_env()?)?;
//! let mut communicator = Communicator::connect(group, &device, Options::default())?;
//!
//! let mut gradients = communicator.allocate(4 << 20)?;
//! gradients.elements_mut::<f32>().fill(1.0);
//! communicator.allreduce::<f32>(&mut gradients, Operation::Avg)?;
//! communicator.close()?;
//! # Ok(()) }
//! ```

mod allreduce;
mod conditional;
mod connect;
mod error;
mod launcher;
mod options;
mod paced_qp;
mod pacing;
mod rendezvous;
mod sources;
mod transport;
mod waiting;

pub use allreduce::{Reduction, Shared};
pub use conditional::ConditionalAllreduce;
pub use error::Error;
pub use launcher::{Launch, Variables};
pub use options::{MAX_QPS, Options};
pub use rendezvous::{Group, MAX_RANKS, Meeting};
pub use sources::Sources;
pub use transport::{Event, LinkReport};
pub use waiting::{Wait, allowed_cpus};

use allreduce::Collectives;
use paced_qp::{Purpose, Request};
use rocecc_client as client;
use rocecc_client::clock::Clock;
use rocecc_client::verbs::{Buffer, Device, Mtu, Remote, TrafficClass};
use rocecc_core::units::Time;
use std::ops::Range;
use transport::Transport;

/// A message's tag is below this.
pub const MAX_TAG: u32 = 1 << 31;

/// One rank's connections to the others.
pub struct Communicator {
    transport: Transport,
    collectives: Collectives,
    device: Device,
    class: TrafficClass,
    warnings: Vec<String>,
}

/// A one-sided write to a peer.
pub struct Message<'a> {
    pub peer: usize,
    /// Which of the connections to that peer carries it; with `None`, one that has room.
    pub path: Option<usize>,
    pub from: &'a Buffer,
    pub range: Range<usize>,
    pub to: Remote,
    /// Comes out at the peer in [`Event::Arrived`].
    pub tag: u32,
    /// Comes out here in [`Event::Sent`].
    pub id: u64,
}

impl Communicator {
    pub fn rank(&self) -> usize {
        self.transport.group.rank()
    }

    pub fn ranks(&self) -> usize {
        self.transport.group.ranks()
    }

    /// For small values that must not cross the fabric. Nothing is sent while it waits.
    pub fn group(&mut self) -> &mut Group {
        &mut self.transport.group
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn clock(&self) -> Clock {
        self.transport.clock
    }

    /// The class in use, which the daemon may have chosen.
    pub fn traffic_class(&self) -> TrafficClass {
        self.class
    }

    /// The smallest MTU of this rank's connections.
    pub fn mtu(&self) -> Mtu {
        self.transport.smallest_mtu().unwrap_or(self.device.mtu())
    }

    pub fn pacing(&self) -> client::State {
        self.transport.pacing()
    }

    pub fn waits_by(&self) -> Wait {
        self.transport.waits_by()
    }

    /// What works, but is probably not what the user wants.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// What was sent to each peer since the last call.
    pub fn take_link_reports(&mut self) -> Vec<LinkReport> {
        self.transport.take_reports()
    }

    /// Queues a message, and returns at once. Leave its bytes alone until [`Event::Sent`].
    pub fn send(&mut self, message: Message) -> Result<(), Error> {
        let Message { peer, path, from, range, to, tag, id } = message;
        if tag >= MAX_TAG || !from.covers(&range) {
            return Err(Error::Usage(format!(
                "a message needs a tag below {MAX_TAG} and a range inside its buffer"
            )));
        }
        let (memory, purpose) = (from.memory().clone(), Purpose::Message(id));
        self.transport.send(
            peer,
            path,
            Request { memory, range, to, immediate: Some(tag), purpose },
        )
    }

    /// Keeps messages moving until there is an event, or until `deadline`, which gives `None`.
    /// With a deadline in the past it only looks.
    pub fn wait(&mut self, deadline: Time) -> Result<Option<Event>, Error> {
        if self.transport.events.is_empty() {
            self.transport.drive(deadline, None, |it| !it.events.is_empty())?;
        }
        Ok(self.transport.events.pop_front())
    }

    /// Gives an idle connection the congestion state of a new flow.
    pub fn renew_flow(&mut self, peer: usize, path: usize) -> Result<(), Error> {
        self.transport.renew_flow(peer, path)
    }

    /// Waits until all that was sent is acknowledged.
    pub fn flush(&mut self) -> Result<(), Error> {
        self.transport.flush()
    }

    /// Waits for every rank, so that none vanishes while another still needs its acknowledgements.
    pub fn close(mut self) -> Result<(), Error> {
        self.flush()?;
        self.group().barrier()
    }
}
