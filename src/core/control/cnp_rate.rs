//! Shortens the default law's queue where switches mark it, by the NIC's CNP counter.
//!
//! A queue that stands above a switch's ECN threshold draws CNPs without end. Firmware that recovers
//! slowly then cuts every QP that crosses it further and further: unpaced neighbours starve, and in
//! the end so do our own lanes. Hosts cannot read the threshold, but they can count the CNPs.

use crate::units::{Bytes, Span, Time};

/// Twice the time for which sysfs caches counters, so that each reading is new.
pub(super) const PERIOD: Span = Span::millis(20);
/// So many CNPs for each packet come from passing bursts. With more, the target falls in proportion.
const HARMLESS_RATE: f64 = 0.001;
/// With less, links fall idle, and noise in the RTTs upsets weights and shares.
const LEAST_SCALE: f64 = 0.3;
/// The part of the way that one reading moves the target down, and up. Firmware needs hundreds of
/// milliseconds to recover from a period of marks, so the target must not swing back quickly.
const GAINS: (f64, f64) = (0.5, 0.02);
/// Readings are added up until they have so many CNPs, or would have at that rate.
const ENOUGH_CNPS: f64 = 16.0;

#[derive(Debug)]
pub(super) struct CnpRate {
    packets: f64,
    cnps: f64,
    due_at: Time,
    scale: f64,
}

impl CnpRate {
    pub fn new() -> Self {
        Self { packets: 0.0, cnps: 0.0, due_at: Time::ZERO, scale: 1.0 }
    }

    /// What the target queue is multiplied by. It depends on the rate of CNPs alone, so the hosts at
    /// one bottleneck come to agree on it.
    #[inline]
    pub fn queue_scale(&self) -> f64 {
        self.scale
    }

    #[inline]
    pub fn count(&mut self, acked: Bytes, mtu: Bytes) {
        self.packets += acked / mtu;
    }

    /// Ask only with traffic, so that an idle NIC gets no commands.
    #[inline]
    pub fn is_reading_due(&mut self, now: Time) -> bool {
        let is_due = now >= self.due_at;
        if is_due {
            self.due_at = now + PERIOD;
        }
        is_due
    }

    /// Takes what the counter has gained.
    pub fn update(&mut self, cnps: u64) {
        self.cnps += cnps as f64;
        if self.cnps.max(self.packets * HARMLESS_RATE) >= ENOUGH_CNPS {
            let rate = std::mem::take(&mut self.cnps) / std::mem::take(&mut self.packets).max(1.0);
            let (old, new) = (self.scale.recip(), rate / HARMLESS_RATE);
            let gain = if new > old { GAINS.0 } else { GAINS.1 };
            self.scale = (old + (new - old) * gain).recip().clamp(LEAST_SCALE, 1.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MTU: Bytes = Bytes::kib(4);

    fn scale_after(rate: &mut CnpRate, readings: usize, cnps: u64, packets: u64) -> f64 {
        for _ in 0..readings {
            rate.count(MTU * packets, MTU);
            rate.update(cnps);
        }
        (rate.queue_scale() * 100.0).round() / 100.0
    }

    #[test]
    fn steady_marks_shorten_the_queue_at_once_and_it_grows_back_slowly() {
        let rate = &mut CnpRate::new();
        assert_eq!(scale_after(rate, 100, 40, 50_000), 1.0);
        assert_eq!(scale_after(rate, 1, 500, 50_000), LEAST_SCALE);
        assert!(scale_after(rate, 10, 0, 50_000) < 0.4);
        assert_eq!(scale_after(rate, 400, 0, 50_000), 1.0);
    }

    #[test]
    fn hosts_with_the_same_rate_of_cnps_agree_whatever_their_speed_and_past() {
        let [fast, slow] = &mut [CnpRate::new(), CnpRate::new()];
        scale_after(fast, 1, u64::MAX, 0);
        assert_eq!(scale_after(fast, 400, 400, 200_000), 0.5);
        assert_eq!(scale_after(slow, 400, 2, 1_000), 0.5);
    }

    #[test]
    fn one_cnp_on_a_nearly_idle_nic_changes_nothing() {
        assert_eq!(scale_after(&mut CnpRate::new(), 1, 1, 10), 1.0);
    }
}
