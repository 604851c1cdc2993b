//! What a path's traffic has shown since it was last asked, from which daemons find faulty links.

use serde::{Deserialize, Serialize};

use crate::units::{Bytes, Span};

/// The time of a smaller post says more of the host than of the path.
const LEAST_TIMED: Bytes = Bytes::kib(4);

/// Times run from a post to its completion, and are in ticks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tally {
    pub posts: u32,
    pub ticks: f32,
    /// The bytes and the time of the post with the highest rate.
    pub fastest: (f32, f32),
    /// A post or a probe has gone unanswered for many round trips.
    pub is_silent: bool,
    /// So many of the next posts began on another path.
    #[serde(skip)]
    pub untimed: u8,
}

impl Tally {
    #[inline]
    pub fn count(&mut self, len: Bytes, time: Span) {
        if self.untimed > 0 {
            self.untimed -= 1;
        } else if len >= LEAST_TIMED {
            // Through i64, which is one instruction.
            let (bytes, ticks) = (len.get() as i64 as f32, time.ticks() as i64 as f32);
            (self.posts, self.ticks) = (self.posts.saturating_add(1), self.ticks + ticks);
            if bytes * self.fastest.1 >= self.fastest.0 * ticks {
                self.fastest = (bytes, ticks);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.posts == 0 && !self.is_silent
    }
}

/// What a library says of one connection.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PathReport {
    /// By UDP source port. Zero stands for the port with which the program's QP connected.
    pub tallies: Vec<(u16, Tally)>,
    /// Its oldest post has waited for [`STALL`](crate::control::STALL), although its CQ was polled.
    pub is_stalled: bool,
}
