//! From the provider's completions to the program's.

use super::{Cq, Device, Qp, QpId, Table};
use crate::abi::{Extras, Wc};
use crate::queue::tagged_handle;
use rocecc::units::{Span, Time};
use std::ffi::c_int;
use std::hint::cold_path;

impl Cq {
    #[inline]
    fn needs_clock(&self) -> bool {
        self.awaited > 0 || self.holders > 0
    }

    #[inline(never)]
    fn take_stashed(&mut self, into: &mut [Wc]) -> usize {
        let count = self.stash.len().min(into.len());
        into.iter_mut().zip(self.stash.drain(..count)).for_each(|(slot, (wc, _))| *slot = wc);
        count
    }
}

impl Table<Qp> {
    #[inline(always)]
    fn complete_untimed(&mut self, wc: &mut Wc) -> bool {
        let qp = self.find(QpId { handle: tagged_handle(wc.id), number: wc.qpn });
        qp.and_then(Qp::queue).is_some_and(|queue| queue.complete_untimed(wc))
    }
}

impl Device {
    /// Some QP has work that waits for the pacer.
    #[inline]
    pub fn is_holding(&self) -> bool {
        !self.holding.is_empty()
    }

    /// `ibv_poll_cq`. `None` if the CQ is not the library's.
    #[inline(always)]
    pub fn poll(&mut self, handle: u32, into: &mut [Wc]) -> Option<c_int> {
        let cq = self.cqs.get(handle)?;
        cq.is_attended = true;
        if !cq.stash.is_empty() {
            cold_path();
            let count = cq.take_stashed(into);
            return self.fill(handle, into, count, None);
        }
        let end = match cq.raw.poll(into) {
            Ok(end) => end,
            Err(error) => return Some(error),
        };
        for (index, wc) in into.iter_mut().enumerate().take(end) {
            if !(wc.is_receive() || self.qps.complete_untimed(wc)) {
                cold_path();
                return self.fill(handle, into, index, Some(end));
            }
            cq.notifier.show(wc);
        }
        if cq.needs_clock() || self.due_at != Time::NEVER {
            cold_path();
            return self.fill(handle, into, end, Some(end));
        }
        Some(end as c_int)
    }

    /// The rest of a poll. The first `count` completions are the program's already, and if the
    /// provider has been asked, what it gave ends at `end`.
    #[inline(never)]
    fn fill(
        &mut self,
        handle: u32,
        into: &mut [Wc],
        mut count: usize,
        mut end: Option<usize>,
    ) -> Option<c_int> {
        loop {
            if let Some(end) = end {
                count = self.sift(handle, &mut into[..end], count)?;
            }
            // Hidden completions may have taken the room of some that the program wants.
            if count == into.len() || end.is_some_and(|end| end < into.len()) {
                return Some(count as c_int);
            }
            end = match self.cqs.get(handle)?.raw.poll(&mut into[count..]) {
                Ok(more) => Some(count + more),
                Err(error) => return Some(if count == 0 { error } else { count as c_int }),
            };
        }
    }

    /// Accounts for `polled` from `count` on, and closes the gaps that hidden ones leave. Returns
    /// how many are left in all.
    #[inline(always)]
    fn sift(&mut self, handle: u32, polled: &mut [Wc], mut count: usize) -> Option<usize> {
        let cq = self.cqs.get(handle)?;
        let needs_clock = cq.needs_clock() || self.due_at != Time::NEVER;
        let now = if needs_clock { self.ticker.now() } else { cq.watched_at };
        let unwatched = now - std::mem::replace(&mut cq.watched_at, now);
        let fresh = count..polled.len();
        for index in fresh {
            if self.absorb(handle, &mut polled[index], now, unwatched) {
                if count < index {
                    polled[count] = polled[index];
                }
                count += 1;
            }
        }
        if needs_clock {
            self.resume(now);
        }
        Some(count)
    }

    /// Accounts for a completion. True if the program is to see it, as it now stands.
    #[inline]
    fn absorb(&mut self, handle: u32, wc: &mut Wc, now: Time, unwatched: Span) -> bool {
        let Some(cq) = self.cqs.get(handle) else {
            return true;
        };
        let id = QpId { handle: tagged_handle(wc.id), number: wc.qpn };
        let (mut is_visible, mut is_news) = (true, false);
        if !wc.is_receive()
            && let Some(qp) = self.qps.find(id)
            && let Some(queue) = qp.queue()
        {
            (is_visible, is_news) = queue.complete(wc, now, unwatched);
            if queue.is_holding() && self.reopened.last() != Some(&id.handle) {
                self.reopened.push(id.handle);
            }
            qp.count_pending(cq);
        }
        if is_visible {
            cq.notifier.show(wc);
        }
        if is_news
            && let Some(other) = self.unreported.replace(id.handle)
            && other != id.handle
        {
            self.add_report(other, now);
        }
        is_visible
    }

    /// Tells the daemon of completions, and sends what they and the time have made room for.
    #[inline]
    fn resume(&mut self, now: Time) {
        if let Some(handle) = self.unreported.take() {
            self.report(handle, now);
        }
        while let Some(handle) = self.reopened.pop() {
            self.pump(handle, now);
        }
        self.run_due(now);
    }

    /// Empties the provider's CQ into the stash.
    pub(super) fn drain(&mut self, handle: u32, now: Time) -> Option<()> {
        let cq = self.cqs.get(handle)?;
        if cq.raw.has_extras() && cq.current.is_some() {
            // The program is reading the CQ, and its next step drains it. It may be owed an event.
            cq.notifier.show(&Wc::default());
            return Some(());
        }
        let unwatched = now - std::mem::replace(&mut cq.watched_at, now);
        let mut polled = std::mem::take(&mut self.polled);
        cq.raw.drain(&mut polled);
        for (mut wc, extras) in polled.drain(..) {
            if self.absorb(handle, &mut wc, now, unwatched) {
                self.cqs.get(handle)?.stash.push_back((wc, extras));
            }
        }
        self.polled = polled;
        self.resume(now);
        Some(())
    }

    /// Whether some thread's extended poll of the CQ is under way.
    pub fn is_being_polled(&mut self, handle: u32) -> bool {
        self.current(handle).is_some()
    }

    /// Moves an extended poll to its next completion. At the end of the CQ, a poll that had begun
    /// goes on until [`Device::end_poll`].
    pub fn advance_poll(&mut self, handle: u32) -> Option<Wc> {
        let cq = self.cqs.get(handle)?;
        cq.is_attended = true;
        let current = cq.current.take();
        if cq.stash.is_empty() {
            let now = self.ticker.now();
            self.drain(handle, now);
        }
        let cq = self.cqs.get(handle)?;
        let next = cq.stash.pop_front();
        cq.current = next.or(current);
        next.map(|(wc, _)| wc)
    }

    pub fn current(&mut self, handle: u32) -> Option<&(Wc, Extras)> {
        self.cqs.get(handle)?.current.as_ref()
    }

    pub fn end_poll(&mut self, handle: u32) {
        if let Some(cq) = self.cqs.get(handle) {
            cq.current = None;
        }
    }
}
