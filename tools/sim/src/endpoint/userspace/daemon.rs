//! One host's `roceccd`, less its sockets: the library's controller on the host's own clock.

use super::clock::Clock;
use super::sizes::SIZES;
use crate::endpoint::Wakeup;
use crate::network::{Hosts, QpId};
use rand::SeedableRng;
use rand_pcg::Pcg64;
use rocecc_core::control::interleave::JobId;
use rocecc_core::control::{Controller, FlowId, Output, Reply, Settings};
use rocecc_core::pacer::default_chunk;
use rocecc_core::paths::{Mode, Steering};
use rocecc_core::units::{Bytes, Span, Time};
use rocecc_core::wire::TrafficClass;
use rocecc_model::scenario::{Interleave, Scenario, Signals};
use std::collections::HashMap;

/// Daemons get this long before time zero to agree on their jobs' traffic classes.
const SETTLING_LIMIT: Span = Span::secs(10);

pub struct Daemon {
    pub controller: Controller,
    /// `None` while paths are left alone.
    pub steering: Option<Box<Steering>>,
    pub clock: Clock,
    pub wakeup: Wakeup,
    /// The connection of each of the controller's flows.
    pub qps: Vec<QpId>,
    /// The controller's number for each of the scenario's jobs that runs here.
    pub jobs: HashMap<usize, JobId>,
    /// The priority that a job's connections were told to use.
    pub priorities: HashMap<JobId, u8>,
}

impl Daemon {
    /// Answers a flow's baseline probe as a fabric with no traffic would.
    pub fn measure_idle_path(&mut self, hosts: &Hosts, id: FlowId) {
        let tuple = &hosts.qps[self.qps[id]].header.tuple;
        let route = hosts.fabric.routes().path(tuple).expect("the ends are connected");
        let [probe, reply] = [hosts.rules.mtu + hosts.rules.overhead, SIZES.probe]
            .map(|size| Bytes::new(size.into()));
        let round_trip = route.round_trip(probe, reply);
        let reply =
            Reply { baseline: true, round_trip, served: None, marked: false, feedback: None };
        self.controller.on_reply(id, &reply, self.clock.read(hosts.now()));
    }

    pub fn assign_class(&mut self, job: JobId, class: u8) {
        self.priorities.insert(job, TrafficClass(class).priority());
    }
}

/// A daemon for each host, which the jobs' processes have joined.
pub fn start_all(scenario: &Scenario, loop_delay: Span, seed: u64) -> Vec<Daemon> {
    let (control, link_rate) = (&scenario.control, scenario.fabric.link_rate);
    let defaults = Settings::new(link_rate);
    let settings = Settings {
        params: control.params.clone(),
        chunk: control.chunk.unwrap_or(default_chunk(link_rate)),
        sees_packets: control.signals == Signals::All,
        patience: defaults.patience + loop_delay * 2,
        interleave: control.interleave,
        ..defaults
    };
    let mut random = Pcg64::seed_from_u64(seed);
    let start = |host: usize| Daemon {
        controller: Controller::new(Settings {
            seed: seed << 16 ^ host as u64,
            ..settings.clone()
        }),
        steering: (scenario.paths.mode != Mode::Off).then(|| {
            Box::new(Steering::new(scenario.paths, link_rate, Span::ZERO, seed << 16 ^ host as u64))
        }),
        clock: Clock::random(&mut random),
        wakeup: Wakeup::UNSET,
        qps: Vec::new(),
        jobs: HashMap::new(),
        priorities: HashMap::new(),
    };
    let mut daemons: Vec<Daemon> = (0..scenario.fabric.hosts).map(start).collect();
    daemons.iter_mut().for_each(|daemon| daemon.controller.set_loop_delay(loop_delay));
    for (index, job) in scenario.jobs.iter().enumerate().filter(|(_, job)| job.paced) {
        for &host in &job.hosts {
            let Daemon { controller, clock, jobs, .. } = &mut daemons[host];
            jobs.insert(index, controller.join(&job.name, clock.origin));
        }
    }
    if control.interleave == Interleave::Priority {
        settle(&mut daemons);
    }
    daemons
}

/// Lets the daemons talk until every job has its class, as they do while real jobs connect. That is
/// before the run, so their announcements do not cross its fabric.
fn settle(daemons: &mut [Daemon]) {
    let mut now = Time::ZERO;
    while now.since_zero() < SETTLING_LIMIT {
        for speaker in 0..daemons.len() {
            let reading = daemons[speaker].clock.read(now);
            daemons[speaker].controller.on_timer(reading);
            while let Some(output) = daemons[speaker].controller.pop_output() {
                match output {
                    Output::Class(job, class) => daemons[speaker].assign_class(job, class),
                    Output::Announce(bytes) => {
                        for (_, other) in
                            daemons.iter_mut().enumerate().filter(|(host, _)| *host != speaker)
                        {
                            other.controller.on_announcement(&bytes, other.clock.read(now));
                        }
                    }
                    _ => {}
                }
            }
        }
        if daemons.iter().all(|daemon| daemon.priorities.len() == daemon.jobs.len()) {
            break;
        }
        let due = daemons.iter_mut().map(|daemon| daemon.clock.when(daemon.controller.deadline()));
        now = due
            .min()
            .unwrap_or(Time::NEVER)
            .clamp(now + Span::nanos(1), Time::ZERO + SETTLING_LIMIT * 2);
    }
    for daemon in daemons {
        daemon.clock.origin = daemon.clock.read(now);
    }
}
