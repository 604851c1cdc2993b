//! PINT's switch side: each port averages its load, and packets carry one code for it.

use rocecc_core::units::{Rate, Span, Time};
use rocecc_core::wire::PINT_STEPS;

/// Loads of up to this many steps, which is nearly all, are coded by table.
const TABLE: usize = 4096;

/// One port's load: 1 is a full link with an empty queue.
#[derive(Clone, Copy)]
pub(super) struct Load {
    value: f64,
    last: Time,
    last_size: u32,
    per_tick: f64,
    per_byte: f64,
}

impl Load {
    pub fn new(rate: Rate, base_rtt: Span) -> Self {
        Self {
            value: 0.0,
            last: Time::ZERO,
            last_size: 0,
            per_tick: 1.0 / base_rtt.ticks().max(1) as f64,
            per_byte: 1.0 / (rate * base_rtt).as_f64().max(1.0),
        }
    }

    /// A packet of `size` leaves, with `queue` bytes behind it.
    #[inline]
    pub fn update(&mut self, now: Time, size: u32, queue: u64) -> f64 {
        let weight = ((now - self.last).ticks() as f64 * self.per_tick).min(1.0);
        let bytes = queue as f64 * weight + f64::from(self.last_size);
        self.value = self.value * (1.0 - weight) + bytes * self.per_byte;
        (self.last, self.last_size) = (now, size);
        self.value
    }
}

/// Codes a load on a logarithmic scale, rounding at random so that the mean is right.
pub(super) struct Encoder {
    base: f64,
    largest: u16,
    table: Vec<(u16, f64)>,
}

impl Encoder {
    pub fn new(base: f64) -> Self {
        // A base whose codes span loads up to 256 in one byte keeps to that byte.
        let largest = if base.powi(255) >= 256.0 * PINT_STEPS { 255 } else { u16::MAX };
        let mut encoder = Self { base, largest, table: Vec::new() };
        encoder.table = (0..TABLE).map(|steps| encoder.split(steps)).collect();
        encoder
    }

    /// The code below `steps`, and the chance of the one above.
    fn split(&self, steps: usize) -> (u16, f64) {
        let steps = steps.max(1) as f64;
        let code = steps.log(self.base).floor();
        let below = self.base.powf(code);
        (code as u16, (steps - below) / (below * (self.base - 1.0)))
    }

    /// `draw` is uniform between 0 and 1.
    #[inline]
    pub fn encode(&self, load: f64, draw: f64) -> u16 {
        let steps = ((load * PINT_STEPS + 0.999_999) as u32) as usize;
        let (code, chance) = self.table.get(steps).copied().unwrap_or_else(|| self.split(steps));
        code.saturating_add(u16::from(draw < chance)).min(self.largest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rocecc_core::wire::{PINT_BASE, pint_load};

    #[test]
    fn codes_match_the_hand_worked_ones() {
        assert!((pint_load(127, PINT_BASE) - 0.95889).abs() < 1e-5);
        let encoder = Encoder::new(PINT_BASE);
        assert_eq!([0.830, 0.832].map(|draw| encoder.encode(0.95, draw)), [127, 126]);
        assert_eq!([0.065, 0.066].map(|draw| encoder.encode(2.0, draw)), [143, 142]);
        assert_eq!(encoder.encode(512.0, 0.0), 255, "an overload must not wrap to idle");
    }

    #[test]
    fn a_queue_raises_the_load() {
        let mut load = Load::new(Rate::gbps(100.0), Span::micros(8));
        (load.value, load.last_size) = (1.0, 1000);
        assert!((load.update(Time::ZERO + Span::nanos(80), 1000, 50_000) - 1.005).abs() < 1e-9);
    }
}
