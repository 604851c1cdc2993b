//! What a host counts of its messages and decisions.

use crate::cc::Signal;

/// A kind of packet between daemons.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Cnp,
    Echo,
    Probe,
    Reply,
    Notice,
    Hello,
    Announcement,
    Budget,
    Claim,
    Allotment,
    Pairing,
    Trial,
    PathProbe,
    PathAnswer,
}

impl Kind {
    pub const LABELS: [&str; 14] = [
        "cnp",
        "echo",
        "probe",
        "reply",
        "notice",
        "hello",
        "announcement",
        "budget",
        "claim",
        "allotment",
        "pairing",
        "trial",
        "path-probe",
        "path-answer",
    ];

    pub fn label(self) -> &'static str {
        Self::LABELS[self as usize]
    }
}

/// Why feedback was not used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dropped {
    Malformed,
    Late,
    /// Not from a flow's peer, a configured switch or a configured peer.
    Stranger,
}

impl Dropped {
    pub const LABELS: [&str; 3] = ["malformed", "late", "stranger"];
}

#[derive(Clone, Debug, Default)]
pub struct Counters {
    pub marked_packets: u64,
    pub marked_probes: u64,
    pub sent: [u64; Kind::LABELS.len()],
    pub received: [u64; Kind::LABELS.len()],
    pub dropped: [u64; Dropped::LABELS.len()],
    pub fallbacks: [u64; Signal::ALL.len()],
    pub refused_flows: u64,
    pub moves: u64,
    /// A process has found that the driver cannot move a QP.
    pub only_places: bool,
}
