//! The queue that a flow aims at.
//!
//! A flow that delivers `1/n` of its link, per unit of weight, aims at `unit * sqrt(n)`. The flows at
//! a bottleneck all see one queue, so they settle at rates in proportion to their weights, whatever
//! their round trips or their chunks.

use super::Params;
use crate::cc::Path;
use crate::units::Span;

/// Shorter paths take this for their base RTT where they set a target or a timer, so that the
/// flows of one cluster agree on both.
pub(super) const COMMON_RTT: Span = Span::micros(10);
/// The queue that a flow at line rate aims at, as a share of that RTT.
const UNIT_QUEUE: f64 = 0.25;

#[derive(Clone, Copy)]
pub(super) struct Target {
    pub unit: Span,
    most: Span,
    /// How many sharers each one counts as.
    scale: f64,
}

impl Target {
    #[inline]
    pub fn new(params: &Params, path: &Path) -> Self {
        let half_chunk = path.chunk / 2 / path.link_rate;
        let unit = match params.target {
            Some(target) => (*target - path.base_rtt).max(path.mtu / path.link_rate),
            None => path.base_rtt.max(COMMON_RTT).scale(UNIT_QUEUE) + half_chunk,
        };
        Self {
            unit,
            most: params.fs_range.map_or(Span::MAX, |range| unit + range),
            scale: params.fs_max.map_or(1.0, |fs_max| *fs_max / path.full_window()),
        }
    }

    #[inline]
    pub fn among(self, sharers: f64) -> Span {
        self.unit.scale((sharers * self.scale).max(1.0).sqrt()).min(self.most)
    }
}
