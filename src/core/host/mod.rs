//! All that the daemon of one device decides, with no I/O.
//!
//! Processes, reports, messages and the time go in. Grants, messages and a deadline come out. After
//! any call, take [`Host::pop_output`] until it is empty, and call [`Host::on_timer`] at
//! [`Host::deadline`]. The daemon gives a `Host` sockets and shared memory, and the simulator a fabric.

mod counters;
mod flows;
mod hello;
mod marks;
mod messages;
mod pairing;
mod probes;
mod processes;
mod registration;
mod settings;
mod shares;
mod survey;
#[cfg(test)]
mod tests;
mod trials;

pub use counters::{Counters, Dropped, Kind};
pub use flows::{Flow, Totals};
pub use messages::{Arrival, LocalAddress, Route, Transmit};
pub use processes::{Process, ProcessLimits};
pub use registration::{Registration, Traits};
pub use settings::{ASSUMED_PROBE_COST, DEFAULT_PROBE_CPU, HEARTBEAT_INTERVAL, Settings};

use std::collections::VecDeque;
use std::time::Duration;

use slab::Slab;

use crate::cc::Signal;
use crate::control::{self, Controller, FlowId};
use crate::pacer::{Grant, Progress, Timers};
use crate::trial::Verdict;
use crate::units::{Span, Time};
use flows::Flows;
use hello::Peers;
use shares::Shares;
use survey::{HEARTBEATS_PER_HARVEST, Surveyor};
use trials::Trials;

pub type ProcessId = usize;
/// The driver's number for one of the device's addresses. Numbers are small.
pub type AddressId = usize;

/// What the driver must do.
#[derive(Debug, Clone, PartialEq)]
pub enum Output {
    /// Hand this to the flow's pacer.
    Grant(FlowId, Grant),
    Transmit(AddressId, Transmit),
    /// The process has new [`ProcessLimits`].
    Limits(ProcessId),
    /// Hand this to the flow's library. It comes from the library at the other end.
    Offer(FlowId, Vec<u8>),
    /// Read the NIC's CNP counter, if it has one, and call [`Host::on_port_cnps`].
    ReadCnps,
    /// For the log: the flow's signal stopped, and later that it is back.
    FellBack(FlowId, Signal),
    Recovered(FlowId),
    /// For the log: whether the flow is now [stalled](Flow::is_stalled).
    Stalled(FlowId, bool),
    /// This job's trial has changed and is worth saving. With a verdict, it has just ended.
    Trial(String, Option<Verdict>),
}

/// `T` is the driver's own name for a flow, which is kept where each report needs it.
pub struct Host<T> {
    settings: Settings,
    controller: Controller,
    processes: Slab<Process>,
    flows: Flows<T>,
    addresses: Vec<Option<(LocalAddress, Peers)>>,
    /// When each flow's held CNP or echo is due.
    held: Timers,
    shares: Shares,
    trials: Trials,
    surveyor: Surveyor,
    counters: Counters,
    heartbeats: u64,
    heartbeat_at: Time,
    outputs: VecDeque<Output>,
}

impl<T: Copy> Host<T> {
    pub fn new(settings: Settings) -> Self {
        let mut host = Self {
            controller: Controller::new(settings.control.clone()),
            settings,
            processes: Slab::new(),
            flows: Flows::default(),
            addresses: Vec::new(),
            held: Timers::default(),
            shares: Shares::default(),
            trials: Trials::default(),
            surveyor: Surveyor::default(),
            counters: Counters::default(),
            heartbeats: 0,
            heartbeat_at: Time::NEVER,
            outputs: VecDeque::new(),
        };
        host.set_probe_cost(ASSUMED_PROBE_COST);
        host
    }

    /// Applies new settings under load.
    pub fn configure(&mut self, settings: Settings, now: Time) {
        self.settings = settings;
        self.controller.configure(self.settings.control.clone(), now);
        for (id, process) in &mut self.processes {
            process.take_rules(&self.settings, &self.trials);
            self.outputs.push_back(Output::Limits(id));
        }
        for id in self.flows.ids() {
            self.apply_rules(id, now);
        }
    }

    /// The CPU time for sending or answering one probe, times the number of the daemon's devices.
    pub fn set_probe_cost(&mut self, cost: Duration) {
        // A device may answer as many probes as it sends, so each direction has half of the share.
        let gap = cost.mul_f64(2.0 / self.settings.probe_cpu);
        self.controller.set_probe_gap(self.settings.to_fabric(gap));
        self.surveyor.least_gap = self.settings.to_fabric(gap);
    }

