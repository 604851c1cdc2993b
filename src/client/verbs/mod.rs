//! A safe wrapper around the part of libibverbs that rocecc uses.
//!
//! [`Sysfs`] finds ports and GIDs without opening anything. A [`Device`] is one open port with its
//! GID chosen; from it come [`Buffer`]s, [`CompletionQueue`]s, reliable [`QueuePair`]s and
//! [`Datagrams`]. Every object keeps what it was made from alive, so they drop in any order.

mod address;
mod choice;
mod completion;
mod datagram;
mod device;
mod error;
pub mod extensions;
mod memory;
mod queue_pair;
mod sysfs;
#[cfg(test)]
mod tests;
pub mod timestamp;
mod view;

pub use address::{Gid, Mtu, Route};
pub use choice::{AddressRange, DeviceFilter, GidPreference};
pub use completion::{Completion, CompletionQueue, Status};
pub use datagram::{Datagram, Datagrams};
pub use device::Device;
pub use error::Error;
pub use memory::{Buffer, Memory, Remote};
pub use queue_pair::{Connection, QueuePair, Retry, Write};
pub use rocecc_core::wire::TrafficClass;
pub use sysfs::{GidEntry, Port, SYSFS_VARIABLE, Sysfs};
pub use view::{View, ViewMut};
