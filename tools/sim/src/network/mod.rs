//! The event loop: hosts on a fabric, under an [`Endpoint`]'s congestion control.
//!
//! Its driver opens connections, sends messages and sets timers, and is told what happened.

mod hosts;
mod packet;
mod retransmission;
mod thread;
mod transport;

pub use hosts::{Hosts, QpId};
use packet::Opcode;
pub use packet::Packet;
pub use transport::Rules;

use crate::endpoint::{Endpoint, Notification};
use crate::trace::{Observer, Recorder};
use rocecc_core::cc;
use rocecc_core::units::{Bytes, PACKET_OVERHEAD, Span, Time};
use rocecc_model::fabric::{
    self, Damage, Event, Fabric, Header, Kind, NodeId, Notice, Routing, TopologyError, Tuple,
};
use rocecc_model::report::Run;
use rocecc_model::scenario::Scenario;
use std::ops::Range;

/// The priority of feedback.
pub const CONTROL_PRIORITY: u8 = 6;
/// The most that verbs allow, and what NCCL asks for.
const RETRY_COUNT: u8 = 7;

/// A run that cannot end.
#[derive(Debug, thiserror::Error)]
pub enum Stuck {
    #[error(
        "PFC deadlock at {at:.1}: switches {switches:?} each wait for the next to resume, and \
         nothing moves. Routes that turn in a circle need a larger buffer or congestion control"
    )]
    Deadlock { at: Span, switches: Vec<NodeId> },
    #[error("the run stalled at {0:.1}: nothing is left to happen, but not all of it has ended")]
    Stalled(Span),
    #[error(
        "retry count exceeded at {at:.1}: the QP from host {from} to host {to} got no answer to \
         {RETRY_COUNT} retries while a link dropped everything, which ends a real job. End the \
         fault sooner with `until`, or raise host.qp_timeout"
    )]
    RetriesExceeded { at: Span, from: NodeId, to: NodeId },
}

/// What the driver is told, with the token that it gave.
#[derive(Debug, Clone, Copy)]
pub enum Happening {
    /// All of a message is at its receiver.
    Arrived(u64),
    /// Its sender knows that.
    Acknowledged(u64),
    /// The connection has the room that [`Network::ask_for_room`] did not find.
    Room(QpId),
    Timer(usize),
}

/// A connection to open.
#[derive(Debug, Clone, Copy)]
pub struct Connection {
    pub tuple: Tuple,
    pub priority: u8,
    pub cc: cc::Name,
    /// The job that it belongs to.
    pub job: usize,
    /// How many connections the job has to the same peer.
    pub paths: usize,
    /// False if it bypasses congestion control.
    pub paced: bool,
}

/// Whose a timer is. One may fire after it was superseded, so each owner checks what is due.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Alarm {
    Driver,
    Timeout,
    Watchdog,
    Pacing,
    Control,
    Delay,
    Firmware,
    Thread,
    Room,
    Lanes,
    Move,
}

impl Alarm {
    const ALL: [Self; 11] = [
        Self::Driver,
        Self::Timeout,
        Self::Watchdog,
        Self::Pacing,
        Self::Control,
        Self::Delay,
        Self::Firmware,
        Self::Thread,
        Self::Room,
        Self::Lanes,
        Self::Move,
    ];

    #[inline]
    fn token(self, index: usize) -> u32 {
        (index as u32) << 4 | self as u32
    }

    #[inline]
    fn of(token: u32) -> (Self, usize) {
        (Self::ALL[token as usize & 15], token as usize >> 4)
    }
}

pub struct Network<'a, E> {
    pub hosts: Hosts,
    pub endpoint: E,
    recorder: Recorder<'a>,
    /// Payload handed to [`Self::send`], and how much of it is acknowledged.
    submitted: Bytes,
    acknowledged: Bytes,
    /// While payload is under way: how much was acknowledged when the watchdog last looked.
    watched: Option<Bytes>,
    watch_interval: Span,
    driver_timers: usize,
    /// When some link drops everything. Other losses end by themselves, so QPs outlast them.
    outages: Vec<Range<Time>>,
}

impl<'a, E: Endpoint> Network<'a, E> {
    pub fn new(
        config: &fabric::Config,
        rules: Rules,
        endpoint: E,
        observer: &'a mut dyn Observer,
    ) -> Result<Self, TopologyError> {
        // On a long path a real job would be given a longer timeout too.
        let rules = Rules { timeout: rules.timeout.max(config.base_rtt * 8), ..rules };
        Ok(Self {
            hosts: Hosts::new(Fabric::new(config)?, rules),
            endpoint,
            recorder: Recorder::new(observer, config.base_rtt),
            submitted: Bytes::ZERO,
            acknowledged: Bytes::ZERO,
            watched: None,
            watch_interval: Span::millis(1).max(config.base_rtt * 8),
            driver_timers: 0,
            outages: Vec::new(),
        })
    }

