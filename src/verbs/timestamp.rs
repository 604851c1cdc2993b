//! The NIC's own clock, on devices that stamp completions.
#![allow(unsafe_code)]

use super::Device;
use super::extensions::Extensions;
use ibverbs_sys as ffi;
use std::time::{Duration, Instant};

/// Turns the NIC's stamps into ages.
pub(super) struct NicClock {
    extensions: Extensions,
    counter: Counter,
    read_at: Instant,
    reading: u64,
}

/// Reading the NIC's clock crosses the bus, so it is extrapolated for this long. At 50 ppm the
/// two clocks drift 50 ns apart meanwhile.
const READING_LASTS: Duration = Duration::from_millis(1);

impl NicClock {
    pub fn of(device: &Device) -> Option<Self> {
        let extensions = Extensions::of(device)?;
        let mut about = ffi::ibv_device_attr_ex::default();
        let size = size_of_val(&about);
        // SAFETY: the provider writes at most `size` bytes.
        let failed = unsafe {
            (extensions.query_device_ex?)(device.context(), std::ptr::null(), &mut about, size)
        };
        let counter = Counter { mask: about.completion_timestamp_mask, khz: about.hca_core_clock };
        if failed != 0 || !counter.is_usable() {
            return None;
        }
        let reading = read(&extensions, device)?;
        Some(Self { extensions, counter, read_at: Instant::now(), reading })
    }

    /// The NIC's counter now.
    pub fn ticks(&mut self, device: &Device) -> u64 {
        let mut elapsed = self.read_at.elapsed();
        if elapsed > READING_LASTS
            && let Some(reading) = read(&self.extensions, device)
        {
            (self.read_at, self.reading, elapsed) = (Instant::now(), reading, Duration::ZERO);
        }
        self.reading.wrapping_add(self.counter.ticks_in(elapsed))
    }

    pub fn age(&self, stamp: u64, now: u64) -> Duration {
        self.counter.between(stamp, now)
    }
}

fn read(extensions: &Extensions, device: &Device) -> Option<u64> {
    let mut values =
        ffi::ibv_values_ex { comp_mask: ffi::IBV_VALUES_MASK_RAW_CLOCK, ..Default::default() };
    // SAFETY: the context is open, and `values` is valid for writing.
    let failed = unsafe { (extensions.query_rt_values?)(device.context(), &mut values) };
    // Providers put the raw count in the nanoseconds.
    (failed == 0).then_some(values.raw_clock.tv_nsec as u64)
}

/// A counter that wraps.
pub(super) struct Counter {
    pub mask: u64,
    pub khz: u64,
}

impl Counter {
    /// One that wraps within seconds cannot date a completion that was polled late.
    pub fn is_usable(&self) -> bool {
        self.khz > 0 && self.mask / self.khz >= 2_000
    }

    fn ticks_in(&self, time: Duration) -> u64 {
        (time.as_nanos() * u128::from(self.khz) / 1_000_000) as u64
    }

    /// Zero when `earlier` is in fact a little later.
    pub fn between(&self, earlier: u64, later: u64) -> Duration {
        let ticks = later.wrapping_sub(earlier) & self.mask;
        let ticks = if ticks > self.mask / 2 { 0 } else { ticks };
        Duration::from_nanos((u128::from(ticks) * 1_000_000 / u128::from(self.khz)) as u64)
    }
}
