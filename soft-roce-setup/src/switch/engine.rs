//! Moves frames between the TAP devices and the fabric model.

use super::capture::Capture;
use super::figures::{Counters, History, Port};
use super::firmware::Firmware;
use super::observer::Observer;
use super::packet::{self, Notifier, Packet};
use super::{Faults, Tap};
use crate::lab::network::{SWITCH_MAC, host_with_mac, mac};
use crate::setup::Setup;
use anyhow::Result;
use etherparse::{Ethernet2Header, Ipv4HeaderSlice};
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;
use rocecc_client::clock::Clock;
use rocecc_core::cc::Signal;
use rocecc_core::units::{Bytes, Rate, Span, Time};
use rocecc_core::wire::{self, Frame, Pfc};
use rocecc_model::fabric::{
    Config, Event, Expiry, FRAMING, Fabric, Fault, Header, IcmpLimits, Kind, NodeId, PortStats,
};
use rocecc_model::report::{Line, PortNames, Traces};
use rocecc_model::scenario::{self, Scenario};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::net::Ipv4Addr;

/// More than any frame at the largest MTU that an interface may be given.
const MAX_FRAME: usize = 65_536;
/// The model's events fall on the next whole nanosecond.
const ROUNDING: Span = Span::nanos(1);
/// Lateness is kept in buckets that double in width four at a time.
const LATENESS_STEPS: f64 = 4.0;

pub struct Engine {
    pub faults: Faults,
    pub capture: Option<Capture>,
    fabric: Fabric<Packet>,
    /// The scenario's faults, until the first RDMA packet starts their clock.
    link_faults: Option<(Config, Vec<Fault>)>,
    names: PortNames,
    firmware: Option<Firmware>,
    clock: Clock,
    taps: Vec<Tap>,
    buffer: Vec<u8>,
    observer: Observer,
    notifier: Option<Notifier>,
    /// Whether anyone looks at CE marks. If not they are only counted, since each wakes a daemon.
    shows_marks: bool,
    link_rate: Rate,
    link_delay: Span,
    /// When the frames that are on their last link will arrive.
    arrivals: BinaryHeap<Reverse<Time>>,
    /// Lateness beyond this, a twentieth of a round trip or half a packet, would show in the figures.
    tolerance: Span,
    lateness: [u64; 256],
    rng: Pcg64Mcg,
    lost_to_faults: u64,
    icmp: IcmpLimits,
}

impl Engine {
    pub fn new(
        scenario: &Scenario,
        setup: &Setup,
        clock: Clock,
        taps: &[Tap],
        capture: Option<Capture>,
    ) -> Result<Self> {
        let mut config = Config::for_scenario(scenario, setup.cc, setup.seed);
        if setup.every_signal {
            config = config.with_every_signal();
        }
        config.tap = true;
        let mut algorithms = scenario.jobs.iter().filter_map(|job| job.cc).chain([setup.cc]);
        let reads_marks =
            algorithms.any(|name| matches!(name.signal(), Some(Signal::Cnp | Signal::Echo)));
        let shows_marks = reads_marks || setup.every_signal || capture.is_some();
        let link_rate = scenario.fabric.link_rate;
        let mut buffer = vec![0; MAX_FRAME];
        // What the hosts sent while there was no switch belongs to an earlier run.
        for tap in taps {
            while tap.receive(&mut buffer).is_some() {}
        }
        let mut fabric = Fabric::new(&config)?;
        fabric.set_pause_thresholds(&scenario.pause);
        fabric.set_routing(scenario.routing, config.base_rtt);
        let has_firmware = scenario.host.firmware != scenario::Firmware::None;
        let on_switches = fabric.ports().filter(|port| port.on_switch);
        let names = PortNames::new(&Vec::from_iter(on_switches.map(|port| (port.node, port.peer))));
        Ok(Self {
            faults: Faults::default(),
            capture,
            fabric,
            names,
            firmware: has_firmware.then(|| {
                Firmware::new(scenario.host.dcqcn, Bytes::new(scenario.fabric.mtu.into()))
            }),
            clock,
            taps: taps.to_vec(),
            buffer,
            observer: Observer::new(taps.len()),
            shows_marks,
            notifier: config.facc.then(Notifier::default),
            link_rate,
            link_delay: scenario.fabric.link_delay,
            arrivals: BinaryHeap::new(),
            tolerance: (config.base_rtt / 20).max(config.max_packet / link_rate / 2),
            lateness: [0; 256],
            rng: Pcg64Mcg::seed_from_u64(setup.seed),
            lost_to_faults: 0,
            icmp: IcmpLimits::new(clock.dilation()),
            link_faults: Some((config, scenario.faults.clone())),
        })
    }

