//! The NIC's own DCQCN beneath one QP: `dcqcn` with its defaults, acting on each packet.
//! The simulator's hosts and the lab's ports both run it.

use crate::cc::{self, Algorithm, Context, Feedback};
use crate::units::{Bytes, Span, Time};

/// A QP has none until its first mark comes back, as it runs at line rate until then.
pub struct Limiter {
    algorithm: Box<dyn Algorithm>,
    path: cc::Path,
    /// When the latest packet left, and its size on the wire.
    departed_at: Time,
    size: Bytes,
    next_cnp: Time,
}

impl Limiter {
    /// `path` has no chunk.
    pub fn new(path: cc::Path) -> Self {
        Self {
            algorithm: cc::Params::default().start(cc::Name::Dcqcn, &path, path.link_rate),
            path,
            departed_at: Time::ZERO,
            size: Bytes::ZERO,
            next_cnp: Time::ZERO,
        }
    }

    /// `counts` are the payload sent and acknowledged. Timers run only when something asks.
    #[inline]
    fn catch_up(&mut self, now: Time, (sent, acked): (Bytes, Bytes)) -> Context {
        let context = Context { sent, acked, ..Context::new(now, self.path) };
        if self.algorithm.deadline() <= now {
            self.algorithm.on_timer(&context);
        }
        context
    }

    #[inline]
    fn ready_at(&self) -> Time {
        self.departed_at + self.size / self.algorithm.limits(&self.path).rate
    }

    /// When to ask again, if a packet may not go now.
    #[inline]
    pub fn holds_until(&mut self, now: Time, counts: (Bytes, Bytes)) -> Option<Time> {
        self.catch_up(now, counts);
        let ready_at = self.ready_at();
        (ready_at > now).then(|| ready_at.min(self.algorithm.deadline()))
    }

    /// A packet of `size` on the wire began to leave.
    #[inline]
    pub fn on_departure(&mut self, at: Time, size: Bytes) {
        // Alarms ring on whole nanoseconds, which must not slow the flow.
        let ready_at = self.ready_at();
        self.departed_at = if at - ready_at < Span::nanos(1) { at.min(ready_at) } else { at };
        self.size = size;
    }

    /// An acknowledgement is back. One that answers a `marked` packet stands for a CNP.
    #[inline]
    pub fn on_ack(&mut self, now: Time, counts: (Bytes, Bytes), marked: bool) {
        let context = self.catch_up(now, counts);
        if marked && now >= self.next_cnp {
            self.next_cnp = now + self.algorithm.notification_gap(&self.path);
            self.algorithm.on_feedback(&context, Feedback::Cnp);
        }
        self.algorithm.on_feedback(&context, Feedback::Ack { rtt: None });
    }
}
