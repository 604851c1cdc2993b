//! One call that posts to a flow: what goes at once, and what is held.

use super::{Cap, Chunk, Driver, FlowKey, Scheduler, Work};
use crate::units::{Span, Time};

/// After this much silence the daemon is told when a flow begins again, not only when it completes.
const IDLE_AFTER: Span = Span::micros(100);

/// Offer each request to [`admit`](Self::admit), [`hold`](Self::hold) it if that declines, and
/// post what was admitted before the [`end`](Self::end).
#[must_use]
pub struct Posting<'a, R> {
    scheduler: &'a mut Scheduler<R>,
    key: FlowKey,
    now: Time,
    ends_silence: bool,
}

impl<'a, R> Posting<'a, R> {
    #[inline]
    pub(super) fn new(scheduler: &'a mut Scheduler<R>, key: FlowKey, now: Time) -> Self {
        let flow = &mut scheduler.flows[key.index()];
        flow.close_credit(&mut scheduler.cap);
        let is_idle = flow.pacer.queued() == 0 && flow.pacer.awaited() == 0;
        let ends_silence = is_idle && (now - flow.reported_at > IDLE_AFTER || flow.is_new());
        Self { scheduler, key, now, ends_silence }
    }

    /// Accounts for the request as posted whole, if it may go now. It copies nothing.
    #[inline]
    pub fn admit(&mut self, work: Work, driver: &mut impl Driver<R>) -> Option<Chunk> {
        let flow = &mut self.scheduler.flows[self.key.index()];
        if !driver.has_room(flow.qp) {
            return None;
        }
        let mut uncapped = Cap::default();
        let cap = if flow.is_exempt { &mut uncapped } else { &mut self.scheduler.cap };
        (flow.pacer.admit(work.demand, self.now, cap))
            .or_else(|| flow.control_lane.admit(&mut flow.pacer, work.demand, self.now, cap))
    }

    #[inline]
    pub fn hold(&mut self, request: R, work: Work) {
        let flow = &mut self.scheduler.flows[self.key.index()];
        flow.pacer.enqueue(request, work.demand, work.concurrency);
    }

    #[inline]
    pub fn end(self, driver: &mut impl Driver<R>) {
        let Self { scheduler, key, now, ends_silence } = self;
        let flow = &mut scheduler.flows[key.index()];
        let begins_to_hold = flow.pacer.queued() > 0 && !flow.is_holding();
        if begins_to_hold {
            scheduler.reconsider(key, now, driver);
        } else if flow.pacer.queued() == 0 {
            flow.credit.renew(now, || flow.pacer.credit(now, &scheduler.cap));
        }
        let flow = &mut scheduler.flows[key.index()];
        if ends_silence || (begins_to_hold && flow.is_holding()) {
            flow.report(now, driver);
        }
    }
}
