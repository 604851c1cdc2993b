//! Which of a connection's QPs takes the next chunk.

use super::lane::Lane;
use super::{LARGE, LaneId, MAX_LANES, OWN, TAIL};
use crate::pacer::{Chunk, default_chunk};
use crate::units::{Bytes, Rate, Span, Time};

/// One more lane than is needed is taken only if it is so many times as fast.
const WORTH_WIDENING: u64 = 2;
/// A flow settles on a lane only if a round trip holds fewer chunks than this.
const FEW_CHUNKS: u64 = 3;
/// Before that, each lane carries so many.
const MEASURED: u8 = 4;
/// A flow leaves its lane once the RTT has grown by the time of so many chunks. After a streak of so
/// many chunks on it, the flow bears twice that, so that of two that collide only the newcomer leaves.
const QUEUED_CHUNKS: u64 = 2;
const SETTLED_STREAK: u32 = 12;

/// The lane that was chosen last. It stays in use through a pause, so a good path is kept.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Latest {
    pub lane: LaneId,
    /// How many chunks in a row it has taken, and the length of the last.
    streak: u32,
    len: Bytes,
}

impl Latest {
    #[inline]
    pub fn note(&mut self, lane: LaneId, len: Bytes) {
        let streak = if lane == self.lane { self.streak.saturating_add(1) } else { 0 };
        *self = Self { lane, streak, len };
    }
}

pub(super) struct Choice<'a> {
    /// The program's QP, and then the lanes.
    pub lanes: &'a [Lane],
    pub latest: Latest,
    pub least_rtt: Span,
    pub link_rate: Rate,
    pub now: Time,
}

impl Choice<'_> {
    /// The lane with the least bytes in flight, this chunk included, times its RTT.
    ///
    /// A NIC serves its QPs in turn, so a flow's part of the link grows with the lanes that it keeps
    /// busy. Flows that share a NIC must get equal parts, or their receivers would be loaded unequally.
    /// So they share [`MAX_LANES`] busy lanes, and from that many flows on each prefers its own QP.
    #[inline]
    pub fn lane_for(&self, chunk: Chunk, request_size: Bytes) -> LaneId {
        let Self { lanes, latest: Latest { lane: latest, .. }, now, .. } = *self;
        if let Some(id) = self.unmeasured(chunk) {
            return id;
        }
        if lanes[latest].is_usable() && (chunk.sharing.keeps_lane || self.is_settled(chunk)) {
            return latest;
        }
        let least = self.least_rtt + chunk.sharing.nic_wait;
        let rtt = |id: LaneId| lanes[id].expected_rtt(least, now);
        let (mut best, mut count, mut load, mut idle) =
            ((f32::INFINITY, OWN), 0, Bytes::ZERO, 0u32);
        for (id, lane) in lanes.iter().enumerate().skip(1).filter(|(_, lane)| lane.is_usable()) {
            if lane.posts == 0 && id != latest {
                idle |= 1 << id;
                continue;
            }
            (count, load) = (count + 1, load + lane.in_flight);
            let cost = (lane.in_flight + chunk.len).get() as f32 * rtt(id);
            best = if cost < best.0 { (cost, id) } else { best };
        }
        let bytes = match count > 0 && has_enough_lanes(count, chunk, request_size) {
            true => ((load / count + chunk.len) * WORTH_WIDENING).get() as f32,
            false => chunk.len.get() as f32,
        };
        // No idle lane can cost less than this, so the search is usually short.
        while idle != 0 && best.0 > bytes * least.ticks() as f32 {
            let id = idle.trailing_zeros() as LaneId;
            idle &= idle - 1;
            let cost = bytes * rtt(id);
            best = if cost < best.0 { (cost, id) } else { best };
        }
        let prefers_own = chunk.sharing.flows as usize >= MAX_LANES
            && lanes[OWN].is_usable()
            && rtt(OWN) < rtt(best.1) * WORTH_WIDENING as f32;
        if prefers_own { OWN } else { best.1 }
    }

    #[inline]
    fn may_settle(&self, chunk: Chunk) -> bool {
        self.link_rate * self.least_rtt < default_chunk(self.link_rate) * FEW_CHUNKS
            && (chunk.sharing.flows as usize) < MAX_LANES
    }

    /// A flow that has settled shows nothing of its other paths. So first, while it has no backlog,
    /// it measures each with a few chunks, from which daemons find slow links.
    #[inline]
    fn unmeasured(&self, chunk: Chunk) -> Option<LaneId> {
        if chunk.next.is_some() || !self.may_settle(chunk) {
            return None;
        }
        let is_new = |&id: &LaneId| self.lanes[id].is_usable() && self.lanes[id].carried < MEASURED;
        (1..self.lanes.len()).filter(is_new).min_by_key(|&id| self.lanes[id].carried)
    }

    /// Where a round trip holds only a few chunks, scattering them would often leave a trunk idle.
    /// A flow then keeps its lane while that shows no queue, so flows settle on different trunks.
    #[inline]
    fn is_settled(&self, chunk: Chunk) -> bool {
        let Self { lanes, latest, least_rtt, link_rate, now } = *self;
        // The short end of a request is no reason to leave.
        let chunks = QUEUED_CHUNKS << u32::from(latest.streak >= SETTLED_STREAK);
        let borne = chunk.len.max(latest.len) * chunks;
        let unqueued = || least_rtt + chunk.sharing.nic_wait + borne / link_rate;
        self.may_settle(chunk)
            && latest.lane != OWN
            && lanes[latest.lane].expected_rtt(Span::ZERO, now) <= unqueued().ticks() as f32
    }
}

/// Requests on different lanes all end together, and a program that waits for the first gains
/// nothing. So unless more waits in the scheduler, a request takes only as many lanes as it has chunks.
#[inline]
fn has_enough_lanes(count: u64, chunk: Chunk, request_size: Bytes) -> bool {
    let is_backlogged = chunk.next.is_some() && request_size > LARGE;
    count * u64::from(chunk.sharing.flows) >= MAX_LANES as u64
        || (!is_backlogged && (chunk.len + TAIL) * count >= request_size)
}
