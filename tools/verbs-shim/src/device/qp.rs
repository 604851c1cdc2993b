//! What the library keeps of an RC QP.

use super::evidence::Watch;
use super::pairing::Multipath;
use super::sending::Sending;
use super::table::Table;
use crate::provider::RawQp;
use crate::queue::{Promise, SendQueue};
use rocecc_client::{self as client, FlowId};
use rocecc_core::pacer::scheduler::FlowKey;
use rocecc_core::paths::{LaneId, OWN, Stall};
use rocecc_core::units::{Bytes, Time};

/// A shallower send queue is made this deep, to hold a window of chunks.
pub const MIN_SLOTS: u32 = 120;
/// When the QP fails, every slot needs a place in the CQ, so a deeper queue is used only this far.
const MAX_SLOTS: u32 = 512;

/// Names a QP: its handle may be used again as soon as it is destroyed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct QpId {
    pub handle: u32,
    pub number: u32,
}

pub struct Qp {
    pub(super) id: QpId,
    pub(super) raw: RawQp,
    pub(super) promise: Promise,
    /// How many posts the provider may hold at once.
    pub(super) slots: u32,
    pub(super) send_cq: u32,
    pub(super) recv_cq: Option<u32>,
    /// From RTR on.
    pub(super) connection: Option<Connection>,
    pub(super) stage: Stage,
    pub(super) multipath: Option<Box<Multipath>>,
    /// Nothing may be released: the program is resetting or destroying it, or a post has failed.
    pub(super) is_paused: bool,
}

/// The route that the program asked for, which is what it is shown.
#[derive(Debug, Clone, Copy, Default)]
pub struct Asked {
    pub class: u8,
    pub service_level: u8,
    pub flow_label: u32,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Connection {
    /// Its name at the daemon.
    pub flow: FlowId,
    pub mtu: Bytes,
    pub asked: Asked,
    /// As the daemon was last told.
    pub traits: client::Traits,
    /// Both ends are on one NIC.
    pub is_local: bool,
    /// How many completions of a [tail's](rocecc_core::paths::Mailbox) length it has received.
    pub tails: u32,
    /// What its large requests have carried without lanes.
    pub carried: Bytes,
    /// How often its peer was asked for lanes in vain, and when it may be asked again.
    pub attempts: u8,
    pub next_attempt: Time,
    pub stall: Stall,
    pub watch: Watch,
}

impl Connection {
    pub fn new(flow: FlowId, mtu: Bytes, asked: Asked, is_local: bool) -> Self {
        let traits = client::Traits::new(asked.service_level, false);
        let (tails, carried, attempts, next_attempt, stall, watch) = Default::default();
        Self {
            flow,
            mtu,
            asked,
            traits,
            is_local,
            tails,
            carried,
            attempts,
            next_attempt,
            stall,
            watch,
        }
    }
}

pub(super) enum Stage {
    /// Posts go straight to the provider.
    Unpaced,
    /// In RTS. Pacing begins with the first post, which a program that writes to the NIC's
    /// queues itself never makes.
    Ready {
        max_rd_atomic: u8,
    },
    Paced(FlowKey, SendQueue),
}

impl Qp {
    /// `depth` is that of the provider's queue.
    pub fn new(
        id: QpId,
        raw: RawQp,
        promise: Promise,
        depth: u32,
        cqs: (u32, Option<u32>),
    ) -> Self {
        Self {
            id,
            raw,
            promise,
            slots: depth.min(MAX_SLOTS),
            send_cq: cqs.0,
            recv_cq: cqs.1,
            connection: None,
            stage: Stage::Unpaced,
            multipath: None,
            is_paused: false,
        }
    }

    #[inline(always)]
    pub(super) fn key(&self) -> Option<FlowKey> {
        match self.stage {
            Stage::Paced(key, _) => Some(key),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn sending(&mut self) -> Option<&mut Sending> {
        self.multipath.as_mut()?.sending.as_mut()
    }

    #[inline]
    pub(super) fn lane(&self, lane: LaneId) -> Option<&RawQp> {
        if lane == OWN { Some(&self.raw) } else { self.multipath.as_ref()?.lanes.get(lane - 1) }
    }

    /// For a QP that is known to be paced.
    #[inline(always)]
    pub(super) fn queue(&mut self) -> &mut SendQueue {
        match &mut self.stage {
            Stage::Paced(_, queue) => queue,
            _ => unreachable!("the scheduler has only paced QPs"),
        }
    }
}

impl Table<Qp> {
    /// `None` if the QP is not the library's.
    #[inline(always)]
    pub(super) fn identify(&mut self, id: QpId) -> Option<&mut Qp> {
        self.find(id.handle).filter(|qp| qp.id.number == id.number)
    }
}
