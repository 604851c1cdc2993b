//! A slow loop on a NIC's port-wide CNP counters.
//!
//! The counters are hundreds of RTTs late and name no flow, so this only trims a port that is
//! notified period after period. It does so gently: the NIC's own DCQCN acts on the same CNPs.

use super::Settings;
use super::cnp_rate::PERIOD;
use crate::units::{Bytes, Rate, Time};

/// Notified periods in a row before the first cut.
const PERSISTENCE: u32 = 2;
const CUT: f64 = 0.9;
/// As shares of the link rate.
const STEP: f64 = 0.02;
const FLOOR: f64 = 0.05;

#[derive(Debug, Default)]
pub(super) struct PortLoop {
    limit: Option<Rate>,
    since: Option<Time>,
    acked: Bytes,
    notified_periods: u32,
}

impl PortLoop {
    #[inline]
    pub fn count(&mut self, acked: Bytes) {
        self.acked += acked;
    }

    pub fn in_force(&self) -> Option<Rate> {
        self.limit
    }

    /// The cap on the device's payload: this loop's or the operator's.
    #[inline]
    pub fn limit(&self, settings: &Settings) -> Rate {
        self.limit.map_or(settings.max_rate, |limit| limit.min(settings.max_rate))
    }

    /// Ends a period. True if the limit changed.
    pub fn update(&mut self, cnps: u64, link_rate: Rate, now: Time) -> bool {
        let acked = std::mem::take(&mut self.acked);
        let Some(since) = self.since.replace(now) else {
            return false;
        };
        // The counter is read only with traffic, so a longer time had quiet periods.
        let periods = ((now - since) / PERIOD).floor().max(1.0);
        let notified = cnps > 0 && periods < 2.0;
        self.notified_periods = if notified { self.notified_periods.saturating_add(1) } else { 0 };
        let before = self.limit;
        if self.notified_periods >= PERSISTENCE {
            // From the limit, not from the average rate, which a bursty job keeps far below it.
            let from = before.unwrap_or(link_rate).min((acked / (now - since)) * 4.0);
            self.limit = Some((from * CUT).max(link_rate * FLOOR));
        } else if !notified {
            self.limit = before
                .map(|limit| limit + link_rate * STEP * periods)
                .filter(|limit| *limit < link_rate);
        }
        self.limit != before
    }
}
