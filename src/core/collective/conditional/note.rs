//! The messages of the protocol, and their form on the wire.

/// What ranks tell each other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Note {
    /// To the leader.
    Value(f64),
    /// From the leader.
    Decision(bool),
    /// This and the rest pass between leaders.
    Partial { round: u64, value: f64 },
    /// The sender has decided every round before `round`.
    Progress { round: u64, subscribed: bool },
    /// The sender needs nothing more.
    Finished,
    /// The sender's last note, after `notes` others.
    Closed { notes: u64 },
}

impl Note {
    pub const BYTES: usize = 24;

    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let words: [u64; 3] = match self {
            Self::Value(value) => [0, 0, value.to_bits()],
            Self::Decision(above) => [1, 0, above.into()],
            Self::Partial { round, value } => [2, round, value.to_bits()],
            Self::Progress { round, subscribed } => [3, round, subscribed.into()],
            Self::Finished => [4, 0, 0],
            Self::Closed { notes } => [5, notes, 0],
        };
        zerocopy::transmute!(words.map(u64::to_le_bytes))
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let words: [[u8; 8]; 3] = bytes.as_chunks().0.try_into().ok()?;
        Some(match words.map(u64::from_le_bytes) {
            [0, _, bits] => Self::Value(f64::from_bits(bits)),
            [1, _, flag] => Self::Decision(flag != 0),
            [2, round, bits] => Self::Partial { round, value: f64::from_bits(bits) },
            [3, round, flag] => Self::Progress { round, subscribed: flag != 0 },
            [4, ..] => Self::Finished,
            [5, notes, _] => Self::Closed { notes },
            _ => return None,
        })
    }
}
