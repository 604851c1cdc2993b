//! From the provider's completions to the program's.

use super::{Device, QpId};
use crate::abi::{Extras, Wc};
use crate::queue::tagged_handle;
use rocecc::units::{Span, Time};
use std::ffi::c_int;

impl Device {
    /// Some QP has work that waits for the pacer.
    #[inline]
    pub fn is_holding(&self) -> bool {
        !self.holding.is_empty()
    }

    /// `ibv_poll_cq`. `None` if the CQ is not the library's.
    #[inline]
    pub fn poll(&mut self, handle: u32, into: &mut [Wc]) -> Option<c_int> {
        let cq = self.cqs.get(handle)?;
        cq.is_attended = true;
        let mut count = 0;
        while count < into.len()
            && let Some((wc, _)) = cq.stash.pop_front()
        {
            into[count] = wc;
            count += 1;
        }
        while count < into.len() {
            let cq = self.cqs.get(handle)?;
            let end = match cq.raw.poll(&mut into[count..]) {
                Ok(polled) => count + polled,
                Err(error) if count == 0 => return Some(error),
                Err(_) => break,
            };
            let needs_clock = cq.awaited > 0 || cq.holders > 0 || self.due_at != Time::NEVER;
            let now = if needs_clock { self.ticker.now() } else { cq.watched_at };
            let unwatched = now - std::mem::replace(&mut cq.watched_at, now);
            let polled = count..end;
            for index in polled {
                if self.absorb(handle, &mut into[index], now, unwatched) {
                    if count < index {
                        into[count] = into[index];
                    }
                    count += 1;
                }
            }
            if needs_clock {
                self.resume(now);
            }
            if end < into.len() {
                break;
            }
        }
        Some(count as c_int)
    }

    /// Accounts for a completion. True if the program is to see it, as it now stands.
    #[inline]
    fn absorb(&mut self, handle: u32, wc: &mut Wc, now: Time, unwatched: Span) -> bool {
        let Some(cq) = self.cqs.get(handle) else {
            return true;
        };
        let id = QpId { handle: tagged_handle(wc.id), number: wc.qpn };
        let mut is_visible = true;
        if !wc.is_receive()
            && let Some(qp) = self.qps.find(id)
            && let flow = qp.flow
            && let Some(queue) = qp.queue()
        {
            let is_news;
            (is_visible, is_news) = queue.complete(wc, now, unwatched);
            if queue.is_holding() && self.reopened.last() != Some(&id.handle) {
                self.reopened.push(id.handle);
            }
            if let (true, Some((flow, _)), Some(service)) = (is_news, flow, &mut self.service) {
                service.client.report(flow, queue.progress());
                qp.reported_at = now;
            }
            qp.count_pending(cq);
        }
        if is_visible {
            cq.notifier.show(wc);
        }
        is_visible
    }

    /// Sends what completions and the passing of time have made room for.
    #[inline]
    fn resume(&mut self, now: Time) {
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