    /// Waking is what costs most in the guest, and only deliveries must be punctual. A frame that
    /// is not yet on its last link cannot arrive until that link's delay after the model's next step.
    pub fn next_deadline(&self) -> Option<Time> {
        let unforeseen = self.fabric.next_deadline()? + self.link_delay;
        Some(self.arrivals.peek().map_or(unforeseen, |&Reverse(arrival)| arrival.min(unforeseen)))
    }

    /// Brings the fabric up to the present.
    pub fn advance(&mut self) {
        let now = self.clock.now();
        while let Some(event) = self.fabric.poll(now) {
            let at = self.fabric.now();
            match event {
                Event::Delivered { header, packet } => {
                    self.taps[header.tuple.dst as usize].send(packet.frame.as_bytes());
                    self.observer.delivered(at, &header, &packet);
                    if let (Some(firmware), Kind::Data) = (&mut self.firmware, header.kind) {
                        firmware.on_delivery(&mut self.fabric, &header, &packet);
                    }
                    let late = (now.max(at) - at).as_nanos() as f64;
                    self.lateness[((late + 1.0).log2() * LATENESS_STEPS) as u8 as usize] += 1;
                }
                Event::Notice(notice) if !self.faults.no_notices => {
                    if let Some((header, packet)) =
                        self.notifier.as_ref().and_then(|notifier| notifier.packet_for(&notice))
                    {
                        self.fabric.send(header, packet);
                    }
                }
                Event::Forwarded { port, packet } => {
                    if (self.fabric.port(port).peer as usize) < self.taps.len() {
                        let size =
                            Bytes::new(packet.frame.as_bytes().len() as u64 + u64::from(FRAMING));
                        self.arrivals
                            .push(Reverse(at + size / self.link_rate + self.link_delay + ROUNDING));
                    }
                    self.record(at, || packet.frame.into_inner());
                }
                Event::Pause { priority, pause, .. } => {
                    self.record(at, || Pfc::for_priority(priority, pause).emit(SWITCH_MAC).into());
                }
                Event::Departed { qp, at } => {
                    if let Some(firmware) = &mut self.firmware {
                        firmware.on_departure(&mut self.fabric, qp, at);
                    }
                }
                Event::Timer(token) => {
                    if let Some(firmware) = &mut self.firmware {
                        firmware.on_timer(&mut self.fabric, token);
                    }
                }
                Event::Notice(_) => {}
            }
        }
        while self.arrivals.peek().is_some_and(|&Reverse(arrival)| arrival <= now) {
            self.arrivals.pop();
        }
    }

    /// Takes all that `host` has sent.
    pub fn take_frames(&mut self, host: usize) {
        while let Some(bytes) = self.taps[host].receive(&mut self.buffer) {
            let length = bytes.len();
            let peer =
                bytes.get(..6).and_then(host_with_mac).filter(|&peer| peer < self.taps.len());
            match (peer, Frame::from_ethernet(bytes.to_vec())) {
                (Some(peer), Ok(frame)) => self.admit(host, peer, frame),
                _ => self.pass_unmodelled(host, peer, length),
            }
        }
    }

    fn admit(&mut self, host: usize, peer: usize, frame: Frame<Vec<u8>>) {
        let (mut header, mut packet) =
            packet::classify(frame, host as NodeId, peer as NodeId, &self.faults);
        if let Some((config, mut faults)) = self.link_faults.take_if(|_| header.kind == Kind::Data)
        {
            let start = self.fabric.now().since_zero();
            faults
                .iter_mut()
                .for_each(|it| it.during = it.during.start + start..it.during.end + start);
            self.fabric.schedule_faults(&config, faults);
        }
        packet.shows_marks = self.shows_marks;
        if let (Some(firmware), Kind::Data) = (&mut self.firmware, header.kind) {
            firmware.adopt(&mut header);
        }
        header.ecn_capable &= !self.faults.no_marks;
        if let Some(notifier) = self.notifier.as_mut().filter(|_| !self.faults.no_notices) {
            notifier.see(&header, &mut packet.frame);
        }
        self.observer.sent(&header, &packet);
        if self.is_lost(&header, &packet) {
            self.lost_to_faults += 1;
        } else if let Some(expiry) = self.expire(&header, &packet) {
            self.answer_trace(host, expiry, packet.frame.as_bytes());
        } else if let (Some(firmware), Kind::Data) = (&mut self.firmware, header.kind) {
            firmware.send(&mut self.fabric, header, packet);
        } else {
            self.fabric.send(header, packet);
        }
    }

    /// Only daemons' untagged IPv4 packets lose hops.
    fn expire(&mut self, header: &Header, packet: &Packet) -> Option<Expiry> {
        let ip = packet
            .frame
            .as_bytes()
            .get(Ethernet2Header::LEN..)
            .filter(|_| header.kind == Kind::Control)?;
        let hop_limit = Ipv4HeaderSlice::from_slice(ip).ok()?.ttl();
        self.fabric.expire(&header.tuple, hop_limit, &mut self.icmp, self.clock.now())
    }

