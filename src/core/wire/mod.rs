//! Packet formats: RoCEv2 and PFC as the standards have them, and rocecc's own messages.
//!
//! `docs/wire-formats.md` gives the bytes.

mod bth;
mod class;
mod encoding;
mod envelope;
mod frame;
mod icrc;
mod message;
mod pfc;
pub mod shares;
mod switch;
mod telemetry;
#[cfg(test)]
mod tests;
mod trace;
mod trial;

pub use bth::{Bth, Opcode, ROCE_PORT, flow_label_for, flow_source_port};
pub use class::TrafficClass;
pub use envelope::{Datagram, Envelope, ethernet};
pub use frame::{Frame, Ports};
pub use message::{
    CONTROL_PORT, Check, Echo, FlowKey, Hello, Leg, MAX_ANNOUNCEMENT, MAX_OFFER, Message, Notice,
    PRIVILEGED_PORTS, Pairing, Probe, QKEY, VERSION,
};
pub use pfc::Pfc;
pub use switch::notice_frame;
pub use telemetry::{MAX_HOPS, PINT_BASE, PINT_STEPS, Record, Telemetry, pint_load};
pub use trace::{PathProbe, limit_hops, time_exceeded};
pub use trial::TrialNews;

/// An Ethernet address.
pub type Mac = [u8; 6];

/// Why some bytes are not the packet or message that was asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("it ends too soon")]
    Truncated,
    #[error("it is neither IPv4 nor IPv6")]
    NotIp,
    #[error("it is not a rocecc message")]
    Foreign,
    #[error("it has version {0}")]
    Version(u8),
    #[error("its {0} is out of range")]
    Field(&'static str),
}
