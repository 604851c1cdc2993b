//! Multipath: a connection's large WRITEs and READs go over *lanes*, hidden QPs beside the
//! program's own. Each has its own UDP source port, and so its own path through the fabric.
//!
//! - [`Handshake`]: how the libraries at the two ends agree on lanes.
//! - [`Sender`]: which chunk goes on which lane, and when. It is fed by the scheduler.
//! - [`Mailbox`]: how the receiver learns a split message's length, and that all of it has landed.
//! - [`Stall`]: when a QP that no sender watches gets another path.

mod choice;
mod handshake;
mod lane;
mod mailbox;
mod sender;
mod settings;
mod signals;
mod stall;
mod tally;
#[cfg(test)]
mod tests;

pub use handshake::{Handshake, Offer, Terms};
pub use mailbox::{Descriptor, Mailbox, Note};
pub use sender::{Action, Immediate, Move, Post, Sender, Shape, Verb};
pub use settings::{Label, Mode, Paths};
pub use stall::{Remedy, Stall};
pub use tally::{PathReport, Tally};

use crate::units::Bytes;

/// The number of one of a connection's QPs: [`OWN`], or a lane from 1 up.
pub type LaneId = usize;
/// The program's own QP.
pub const OWN: LaneId = 0;
pub const MAX_LANES: usize = 16;
/// A smaller request gains less from lanes than their extra posts cost.
pub const LARGE: Bytes = Bytes::kib(64);
/// The end of a split request, which always goes on the program's QP. It fits one packet, and keeps
/// the 128-byte alignment that NCCL's LL128 protocol needs.
pub const TAIL: Bytes = Bytes::new(896);
/// The most posts of a connection that are unfinished, and the most probes on one of its QPs.
pub const MAX_POSTS: usize = 64;
pub const MAX_PROBES: u8 = 12;

/// The lanes for one more connection of a process that has `in_use` on the device. A host with many
/// busy peers has many paths already, and NICs slow down past some thousands of busy QPs.
pub fn lanes_for(in_use: usize) -> usize {
    match in_use {
        0..256 => MAX_LANES,
        256..512 => 8,
        512..1024 => 4,
        _ => 0,
    }
}
