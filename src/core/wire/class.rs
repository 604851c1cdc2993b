//! The byte of the IP header that picks a packet's queue and carries its congestion mark.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The whole TOS byte: six bits of DSCP, then two of ECN.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TrafficClass(pub u8);

impl TrafficClass {
    /// DSCP 26 with ECT(0), the usual lossless class.
    pub const DATA: Self = Self(106);
    /// DSCP 48 with ECT(0), the class in which NICs send their CNPs.
    pub const CONTROL: Self = Self(194);
    pub(super) const CE: u8 = 3;

    pub fn dscp(self) -> u8 {
        self.0 >> 2
    }

    pub fn ecn(self) -> u8 {
        self.0 & 3
    }

    /// The switch priority under the usual mapping.
    pub fn priority(self) -> u8 {
        self.dscp() / 8
    }

    pub fn is_ecn_capable(self) -> bool {
        self.ecn() != 0
    }

    /// A switch marked the packet as having met congestion.
    pub fn is_marked(self) -> bool {
        self.ecn() == Self::CE
    }

    /// The same queue, with ECT(0) in place of a mark.
    pub fn without_mark(self) -> Self {
        if self.is_marked() { self.with_ect() } else { self }
    }

    /// The same queue, with ECT(0).
    pub fn with_ect(self) -> Self {
        Self(self.0 & !3 | 2)
    }
}

impl fmt::Display for TrafficClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ecn = ["not ECN-capable", "ECT(1)", "ECT(0)", "CE"][usize::from(self.ecn())];
        write!(f, "{} (DSCP {}, priority {}, {ecn})", self.0, self.dscp(), self.priority())
    }
}
