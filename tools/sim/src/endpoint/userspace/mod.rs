//! The endpoint that rocecc ships: each host's scheduler posts chunks and sees only their
//! completions, its daemon decides, and other feedback comes in packets of its own.
//!
//! Whatever a daemon does, be it a grant, a probe, a reply or a CNP, takes effect one loop delay
//! after the event that caused it.

mod clock;
mod daemon;
mod feedback;
mod library;
mod policy;
mod registration;
mod sizes;
mod steering;

use super::{Endpoint, Wakeup, place};
use crate::network::{Alarm, Connection, Hosts, Packet, QpId};
use daemon::Daemon;
use feedback::Subscription;
use library::{Library, Outbox, Verbs};
use policy::{Port, Terms};
use registration::address;
use rocecc_core::cc::{self, Limits};
use rocecc_core::control::Output;
use rocecc_core::pacer::scheduler::{FlowKey, Scheduler};
use rocecc_core::pacer::{Demand, Grant};
use rocecc_core::paths::Label;
use rocecc_core::units::{Bytes, Rate, Span, Time};
use rocecc_model::fabric::{Header, Kind, NodeId};
use rocecc_model::report::Run;
use rocecc_model::scenario::{Job, Scenario, Transport};
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::IpAddr;

/// The default daemon's delay from a completion to a new rate as measured under the load of
/// eight 400 Gb/s NICs.
const LOOP_DELAY: Span = Span::micros(2);
/// In the lab, time dilation shrinks that delay with everything else.
const LAB_LOOP_DELAY: Span = Span::nanos(200);

/// One connection.
struct Flow {
    /// Its place in its host's scheduler and its number in the controller, unless it bypasses both.
    paced: Option<(FlowKey, u32)>,
    job: u32,
    cc: cc::Name,
    /// How many posts its send queue holds.
    slots: u16,
    /// Whether its baseline probes are answered as on an idle fabric, without crossing it.
    is_premeasured: bool,
    room_due: Wakeup,
    subscription: Option<Box<Subscription>>,
}

/// What a daemon has decided.
enum Effect {
    /// For the connection whose packets bear this number.
    Grant(u32, Grant),
    Move(u32, Label),
    /// A receiver's port is shared out anew.
    Divide(NodeId),
    Send(Header, Packet),
}

pub struct Userspace {
    daemons: Vec<Daemon>,
    host_at: HashMap<IpAddr, NodeId>,
    libraries: Vec<Library>,
    flows: Vec<Flow>,
    /// By job.
    terms: Vec<Terms>,
    send_sizes: Vec<Bytes>,
    ports: Vec<Port>,
    warnings: BTreeSet<String>,
    outbox: Outbox,
    has_begun: bool,
    loop_delay: Span,
    /// In order of their time, as the delay is the same for all.
    effects: VecDeque<(Time, Effect)>,
    effect_due: Wakeup,
    fallbacks: u64,
    moves: u64,
}

impl Userspace {
    /// The first jobs' messages go as SENDs of `send_sizes`, which cannot be split.
    pub fn new(scenario: &Scenario, send_sizes: &[Bytes], cc: cc::Name, seed: u64) -> Self {
        let loop_delay = scenario.control.loop_delay.unwrap_or(match scenario.control.transport {
            Transport::Hardware => LOOP_DELAY,
            Transport::Rxe => LAB_LOOP_DELAY,
        });
        let terms: Vec<_> = (0..scenario.jobs.len()).map(|job| Terms::of(scenario, job)).collect();
        let warning = |(terms, job): (&Terms, &Job)| terms.warning(job.cc.unwrap_or(cc));
        Self {
            daemons: daemon::start_all(scenario, loop_delay, seed),
            host_at: (0..scenario.fabric.hosts as NodeId).map(|at| (address(at), at)).collect(),
            libraries: (0..scenario.fabric.hosts).map(|_| Library::default()).collect(),
            flows: Vec::new(),
            send_sizes: send_sizes.to_vec(),
            ports: policy::ports(&terms, scenario.fabric.hosts),
            warnings: terms.iter().zip(&scenario.jobs).filter_map(warning).collect(),
            terms,
            outbox: Outbox::default(),
            has_begun: false,
            loop_delay,
            effects: VecDeque::new(),
            effect_due: Wakeup::UNSET,
            fallbacks: 0,
            moves: 0,
        }
    }

