//! Grants and reports as the words of one cache line.

use rocecc_core::pacer::{Grant, Progress, Sample};
use rocecc_core::paths::Label;
use rocecc_core::units::{Bytes, Rate, Span, Time};

use super::RATE_FLOOR;
use super::protocol::{PathState, Traits};

/// A window below one packet becomes a delay, which this bounds.
const WINDOW_FLOOR: Bytes = Bytes::new(4);

#[inline]
pub(super) fn from_grant(grant: Grant) -> [u64; 5] {
    [
        grant.rate.as_bps().to_bits(),
        grant.window.get(),
        grant.chunk.get(),
        grant.link_rate.as_bps().to_bits(),
        grant.not_before.ticks(),
    ]
}

/// Whatever the words hold, the flow keeps moving.
#[inline]
pub(super) fn to_grant([rate, window, chunk, link_rate, not_before]: [u64; 5]) -> Grant {
    Grant {
        rate: to_rate(rate),
        window: Bytes::new(window).max(WINDOW_FLOOR),
        chunk: Bytes::new(chunk),
        link_rate: to_rate(link_rate),
        not_before: Time::from_ticks(not_before),
    }
}

#[inline]
pub(super) fn to_rate(word: u64) -> Rate {
    Rate::bps(f64::from_bits(word)).max(RATE_FLOOR)
}

pub(super) fn from_traits(traits: Traits) -> u32 {
    let Traits { service_level, reads, path, label, decodes_offsets } = traits;
    u32::from(label.map_or(0, Label::get)) << 16
        | u32::from(decodes_offsets) << 11
        | (path as u32) << 9
        | u32::from(reads) << 8
        | u32::from(service_level)
}

pub(super) fn to_traits(word: u32) -> Traits {
    let paths = [PathState::Own, PathState::Placing, PathState::Movable, PathState::Immovable];
    let (path, label) = (paths[word as usize >> 9 & 3], Label::new((word >> 16) as u16));
    let decodes_offsets = word & 1 << 11 != 0;
    Traits { path, label, decodes_offsets, ..Traits::new(word as u8, word & 1 << 8 != 0) }
}

#[inline]
pub(super) fn from_progress(progress: &Progress) -> [u64; 7] {
    let (rtt, size) = progress.sample.map_or((0, 0), |s| (s.rtt.ticks(), s.size.get()));
    [
        progress.sent.get(),
        progress.acked.get(),
        progress.backlog.get(),
        progress.throttled.ticks(),
        progress.late_samples,
        rtt,
        size,
    ]
}

#[inline]
pub(super) fn to_progress(words: [u64; 7]) -> Progress {
    let [sent, acked, backlog, throttled, late_samples, rtt, size] = words;
    Progress {
        sent: Bytes::new(sent),
        acked: Bytes::new(acked.min(sent)),
        backlog: Bytes::new(backlog),
        throttled: Span::from_ticks(throttled),
        late_samples,
        sample: (rtt != 0).then(|| Sample { rtt: Span::from_ticks(rtt), size: Bytes::new(size) }),
    }
}
