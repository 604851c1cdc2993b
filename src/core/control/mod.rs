//! One device's control loop, without its I/O: the daemon and the simulator both drive it.
//!
//! Events go in through the `on_*` methods. After any call, take [`Controller::pop_output`] until
//! it is empty, and call [`Controller::on_timer`] at [`Controller::deadline`].

mod budget;
mod caps;
mod cnp_rate;
mod common_delay;
mod condition;
mod flow;
mod headers;
pub mod interleave;
mod load;
mod modes;
mod peers;
mod port_loop;
mod probing;
mod receiver;
pub mod rule;
mod rule_values;
mod settings;
pub mod shares;
mod status;
mod waits;

pub use condition::{Condition, STALL};
pub use modes::{Interleave, Signals};
pub use probing::{Probe, Reply};
pub use receiver::{Notification, Receiver};
pub use settings::{FlowSpec, Policy, Settings};
pub use status::FlowStatus;
pub use waits::{BindingCap, Waits};

use crate::cc::{Feedback, Name, Signal, Surroundings};
use crate::pacer::{Grant, Progress, Timers};
use crate::prefetch::prefetch_all;
use crate::units::{Rate, Span, Time};
use budget::{Allowances, Offer};
use caps::Caps;
use cnp_rate::CnpRate;
use common_delay::CommonDelay;
use flow::Flow;
use interleave::{Interleaver, JobId};
use load::Load;
use peers::Peers;
use port_loop::PortLoop;
use probing::Health;
use std::collections::VecDeque;
use std::net::IpAddr;

/// A flow's number on its device. Numbers are dense, and are used again after a removal.
pub type FlowId = usize;

/// When so many flows report at once, there are probably more than the cache holds.
const CROWD: usize = 32;
/// No peer can make a flow start below this share of the link.
const LEAST_BUDGET: f64 = 0.001;

/// What the driver must do.
#[derive(Debug, Clone, PartialEq)]
pub enum Output {
    /// Hand this to the flow's pacer.
    Grant(FlowId, Grant),
    /// Send a probe to the daemon at the flow's peer, and pass its answer to `on_reply`.
    Probe(FlowId, Probe),
    /// The signal stopped, so the flow now runs [`Name::FALLBACK`].
    FellBack(FlowId, Signal),
    /// The signal is back, and so is the flow's own algorithm.
    Recovered(FlowId),
    /// Read the NIC's CNP counter for `on_port_cnps`.
    ReadCnps,
    /// Send these bytes to the other daemons' `on_announcement`, in the control class.
    Announce(Vec<u8>),
    /// The job's QPs should connect with this traffic class.
    Class(JobId, u8),
}

/// The flows of one device.
pub struct Controller {
    settings: Settings,
    flows: Vec<Option<Flow>>,
    free: Vec<FlowId>,
    timers: Timers,
    peers: Peers,
    caps: Caps,
    cnp_rate: CnpRate,
    port_loop: PortLoop,
    jobs: Interleaver,
    offer: Offer,
    allowances: Allowances,
    loop_delay: Span,
    load: Load,
    common_delay: CommonDelay,
    unsettled: Vec<FlowId>,
    is_crowded: bool,
    outputs: VecDeque<Output>,
}

