//! The part of a probe that switches write to.

use half::f16;
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::cc::Hop;
use crate::units::{Bytes, Rate, Span};

/// The most switches whose records one probe can carry.
pub const MAX_HOPS: usize = 8;
const QUEUE_UNIT: f64 = 1024.0;

/// A [`Hop`] in 12 bytes. Its clock and its byte count wrap.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct Record {
    nanos: U32,
    sent: U32,
    /// Half-precision KiB.
    queue: U16,
    /// Half-precision Gb/s.
    rate: U16,
}

impl Record {
    pub fn new(hop: Hop) -> Self {
        let half = |value: f64| f16::from_f64(value.min(f16::MAX.into())).to_bits().into();
        Self {
            nanos: (hop.at.since_zero().as_nanos() as u32).into(),
            sent: (hop.sent.get() as u32).into(),
            queue: half(hop.queue.as_f64() / QUEUE_UNIT),
            rate: half(hop.rate.as_gbps()),
        }
    }

    /// The hop, with its clock and count carried on from the same port's `previous` one.
    pub fn after(self, previous: Hop) -> Hop {
        let nanos = self.nanos.get().wrapping_sub(previous.at.since_zero().as_nanos() as u32);
        let sent = self.sent.get().wrapping_sub(previous.sent.get() as u32);
        Hop {
            rate: Rate::gbps(f16::from_bits(self.rate.get()).into()),
            at: previous.at + Span::nanos(nanos.into()),
            sent: previous.sent + Bytes::new(sent.into()),
            queue: Bytes::from_f64(f64::from(f16::from_bits(self.queue.get())) * QUEUE_UNIT),
        }
    }

    pub(super) fn is_valid(self) -> bool {
        let [queue, rate] = [self.queue, self.rate].map(|bits| f16::from_bits(bits.get()));
        (f16::ZERO..=f16::MAX).contains(&queue) && rate > f16::ZERO && rate.is_finite()
    }
}

/// What the switches on a probe's path wrote into it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Telemetry {
    /// How many records the probe has room for: at most [`MAX_HOPS`].
    pub room: u8,
    /// How many switches had a record to give. It may exceed `room`.
    pub hops: u8,
    pub records: [Record; MAX_HOPS],
    /// The largest PINT code of any switch.
    pub pint: Option<u8>,
    /// Some switch sends FACC notices.
    pub notifies: bool,
}

impl Telemetry {
    /// Unstamped, with room for so many records.
    pub fn with_room(hops: usize) -> Self {
        Self { room: hops.min(MAX_HOPS) as u8, ..Self::default() }
    }

    /// The records that were written, nearest switch first.
    pub fn records(&self) -> &[Record] {
        &self.records[..usize::from(self.hops.min(self.room)).min(MAX_HOPS)]
    }

    pub fn push(&mut self, hop: Hop) {
        if self.hops < self.room {
            self.records[usize::from(self.hops)] = Record::new(hop);
        }
        self.hops = self.hops.saturating_add(1);
    }
}

/// PINT counts a port's load in these parts of its rate, and then codes it.
pub const PINT_STEPS: f64 = 512.0;
/// The step between codes that fits them in 8 bits.
pub const PINT_BASE: f64 = 1.05;

/// The load that `code` stands for.
#[inline]
pub fn pint_load(code: u16, base: f64) -> f64 {
    base.powi(code.into()) / PINT_STEPS
}
