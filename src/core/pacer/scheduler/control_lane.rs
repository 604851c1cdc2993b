//! Lets a program's control messages past the limits that its data has used up. NCCL's sender
//! waits for a 64-byte clear-to-send, so holding that would idle the opposite direction.
//!
//! They are still charged, and only a packet's worth goes unpaid at a time. So a stream of small
//! messages gets no more than its rate and its cap.

use super::{Cap, Chunk, Demand};
use crate::pacer::Pacer;
use crate::units::{Bytes, Time};

/// NCCL's clear-to-send for its largest group of receives.
const MAX_MESSAGE: Bytes = Bytes::new(512);
/// What an empty message counts as.
const MIN_MESSAGE: Bytes = Bytes::new(64);

#[derive(Debug, Default)]
pub(super) struct ControlLane {
    unpaid: Bytes,
    paid_at: Time,
}

impl ControlLane {
    /// For a request that the pacer has declined.
    #[inline]
    pub fn admit<R>(
        &mut self,
        pacer: &mut Pacer<R>,
        demand: Demand,
        now: Time,
        cap: &mut Cap,
    ) -> Option<Chunk> {
        if demand.size > MAX_MESSAGE || pacer.queued() > 0 {
            return None;
        }
        let (meter, size) = (&mut pacer.meter, demand.size);
        let unpaid = if now >= self.paid_at { Bytes::ZERO } else { self.unpaid };
        let allowance = meter.mtu().max(MAX_MESSAGE);
        if unpaid + size.max(MIN_MESSAGE) > allowance
            || meter.in_flight() + size > meter.grant().window.max(allowance)
            || meter.send_queue_is_full()
        {
            return None;
        }
        let signalled = meter.post(size, Some(demand), now, cap);
        *self = Self { unpaid: unpaid + size.max(MIN_MESSAGE), paid_at: meter.paid_at(cap) };
        Some(Chunk::whole(size, signalled))
    }
}