impl Controller {
    pub fn new(settings: Settings) -> Self {
        Self {
            flows: Vec::new(),
            free: Vec::new(),
            timers: Timers::default(),
            peers: Peers::default(),
            caps: Caps::default(),
            cnp_rate: CnpRate::new(),
            port_loop: PortLoop::default(),
            jobs: Interleaver::default(),
            offer: Offer::default(),
            allowances: Allowances::default(),
            loop_delay: Span::ZERO,
            load: Load::default(),
            common_delay: CommonDelay::default(),
            unsettled: Vec::new(),
            is_crowded: false,
            outputs: VecDeque::new(),
            settings,
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Applies new settings under load. A new algorithm takes each flow over at its current rate.
    pub fn configure(&mut self, settings: Settings, now: Time) {
        let old = std::mem::replace(&mut self.settings, settings);
        let retuned =
            old.params != self.settings.params || old.link_rate != self.settings.link_rate;
        self.jobs.configure(&self.settings);
        self.caps.reset(now);
        if !self.settings.port_loop {
            self.port_loop = PortLoop::default();
        }
        for id in 0..self.flows.len() {
            if let Some(flow) = &mut self.flows[id] {
                flow.reconfigure(&self.settings, retuned);
                self.publish(id, now);
            }
        }
    }

    /// Tells the algorithms how long it now takes, as a rule, from a completion to its new grant.
    pub fn set_loop_delay(&mut self, delay: Span) {
        self.loop_delay = delay;
    }

    /// Spaces the device's probes at least this far apart on average, for a driver whose time they
    /// take. Without it, only their share of the link limits them.
    pub fn set_probe_gap(&mut self, gap: Span) {
        self.peers.allowance.gap = gap;
    }

    /// A process of the job `name` arrives. Each call needs its own [`Controller::leave`].
    pub fn join(&mut self, name: &str, now: Time) -> JobId {
        self.jobs.join(name, &self.settings, now, &mut self.outputs)
    }

    /// The process has gone, and its flows are removed.
    pub fn leave(&mut self, job: JobId) {
        self.jobs.leave(job);
    }

    /// Adds a flow on a host that has one tenant.
    pub fn add(&mut self, spec: FlowSpec, now: Time) -> FlowId {
        self.add_for(0, spec, now)
    }

    /// Adds a flow of `tenant`. What one tenant's flows report does not affect another's.
    pub fn add_for(&mut self, tenant: u32, spec: FlowSpec, now: Time) -> FlowId {
        let id = self.free.pop().unwrap_or_else(|| {
            self.flows.push(None);
            self.flows.len() - 1
        });
        let peer = self.peers.attach((spec.peer, tenant), id, now);
        self.jobs.attach(spec.job, id);
        self.offer.connect(spec.peer);
        let (base_rtt, budget) = (self.peers.base_rtt(peer), self.allowances.attach(spec.peer, id));
        self.flows[id] = Some(Flow::new(spec, peer, base_rtt, budget, &self.settings));
        self.publish(id, now);
        id
    }

    pub fn remove(&mut self, id: FlowId) {
        if let Some(flow) = self.flows.get_mut(id).and_then(Option::take) {
            self.peers.detach(flow.peer, id);
            self.jobs.detach(flow.spec.job, id, flow.outstanding());
            self.offer.disconnect(flow.spec.peer);
            self.allowances.detach(flow.spec.peer, id);
            let was_busy = flow.outstanding() >= flow.spec.mtu;
            self.load.change_flow(was_busy, false);
            self.peers.change_flow(flow.peer, was_busy, false);
            self.caps.forget(id);
            self.timers.set(id, Time::NEVER);
            self.free.push(id);
            // Its number may be given out again before the driver looks.
            self.outputs.retain(|output| output.flow() != Some(id));
        }
    }

    /// A peer whose daemon should be told the rate at which its flows to this device may start.
    /// Adding or removing a flow can make some due. A word that is lost costs only a full start.
    #[inline]
    pub fn pop_budget(&mut self) -> Option<(IpAddr, Rate)> {
        self.offer.pop_untold().map(|peer| (peer, self.offer.budget(self.settings.link_rate)))
    }

    /// What the daemon at `peer` took from its [`Controller::pop_budget`]. It is not trusted, and
    /// sets only the start of flows that have had nothing acknowledged yet.
    pub fn on_budget(&mut self, peer: IpAddr, budget: Rate, now: Time) {
        let budget = budget.max(self.settings.link_rate * LEAST_BUDGET);
        self.allowances.set(peer, budget);
        for id in self.allowances.flows_to(peer).collect::<Vec<_>>() {
            if let Some(flow) = &mut self.flows[id] {
                flow.set_budget(budget, &self.settings);
                self.publish(id, now);
            }
        }
    }

    /// A new algorithm takes the flow over at its current rate.
    pub fn set_policy(&mut self, id: FlowId, policy: Policy, now: Time) {
        if let Some(Some(flow)) = self.flows.get_mut(id) {
            // Weights are corrected several times a second, which must not lift the caps meanwhile.
            match flow.spec.policy.cap == policy.cap {
                true => self.caps.review_soon(now),
                false => self.caps.reset(now),
            }
            flow.set_policy(policy, &self.settings);
            self.publish(id, now);
        }
    }

    /// A pacer's report. Its counts are not trusted.
    pub fn on_progress(&mut self, id: FlowId, progress: &Progress, now: Time) {
        self.take_progress(id, progress, now);
        self.settle(now);
    }

    /// [`Controller::on_progress`] for reports that have queued up. The algorithm sees each, but a
    /// flow gets only its last grant, from the [`Controller::settle`] that must follow.
    #[inline]
    pub fn take_progress(&mut self, id: FlowId, progress: &Progress, now: Time) {
        let Some(Some(flow)) = self.flows.get_mut(id) else {
            return;
        };
        if let Some(sample) = progress.sample {
            self.peers.observe(flow.peer, sample, flow.spec.mtu, self.settings.link_rate);
        }
        let mut traffic = flow.advance(progress, self.peers.base_rtt(flow.peer), &self.settings);
        let least = self.peers.base_rtt(flow.peer).unwrap_or(traffic.base_rtt);
        let rtt = traffic.rtt.map(|rtt| (rtt - progress.nic_wait).max(least.min(rtt)));
        traffic.rtt = rtt;
        let is_data = progress.sample.is_some_and(|sample| sample.size >= flow.spec.mtu);
        let rtt = rtt.map(|rtt| match is_data {
            true => {
                rtt - self.common_delay.observe(flow.peer, rtt - least, self.load.lately_busy())
            }
            false => rtt,
        });
        // A QP that carries only small messages, such as clear-to-sends, takes no share of the link.
        let mtu = flow.spec.mtu;
        let (was_busy, is_busy) = (traffic.outstanding_before >= mtu, traffic.outstanding >= mtu);
        self.load.change_flow(was_busy, is_busy);
        let flows_to_peer = self.peers.change_flow(flow.peer, was_busy, is_busy);
        flow.assess(now);
        flow.waits.count(&traffic, (progress.sample, least), self.settings.link_rate, now);
        self.port_loop.count(traffic.acked);
        flow.boost.phase_progress =
            self.jobs.on_traffic(flow.spec.job, &traffic, &self.settings, now, &mut self.outputs);
        if !traffic.acked.is_zero() {
            self.load.count(traffic.acked, self.settings.chunk);
            self.cnp_rate.count(traffic.acked, mtu);
            if !flow.is_observed && self.cnp_rate.is_reading_due(now) {
                self.outputs.push_back(Output::ReadCnps);
            }
            flow.set_surroundings(Surroundings {
                queue_scale: self.cnp_rate.queue_scale(),
                loop_delay: self.loop_delay,
                nic_wait: progress.sample.zip(rtt).map_or(Span::ZERO, |(raw, rtt)| raw.rtt - rtt),
                own_flows: self.load.lately_busy() as u32,
                receiver_flows: flow.receiver_flows(flows_to_peer),
            });
            flow.acknowledge(rtt, now);
        }
        self.peers.keep_fresh(flow.peer, now);
        self.caps.on_activity(id, flow, self.port_loop.limit(&self.settings), now);
        if !std::mem::replace(&mut flow.is_unsettled, true) {
            self.unsettled.push(id);
        }
    }

    /// Brings two flows whose reports are queued into the cache: one that is a few reports away,
    /// and one twice as far. It takes two steps, since a flow points to its algorithm.
    #[inline]
    pub fn expect(&self, soon: FlowId, later: FlowId) {
        if self.is_crowded {
            self.flows.get(later).inspect(|flow| prefetch_all(*flow));
            if let Some(Some(flow)) = self.flows.get(soon) {
                prefetch_all(flow.algorithm());
            }
        }
    }

    #[inline]
    pub fn settle(&mut self, now: Time) {
        for index in 0..self.unsettled.len() {
            self.publish(self.unsettled[index], now);
        }
        self.is_crowded = self.unsettled.len() >= CROWD;
        self.unsettled.clear();
        self.publish_regated(now);
    }

    /// A CNP, an echo or a switch's notice.
    pub fn on_feedback(&mut self, id: FlowId, feedback: Feedback<'_>, now: Time) {
        if let Some(Some(flow)) = self.flows.get_mut(id) {
            flow.inform(feedback, now);
            self.publish(id, now);
        }
    }

    /// The answer to an [`Output::Probe`].
    pub fn on_reply(&mut self, id: FlowId, reply: &Reply<'_>, now: Time) {
        let Some(Some(flow)) = self.flows.get_mut(id) else {
            return;
        };
        if reply.baseline {
            let rtt = reply.round_trip - flow.spec.mtu / self.settings.link_rate;
            self.peers.on_baseline(flow.peer, rtt);
            flow.set_base_rtt(self.peers.base_rtt(flow.peer), &self.settings);
        } else if flow.on_reply(reply, &self.settings, now) == Health::Recovered {
            self.outputs.push_back(Output::Recovered(id));
        }
        self.publish(id, now);
    }

    /// How many CNPs the NIC's own counters gained since the last call.
    pub fn on_port_cnps(&mut self, cnps: u64, now: Time) {
        self.cnp_rate.update(cnps);
        if self.settings.port_loop && self.port_loop.update(cnps, self.settings.link_rate, now) {
            self.caps.review_soon(now);
        }
    }

    /// What another daemon announced. False if it is malformed.
    pub fn on_announcement(&mut self, bytes: &[u8], now: Time) -> bool {
        let understood = self.jobs.on_announcement(bytes, &self.settings, now, &mut self.outputs);
        self.publish_regated(now);
        understood
    }

    /// [`Time::NEVER`] while every flow is idle and recovered.
    pub fn deadline(&mut self) -> Time {
        let others = self.caps.deadline().min(self.peers.deadline()).min(self.jobs.deadline());
        self.timers.earliest().min(others)
    }

    pub fn on_timer(&mut self, now: Time) {
        while let Some(id) = self.timers.pop_due(now) {
            if let Some(flow) = &mut self.flows[id] {
                flow.on_timer(now);
                self.publish(id, now);
            }
        }
        while let Some(id) = self.peers.baseline_due(&self.flows, &self.settings, now) {
            self.outputs.push_back(Output::Probe(id, Probe::BASELINE));
        }
        let device_cap = self.port_loop.limit(&self.settings);
        for id in self.caps.review(&mut self.flows, device_cap, now) {
            self.publish(id, now);
        }
        self.jobs.on_timer(&self.settings, now, &mut self.outputs);
        self.publish_regated(now);
    }

    #[inline]
    pub fn pop_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    pub fn status(&self, id: FlowId) -> Option<FlowStatus> {
        let flow = self.flows.get(id)?.as_ref()?;
        let (cc, wanted): (Name, Name) = (flow.running(), flow.wanted());
        Some(FlowStatus {
            cc,
            missing_signal: wanted.signal().filter(|_| cc != wanted),
            marks_from_probes: flow.probing.samples_marks(),
            decided: self.decide(flow),
            rtt: flow.rtt(),
            base_rtt: self.peers.base_rtt(flow.peer),
            weight: flow.spec.policy.weight,
        })
    }

    /// Whether the flow is coming to harm. A flow that is only observed never is.
    pub fn condition(&self, id: FlowId) -> Option<Condition> {
        let flow = self.flows.get(id)?.as_ref()?;
        Some(if flow.is_observed() { Condition::Normal } else { flow.condition() })
    }

    /// The flow's latest [`Output::Grant`].
    pub fn granted(&self, id: FlowId) -> Option<Grant> {
        self.flows.get(id)?.as_ref()?.published
    }

    /// What has been learnt of a job's iterations.
    pub fn rhythm(&self, job: JobId) -> Option<interleave::Rhythm> {
        self.jobs.rhythm(job)
    }

    /// The port-level loop's limit, while it holds the port back.
    pub fn port_limit(&self) -> Option<Rate> {
        self.port_loop.in_force()
    }

    #[inline(always)]
    fn decide(&self, flow: &Flow) -> Grant {
        let cap = self.caps.share(&flow.spec.policy, self.port_loop.limit(&self.settings));
        flow.grant(
            cap.min(flow.spec.policy.ceiling),
            self.jobs.gate(flow.spec.job),
            &self.load,
            &self.settings,
        )
    }

    /// Sends whatever the flow's last event made due: a probe, a fallback, a new grant.
    fn publish(&mut self, id: FlowId, now: Time) {
        let Some(flow) = &mut self.flows[id] else {
            return;
        };
        flow.is_unsettled = false;
        if let Some(signal) = flow.check_signal(&self.settings, now) {
            self.outputs.push_back(Output::FellBack(id, signal));
        }
        if let Some(probe) = flow.probe_due(&mut self.peers, &self.settings, now) {
            self.outputs.push_back(Output::Probe(id, probe));
        }
        // Later than now, whatever an algorithm says, or `on_timer` would never end.
        self.timers.set(id, flow.deadline().max(now + Span::from_ticks(1)));
        let Some(flow) = &self.flows[id] else { return };
        let grant = match flow.is_observed() {
            true => Grant::unlimited(self.settings.link_rate),
            false => self.decide(flow),
        };
        if let Some(flow) = &mut self.flows[id]
            && flow.published.replace(grant) != Some(grant)
        {
            self.outputs.push_back(Output::Grant(id, grant));
        }
    }

    #[inline]
    fn publish_regated(&mut self, now: Time) {
        while let Some(id) = self.jobs.pop_regated() {
            self.publish(id, now);
        }
    }
}

impl Output {
    fn flow(&self) -> Option<FlowId> {
        match *self {
            Self::Grant(id, _)
            | Self::Probe(id, _)
            | Self::FellBack(id, _)
            | Self::Recovered(id) => Some(id),
            Self::ReadCnps | Self::Announce(_) | Self::Class(..) => None,
        }
    }
}

#[cfg(test)]
mod tests;
