//! The guard against being locked to a slower job's period, for the daemon and for `rocecc plan`.

use super::slots::{RIVALRY, SLACK};
use crate::units::Span;

/// A job that waits for over a third of its slot so many times in a row, and is not waited for,
/// has been locked to a slower job's period. It does better to share.
pub const LOCKED_PHASES: u32 = 3;

#[derive(Debug, Clone, Copy, Default)]
pub struct Turns {
    held_phases: u32,
    /// Phases left in which the job waits for nobody.
    resting: u32,
}

impl Turns {
    /// Whether a wait for a slot of `length` is more than slots may overlap by.
    pub fn is_a_wait(wait: Span, length: Span) -> bool {
        wait > length / SLACK
    }

    /// Whether a wait counts towards [`LOCKED_PHASES`].
    pub fn is_held(wait: Span, length: Span, rivals_wait: bool) -> bool {
        !rivals_wait && wait * 3 > length
    }

    pub fn count_phase(&mut self, was_held: bool) {
        self.held_phases = if was_held { self.held_phases + 1 } else { 0 };
        self.resting = match self.held_phases {
            LOCKED_PHASES.. => RIVALRY,
            _ => self.resting.saturating_sub(1),
        };
    }

    pub fn sit_out_next(&mut self) {
        self.resting = self.resting.max(1);
    }

    pub fn may_wait(&self) -> bool {
        self.resting == 0
    }
}
