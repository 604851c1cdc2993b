//! What the fabric tells a sender.

use crate::units::{Bytes, Rate, Span, Time};
use serde::{Deserialize, Serialize};

/// One piece of news about a flow. An algorithm ignores the kinds that it has no use for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Feedback<'a> {
    /// More bytes were acknowledged. `rtt` leaves out the sender's own serialisation, and is
    /// absent when the sample could not be trusted.
    Ack { rtt: Option<Span> },
    /// A congestion notification packet.
    Cnp,
    /// So many more bytes arrived with a CE mark. Where an ACK carries the echo, this comes first.
    Marked(Bytes),
    /// In-band telemetry: one record per switch on the path, in order.
    Telemetry(&'a [Hop]),
    /// A decoded PINT digest: the utilisation of the path's busiest port, its queue included.
    Utilisation(f64),
    /// A switch found this flow to be one of `flows` that congest a port.
    Notice { flows: u32, port_rate: Rate },
}

/// A switch port's state as a packet left it.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Hop {
    pub rate: Rate,
    /// On the switch's own clock.
    pub at: Time,
    /// All that the port has sent.
    pub sent: Bytes,
    pub queue: Bytes,
}

/// A kind of feedback that a device and its fabric may or may not give.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
pub enum Signal {
    #[default]
    Rtt,
    Cnp,
    Echo,
    Int,
    Pint,
    Notice,
}

impl Signal {
    pub const ALL: [Self; 6] =
        [Self::Rtt, Self::Cnp, Self::Echo, Self::Int, Self::Pint, Self::Notice];

    pub fn as_str(self) -> &'static str {
        ["rtt", "cnp", "echo", "int", "pint", "notice"][self as usize]
    }

    /// What must be in place for the signal to arrive.
    pub fn source(self) -> &'static str {
        match self {
            Self::Rtt => "completion times",
            Self::Cnp | Self::Echo => "ECN marking in the switch, and roceccd on the receiver",
            Self::Int => "a switch that stamps telemetry, and roceccd on the receiver",
            Self::Pint => "a switch that stamps a PINT digest, and roceccd on the receiver",
            Self::Notice => "a switch that sends FACC notices, and roceccd on the receiver",
        }
    }
}

impl std::fmt::Display for Signal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.as_str())
    }
}

impl Feedback<'_> {
    pub fn signal(&self) -> Signal {
        match self {
            Self::Ack { .. } => Signal::Rtt,
            Self::Cnp => Signal::Cnp,
            Self::Marked(_) => Signal::Echo,
            Self::Telemetry(_) => Signal::Int,
            Self::Utilisation(_) => Signal::Pint,
            Self::Notice { .. } => Signal::Notice,
        }
    }
}