    /// Gives hosts and switches what the scenario says of them beyond a [`fabric::Config`].
    pub fn equip(mut self, scenario: &Scenario, config: &fabric::Config, seed: u64) -> Self {
        self.hosts.fabric.set_pause_thresholds(&scenario.pause);
        self.hosts.fabric.set_routing(scenario.routing, config.base_rtt);
        self.hosts.fabric.schedule_faults(config, scenario.faults.clone());
        let silent = scenario.faults.iter().filter(|fault| fault.damage == Damage::Loss(1.0));
        self.outages = silent.map(|fault| fault.during.clone()).collect();
        self.hosts.accepts_reordering = scenario.routing != Routing::Ecmp;
        self.hosts.equip(scenario.host, scenario.fabric.hosts, config.base_rtt, seed);
        self
    }

    /// Ends the set-up, in which the jobs opened their lasting connections on an idle fabric.
    pub fn begin(&mut self) {
        self.endpoint.begin(&mut self.hosts);
        let observer = &mut self.recorder.observer;
        self.endpoint
            .visit_daemons(&mut self.hosts, |n, it, now| observer.daemon_begins(n, it, now));
    }

    #[inline]
    pub fn now(&self) -> Time {
        self.hosts.now()
    }

    /// The two ends must be connected.
    pub fn open(&mut self, connection: Connection) -> QpId {
        let qp = self.hosts.open(connection.tuple, connection.priority);
        self.endpoint.open(&mut self.hosts, qp, &connection);
        self.recorder.open(qp, &connection);
        qp
    }

    /// Leaves the connection that was opened last out of traces and plots.
    pub fn hide(&mut self, qp: QpId) {
        self.recorder.hide(qp);
    }

    /// Only after all of its messages were acknowledged.
    pub fn close(&mut self, qp: QpId) {
        self.endpoint.close(&mut self.hosts, qp);
        self.hosts.close(qp);
    }

    /// Queues a message behind the connection's others. An empty one still takes a byte.
    pub fn send(&mut self, qp: QpId, size: Bytes, token: u64) {
        let size = size.max(Bytes::new(1));
        self.submitted += size;
        if self.watched.is_none() {
            self.watch();
        }
        self.recorder.send(self.hosts.now(), qp, size);
        if !self.hosts.defer_if_stalled(qp, size, token) {
            self.endpoint.submit(&mut self.hosts, qp, size, token);
        }
    }

    /// Whether a message would begin to go at once. If not, [`Happening::Room`] follows.
    pub fn ask_for_room(&mut self, qp: QpId) -> bool {
        self.hosts.qps[qp].room_wanted = true;
        let has_room = self.endpoint.has_room(&mut self.hosts, qp);
        self.hosts.qps[qp].room_wanted = !has_room;
        has_room
    }

    pub fn set_timer(&mut self, at: Time, token: usize) {
        self.driver_timers += 1;
        self.hosts.set_alarm(at, Alarm::Driver, token);
    }

    /// Runs until there is something to tell the driver.
    pub fn advance(&mut self) -> Result<Happening, Stuck> {
        if let Some(happening) = self.hosts.happenings.pop_front() {
            return Ok(happening);
        }
        let awaited =
            self.driver_timers + self.hosts.unseen > 0 || self.acknowledged < self.submitted;
        while awaited && let Some(event) = self.hosts.fabric.poll(Time::NEVER) {
            match event {
                Event::Delivered { header, packet } => self.deliver(&header, packet),
                Event::Departed { qp, at } => {
                    if let Some(qp) = self.hosts.find(qp) {
                        self.hosts.on_departure(qp, at);
                        self.endpoint.departed(&mut self.hosts, qp, at);
                    }
                }
                Event::Timer(token) => self.ring(token)?,
                Event::Notice(notice) => self.send_notice(&notice),
                Event::Forwarded { .. } | Event::Pause { .. } => {}
            }
            if let Some(happening) = self.hosts.happenings.pop_front() {
                return Ok(happening);
            }
        }
        Err(Stuck::Stalled(self.now().since_zero()))
    }

    #[inline]
    fn deliver(&mut self, header: &Header, mut packet: Packet) {
        if packet.opcode == Opcode::Notification {
            return self.endpoint.notified(&mut self.hosts, header, packet);
        }
        let Some(qp) = self.hosts.find(header.qp) else {
            return;
        };
        let owner = self.hosts.qps[qp].owner.map(|owner| owner as QpId);
        if header.kind == Kind::Data {
            if packet.marked {
                self.endpoint.marked(&mut self.hosts, qp, Bytes::new(packet.len.into()));
            }
            self.hosts.receive(qp, packet);
            if let Some(owner) = owner.filter(|_| !self.hosts.lane_happenings.is_empty()) {
                self.endpoint.take_lane_happenings(&mut self.hosts, owner);
            }
            return;
        }
        let before = self.hosts.qps[qp].sender.acked();
        let completions = self.hosts.acknowledge(qp, &packet);
        let mut newly = self.hosts.qps[qp].sender.acked() - before;
        if let Some(owner) = owner {
            self.hosts.transmit(qp);
            newly = self.endpoint.take_lane_happenings(&mut self.hosts, owner);
        } else {
            self.endpoint.acknowledged(&mut self.hosts, qp, &mut packet, newly, completions);
        }
        self.acknowledged += newly;
        let (qp, now) = (owner.unwrap_or(qp), self.hosts.now());
        self.recorder.acknowledge(now, qp, newly, now - packet.sent_at, || {
            self.endpoint.limits(&self.hosts, qp)
        });
        self.hosts.recycle(packet);
    }

