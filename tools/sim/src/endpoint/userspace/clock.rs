//! A host's own clock. No two daemons agree on the time, so none can come to rely on it.

use rand::Rng;
use rocecc_core::units::{Span, Time};

const MAX_OFFSET: Span = Span::secs(10);
/// Twice what a cheap crystal is specified to.
const MAX_DRIFT: f64 = 100e-6;

#[derive(Debug, Clone, Copy)]
pub struct Clock {
    /// What it shows at the run's time zero.
    pub origin: Time,
    speed: f64,
}

impl Clock {
    pub fn random(random: &mut impl Rng) -> Self {
        let origin = Time::ZERO + MAX_OFFSET.scale(random.random());
        Self { origin, speed: 1.0 + random.random_range(-MAX_DRIFT..=MAX_DRIFT) }
    }

    #[inline]
    pub fn read(&self, now: Time) -> Time {
        self.origin + now.since_zero().scale(self.speed)
    }

    /// The time of the run by which it shows `reading`.
    #[inline]
    pub fn when(&self, reading: Time) -> Time {
        if reading == Time::NEVER {
            return reading;
        }
        if reading <= self.origin {
            return Time::ZERO;
        }
        let span = (reading - self.origin).scale(1.0 / self.speed);
        // Rounding must not make it early, or a daemon would wake for nothing, again and again.
        Time::ZERO + span + Span::from_ticks(2 + (span.ticks() >> 50))
    }
}