    /// How long it now takes, as a rule, from a completion to its new grant.
    pub fn set_loop_delay(&mut self, delay: Span) {
        self.controller.set_loop_delay(delay);
    }

    /// See [`Controller::on_port_cnps`].
    pub fn on_port_cnps(&mut self, cnps: u64, now: Time) {
        self.controller.on_port_cnps(cnps, now);
    }

    /// Takes a pacer's report, and returns what it added to the flow's totals. A flow gets only one
    /// grant for all of its reports, from the [`Host::settle`] that must follow.
    #[inline]
    pub fn on_report(&mut self, id: FlowId, report: &Progress, now: Time) -> Progress {
        self.controller.take_progress(id, report, now);
        let growth = self.flows.totals[id].advance(report, now);
        if self.trials.is_measuring {
            self.measure_trial(id, report, &growth, now);
        }
        growth
    }

    #[inline]
    pub fn settle(&mut self, now: Time) {
        self.controller.settle(now);
    }

    /// [`Time::NEVER`] while there is no process, trial or exam of a path.
    #[inline]
    pub fn deadline(&mut self) -> Time {
        let own = self.heartbeat_at.min(self.trials.deadline).min(self.surveyor.deadline());
        self.controller.deadline().min(self.held.earliest()).min(own)
    }

    pub fn on_timer(&mut self, now: Time) {
        if now >= self.controller.deadline() {
            self.controller.on_timer(now);
        }
        while let Some(id) = self.held.pop_due(now) {
            self.release_held(id, now);
        }
        if now >= self.trials.deadline {
            self.run_trials(now);
        }
        if now >= self.heartbeat_at {
            self.heartbeats += 1;
            self.heartbeat_at = match self.processes.is_empty() {
                true => Time::NEVER,
                false => now + self.settings.to_fabric(HEARTBEAT_INTERVAL),
            };
            self.share_ports(now);
            self.processes.iter_mut().for_each(|(_, process)| process.offers = 0);
            if self.heartbeats.is_multiple_of(HEARTBEATS_PER_HARVEST) {
                self.harvest(now);
            }
        }
        if now >= self.surveyor.deadline() {
            self.run_exam(now);
        }
    }

    #[inline]
    pub fn pop_output(&mut self, now: Time) -> Option<Output> {
        loop {
            if let Some(output) = self.outputs.pop_front() {
                return Some(output);
            }
            match self.controller.pop_output()? {
                control::Output::Grant(id, grant) => return Some(Output::Grant(id, grant)),
                other => self.carry_out(other, now),
            }
        }
    }

    #[cold]
    fn carry_out(&mut self, output: control::Output, now: Time) {
        match output {
            control::Output::Grant(id, grant) => self.outputs.push_back(Output::Grant(id, grant)),
            control::Output::Probe(id, probe) => self.send_probe(id, probe, now),
            control::Output::FellBack(id, signal) => {
                self.counters.fallbacks[signal as usize] += 1;
                self.outputs.push_back(Output::FellBack(id, signal));
            }
            control::Output::Recovered(id) => self.outputs.push_back(Output::Recovered(id)),
            control::Output::ReadCnps => self.outputs.push_back(Output::ReadCnps),
            control::Output::Announce(news) => self.announce(&news),
            control::Output::Class(job, class) => self.assign_class(job, class),
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// For what it knows of each flow and job.
    #[inline]
    pub fn controller(&self) -> &Controller {
        &self.controller
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    /// It rises every [`HEARTBEAT_INTERVAL`] while there is a process.
    pub fn heartbeats(&self) -> u64 {
        self.heartbeats
    }

    #[inline]
    pub fn process(&self, id: ProcessId) -> &Process {
        &self.processes[id]
    }

    pub fn flow(&self, id: FlowId) -> &Flow {
        &self.flows[id]
    }

    #[inline]
    pub fn totals(&self, id: FlowId) -> &Totals<T> {
        &self.flows.totals[id]
    }
}

impl Output {
    fn flow(&self) -> Option<FlowId> {
        match *self {
            Self::Grant(id, _)
            | Self::Offer(id, _)
            | Self::FellBack(id, _)
            | Self::Stalled(id, _)
            | Self::Recovered(id) => Some(id),
            Self::Transmit(..) | Self::ReadCnps | Self::Limits(_) | Self::Trial(..) => None,
        }
    }
}
