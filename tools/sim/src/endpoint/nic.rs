//! The papers' endpoint: the NIC paces each packet, each packet is acknowledged, the ACK echoes
//! its mark and telemetry, and the algorithm reacts at once.

use super::{Endpoint, Notification, Wakeup, place};
use crate::network::{Alarm, Connection, Hosts, Packet, QpId};
use rocecc_core::cc::{self, Algorithm, Context, Feedback, Hop, Limits, Signal};
use rocecc_core::units::{Bytes, Span, Time};
use rocecc_model::fabric::{Header, Telemetry, pint_load};

/// Five records of eight bytes and a count, however long the path is.
const INT_HEADER: u32 = 42;

/// How the NICs behave.
#[derive(Debug, Clone)]
pub struct Model {
    pub params: cc::Params,
    /// The base RTT that every flow assumes. `None` gives each that of its own path.
    pub base_rtt: Option<Span>,
    pub pint_base: f64,
    /// Where the HPCC simulator's NICs differ from these, behave like them.
    pub hpcc_simulator: Option<Quirks>,
}

/// The HPCC simulator echoes every mark to DCQCN, rounds pacing gaps down to a nanosecond, sends
/// TIMELY's timestamp in each packet, lets only HPCC move a packet that is already timed, and has
/// these settings.
#[derive(Debug, Clone, Copy)]
pub struct Quirks {
    /// INT counts bytes sent in units of 128 times this, and queues in units of 80 times this.
    pub int_multiple: u64,
    /// `Some` replaces each algorithm's own choice of window.
    pub window: Option<Window>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Window {
    None,
    /// One bandwidth-delay product.
    Fixed,
    /// That, in proportion to the rate.
    Variable,
}

struct Flow {
    algorithm: Box<dyn Algorithm>,
    signal: Option<Signal>,
    path: cc::Path,
    limits: Limits,
    /// When the latest packet left and how large it was, and so when the next may go.
    last: (Time, Bytes),
    ready_at: Time,
    /// Whether a new rate applies to the gap under way, and not only from the next packet.
    retimes: bool,
    next_cnp: Time,
    pacing: Wakeup,
    control: Wakeup,
}

pub struct Nic {
    model: Model,
    flows: Vec<Flow>,
    /// The load that each PINT code stands for, as far as codes were seen.
    loads: Vec<f64>,
}

impl Nic {
    pub fn new(model: Model) -> Self {
        Self { model, flows: Vec::new(), loads: Vec::new() }
    }

    /// What the algorithm's telemetry adds to each packet and ACK.
    fn telemetry(&self, name: cc::Name) -> (Telemetry, u32) {
        match name.signal() {
            Some(Signal::Int) => (Telemetry::Int, INT_HEADER),
            Some(Signal::Pint) => {
                (Telemetry::Pint, if self.model.pint_base < 1.05 { 2 } else { 1 })
            }
            Some(Signal::Rtt) if self.model.hpcc_simulator.is_some() => (Telemetry::None, 8),
            _ => (Telemetry::None, 0),
        }
    }

    #[inline]
    fn context(&self, hosts: &Hosts, qp: QpId) -> Context {
        let sender = &hosts.qps[qp].sender;
        let idle = Context::new(hosts.now(), self.flows[qp].path);
        Context { sent: sender.sent(), acked: sender.acked(), ..idle }
    }

    #[inline]
    fn gap(&self, qp: QpId) -> Span {
        let flow = &self.flows[qp];
        let gap = flow.last.1 / flow.limits.rate;
        if self.model.hpcc_simulator.is_some() { Span::nanos(gap.as_nanos()) } else { gap }
    }

    /// Takes up what the algorithm now decides.
    #[inline]
    fn apply_limits(&mut self, hosts: &mut Hosts, qp: QpId) {
        let flow = &mut self.flows[qp];
        let mut limits = flow.algorithm.limits(&flow.path);
        match self.model.hpcc_simulator.and_then(|quirks| quirks.window) {
            Some(Window::None) => limits.window = Bytes::MAX,
            Some(Window::Fixed) => limits.window = flow.path.bdp(),
            Some(Window::Variable) => limits.window = flow.path.window_at(limits.rate),
            None => {}
        }
        flow.control.request(hosts, flow.algorithm.deadline(), Alarm::Control, qp);
        if std::mem::replace(&mut flow.limits, limits).rate != limits.rate && flow.retimes {
            self.flows[qp].ready_at = self.flows[qp].last.0 + self.gap(qp);
        }
        self.resume(hosts, qp);
    }

    /// The mark or telemetry that `ack` echoes, in the form that the algorithm reads.
    #[inline]
    fn echo<'a>(
        &mut self,
        now: Time,
        qp: QpId,
        ack: &'a mut Packet,
        newly: Bytes,
    ) -> Option<Feedback<'a>> {
        let flow = &mut self.flows[qp];
        match flow.signal? {
            Signal::Cnp if ack.marked && now >= flow.next_cnp => {
                if self.model.hpcc_simulator.is_none() {
                    flow.next_cnp = now + flow.algorithm.notification_gap(&flow.path);
                }
                Some(Feedback::Cnp)
            }
            Signal::Echo if ack.marked => Some(Feedback::Marked(newly)),
            Signal::Int => {
                if let Some(quirks) = self.model.hpcc_simulator {
                    ack.hops().iter_mut().for_each(|hop| round_down(hop, quirks.int_multiple));
                }
                Some(Feedback::Telemetry(ack.hops()))
            }
            Signal::Pint => {
                let unseen = self.loads.len() as u32..=ack.digest.into();
                self.loads.extend(unseen.map(|code| pint_load(code as u16, self.model.pint_base)));
                Some(Feedback::Utilisation(self.loads[usize::from(ack.digest)]))
            }
            _ => None,
        }
    }
}