    #[inline]
    fn in_run_time(&self, host: usize, grant: Grant) -> Grant {
        Grant { not_before: self.daemons[host].clock.when(grant.not_before), ..grant }
    }

    #[inline]
    fn delay(&mut self, hosts: &Hosts, effect: Effect) {
        self.effects.push_back((hosts.now() + self.loop_delay, effect));
    }

    #[inline]
    fn await_effects(&mut self, hosts: &mut Hosts) {
        if let Some(&(at, _)) = self.effects.front() {
            self.effect_due.request(hosts, at, Alarm::Delay, 0);
        }
    }

    /// Does all that a host's controller asks.
    #[inline]
    fn drain_outputs(&mut self, hosts: &mut Hosts, host: usize) {
        while let Some(output) = self.daemons[host].controller.pop_output() {
            self.carry_out(hosts, host, output);
        }
        let is_steered = self.daemons[host].steering.is_some();
        let for_paths = if is_steered { self.steer(hosts, host) } else { Time::NEVER };
        let Daemon { controller, clock, wakeup, .. } = &mut self.daemons[host];
        wakeup.request(
            hosts,
            clock.when(controller.deadline().min(for_paths)),
            Alarm::Control,
            host,
        );
        self.await_effects(hosts);
    }

    #[inline]
    fn carry_out(&mut self, hosts: &Hosts, host: usize, output: Output) {
        let daemon = &mut self.daemons[host];
        match output {
            Output::Grant(id, grant) => {
                let number = hosts.qps[daemon.qps[id]].header.qp;
                self.delay(hosts, Effect::Grant(number, self.in_run_time(host, grant)));
            }
            Output::Probe(id, probe) => {
                let qp = daemon.qps[id];
                match probe.baseline && self.flows[qp].is_premeasured {
                    true => daemon.measure_idle_path(hosts, id),
                    false => self.send_probe(hosts, qp, probe),
                }
            }
            Output::Announce(bytes) => self.announce(hosts, host as NodeId, bytes.into()),
            Output::Class(job, class) => daemon.assign_class(job, class),
            Output::FellBack(..) => self.fallbacks += 1,
            Output::Recovered(_) => {}
        }
    }

    fn apply_due_effects(&mut self, hosts: &mut Hosts) {
        let now = hosts.now();
        while let Some((_, effect)) = self.effects.pop_front_if(|(at, _)| *at <= now) {
            match effect {
                Effect::Grant(number, grant) => {
                    if let Some(qp) = hosts.find(number) {
                        self.hand_over(hosts, qp, grant);
                    }
                }
                Effect::Move(number, label) => {
                    if let Some(qp) = hosts.find(number) {
                        self.begin_move(hosts, qp, label);
                    }
                }
                Effect::Divide(receiver) => self.divide(hosts, receiver),
                Effect::Send(header, packet) => {
                    hosts.fabric.offer(Header { kind: Kind::Control, ..header }, packet);
                }
            }
        }
        self.await_effects(hosts);
    }

    /// Gives a flow its grant. What that lets go waits for the thread, if there is one.
    #[inline]
    fn hand_over(&mut self, hosts: &mut Hosts, qp: QpId, grant: Grant) {
        let (Some((key, _)), host) = (self.flows[qp].paced, hosts.qps[qp].header.tuple.src) else {
            return;
        };
        let (library, now) = (&mut self.libraries[host as usize], hosts.now());
        if hosts.have_threads() && library.scheduler.is_holding(key) {
            library.grants.retain(|&(to, ..)| to != qp);
            library.grants.push((qp, key, grant));
            return hosts.wake_thread(host, now);
        }
        self.outbox.may_have_room.extend(hosts.qps[qp].room_wanted.then_some(qp));
        self.schedule(hosts, host, |scheduler, verbs| scheduler.set_grant(key, grant, now, verbs));
    }

