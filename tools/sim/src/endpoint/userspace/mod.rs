//! The endpoint that rocecc ships: a pacer posts chunks and sees only their completions, a daemon
//! on each host decides, and other feedback comes in packets of its own.
//!
//! Whatever a daemon does, be it a grant, a probe, a reply or a CNP, takes effect one loop delay
//! after the event that caused it.

mod clock;
mod daemon;
mod feedback;
mod sizes;

use super::{Endpoint, Wakeup, place};
use crate::network::{Alarm, Connection, Hosts, Packet, QpId};
use daemon::Daemon;
use rocecc::cc::Limits;
use rocecc::control::{FlowId, FlowSpec, Output, Policy, Receiver, Reply};
use rocecc::fabric::{Header, Kind, NodeId, hpcc_address};
use rocecc::pacer::{self, Cap, Demand, Grant, Pacer};
use rocecc::report::Run;
use rocecc::scenario::{Scenario, Transport};
use rocecc::units::{Bytes, Span, Time};
use std::collections::VecDeque;
use std::net::Ipv4Addr;

/// A spinning daemon's delay from a completion to a new rate, rounded up.
const LOOP_DELAY: Span = Span::micros(1);
/// In the lab, time dilation shrinks that delay with everything else.
const LAB_LOOP_DELAY: Span = Span::nanos(200);

/// As the communicator sizes a send queue, given the number of connections to a peer.
fn send_queue_slots(paths: usize) -> u32 {
    (512 / paths as u32).max(64)
}

/// One connection's pacer and receiver.
struct Flow {
    pacer: Pacer<()>,
    /// Its number in the sending host's controller; none if it bypasses rocecc.
    id: Option<FlowId>,
    /// A baseline probe's round trip on an idle fabric.
    idle_rtt: Span,
    switches: u32,
    receiver: Receiver,
    /// The marked payload that the sender has heard of.
    echoed: Bytes,
    pacing: Wakeup,
    receiving: Wakeup,
}

/// What a daemon has decided.
enum Effect {
    /// For the connection whose packets bear this number.
    Grant(u32, Grant),
    Send(Header, Packet),
}

pub struct Userspace {
    daemons: Vec<Daemon>,
    flows: Vec<Flow>,
    /// No scenario caps a device, so all pacers can share this one.
    cap: Cap,
    loop_delay: Span,
    /// In order of their time, as the delay is the same for all.
    effects: VecDeque<(Time, Effect)>,
    effect_due: Wakeup,
    fallbacks: u64,
}

impl Userspace {
    pub fn new(scenario: &Scenario, seed: u64) -> Self {
        let loop_delay = scenario.control.loop_delay.unwrap_or(match scenario.control.transport {
            Transport::Hardware => LOOP_DELAY,
            Transport::Rxe => LAB_LOOP_DELAY,
        });
        Self {
            daemons: daemon::start_all(scenario, loop_delay, seed),
            flows: Vec::new(),
            cap: Cap::default(),
            loop_delay,
            effects: VecDeque::new(),
            effect_due: Wakeup::UNSET,
            fallbacks: 0,
        }
    }

    /// Registers a flow as if that had been done well before its traffic: its base RTT is known,
    /// its receiver subscribed and its first grant in force.
    fn register(&mut self, hosts: &mut Hosts, qp: QpId, connection: &Connection) {
        let host = connection.tuple.src as usize;
        let daemon = &mut self.daemons[host];
        let (job, now) = (daemon.jobs[&connection.job], daemon.clock.read(hosts.now()));
        if let Some(&priority) = daemon.priorities.get(&job) {
            hosts.qps[qp].header.priority = priority;
        }
        let spec = FlowSpec {
            job,
            peer: Ipv4Addr::from(hpcc_address(connection.tuple.dst)).into(),
            mtu: Bytes::new(hosts.rules.mtu.into()),
            cc: Some(connection.cc),
            policy: Policy::default(),
        };
        let id = daemon.controller.add(spec, now);
        place(&mut daemon.qps, id, qp);
        let flow = &mut self.flows[qp];
        flow.id = Some(id);
        daemon.controller.on_reply(id, &baseline(flow.idle_rtt), now);
        while let Some(output) = self.daemons[host].controller.pop_output() {
            match output {
                Output::Grant(to, grant) if to == id => {
                    let grant = self.in_run_time(host, grant);
                    self.flows[qp].pacer.set_grant(grant);
                }
                Output::Probe(from, probe) if from == id && !probe.baseline => {
                    self.flows[qp].receiver.subscribe(probe);
                    self.send_probe(hosts, qp, probe);
                }
                other => self.carry_out(hosts, host, other),
            }
        }
        self.obey(hosts, host);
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
    fn obey(&mut self, hosts: &mut Hosts, host: usize) {
        while let Some(output) = self.daemons[host].controller.pop_output() {
            self.carry_out(hosts, host, output);
        }
        let Daemon { controller, clock, wakeup, .. } = &mut self.daemons[host];
        wakeup.request(hosts, clock.when(controller.deadline()), Alarm::Control, host);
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
            Output::Probe(id, probe) if probe.baseline => {
                let reply = baseline(self.flows[daemon.qps[id]].idle_rtt);
                daemon.controller.on_reply(id, &reply, daemon.clock.read(hosts.now()));
            }
            Output::Probe(id, probe) => {
                let qp = daemon.qps[id];
                self.send_probe(hosts, qp, probe);
            }
            Output::Announce(bytes) => self.announce(hosts, host as NodeId, bytes.into()),
            Output::Class(job, class) => daemon.assign_class(job, class),
            Output::FellBack(..) => self.fallbacks += 1,
            Output::Recovered(_) => {}
        }
    }

