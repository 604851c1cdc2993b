//! Failing open, gently: how limits lapse when the daemon's heartbeat stops.
//!
//! These times are on the wall clock, like the restarts that they cover.

use std::time::Duration;

use rocecc_core::pacer::Grant;
use rocecc_core::units::Time;

pub use rocecc_core::host::HEARTBEAT_INTERVAL;
/// How long limits hold after the last heartbeat: enough for a restart.
pub const GRACE: Duration = Duration::from_secs(1);
/// Lifting every host's limits at once would end in a storm of pauses.
const DOUBLING_TIME: Duration = Duration::from_millis(200);
/// By then the lowest rate that an algorithm sets has passed the link's.
const DOUBLINGS: f64 = 10.0;

/// The factor by which limits have grown after `silence`. It ends at infinity.
pub(super) fn lift(silence: Duration) -> f64 {
    let doublings = silence.saturating_sub(GRACE).div_duration_f64(DOUBLING_TIME);
    if doublings < DOUBLINGS { doublings.exp2() } else { f64::INFINITY }
}

#[cold]
pub(super) fn lifted(grant: Grant, lift: f64) -> Grant {
    if lift.is_infinite() {
        return Grant::UNLIMITED;
    }
    let (rate, window) = (grant.rate * lift, grant.window.scale(lift));
    Grant { rate, window, not_before: Time::ZERO, ..grant }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_hold_then_double_then_end() {
        let after = |millis| lift(Duration::from_millis(millis));
        assert_eq!([0, 1000, 1200, 1400].map(after), [1.0, 1.0, 2.0, 4.0]);
        assert_eq!(after(3000), f64::INFINITY);
    }
}
