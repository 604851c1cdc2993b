//! Grants and reports as the words of one cache line.

use rocecc_core::pacer::{Grant, Progress, Sample};
use rocecc_core::paths::MAX_LANES;
use rocecc_core::units::{Bytes, Rate, Span, Time};

use super::RATE_FLOOR;
use super::protocol::Traits;

/// A window below one packet becomes a delay, which this bounds.
const WINDOW_FLOOR: Bytes = Bytes::new(4);
const CANNOT_MOVE: u32 = 3 << 9;

#[inline]
pub(super) fn from_grant(grant: Grant) -> [u64; 5] {
    [
        grant.rate.as_bps().to_bits(),
        grant.window.get(),
        grant.chunk.get(),
        grant.link_rate.as_bps().to_bits(),
        // The time can spare its lowest bit.
        grant.not_before.ticks() & !1 | u64::from(grant.keeps_lane),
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
        not_before: Time::from_ticks(not_before & !1),
        keeps_lane: not_before & 1 != 0,
    }
}

#[inline]
pub(super) fn to_rate(word: u64) -> Rate {
    Rate::bps(f64::from_bits(word)).max(RATE_FLOOR)
}

pub(super) fn from_traits(traits: Traits) -> u32 {
    let Traits { service_level, reads, lanes, avoided, moves, cannot_move } = traits;
    u32::from(avoided) << 16
        | u32::from(lanes) << 11
        | if cannot_move { CANNOT_MOVE } else { 0 }
        | u32::from(reads) << 8
        | u32::from(moves % Traits::MOVES_WRAP) << 4
        | u32::from(service_level)
}

pub(super) fn to_traits(word: u32) -> Traits {
    let lanes = (word >> 11 & 0x1f).min(MAX_LANES as u32);
    Traits {
        lanes: lanes as u8,
        avoided: (word >> 16 & ((1 << lanes) - 1)) as u16,
        moves: word as u8 >> 4,
        cannot_move: word & CANNOT_MOVE == CANNOT_MOVE,
        ..Traits::new(word as u8, word & 1 << 8 != 0)
    }
}

#[inline]
pub(super) fn from_progress(progress: &Progress) -> [u64; 7] {
    let (rtt, size) = progress.sample.map_or((0, 0), |s| (s.rtt.ticks(), s.size.get()));
    [
        progress.sent.get(),
        progress.acked.get(),
        progress.backlog.get(),
        progress.throttled.ticks(),
        progress.nic_wait.as_nanos() << 32 | progress.late_samples.min(u32::MAX.into()),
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
        late_samples: late_samples & u64::from(u32::MAX),
        nic_wait: Span::nanos(late_samples >> 32),
        sample: (rtt != 0).then(|| Sample { rtt: Span::from_ticks(rtt), size: Bytes::new(size) }),
    }
}