    /// Like ARP, it takes no time. The switches are 10.78.0.1 and up: the ToRs, and then the spines.
    fn answer_trace(&self, host: usize, expiry: Expiry, frame: &[u8]) {
        if let (Expiry::Answered(switch), false) = (expiry, self.faults.no_traces) {
            let from = Ipv4Addr::new(10, 78, 0, 1).to_bits() + switch - self.taps.len() as u32;
            let error = wire::time_exceeded(from.into(), &frame[Ethernet2Header::LEN..]);
            error.inspect(|error| {
                self.taps[host].send(&wire::ethernet(SWITCH_MAC, mac(host), error))
            });
        }
    }

    fn is_lost(&mut self, header: &Header, packet: &Packet) -> bool {
        let Faults { no_feedback, max_frame, loss, .. } = self.faults;
        (no_feedback && header.kind == Kind::Control)
            || max_frame.is_some_and(|most| packet.frame.as_bytes().len() > most)
            || (loss > 0.0 && header.kind != Kind::Other && self.rng.random::<f64>() < loss)
    }

    /// ARP and multicast take no time: the kernel's own timeouts for them do not scale with dilation.
    fn pass_unmodelled(&self, host: usize, peer: Option<usize>, length: usize) {
        let frame = &self.buffer[..length];
        let is_multicast = frame.first().is_some_and(|byte| byte & 1 == 1);
        let receives = |other| {
            if is_multicast { other != host } else { Some(other) == peer }
        };
        for (_, tap) in self.taps.iter().enumerate().filter(|&(other, _)| receives(other)) {
            tap.send(frame);
        }
        self.record(self.fabric.now(), || frame.to_vec());
    }

    fn record(&self, at: Time, frame: impl FnOnce() -> Vec<u8>) {
        if let Some(capture) = &self.capture {
            capture.record(at, frame());
        }
    }

    pub fn counters(&self) -> Counters {
        let (totals, busiest) = (self.fabric.totals(), self.fabric.busiest_port());
        let late = self.late_p99();
        let mut warnings: Vec<String> =
            self.fabric.warning().map(String::from).into_iter().collect();
        if late > self.tolerance {
            warnings.push(format!(
                "the switch ran up to {late} late (p99), and the figures hold only up to {}: raise --dilation from {}",
                self.tolerance,
                self.clock.dilation()
            ));
        }
        Counters {
            dilation: self.clock.dilation(),
            utilisation: busiest.map_or(0.0, PortStats::utilisation),
            queue_p99_bytes: busiest.map_or(0, |port| port.queue_percentile(0.99).get()),
            pfc_pauses: totals.pauses,
            drops: totals.drops,
            lost: totals.lost + self.lost_to_faults,
            retransmits: self.observer.retransmits,
            marks: totals.marks,
            cnps: self.observer.cnps,
            notices: totals.notices,
            refused_traces: self.icmp.refused,
            feedback_share: self.observer.feedback_share(self.link_rate),
            probe_share: self.observer.probe_share(self.link_rate),
            late_p99_us: late.as_micros_f64(),
            hosts: self.observer.hosts.clone(),
            ports: self
                .fabric
                .ports()
                .filter(|port| port.on_switch)
                .map(|port| self.describe(port))
                .collect(),
            warnings,
        }
    }

    pub fn history(&self) -> History {
        let mut ports: Vec<_> =
            self.fabric.ports().filter(|port| port.on_switch && !port.active().is_zero()).collect();
        ports.sort_by_key(|port| Reverse(port.sent_bytes));
        let queue = ports.into_iter().map(|port| {
            let mut line = Line::new(self.names.name(port.node, port.peer));
            port.series.iter().for_each(|sample| line.push(sample.at, sample.queue.as_f64()));
            line
        });
        let (rate, rtt) = self.observer.lines();
        let pauses = PortStats::pause_history(self.fabric.ports().filter(|port| port.on_switch));
        History {
            traces: Traces { queue: queue.collect(), rate, rtt },
            pauses: pauses.into_iter().map(|(at, count)| (at.ticks(), count)).collect(),
        }
    }

    fn late_p99(&self) -> Span {
        let mut allowed = self.lateness.iter().sum::<u64>() / 100;
        let bucket = self.lateness.iter().rposition(|&count| {
            let beyond = count > allowed;
            allowed = allowed.saturating_sub(count);
            beyond
        });
        Span::nanos(
            bucket.map_or(0.0, |bucket| ((bucket + 1) as f64 / LATENESS_STEPS).exp2()) as u64
        )
    }

    fn describe(&self, port: &PortStats) -> Port {
        Port {
            name: self.names.name(port.node, port.peer),
            sent_bytes: port.sent_bytes.get(),
            utilisation: port.utilisation(),
            queue_p99_bytes: port.queue_percentile(0.99).get(),
            queue_max_bytes: port.queue_max().get(),
            pauses: port.pauses,
        }
    }
}