#[inline]
fn round_down(hop: &mut Hop, multiple: u64) {
    // Multiplying is several times faster than dividing, and the half keeps it exact.
    let floor = |bytes: Bytes, unit: u64| {
        let units = (bytes.get() as i64 as f64 + 0.5) * (1.0 / unit as f64);
        Bytes::new(units as i64 as u64 * unit)
    };
    (hop.sent, hop.queue) = (floor(hop.sent, 128 * multiple), floor(hop.queue, 80 * multiple));
}

impl Endpoint for Nic {
    fn open(&mut self, hosts: &mut Hosts, qp: QpId, connection: &Connection) {
        let name = if connection.paced { connection.cc } else { cc::Name::None };
        let (telemetry, extra) = self.telemetry(name);
        let header = &mut hosts.qps[qp].header;
        (header.telemetry, header.size) = (telemetry, header.size + extra);
        let own = hosts.path(qp);
        let path = cc::Path { base_rtt: self.model.base_rtt.unwrap_or(own.base_rtt), ..own };
        let flow = Flow {
            algorithm: self.model.params.start(name, &path, path.link_rate),
            signal: name.signal(),
            path,
            limits: Limits::paced(path.link_rate),
            last: (Time::ZERO, Bytes::ZERO),
            ready_at: Time::ZERO,
            retimes: self.model.hpcc_simulator.is_none()
                || matches!(name.signal(), Some(Signal::Int | Signal::Pint)),
            next_cnp: Time::ZERO,
            pacing: Wakeup::UNSET,
            control: Wakeup::UNSET,
        };
        place(&mut self.flows, qp, flow);
        self.apply_limits(hosts, qp);
    }

    fn submit(&mut self, hosts: &mut Hosts, qp: QpId, size: Bytes, token: u64) {
        hosts.expect_message(qp, size, token);
        hosts.qps[qp].sender.post(size, false);
        hosts.ring_doorbell(hosts.qps[qp].header.tuple.src);
        self.resume(hosts, qp);
    }

    fn has_room(&mut self, hosts: &mut Hosts, qp: QpId) -> bool {
        let sender = &hosts.qps[qp].sender;
        !sender.has_unsent() && sender.sent() - sender.acked() < self.flows[qp].limits.window
    }

    #[inline]
    fn departed(&mut self, hosts: &mut Hosts, qp: QpId, at: Time) {
        let flow = &mut self.flows[qp];
        // Alarms ring on whole nanoseconds, which must not slow the flow.
        flow.last.0 = if at - flow.ready_at < Span::nanos(1) { at.min(flow.ready_at) } else { at };
        self.flows[qp].ready_at = self.flows[qp].last.0 + self.gap(qp);
        self.resume(hosts, qp);
    }

    #[inline]
    fn resume(&mut self, hosts: &mut Hosts, qp: QpId) {
        if hosts.qps[qp].room_wanted && self.has_room(hosts, qp) {
            hosts.report_room(qp);
        }
        let (flow, state) = (&mut self.flows[qp], &hosts.qps[qp]);
        let in_flight = state.sender.sent() - state.sender.acked();
        if state.waits_at_port() || !state.sender.has_unsent() || in_flight >= flow.limits.window {
            return;
        }
        if flow.ready_at > hosts.now() {
            flow.pacing.request(hosts, flow.ready_at, Alarm::Pacing, qp);
        } else if let Some(size) = hosts.transmit(qp) {
            flow.last.1 = size;
        }
    }

    #[inline]
    fn acknowledged(
        &mut self,
        hosts: &mut Hosts,
        qp: QpId,
        ack: &mut Packet,
        newly: Bytes,
        _: u32,
    ) {
        let context = self.context(hosts, qp);
        let rtt = Some(context.now - ack.sent_at);
        if let Some(echo) = self.echo(context.now, qp, ack, newly) {
            self.flows[qp].algorithm.on_feedback(&context, echo);
        }
        self.flows[qp].algorithm.on_feedback(&context, Feedback::Ack { rtt });
        self.apply_limits(hosts, qp);
    }

    fn notified(&mut self, hosts: &mut Hosts, header: &Header, mut packet: Packet) {
        if let Some(qp) = hosts.find(header.qp)
            && let Some(&mut Notification::Notice { flows, port_rate }) = packet.notification()
        {
            let context = self.context(hosts, qp);
            self.flows[qp].algorithm.on_feedback(&context, Feedback::Notice { flows, port_rate });
            self.apply_limits(hosts, qp);
        }
    }

    #[inline]
    fn alarm(&mut self, hosts: &mut Hosts, alarm: Alarm, qp: QpId) {
        if alarm == Alarm::Pacing {
            if self.flows[qp].pacing.rang(hosts.now()) {
                self.resume(hosts, qp);
            }
        } else if hosts.qps[qp].is_open && self.flows[qp].control.rang(hosts.now()) {
            let context = self.context(hosts, qp);
            if self.flows[qp].algorithm.deadline() <= context.now {
                self.flows[qp].algorithm.on_timer(&context);
            }
            self.apply_limits(hosts, qp);
        }
    }

    fn limits(&self, _: &Hosts, qp: QpId) -> Limits {
        self.flows[qp].limits
    }
}
