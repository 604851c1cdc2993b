//! Agreeing on the instant at which a run begins, among hosts that share no clock.

use std::time::Duration;

use rocecc::communicator::{Error, Group};
use rocecc_client::clock::Clock;
use rocecc_core::units::{Bytes, Span, Time};
use rocecc_model::scenario::Fabric;

const READINGS: usize = 4;
/// For each host to start its threads.
const SETTLE: Duration = Duration::from_millis(20);
/// For the daemons to measure the base RTT of the new flows, as they would long before a real job
/// reached its first collective.
const ROUND_TRIPS: u64 = 8;

/// Returns that instant on this host's clock.
pub fn agree(group: &mut Group, clock: Clock, fabric: &Fabric) -> Result<Time, Error> {
    group.barrier()?;
    // Rank 0 reads its clock between two readings of ours, which bounds how far ours is ahead.
    let (mut least, mut most, mut slowest) = (i128::MIN, i128::MAX, Span::ZERO);
    for _ in 0..READINGS {
        let before = clock.now();
        group.gather(&())?;
        let theirs = i128::from(group.broadcast(&clock.now().ticks())?);
        let after = clock.now();
        least = least.max(i128::from(before.ticks()) - theirs);
        most = most.min(i128::from(after.ticks()) - theirs);
        slowest = slowest.max(after - before);
    }
    let is_same_clock = (least..=most).contains(&0);
    let ahead = if is_same_clock { 0 } else { least.midpoint(most) };
    let round_trip = fabric.ideal_completion(0, fabric.hosts - 1, Bytes::new(1));
    let origin = clock.now() + slowest * 2 + clock.to_fabric(SETTLE) + round_trip * ROUND_TRIPS;
    let origin = i128::from(group.broadcast(&origin.ticks())?) + ahead;
    Ok(Time::from_ticks(origin.try_into().unwrap_or_default()))
}