    #[inline]
    fn ring(&mut self, token: u32) -> Result<(), Stuck> {
        match Alarm::of(token) {
            (Alarm::Driver, token) => {
                self.driver_timers -= 1;
                self.hosts.happenings.push_back(Happening::Timer(token));
            }
            (Alarm::Timeout, qp) => {
                if self.hosts.time_out(qp) {
                    self.check_retries(qp)?;
                    self.endpoint.resume(&mut self.hosts, qp);
                }
            }
            (Alarm::Firmware, qp) => {
                if self.hosts.firmware_rang(qp) {
                    self.endpoint.resume(&mut self.hosts, qp);
                }
            }
            (Alarm::Thread, host) => self.run_thread(host as NodeId),
            (Alarm::Watchdog, _) => return self.look_for_deadlock(),
            (alarm, index) => self.endpoint.alarm(&mut self.hosts, alarm, index),
        }
        Ok(())
    }

    fn check_retries(&self, id: QpId) -> Result<(), Stuck> {
        let (qp, now) = (&self.hosts.qps[id], self.now());
        // What fails on a lane is sent again on the program's QP.
        let is_lane = qp.owner.is_some_and(|owner| owner as QpId != id);
        if qp.timer.retries > RETRY_COUNT
            && !is_lane
            && self.outages.iter().any(|it| it.contains(&now))
        {
            let Tuple { src: from, dst: to, .. } = qp.header.tuple;
            return Err(Stuck::RetriesExceeded { at: now.since_zero(), from, to });
        }
        Ok(())
    }

    fn run_thread(&mut self, host: NodeId) {
        let Some(unwatched) = self.hosts.begin_round(host) else {
            return;
        };
        self.endpoint.poll(&mut self.hosts, host, unwatched);
        for (qp, size, token) in self.hosts.end_round(host) {
            self.endpoint.submit(&mut self.hosts, qp, size, token);
        }
    }

    fn send_notice(&mut self, notice: &Notice) {
        self.recorder.notice(notice);
        let tuple = Tuple { src: notice.switch, ..notice.about.tuple.reversed() };
        let size = PACKET_OVERHEAD.get() as u32 + 32;
        let (qp, priority) = (notice.about.qp, CONTROL_PRIORITY);
        let news = Notification::Notice { flows: notice.flows, port_rate: notice.rate };
        let header = Header { tuple, qp, size, priority, kind: Kind::Control, ..Header::default() };
        self.hosts.fabric.offer(header, Packet::carrying(news));
    }

    fn watch(&mut self) {
        self.watched = Some(self.acknowledged);
        self.hosts.set_alarm(self.now() + self.watch_interval, Alarm::Watchdog, 0);
    }

    fn look_for_deadlock(&mut self) -> Result<(), Stuck> {
        let still = self.watched.take() == Some(self.acknowledged);
        if self.acknowledged == self.submitted {
            return Ok(());
        }
        if still && let Some(switches) = self.hosts.fabric.pause_cycle() {
            return Err(Stuck::Deadlock { at: self.now().since_zero(), switches });
        }
        self.watch();
        Ok(())
    }

    /// Ends the run, and adds the fabric's figures to its result.
    pub fn finish(mut self, mut run: Run) -> Run {
        let observer = &mut self.recorder.observer;
        self.endpoint.visit_daemons(&mut self.hosts, |n, it, now| observer.daemon_ends(n, it, now));
        let fabric = &self.hosts.fabric;
        let (totals, busiest) = (fabric.totals(), fabric.busiest_port());
        run.utilisation = busiest.map(|port| port.utilisation());
        run.queue_p99_bytes = busiest.map(|port| port.queue_percentile(0.99).get());
        run.pfc_pauses = Some(totals.pauses);
        run.drops = Some(totals.drops + totals.lost);
        run.retransmits = Some(self.hosts.retransmits());
        run.warnings.extend(fabric.warning().map(String::from));
        run.extra.insert("ecn_marks".into(), totals.marks.into());
        run.extra.insert("facc_notices".into(), totals.notices.into());
        self.endpoint.add_figures(&mut run);
        self.recorder.finish(&mut fabric.ports().filter(|port| port.on_switch));
        run
    }
}