    fn apply_due_effects(&mut self, hosts: &mut Hosts) {
        while self.effects.front().is_some_and(|(at, _)| *at <= hosts.now()) {
            match self.effects.pop_front() {
                Some((_, Effect::Grant(number, grant))) => {
                    if let Some(qp) = hosts.find(number) {
                        self.flows[qp].pacer.set_grant(grant);
                        self.pace(hosts, qp);
                    }
                }
                Some((_, Effect::Send(header, packet))) => {
                    hosts.fabric.offer(Header { kind: Kind::Control, ..header }, packet);
                }
                None => {}
            }
        }
        self.await_effects(hosts);
    }

    /// Posts what the pacer releases now.
    #[inline]
    fn pace(&mut self, hosts: &mut Hosts, qp: QpId) {
        let (flow, now) = (&mut self.flows[qp], hosts.now());
        let sender = &mut hosts.qps[qp].sender;
        let next = flow
            .pacer
            .poll(now, &mut self.cap, |(), chunk| sender.post(chunk.len, chunk.signalled));
        flow.pacing.request(hosts, next, Alarm::Pacing, qp);
        hosts.transmit(qp);
        if hosts.qps[qp].room_wanted && self.has_room(hosts, qp) {
            hosts.report_room(qp);
        }
    }

    /// Tells the daemon how the flow stands.
    #[inline]
    fn report(&mut self, hosts: &mut Hosts, qp: QpId) {
        let (flow, host) = (&self.flows[qp], hosts.qps[qp].header.tuple.src as usize);
        if let Some(id) = flow.id {
            let Daemon { controller, clock, .. } = &mut self.daemons[host];
            controller.on_progress(id, &flow.pacer.progress(), clock.read(hosts.now()));
            self.obey(hosts, host);
        }
    }
}

fn baseline(round_trip: Span) -> Reply<'static> {
    Reply { baseline: true, round_trip, served: None, marked: false, feedback: None }
}

impl Endpoint for Userspace {
    fn open(&mut self, hosts: &mut Hosts, qp: QpId, connection: &Connection) {
        let route = hosts.fabric.routes().path(&connection.tuple).expect("the ends are connected");
        let [mtu, overhead, reply] = [hosts.rules.mtu, hosts.rules.overhead, sizes::SIZES.probe]
            .map(|size| Bytes::new(size.into()));
        let flow = Flow {
            pacer: Pacer::new(pacer::Config {
                mtu,
                slots: send_queue_slots(connection.paths),
                wake_slack: Span::ZERO,
            }),
            id: None,
            idle_rtt: route.round_trip(mtu + overhead, reply),
            switches: route.ports.len() as u32 - 1,
            receiver: Receiver::default(),
            echoed: Bytes::ZERO,
            pacing: Wakeup::UNSET,
            receiving: Wakeup::UNSET,
        };
        place(&mut self.flows, qp, flow);
        if connection.paced {
            self.register(hosts, qp, connection);
        }
    }

    fn close(&mut self, hosts: &mut Hosts, qp: QpId) {
        if let Some(id) = self.flows[qp].id.take() {
            self.daemons[hosts.qps[qp].header.tuple.src as usize].controller.remove(id);
        }
    }

    fn submit(&mut self, hosts: &mut Hosts, qp: QpId, size: Bytes) {
        let pacer = &mut self.flows[qp].pacer;
        let was_idle = pacer.queued() == 0 && pacer.awaited() == 0;
        pacer.push((), Demand { size, splittable: true, signalled: true });
        if was_idle {
            self.report(hosts, qp);
        }
        self.pace(hosts, qp);
    }

    fn has_room(&mut self, hosts: &mut Hosts, qp: QpId) -> bool {
        let flow = &mut self.flows[qp];
        let ready_at =
            if flow.pacer.queued() == 0 { flow.pacer.ready_at(&self.cap) } else { Time::NEVER };
        let has_room = ready_at <= hosts.now();
        if !has_room {
            flow.pacing.request(hosts, ready_at, Alarm::Pacing, qp);
        }
        has_room
    }

    #[inline]
    fn departed(&mut self, hosts: &mut Hosts, qp: QpId, _at: Time) {
        hosts.transmit(qp);
    }

    fn resume(&mut self, hosts: &mut Hosts, qp: QpId) {
        hosts.transmit(qp);
    }

    fn marked(&mut self, hosts: &mut Hosts, qp: QpId, payload: Bytes) {
        let news = self.flows[qp].receiver.on_mark(payload, hosts.now());
        self.notify_sender(hosts, qp, news);
        self.await_effects(hosts);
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
        for _ in 0..completions {
            self.flows[qp].pacer.complete(hosts.now(), Span::ZERO);
            self.report(hosts, qp);
        }
        self.pace(hosts, qp);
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
            Alarm::Pacing if self.flows[index].pacing.rang(now) => self.pace(hosts, index),
            Alarm::Control if self.daemons[index].wakeup.rang(now) => {
                let Daemon { controller, clock, .. } = &mut self.daemons[index];
                controller.on_timer(clock.read(now));
                self.obey(hosts, index);
            }
            Alarm::Receiver
                if self.flows[index].receiving.rang(now) && hosts.qps[index].is_open =>
            {
                let news = self.flows[index].receiver.on_timer(now);
                self.notify_sender(hosts, index, news);
                self.await_effects(hosts);
            }
            _ => {}
        }
    }

    fn limits(&self, qp: QpId) -> Limits {
        let Grant { rate, window, .. } = self.flows[qp].pacer.grant();
        Limits { rate, window }
    }

    fn add_figures(&self, run: &mut Run) {
        run.extra.insert("fallbacks".into(), self.fallbacks.into());
    }
}
