//! The NIC's own DCQCN beneath one QP, acting on each packet.
//! The simulator's hosts and the lab's ports both run it.

use rocecc_core::cc::{self, Algorithm, Context, Design, Feedback, dcqcn};
use rocecc_core::units::{Bytes, Span, Time};

/// A QP has none until its first mark comes back, as it runs at line rate until then.
pub struct Limiter {
    algorithm: Box<dyn Algorithm>,
    path: cc::Path,
    /// When the latest packet left, and its size on the wire.
    departed_at: Time,
    size: Bytes,
    /// All that has left, on the wire.
    sent: Bytes,
    next_cnp: Time,
}

impl Limiter {
    /// `path` has no chunk.
    pub fn new(params: &dcqcn::Params, path: cc::Path) -> Self {
        Self {
            algorithm: params.start(&path, path.link_rate),
            path,
            departed_at: Time::ZERO,
            size: Bytes::ZERO,
            sent: Bytes::ZERO,
            next_cnp: Time::ZERO,
        }
    }

    /// Runs the timers and the byte counter, which act only when something asks.
    #[inline]
    fn catch_up(&mut self, now: Time) -> Context {
        let context = Context { sent: self.sent, acked: self.sent, ..Context::new(now, self.path) };
        if self.algorithm.deadline() <= now {
            self.algorithm.on_timer(&context);
        }
        // The law reads its byte counter at an ACK. A NIC counts as it sends, however rare ACKs are.
        self.algorithm.on_feedback(&context, Feedback::Ack { rtt: None });
        context
    }

    #[inline]
    fn ready_at(&self) -> Time {
        self.departed_at + self.size / self.algorithm.limits(&self.path).rate
    }

    /// When to ask again, if a packet may not go now.
    #[inline]
    pub fn holds_until(&mut self, now: Time) -> Option<Time> {
        self.catch_up(now);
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
        self.sent += size;
    }

    /// Word of a marked packet is back. It stands for a CNP, unless one came too lately. True if it does.
    #[inline]
    pub fn on_mark(&mut self, now: Time) -> bool {
        let is_cnp = now >= self.next_cnp;
        if is_cnp {
            let context = self.catch_up(now);
            self.next_cnp = now + self.algorithm.notification_gap(&self.path);
            self.algorithm.on_feedback(&context, Feedback::Cnp);
        }
        is_cnp
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rocecc_core::units::Rate;

    const PATH: cc::Path = cc::Path {
        link_rate: Rate::gbps(100.0),
        base_rtt: Span::micros(8),
        mtu: Bytes::kib(4),
        chunk: Bytes::ZERO,
    };

    #[test]
    fn connectx_recovers_every_300_microseconds_or_2_mebibytes() {
        let mut limiter = Limiter::new(&dcqcn::Params::connectx(), PATH);
        limiter.on_mark(Time::ZERO);
        let mut gbps_at = |micros, sent| {
            let now = Time::ZERO + Span::micros(micros);
            limiter.on_departure(now, sent);
            limiter.holds_until(now);
            (limiter.algorithm.limits(&PATH).rate / Rate::gbps(1.0)).round()
        };
        let steps = [(4, 0), (303, 1), (304, 0), (305, 1)];
        assert_eq!(steps.map(|(at, mib)| gbps_at(at, Bytes::mib(mib))), [51.0, 51.0, 75.0, 88.0]);
    }

    #[test]
    fn sent_bytes_raise_the_rate_with_no_acknowledgement_and_no_timer() {
        let mut limiter = Limiter::new(&dcqcn::Params::default(), PATH);
        limiter.on_mark(Time::ZERO);
        let mut gbps_after = |size| {
            limiter.on_departure(Time::ZERO, size);
            limiter.holds_until(Time::ZERO);
            (limiter.algorithm.limits(&PATH).rate / Rate::gbps(1.0)).round()
        };
        // The counter steps at two full windows, and a step closes half of the gap.
        assert_eq!([(); 2].map(|()| gbps_after(PATH.full_window())), [50.0, 75.0]);
    }
}
