//! From the program's post to the provider's: at once, or when the pacer lets it go.

use super::{Device, QpId, Stage};
use crate::abi::{Extras, Posted};
use crate::provider::Refusal;
use rocecc::pacer::Cap;
use rocecc::units::{Span, Time};
use std::ffi::c_int;

/// After this much silence the daemon is told when a flow begins again, not only when it completes.
const IDLE_AFTER: Span = Span::micros(100);

#[derive(Clone, Copy, PartialEq)]
pub enum Acceptance {
    /// As `ibv_post_send`: the requests before a bad one stand.
    UpToFailure,
    /// As `ibv_wr_complete`.
    AllOrNone,
}

/// The first request that was not taken, if the failure is one request's.
pub struct Rejected<'a> {
    pub errno: c_int,
    pub at: Option<Posted<'a>>,
}

impl Device {
    /// `None` if the QP is not paced, and the provider should take the list.
    #[inline(always)]
    pub fn post<'a>(
        &mut self,
        id: QpId,
        list: Posted<'a>,
        acceptance: Acceptance,
    ) -> Option<Result<(), Rejected<'a>>> {
        let qp = self.qps.find(id)?;
        if list.next().is_none()
            && let Stage::Paced(queue) = &mut qp.stage
            && let Some(tag) = queue.spend_credit(list)
        {
            let mut wr = *list.wr();
            wr.id = tag;
            let outcome = qp.raw.post_one(&wr);
            return Some(outcome.map_err(|refusal| self.retract(id.handle, list, refusal)));
        }
        std::hint::cold_path();
        self.post_by_the_clock(id, list, acceptance)
    }

    #[inline(never)]
    fn post_by_the_clock<'a>(
        &mut self,
        id: QpId,
        list: Posted<'a>,
        acceptance: Acceptance,
    ) -> Option<Result<(), Rejected<'a>>> {
        match self.qps.find(id)?.stage {
            Stage::Unpaced => return None,
            Stage::Ready => self.begin_pacing(id)?,
            Stage::Paced(_) => {}
        }
        let now = self.ticker.now();
        self.run_due(now);
        let fits = self.make_room(id.handle, list.iter().count(), now)?;
        if acceptance == Acceptance::AllOrNone
            && let Err(errno) = self.check_whole(id.handle, list, fits)?
        {
            return Some(Err(Rejected { errno, at: None }));
        }
        match self.admit(id.handle, list, now)? {
            Ok(None) => Some(Ok(())),
            Ok(Some(rest)) => self.hold(id.handle, rest, now),
            Err(rejected) => Some(Err(rejected)),
        }
    }

    /// Posts as much of the list as may go now, and returns the rest.
    #[inline]
    fn admit<'a>(
        &mut self,
        handle: u32,
        list: Posted<'a>,
        now: Time,
    ) -> Option<Result<Option<Posted<'a>>, Rejected<'a>>> {
        self.read_limits(handle, now)?;
        let qp = self.qps.get(handle)?;
        let Stage::Paced(queue) = &mut qp.stage else {
            return None;
        };
        let begins = queue.is_idle() && now - qp.reported_at > IDLE_AFTER;
        let mut uncapped = Cap::default();
        let cap = if queue.has_failed() { &mut uncapped } else { &mut self.cap };
        queue.close_credit(cap);
        let mut rest = Some(list);
        self.batch.clear();
        while let Some(posted) = rest
            && queue.admit(posted, now, cap, &mut self.batch)
        {
            rest = posted.next();
        }
        if rest.is_none() {
            queue.renew_credit(now, cap);
        }
        if let Err(refusal) = self.submit(handle, now)? {
            let taken = self.batch.len() - refusal.posts;
            let first = list.iter().nth(taken).unwrap_or(list);
            return Some(Err(self.retract(handle, first, refusal)));
        }
        if begins {
            self.report(handle, now);
        }
        Some(Ok(rest))
    }

    /// The provider refused the requests from `first` on, within the program's call.
    #[cold]
    fn retract<'a>(&mut self, handle: u32, first: Posted<'a>, refusal: Refusal) -> Rejected<'a> {
        if let Some(qp) = self.qps.get(handle)
            && let Some(cq) = self.cqs.get(qp.send_cq)
            && let Some(queue) = qp.queue()
        {
            queue.retract(refusal.posts, self.ticker.now());
            qp.count_pending(cq);
        }
        Rejected { errno: refusal.errno, at: (refusal.posts > 0).then_some(first) }
    }

    /// Whether `requests` more fit. Completions that the program has not polled free their slots
    /// on some providers, and hidden ones on all.
    #[inline]
    fn make_room(&mut self, handle: u32, requests: usize, now: Time) -> Option<bool> {
        let qp = self.qps.get(handle)?;
        if qp.queue()?.room() as usize >= requests {
            return Some(true);
        }
        let cq = qp.send_cq;
        self.drain(cq, now);
        Some(self.qps.get(handle)?.queue()?.room() as usize >= requests)
    }

    fn check_whole(&mut self, handle: u32, list: Posted, fits: bool) -> Option<Result<(), c_int>> {
        if !fits {
            return Some(Err(libc::ENOSPC));
        }
        let queue = self.qps.get(handle)?.queue()?;
        let verdict = list.iter().try_for_each(|posted| queue.check(posted));
        Some(verdict.map_err(|errno| errno as c_int))
    }

    #[inline(never)]
    fn hold<'a>(
        &mut self,
        handle: u32,
        list: Posted<'a>,
        now: Time,
    ) -> Option<Result<(), Rejected<'a>>> {
        let queue = self.qps.get(handle)?.queue()?;
        let was_holding = queue.is_holding();
        let outcome = list.iter().try_for_each(|posted| {
            queue.hold(posted).map_err(|errno| Rejected { errno: errno as c_int, at: Some(posted) })
        });
        if !was_holding {
            self.pump(handle, now);
            self.report(handle, now);
        }
        Some(outcome)
    }

    #[inline]
    fn read_limits(&mut self, handle: u32, now: Time) -> Option<()> {
        let qp = self.qps.get(handle)?;
        if let (Some((flow, _)), Some(service)) = (qp.flow, &mut self.service) {
            qp.queue()?.set_grant(service.client.grant(flow));
            self.cap.set_rate(service.client.cap(), now);
        }
        Some(())
    }

    #[inline]
    pub(super) fn report(&mut self, handle: u32, now: Time) {
        self.add_report(handle, now);
        if let Some(service) = &mut self.service {
            service.client.announce_reports();
        }
    }

    #[inline]
    pub(super) fn add_report(&mut self, handle: u32, now: Time) -> Option<()> {
        let (qp, service) = (self.qps.get(handle)?, self.service.as_mut()?);
        service.client.add_report(qp.flow?.0, qp.queue()?.progress());
        qp.reported_at = now;
        Some(())
    }

    /// Posts the batch, once the CQ's events are ready for its hidden completions.
    #[inline]
    fn submit(&mut self, handle: u32, now: Time) -> Option<Result<(), Refusal>> {
        let qp = self.qps.get(handle)?;
        let (send_cq, cq) = (qp.send_cq, self.cqs.get(qp.send_cq)?);
        if cq.awaited == 0 {
            // While there was nothing to time, polls did not read the clock.
            cq.watched_at = now;
        }
        qp.count_pending(cq);
        if cq.hidden > 0 && cq.channel.is_some() {
            cq.notifier.expect_hidden();
            self.route(send_cq);
        }
        Some(self.qps.get(handle)?.raw.post(&mut self.batch))
    }

    /// Releases what a QP may send now, unless others wait for the cap before it.
    pub(super) fn pump(&mut self, handle: u32, now: Time) -> Option<()> {
        self.read_limits(handle, now)?;
        let qp = self.qps.get(handle)?;
        let queue = qp.queue()?;
        if !self.line.is_empty() && queue.is_holding() && !queue.has_failed() {
            let ready_at = queue.ready_at();
            self.wait(handle, ready_at.max(self.line_moves_at), now)
        } else {
            let deadline = self.release(handle, now)?;
            self.wait(handle, deadline, now)
        }
    }

    /// Returns when the QP may go on. The batch holds what went.
    fn release(&mut self, handle: u32, now: Time) -> Option<Time> {
        self.batch.clear();
        let qp = self.qps.get(handle).filter(|qp| !qp.is_paused)?;
        let deadline = qp.queue()?.release(now, &mut self.cap, &mut self.batch);
        if let Err(refusal) = self.submit(handle, now)?
            && refusal.posts > 0
        {
            self.abandon(handle, refusal.posts);
        }
        Some(deadline)
    }

    /// The program believes these requests posted, so they can only fail as posted ones do.
    #[cold]
    fn abandon(&mut self, handle: u32, posts: usize) -> Option<()> {
        let qp = self.qps.get(handle)?;
        let (send_cq, cq) = (qp.send_cq, self.cqs.get(qp.send_cq)?);
        qp.raw.move_to_error();
        for mut wc in qp.queue()?.abandon(posts) {
            wc.qpn = qp.id.number;
            cq.notifier.show(&wc);
            cq.stash.push_back((wc, Extras::default()));
        }
        qp.count_pending(cq);
        if cq.notifier.take_answer() {
            self.deliver(send_cq);
        }
        Some(())
    }

    /// Sets what a QP waits for, if it still holds work. It may not go before `deadline`.
    fn wait(&mut self, handle: u32, deadline: Time, now: Time) -> Option<()> {
        let queue = self.qps.get(handle)?.queue()?;
        let (is_holding, ready_at) = (queue.is_holding(), queue.ready_at());
        let begins = self.set_holding(handle, is_holding);
        if !is_holding {
            return Some(());
        }
        let qp = self.qps.get(handle)?;
        if ready_at > now {
            self.timers.set(handle as usize, ready_at);
        } else if !std::mem::replace(&mut qp.is_in_line, true) {
            // Only the cap holds it back. With equal timers, the same QP would always win.
            self.line.push_back(handle);
            self.line_moves_at = self.line_moves_at.min(deadline);
        }
        let due_at = if ready_at > now { ready_at } else { self.line_moves_at };
        self.due_at = self.due_at.min(due_at);
        // The program may never call again.
        let by = if begins { now } else { due_at };
        self.service.as_mut()?.wake_by(by.max(now + self.nap));
        Some(())
    }

    /// Returns whether that is news.
    pub(super) fn set_holding(&mut self, handle: u32, is_holding: bool) -> bool {
        let changed =
            if is_holding { self.holding.insert(handle) } else { self.holding.remove(&handle) };
        if changed
            && let Some(qp) = self.qps.get(handle)
            && let Some(cq) = self.cqs.get(qp.send_cq)
        {
            cq.holders = if is_holding { cq.holders + 1 } else { cq.holders - 1 };
        }
        if changed && !is_holding {
            self.timers.set(handle as usize, Time::NEVER);
        }
        changed
    }

    #[inline]
    pub(super) fn run_due(&mut self, now: Time) {
        if now >= self.due_at {
            self.run_timers_and_line(now);
        }
    }

    #[inline(never)]
    pub(super) fn run_timers_and_line(&mut self, now: Time) {
        while let Some(handle) = self.timers.pop_due(now) {
            self.pump(handle as u32, now);
        }
        self.line_moves_at = Time::NEVER;
        while let Some(handle) = self.line.pop_front() {
            if self.take_turn(handle, now) == Some(false) {
                break;
            }
        }
        self.due_at = self.timers.earliest().min(self.line_moves_at);
    }

    /// Gives the QP at the head of the line its turn. False if the cap allows no more for now.
    fn take_turn(&mut self, handle: u32, now: Time) -> Option<bool> {
        self.qps.get(handle)?.is_in_line = false;
        self.read_limits(handle, now)?;
        let deadline = self.release(handle, now)?;
        let has_gone = self.batch.len() > 0;
        self.wait(handle, deadline, now);
        let is_back = self.qps.get(handle)?.is_in_line;
        if is_back && !has_gone {
            self.line.rotate_right(1);
        }
        Some(!is_back)
    }
}
