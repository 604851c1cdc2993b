//! Which of a peer's connections takes the next piece.

use serde::{Deserialize, Serialize};
use std::{fmt, str::FromStr};

/// How pieces are shared among the connections to one peer.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Spread {
    /// A piece waits until some connection has room, so a congested path carries less.
    #[default]
    Adaptive,
    /// Each connection in turn, room or not: the slowest path sets the pace.
    Even,
}

/// The choice among the connections to one peer.
#[derive(Debug, Clone)]
pub struct Paths {
    spread: Spread,
    count: usize,
    next: usize,
}

impl Paths {
    pub fn new(spread: Spread, count: usize) -> Self {
        Self { spread, count: count.max(1), next: 0 }
    }

    /// The connection for the next piece, or `None` if it should wait. `has_room` says whether a
    /// connection's pacer would start on a piece at once. Turns go round, so that every path's
    /// congestion state stays fresh.
    pub fn choose(&mut self, mut has_room: impl FnMut(usize) -> bool) -> Option<usize> {
        let is_fixed = self.spread == Spread::Even || self.count == 1;
        let mut in_turn = (self.next..self.count).chain(0..self.next);
        let chosen = in_turn.find(|&path| is_fixed || has_room(path))?;
        self.next = (chosen + 1) % self.count;
        Some(chosen)
    }
}

impl FromStr for Spread {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_lowercase().as_str() {
            "adaptive" => Ok(Self::Adaptive),
            "even" => Ok(Self::Even),
            _ => Err("choose adaptive or even"),
        }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Even { "even" } else { "adaptive" })
    }
}
