//! Slots come in pairs, one of each kind in random order, so that a drift in the job's speed cancels.

use std::time::Duration;

use crate::control::interleave::JobKey;

/// In a trial of up to an hour. A longer one has more.
const SLOTS: u32 = 60;
const LONGEST_SLOT: Duration = Duration::from_secs(60);
/// The first of so many parts of a slot is not measured: limits settle, and clocks differ a little.
const SETTLING_PARTS: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Schedule {
    job: JobKey,
    pub slot: Duration,
}

impl Schedule {
    pub fn new(job: JobKey, lasts: Duration) -> Self {
        Self { job, slot: (lasts / SLOTS).clamp(Duration::from_micros(1), LONGEST_SLOT) }
    }

    pub fn slot_at(&self, calendar: Duration) -> u64 {
        (calendar.as_nanos() / self.slot.as_nanos()) as u64
    }

    pub fn start_of(&self, slot: u64) -> Duration {
        Duration::from_nanos((self.slot.as_nanos() as u64).saturating_mul(slot))
    }

    pub fn settling(&self) -> Duration {
        self.slot / SETTLING_PARTS
    }

    /// Hosts of different releases must agree, so this is SplitMix64 and not a crate's generator.
    pub fn is_enforced(&self, slot: u64) -> bool {
        let mut bits = self.job.get().wrapping_add((slot / 2).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits >> 63 == slot % 2
    }
}
