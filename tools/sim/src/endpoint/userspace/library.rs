//! One host's paced program: the library's scheduler, over simulated QPs.

use super::Flow;
use super::lanes::News;
use crate::endpoint::Wakeup;
use crate::network::{Hosts, QpId};
use rocecc_core::pacer::scheduler::{Driver, FlowKey, Scheduler};
use rocecc_core::pacer::{Chunk, Grant, Progress};
use rocecc_core::units::Time;
use std::collections::VecDeque;

pub struct Library {
    pub scheduler: Scheduler<()>,
    /// The completions that wait for the thread's next round, and when the NIC made each.
    pub completions: Vec<(FlowKey, Time)>,
    /// The grants that wait for it, of flows that hold work.
    pub grants: Vec<(QpId, FlowKey, Grant)>,
    pub lane_news: Vec<(QpId, News)>,
    /// How many lanes end at this host.
    pub lanes: usize,
    /// The scheduler's deadline, on a host that needs no rounds.
    pub wakeup: Wakeup,
}

impl Default for Library {
    fn default() -> Self {
        Self {
            scheduler: Scheduler::default(),
            completions: Vec::new(),
            grants: Vec::new(),
            lane_news: Vec::new(),
            lanes: 0,
            wakeup: Wakeup::UNSET,
        }
    }
}

/// What a call of a scheduler leaves to be done.
#[derive(Default)]
pub struct Outbox {
    pub reports: Vec<(QpId, Progress)>,
    /// Connections that may now have the room that their driver waits for.
    pub may_have_room: Vec<QpId>,
    /// During a round, those of [`Library::grants`] that the scheduler has not asked for.
    pub unread_grants: Vec<(QpId, FlowKey, Grant)>,
    /// The QPs that are being given another path, when that is done, and whose path it is.
    pub moves: VecDeque<(Time, QpId, Option<QpId>)>,
}

pub struct Verbs<'a> {
    pub hosts: &'a mut Hosts,
    pub outbox: &'a mut Outbox,
    pub(super) flows: &'a mut [Flow],
}

impl Driver<()> for Verbs<'_> {
    #[inline]
    fn grant(&mut self, qp: QpId) -> Option<Grant> {
        let unread = &mut self.outbox.unread_grants;
        let place = unread.iter().position(|&(to, ..)| to == qp)?;
        Some(unread.swap_remove(place).2)
    }

    #[inline]
    fn has_room(&mut self, qp: QpId) -> bool {
        let Flow { multipath, slots, .. } = &self.flows[qp];
        multipath.as_ref().is_none_or(|it| it.sender.has_room((*slots).into()))
    }

    #[inline]
    fn post(&mut self, qp: QpId, (): &mut (), chunk: Chunk) {
        let now = self.hosts.now();
        match self.multipath(qp) {
            Some(multipath) => multipath.push(chunk, now),
            None => self.hosts.qps[qp].sender.post(chunk.len, chunk.signalled),
        }
    }

    #[inline]
    fn ring_doorbell(&mut self, qp: QpId) {
        if let Some(multipath) = &mut self.flows[qp].multipath {
            return multipath.flush(self.hosts, &mut self.outbox.moves);
        }
        self.hosts.ring_doorbell(self.hosts.qps[qp].header.tuple.src);
        self.hosts.transmit(qp);
        self.outbox.may_have_room.extend(self.hosts.qps[qp].room_wanted.then_some(qp));
    }

    #[inline]
    fn report(&mut self, qp: QpId, progress: Progress) {
        self.outbox.reports.push((qp, progress));
        self.outbox.may_have_room.extend(self.hosts.qps[qp].room_wanted.then_some(qp));
    }
}
