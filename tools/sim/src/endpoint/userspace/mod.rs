//! The endpoint that rocecc ships: each host's scheduler posts chunks and sees only their
//! completions, its daemon decides, and other feedback comes in packets of its own.
//!
//! Whatever a daemon does, be it a grant, a probe, a reply or a CNP, takes effect one loop delay
//! after the event that caused it.

mod clock;
mod daemon;
mod lanes;
mod library;
mod packets;
mod registration;

use super::{Endpoint, Wakeup, place};
use crate::network::{Alarm, Connection, Hosts, Packet, QpId};
use daemon::Daemon;
use lanes::Multipath;
use library::{Library, Outbox, Verbs};
use rand::SeedableRng;
use rand_pcg::Pcg32;
use rocecc_core::cc::{self, Limits};
use rocecc_core::control::rule::Cap;
use rocecc_core::host::{Host, Output, Transmit};
use rocecc_core::pacer::scheduler::{FlowKey, Scheduler};
use rocecc_core::pacer::{Demand, Grant};
use rocecc_core::units::{Bytes, Rate, Span, Time};
use rocecc_model::fabric::{Damage, Header, IcmpLimits, NodeId};
use rocecc_model::report::Run;
use rocecc_model::scenario::{Interleave, Scenario, Transport};
use std::collections::{BTreeSet, VecDeque};

/// The default daemon's delay from a completion to a new rate as measured under the load of
/// eight 400 Gb/s NICs.
const LOOP_DELAY: Span = Span::micros(2);
/// In the lab, time dilation shrinks that delay with everything else.
const LAB_LOOP_DELAY: Span = Span::nanos(200);

/// One connection, or one of its lanes.
#[derive(Default)]
struct Flow {
    /// Its place in its host's scheduler and its number in the daemon, unless it bypasses both.
    paced: Option<(FlowKey, u32)>,
    /// The number of its other end in that host's daemon.
    at_receiver: u32,
    job: u32,
    /// How many posts its send queue holds.
    slots: u16,
    room_due: Wakeup,
    may_have_lanes: bool,
    multipath: Option<Box<Multipath>>,
}

/// What a daemon has decided.
enum Effect {
    /// For the connection whose packets bear this number.
    Grant(u32, Grant),
    Send(Header, Packet),
}

pub struct Userspace {
    daemons: Vec<Daemon>,
    libraries: Vec<Library>,
    flows: Vec<Flow>,
    /// These two are by job.
    send_sizes: Vec<Bytes>,
    starts_at_once: Vec<bool>,
    warnings: BTreeSet<String>,
    outbox: Outbox,
    has_begun: bool,
    /// What the daemons have sent before time zero.
    early_packets: VecDeque<(Header, Transmit)>,
    /// The daemons must first agree on the classes with which jobs connect.
    awaits_classes: bool,
    loop_delay: Span,
    /// In order of their time, as the delay is the same for all.
    effects: VecDeque<(Time, Effect)>,
    effect_due: Wakeup,
    /// For the source ports of lanes.
    random: Pcg32,
    moves: u64,
    has_faults: bool,
    transport: Transport,
    icmp: IcmpLimits,
}