    /// Calls a host's scheduler, and does what follows from that.
    #[inline]
    fn schedule(
        &mut self,
        hosts: &mut Hosts,
        host: NodeId,
        call: impl FnOnce(&mut Scheduler<()>, &mut Verbs<'_>),
    ) {
        let Library { scheduler, wakeup, .. } = &mut self.libraries[host as usize];
        call(scheduler, &mut Verbs { hosts, outbox: &mut self.outbox });
        match hosts.have_threads() {
            true => hosts.wake_thread(host, scheduler.deadline()),
            false => wakeup.request(hosts, scheduler.deadline(), Alarm::Pacing, host as usize),
        }
        self.start_drained_moves(hosts, host);
        while let Some(qp) = self.outbox.may_have_room.pop() {
            self.offer_room(hosts, qp);
        }
        if !self.outbox.reports.is_empty() {
            let Daemon { controller, steering, clock, .. } = &mut self.daemons[host as usize];
            let now = clock.read(hosts.now());
            for (qp, progress) in self.outbox.reports.drain(..) {
                if let Some((_, id)) = self.flows[qp].paced {
                    let id = id as usize;
                    controller.take_progress(id, &progress, now);
                    if let Some(steering) = steering {
                        steering.on_progress(
                            id,
                            &progress,
                            || controller.status(id)?.base_rtt,
                            now,
                        );
                    }
                }
            }
            controller.settle(now);
            self.drain_outputs(hosts, host as usize);
        }
    }

    fn offer_room(&mut self, hosts: &mut Hosts, qp: QpId) {
        if hosts.qps[qp].room_wanted && self.has_room(hosts, qp) {
            hosts.report_room(qp);
        }
    }
}

impl Endpoint for Userspace {
    fn open(&mut self, hosts: &mut Hosts, qp: QpId, connection: &Connection) {
        let flow = Flow {
            paced: None,
            job: connection.job as u32,
            cc: connection.cc,
            slots: registration::send_queue_slots(hosts, connection),
            is_premeasured: !(self.has_begun && hosts.are_real()),
            room_due: Wakeup::UNSET,
            subscription: None,
        };
        place(&mut self.flows, qp, flow);
        if connection.paced {
            self.register(hosts, qp, connection);
        }
    }

    fn close(&mut self, hosts: &mut Hosts, qp: QpId) {
        self.deregister(hosts, qp);
    }

    fn begin(&mut self) {
        self.has_begun = true;
    }

    fn poll(&mut self, hosts: &mut Hosts, host: NodeId, unwatched: Span) {
        let (library, now) = (&mut self.libraries[host as usize], hosts.now());
        for (key, at) in library.completions.drain(..) {
            match hosts.model.timestamps {
                true => library.scheduler.complete(key, at, Span::ZERO),
                false => library.scheduler.complete(key, now, unwatched),
            }
        }
        std::mem::swap(&mut library.grants, &mut self.outbox.unread_grants);
        self.schedule(hosts, host, |scheduler, verbs| {
            scheduler.run(now, verbs);
            while let Some((_, key, grant)) = verbs.outbox.unread_grants.pop() {
                scheduler.set_grant(key, grant, now, verbs);
            }
        });
    }

    fn submit(&mut self, hosts: &mut Hosts, qp: QpId, size: Bytes) {
        let (flow, host, now) = (&self.flows[qp], hosts.qps[qp].header.tuple.src, hosts.now());
        let Some((key, _)) = flow.paced else {
            hosts.qps[qp].sender.post(size, false);
            hosts.ring_doorbell(host);
            return self.resume(hosts, qp);
        };
        let sends = self.send_sizes.get(flow.job as usize).copied();
        self.claim(hosts, qp);
        self.schedule(hosts, host, |scheduler, verbs| {
            let mut left = size;
            while !left.is_zero() {
                let size = left.min(sends.unwrap_or(left));
                let demand = Demand { size, splittable: sends.is_none(), signalled: true };
                scheduler.submit(key, (), demand.into(), now, verbs);
                left -= size;
            }
        });
    }

