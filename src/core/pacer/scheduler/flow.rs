//! One flow of a scheduler: its pacer, and what it is allowed past that.

use super::control_lane::ControlLane;
use super::credit::Credit;
use super::gate::Gate;
use super::{Cap, Config, Driver, Grant};
use crate::pacer::Pacer;
use crate::units::Time;

/// How much a flow may post of what its limits allow. It is less while others wait.
#[derive(Clone, Copy)]
pub(super) enum Turn {
    Whole,
    OneChunk,
    /// What the NIC's window does not limit.
    WhileShort,
}

#[derive(Debug)]
pub(super) struct Flow<R> {
    pub qp: usize,
    pub pacer: Pacer<R>,
    pub credit: Credit,
    pub control_lane: ControlLane,
    gate: Gate,
    pub reported_at: Time,
    /// Its place among the flows that hold work.
    pub place: Option<u32>,
    pub is_in_cap_queue: bool,
    pub has_completed: bool,
    pub is_exempt: bool,
}

impl<R> Flow<R> {
    pub fn new(qp: usize, config: Config) -> Self {
        Self {
            qp,
            pacer: Pacer::new(config),
            credit: Credit::default(),
            control_lane: ControlLane::default(),
            gate: Gate::default(),
            reported_at: Time::ZERO,
            place: None,
            is_in_cap_queue: false,
            has_completed: false,
            is_exempt: false,
        }
    }

    #[inline]
    pub fn is_holding(&self) -> bool {
        self.place.is_some()
    }

    /// Charges what was posted on credit.
    #[inline]
    pub fn close_credit(&mut self, cap: &mut Cap) {
        if let (size, posts @ 1..) = self.credit.close() {
            let mut uncapped = Cap::default();
            self.pacer.charge_credit(size, posts, if self.is_exempt { &mut uncapped } else { cap });
        }
    }

    /// It has never reported.
    #[inline]
    pub fn is_new(&self) -> bool {
        self.reported_at == Time::ZERO
    }

    /// Whether this is the grant that the flow already has.
    #[inline(always)]
    pub fn has_grant(&self, grant: &Grant) -> bool {
        *grant == Grant { not_before: self.gate.asked(), ..self.pacer.grant() } || self.is_exempt
    }

    /// True if the grant is a new one.
    #[inline]
    pub fn set_grant(&mut self, grant: Grant, now: Time) -> bool {
        let is_new = !self.has_grant(&grant);
        if is_new {
            self.credit.revoke();
            let not_before = self.gate.set(grant.not_before, now);
            self.pacer.set_grant(Grant { not_before, ..grant });
        }
        is_new
    }

    #[inline]
    pub fn read_grant(&mut self, now: Time, driver: &mut impl Driver<R>) -> bool {
        !driver.keeps_grant(self.qp)
            && driver.grant(self.qp).is_some_and(|grant| self.set_grant(grant, now))
    }

    #[inline]
    pub fn report(&mut self, now: Time, driver: &mut impl Driver<R>) {
        if !self.is_exempt {
            self.reported_at = now;
            let mut progress = self.pacer.progress();
            // No completion will ever acknowledge a tail of unsignalled posts, such as NCCL's
            // clear-to-send messages. Left in flight, they would keep the flow busy for ever.
            if self.pacer.awaited() == 0 && self.pacer.queued() == 0 {
                progress.acked = progress.sent;
            }
            driver.report(self.qp, progress);
        }
    }

    /// Posts the chunks that may go now, with one doorbell.
    #[inline]
    pub fn release(&mut self, now: Time, turn: Turn, cap: &mut Cap, driver: &mut impl Driver<R>) {
        let mut uncapped = Cap::default();
        let cap = if self.is_exempt { &mut uncapped } else { cap };
        let (qp, mut has_posted) = (self.qp, false);
        while match turn {
            Turn::Whole => true,
            Turn::OneChunk => !has_posted,
            Turn::WhileShort => self.pacer.meter.is_short(),
        } && driver.has_room(qp)
            && (self.pacer)
                .release_chunk(now, cap, |request, chunk| driver.post(qp, request, chunk))
                .is_continue()
        {
            has_posted = true;
        }
        if has_posted {
            driver.ring_doorbell(qp);
        }
    }

    pub fn exempt(&mut self) {
        self.is_exempt = true;
        self.pacer.set_grant(Grant::UNLIMITED);
    }

    /// Forgets its place in the scheduler, and any signal beyond the `awaited` ones.
    pub fn restart_exempt(&mut self, awaited: u32) {
        (self.place, self.is_in_cap_queue, self.has_completed) = (None, false, false);
        self.credit.revoke();
        self.pacer.meter.await_only(awaited as usize);
        self.exempt();
    }
}