impl Userspace {
    /// The first jobs' messages go as SENDs of `send_sizes`, which cannot be split.
    pub fn new(scenario: &Scenario, send_sizes: &[Bytes], cc: cc::Name, seed: u64) -> Self {
        let loop_delay = scenario.control.loop_delay.unwrap_or(match scenario.control.transport {
            Transport::Hardware => LOOP_DELAY,
            Transport::Rxe => LAB_LOOP_DELAY,
        });
        let daemons = daemon::start_all(scenario, cc, loop_delay, seed);
        let (rules, jobs) = (&daemons[0].host.settings().rules, scenario.jobs.iter());
        let warnings = jobs
            .filter_map(|job| rules.for_job(&job.name, 0).warning(job.cc.unwrap_or(cc), Cap::NONE));
        Self {
            warnings: warnings.collect(),
            icmp: IcmpLimits::new(daemons[0].host.settings().dilation),
            daemons,
            libraries: (0..scenario.fabric.hosts).map(|_| Library::default()).collect(),
            flows: Vec::new(),
            send_sizes: send_sizes.to_vec(),
            starts_at_once: scenario.jobs.iter().map(|job| job.start.is_zero()).collect(),
            outbox: Outbox::default(),
            has_begun: false,
            early_packets: VecDeque::new(),
            awaits_classes: scenario.control.interleave == Interleave::Priority,
            loop_delay,
            effects: VecDeque::new(),
            effect_due: Wakeup::UNSET,
            random: Pcg32::seed_from_u64(seed),
            moves: 0,
            transport: scenario.control.transport,
            has_faults: scenario.faults.iter().any(|it| matches!(it.damage, Damage::Loss(_))),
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

    fn run_timers(&mut self, hosts: &mut Hosts, index: usize) {
        let Daemon { host, clock, .. } = &mut self.daemons[index];
        host.on_timer(clock.read(hosts.now()));
        self.drain_outputs(hosts, index);
    }

    /// Does all that a host's daemon asks.
    #[inline]
    fn drain_outputs(&mut self, hosts: &mut Hosts, index: usize) {
        let now = self.daemons[index].clock.read(hosts.now());
        while let Some(output) = self.daemons[index].host.pop_output(now) {
            self.carry_out(hosts, index, output);
        }
        if self.has_begun {
            let Daemon { host, clock, wakeup, .. } = &mut self.daemons[index];
            wakeup.request(hosts, clock.when(host.deadline()), Alarm::Control, index);
            self.await_effects(hosts);
        }
    }

    #[inline]
    fn carry_out(&mut self, hosts: &mut Hosts, index: usize, output: Output) {
        let host = &self.daemons[index].host;
        let sender = |id| {
            let number = host.totals(id).name;
            let qp =
                hosts.find(number).filter(|&qp| hosts.qps[qp].header.tuple.src as usize == index);
            qp.map(|qp| (qp, number))
        };
        match output {
            Output::Grant(id, grant) if let Some((qp, number)) = sender(id) => match self.has_begun
            {
                true => self.delay(hosts, Effect::Grant(number, self.in_run_time(index, grant))),
                false => self.hand_over(hosts, qp, self.in_run_time(index, grant)),
            },
            Output::Transmit(_, transmit) => self.send(hosts, index as NodeId, transmit),
            // Soft-RoCE has no such counter.
            Output::ReadCnps if self.transport == Transport::Hardware => {
                let Daemon { host, clock, .. } = &mut self.daemons[index];
                host.on_port_cnps(std::mem::take(&mut hosts.cnps[index]), clock.read(hosts.now()));
            }
            Output::Limits(_) if self.has_begun => {
                for qp in 0..self.flows.len() {
                    if hosts.qps[qp].header.tuple.src as usize == index {
                        self.follow_paths_setting(index, qp);
                    }
                }
            }
            _ => {}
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
                Effect::Send(header, packet) => hosts.fabric.offer(header, packet),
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
        call(scheduler, &mut Verbs { hosts, outbox: &mut self.outbox, flows: &mut self.flows });
        match hosts.have_threads() {
            true => hosts.wake_thread(host, scheduler.deadline()),
            false => wakeup.request(hosts, scheduler.deadline(), Alarm::Pacing, host as usize),
        }
        while let Some(qp) = self.outbox.may_have_room.pop() {
            self.offer_room(hosts, qp);
        }
        if !self.outbox.reports.is_empty() {
            let daemon = &mut self.daemons[host as usize];
            let now = daemon.clock.read(hosts.now());
            for (qp, progress) in self.outbox.reports.drain(..) {
                if let Some((_, id)) = self.flows[qp].paced {
                    daemon.host.on_report(id as usize, &progress, now);
                }
            }
            daemon.host.settle(now);
            self.drain_outputs(hosts, host as usize);
        }
    }

    /// One round of a host's thread, up to `unwatched` after the one before.
    fn run_round(&mut self, hosts: &mut Hosts, host: NodeId, unwatched: Span) {
        let with_lanes = self.poll_lanes(hosts, host, unwatched);
        let (library, now) = (&mut self.libraries[host as usize], hosts.now());
        for (key, at) in library.completions.drain(..) {
            let (at, unwatched) = hosts.date(at, unwatched);
            library.scheduler.complete(key, at, unwatched);
        }
        std::mem::swap(&mut library.grants, &mut self.outbox.unread_grants);
        self.schedule(hosts, host, |scheduler, verbs| {
            scheduler.run(now, verbs);
            while let Some((_, key, grant)) = verbs.outbox.unread_grants.pop() {
                scheduler.set_grant(key, grant, now, verbs);
            }
            // A completion that the scheduler does not await may have made room too.
            for &qp in &with_lanes {
                if let Some((key, _)) =
                    verbs.flows[qp].paced.filter(|it| scheduler.is_holding(it.0))
                {
                    scheduler.reconsider(key, now, verbs);
                }
            }
        });
    }

    fn offer_room(&mut self, hosts: &mut Hosts, qp: QpId) {
        if hosts.qps[qp].room_wanted && self.has_room(hosts, qp) {
            hosts.report_room(qp);
        }
    }
}

impl Endpoint for Userspace {
    fn open(&mut self, hosts: &mut Hosts, qp: QpId, connection: &Connection) {
        if std::mem::take(&mut self.awaits_classes) {
            self.set_up(hosts);
        }
        let flow = Flow {
            job: connection.job as u32,
            slots: registration::send_queue_slots(hosts, connection),
            ..Flow::default()
        };
        place(&mut self.flows, qp, flow);
        if connection.paced {
            self.register(hosts, qp, connection);
        }
    }

    fn close(&mut self, hosts: &mut Hosts, qp: QpId) {
        self.deregister(hosts, qp);
    }

    fn begin(&mut self, hosts: &mut Hosts) {
        self.set_up(hosts);
        self.has_begun = true;
        (0..self.daemons.len()).for_each(|host| self.drain_outputs(hosts, host));
    }

    fn visit_daemons(
        &mut self,
        hosts: &mut Hosts,
        mut visit: impl FnMut(usize, &mut Host<u32>, Time),
    ) {
        for index in 0..self.daemons.len() {
            let Daemon { host, clock, .. } = &mut self.daemons[index];
            visit(index, host, clock.read(hosts.now()));
            self.drain_outputs(hosts, index);
        }
    }

    fn poll(&mut self, hosts: &mut Hosts, host: NodeId, unwatched: Span) {
        self.run_round(hosts, host, unwatched);
    }

    fn submit(&mut self, hosts: &mut Hosts, qp: QpId, size: Bytes, token: u64) {
        if self.flows[qp].may_have_lanes && hosts.qps[qp].is_idle() {
            self.open_lanes(hosts, qp, size);
        }
        match &mut self.flows[qp].multipath {
            Some(multipath) => multipath.add_message(size, token),
            None => hosts.expect_message(qp, size, token),
        }
        let (flow, host, now) = (&self.flows[qp], hosts.qps[qp].header.tuple.src, hosts.now());
        let Some((key, _)) = flow.paced else {
            hosts.qps[qp].sender.post(size, false);
            hosts.ring_doorbell(host);
            return self.resume(hosts, qp);
        };
        let sends = self.send_sizes.get(flow.job as usize).copied();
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
        let (flow, host, now) = (&self.flows[qp], hosts.qps[qp].header.tuple.src, hosts.now());
        let Some((key, _)) = flow.paced else {
            return hosts.qps[qp].sender.outstanding() < flow.slots.into();
        };
        let verbs = &mut Verbs { hosts, outbox: &mut self.outbox, flows: &mut self.flows };
        let room_at = self.libraries[host as usize].scheduler.room_at(key, now, verbs);
        if room_at > now {
            self.flows[qp].room_due.request(hosts, room_at, Alarm::Room, qp);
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
        self.receive_mark(hosts, hosts.qps[qp].header, payload);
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

    fn take_lane_happenings(&mut self, hosts: &mut Hosts, qp: QpId) -> Bytes {
        self.hear_from_lanes(hosts, qp)
    }

    fn notified(&mut self, hosts: &mut Hosts, header: &Header, packet: Packet) {
        self.receive(hosts, header, packet);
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
            Alarm::Control if self.daemons[index].wakeup.rang(now) => self.run_timers(hosts, index),
            Alarm::Lanes => self.ring_lanes(hosts, index),
            Alarm::Move => self.end_moves(hosts),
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
        let counters = || self.daemons.iter().map(|daemon| daemon.host.counters());
        run.extra
            .insert("fallbacks".into(), counters().flat_map(|it| it.fallbacks).sum::<u64>().into());
        if self.icmp.refused > 0 {
            run.extra.insert("refused_traces".into(), self.icmp.refused.into());
        }
        let lanes = self.libraries.iter().map(|library| library.lanes).sum::<usize>() / 2;
        if lanes > 0 {
            run.extra.insert("lanes".into(), lanes.into());
            run.extra.insert("path_moves".into(), self.moves.into());
        }
    }
}
