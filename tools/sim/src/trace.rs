//! What a run shows of itself while it goes: progress, and samples of every flow.

use crate::network::{Connection, QpId};
use rocecc_core::cc::Limits;
use rocecc_core::host::Host;
use rocecc_core::units::{Bytes, Rate, Span, Time};
use rocecc_model::fabric::{NodeId, Notice, PortStats};

/// Progress is reported once in this many acknowledgements.
const PROGRESS_STEP: u32 = 4096;
/// A flow is sampled after at least this many base RTTs, and when it runs out of work.
const SAMPLE_RTTS: u64 = 4;

/// One flow over one interval.
#[derive(Debug, Clone, Copy)]
pub struct Sample {
    /// The end of the interval.
    pub at: Time,
    pub interval: Span,
    /// Flows are numbered in the order in which they open.
    pub flow: usize,
    pub job: usize,
    pub src: NodeId,
    pub dst: NodeId,
    /// Payload acknowledged in the interval.
    pub bytes: Bytes,
    /// Of its last packet, on the wire.
    pub rtt: Span,
    pub limits: Limits,
}

impl Sample {
    pub fn goodput(&self) -> Rate {
        self.bytes / self.interval
    }
}

/// Watches a run. Each method may be left out.
pub trait Observer {
    /// So much more payload was acknowledged.
    fn progress(&mut self, _bytes: Bytes) {}

    /// Whether to pay for calls of [`Observer::flow`].
    fn wants_flows(&self) -> bool {
        false
    }

    fn flow(&mut self, _sample: &Sample) {}

    /// A switch tells a sender that its flow congests a port.
    fn notice(&mut self, _notice: &Notice) {}

    /// Each host's daemon as traffic begins, with the time on its clock. An operator may steer it.
    fn daemon_begins(&mut self, _host: usize, _daemon: &mut Host<u32>, _now: Time) {}

    /// The same, after the run.
    fn daemon_ends(&mut self, _host: usize, _daemon: &mut Host<u32>, _now: Time) {}

    /// Every switch port, after the run.
    fn port(&mut self, _port: &PortStats) {}

    /// All of them together, after that.
    fn ports(&mut self, _ports: &[&PortStats]) {}
}

/// Watches nothing.
impl Observer for () {}

#[derive(Clone)]
struct Meter {
    sample: Sample,
    outstanding: Bytes,
    busy_since: Time,
    is_shown: bool,
}

/// Turns acknowledgements into an [`Observer`]'s calls.
pub struct Recorder<'a> {
    pub observer: &'a mut dyn Observer,
    unreported: Bytes,
    acknowledgements: u32,
    interval: Span,
    /// Empty unless the observer wants flows.
    meters: Vec<Meter>,
    opened: usize,
}

impl<'a> Recorder<'a> {
    pub fn new(observer: &'a mut dyn Observer, base_rtt: Span) -> Self {
        let interval = base_rtt * SAMPLE_RTTS;
        Self {
            observer,
            unreported: Bytes::ZERO,
            acknowledgements: 0,
            interval,
            meters: Vec::new(),
            opened: 0,
        }
    }

    pub fn open(&mut self, qp: QpId, connection: &Connection) {
        if !self.observer.wants_flows() {
            return;
        }
        let sample = Sample {
            at: Time::ZERO,
            interval: Span::ZERO,
            flow: self.opened,
            job: connection.job,
            src: connection.tuple.src,
            dst: connection.tuple.dst,
            bytes: Bytes::ZERO,
            rtt: Span::ZERO,
            limits: Limits::paced(Rate::UNLIMITED),
        };
        self.opened += 1;
        let meter =
            Meter { sample, outstanding: Bytes::ZERO, busy_since: Time::ZERO, is_shown: true };
        // Lanes have places in between, and are recorded under their connections.
        self.meters.resize(self.meters.len().max(qp + 1), meter.clone());
        self.meters[qp] = meter;
    }

    /// Leaves the connection that was opened last out of the flows.
    pub fn hide(&mut self, qp: QpId) {
        if let Some(meter) = self.meters.get_mut(qp) {
            (meter.is_shown, self.opened) = (false, self.opened - 1);
        }
    }

    #[inline]
    pub fn send(&mut self, now: Time, qp: QpId, size: Bytes) {
        if let Some(meter) = self.meters.get_mut(qp) {
            if meter.outstanding.is_zero() {
                (meter.sample.at, meter.busy_since) = (now, now);
            }
            meter.outstanding += size;
        }
    }

    #[inline]
    pub fn acknowledge(
        &mut self,
        now: Time,
        qp: QpId,
        bytes: Bytes,
        rtt: Span,
        limits: impl FnOnce() -> Limits,
    ) {
        self.unreported += bytes;
        self.acknowledgements = (self.acknowledgements + 1) % PROGRESS_STEP;
        if self.acknowledgements == 0 {
            self.observer.progress(std::mem::take(&mut self.unreported));
        }
        let Some(Meter { sample, outstanding, busy_since, is_shown: true }) =
            self.meters.get_mut(qp)
        else {
            return;
        };
        *outstanding -= bytes;
        sample.bytes += bytes;
        if !bytes.is_zero() && (now - sample.at >= self.interval || outstanding.is_zero()) {
            // ACKs come in bunches, so the last few must not be divided by the gap between them.
            let interval = (now - sample.at).max(self.interval.min(now - *busy_since));
            *sample = Sample { at: now, interval, rtt, limits: limits(), ..*sample };
            self.observer.flow(sample);
            sample.bytes = Bytes::ZERO;
        }
    }

    pub fn notice(&mut self, notice: &Notice) {
        self.observer.notice(notice);
    }

    pub fn finish(self, ports: &mut dyn Iterator<Item = &PortStats>) {
        self.observer.progress(self.unreported);
        let ports: Vec<_> = ports.collect();
        ports.iter().for_each(|port| self.observer.port(port));
        self.observer.ports(&ports);
    }
}