    fn has_room(&mut self, hosts: &mut Hosts, qp: QpId) -> bool {
        let (flow, host, now) = (&mut self.flows[qp], hosts.qps[qp].header.tuple.src, hosts.now());
        let Some((key, _)) = flow.paced else {
            return hosts.qps[qp].sender.outstanding() < flow.slots.into();
        };
        let verbs = &mut Verbs { hosts, outbox: &mut self.outbox };
        let room_at = self.libraries[host as usize].scheduler.room_at(key, now, verbs);
        if room_at > now {
            flow.room_due.request(hosts, room_at, Alarm::Room, qp);
        }
        room_at <= now
    }

    #[inline]
    fn departed(&mut self, hosts: &mut Hosts, qp: QpId, _at: Time) {
        hosts.transmit(qp);
    }

    fn resume(&mut self, hosts: &mut Hosts, qp: QpId) {
        hosts.transmit(qp);
    }

    fn marked(&mut self, hosts: &mut Hosts, qp: QpId, payload: Bytes) {
        self.notify_sender(hosts, qp, |receiver, now| receiver.on_mark(payload, now));
    }

    #[inline]
    fn acknowledged(
        &mut self,
        hosts: &mut Hosts,
        qp: QpId,
        _: &mut Packet,
        _: Bytes,
        completions: u32,
    ) {
        hosts.transmit(qp);
        let Some((key, _)) = self.flows[qp].paced else {
            return self.offer_room(hosts, qp);
        };
        let (host, now) = (hosts.qps[qp].header.tuple.src, hosts.now());
        if completions == 0 {
            return;
        }
        if hosts.have_threads() {
            let waiting = &mut self.libraries[host as usize].completions;
            waiting.extend((0..completions).map(|_| (key, now)));
            hosts.wake_thread(host, now);
        } else {
            self.schedule(hosts, host, |scheduler, verbs| {
                (0..completions).for_each(|_| scheduler.complete(key, now, Span::ZERO));
                scheduler.run(now, verbs);
            });
        }
    }

    fn notified(&mut self, hosts: &mut Hosts, header: &Header, packet: Packet) {
        self.receive(hosts, header, packet);
        self.await_effects(hosts);
    }

    #[inline]
    fn alarm(&mut self, hosts: &mut Hosts, alarm: Alarm, index: usize) {
        let now = hosts.now();
        match alarm {
            Alarm::Delay if self.effect_due.rang(now) => self.apply_due_effects(hosts),
            Alarm::Pacing if self.libraries[index].wakeup.rang(now) => {
                self.schedule(hosts, index as NodeId, |scheduler, verbs| scheduler.run(now, verbs));
            }
            Alarm::Room if self.flows[index].room_due.rang(now) => self.offer_room(hosts, index),
            Alarm::Control if self.daemons[index].wakeup.rang(now) => {
                let Daemon { controller, steering, clock, .. } = &mut self.daemons[index];
                controller.on_timer(clock.read(now));
                steering.iter_mut().for_each(|steering| steering.on_timer(clock.read(now)));
                self.drain_outputs(hosts, index);
            }
            Alarm::Move => self.end_moves(hosts, index as NodeId),
            Alarm::Receiver => self.notify_when_due(hosts, index),
            _ => {}
        }
    }

    fn limits(&self, hosts: &Hosts, qp: QpId) -> Limits {
        let host = hosts.qps[qp].header.tuple.src as usize;
        let Some((key, _)) = self.flows[qp].paced else {
            return Limits::paced(Rate::UNLIMITED);
        };
        let Grant { rate, window, link_rate, .. } = self.libraries[host].scheduler.grant(key);
        // A window alone leaves the pacing to the link.
        Limits { rate: if window < Bytes::MAX { rate.min(link_rate) } else { rate }, window }
    }

    fn add_figures(&self, run: &mut Run) {
        run.warnings.extend(self.warnings.iter().cloned());
        run.extra.insert("fallbacks".into(), self.fallbacks.into());
        if self.daemons.iter().any(|daemon| daemon.steering.is_some()) {
            run.extra.insert("path_moves".into(), self.moves.into());
        }
    }
}
