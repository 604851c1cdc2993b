//! Finding faulty links from the hosts alone. A *path* is a peer and a UDP source port.
//!
//! 1. [`Evidence`]: each daemon compares the paths to one peer by the traffic that they carry.
//! 2. [`Exam`]: it traces a suspect path to its switches, and counts probes along it. It does the
//!    same for one sound path to that peer.
//! 3. [`locate`]: `rocecc doctor` reads every daemon's [`Survey`], and names the fewest links that
//!    explain the bad paths and lie on no sound one.

mod evidence;
mod exam;
mod locate;
#[cfg(test)]
mod tests;

pub use evidence::{Evidence, PathId};
pub use exam::{Count, Exam, Pace, TraceBudget};
pub use locate::{Fault, FaultyLink, Surveyed, locate};

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// What one device has learnt of the fabric.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Survey {
    pub peers: Vec<PeerSpeed>,
    /// The paths that have been examined.
    pub paths: Vec<PathState>,
    /// The suspects that still wait for that.
    pub waiting: usize,
}

/// A *slowdown* is the time that the fastest post took beyond the base RTT, over its time at the
/// link's rate. It cannot be under 4 on a path with a quarter of that rate, however idle.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PeerSpeed {
    pub peer: IpAddr,
    pub paths: usize,
    pub slowdown: f32,
    /// The share of the link's rate that was sent there, while there was work.
    pub load: f32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PathState {
    pub peer: IpAddr,
    pub source_port: u16,
    pub posts: u32,
    /// Its posts' mean time, over that of all paths to the peer.
    pub relative_time: Option<f32>,
    pub slowdown: Option<f32>,
    /// Its traffic has gone unanswered.
    pub has_stalled: bool,
    /// How long ago its exam began.
    #[serde(default)]
    pub age_s: f32,
    #[serde(flatten)]
    pub examined: Examined,
}

impl PathState {
    pub fn is_silent(&self) -> bool {
        self.has_stalled && self.examined.probes == 0
    }

    pub fn is_lossy(&self) -> bool {
        self.examined.gaps >= locate::LOSSY.0
    }

    pub fn is_slow(&self) -> bool {
        self.slowdown >= Some(locate::SLOW.0) && self.relative_time >= Some(locate::SLOW.1)
    }

    pub fn is_bad(&self) -> bool {
        self.is_silent() || self.is_lossy() || self.is_slow()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Examined {
    /// In order. `None` is one that did not answer.
    pub switches: Vec<Option<IpAddr>>,
    /// The trace reached the peer, so these are all.
    pub is_complete: bool,
    /// How many probes the peer has accounted for, and how often some were missing. With none, the
    /// path is silent or the peer has no daemon.
    pub probes: u16,
    pub gaps: u16,
}
