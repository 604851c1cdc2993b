//! Processes and flows that come and go, and what the rules say of them.

use std::net::IpAddr;

use super::trials::Trials;
use super::{AddressId, Flow, Host, Output, ProcessId, Registration, Settings, Totals, Traits};
use crate::cc::{Name, Signal};
use crate::control::interleave::{JobId, JobKey};
use crate::control::rule::Rule;
use crate::control::{FlowId, FlowSpec, Interleave, Policy};
use crate::pacer::Grant;
use crate::paths::Paths;
use crate::units::{Rate, Time};
use crate::wire::TrafficClass;

/// The window, in chunks, of a flow that has no grant of its own yet.
const STARTING_CHUNKS: u64 = 2;

#[derive(Debug)]
pub struct Process {
    pub job: String,
    pub uid: u32,
    /// The controller's number for its job.
    pub job_id: JobId,
    /// Names its job to other hosts.
    pub(super) job_key: u64,
    /// The same for every user, as a trial names it.
    pub(super) name_key: JobKey,
    /// The version of the NCCL that it has loaded.
    pub nccl: Option<u32>,
    /// All the rules for its job, as one, and its trial's choice above them.
    pub(super) rule: Rule,
    chosen_cc: Option<Name>,
    /// The class that interleaving chose for its job.
    class: Option<u8>,
    has_refused_flows: bool,
    /// How many were relayed for it since the last heartbeat.
    pub(super) offers: u32,
}

/// What holds for all of a process's flows. When it is only observed, that is nothing at all.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ProcessLimits {
    /// For a flow between its registration and its first own grant.
    pub starting_grant: Grant,
    pub cap: Rate,
    pub paths: Paths,
    /// The class for the QPs that it connects from now on, and the one for those that choose none.
    pub class: Option<u8>,
    pub default_class: Option<u8>,
}

impl ProcessLimits {
    pub const NONE: Self = Self {
        starting_grant: Grant::UNLIMITED,
        cap: Rate::UNLIMITED,
        paths: Paths::OFF,
        class: None,
        default_class: None,
    };
}

impl Process {
    pub(super) fn take_rules(&mut self, settings: &Settings, trials: &Trials) {
        self.rule = settings.rules.for_job(&self.job, self.uid);
        self.rule.observe_only = trials.observes(&self.job).or(self.rule.observe_only);
    }

    #[inline]
    pub fn cc(&self, settings: &Settings) -> Name {
        self.chosen_cc.or(self.rule.cc).unwrap_or(settings.control.cc)
    }

    #[inline]
    pub fn is_observed(&self, settings: &Settings) -> bool {
        self.rule.observe_only.unwrap_or(settings.control.observe_only)
    }

    /// Its QPs should not connect yet, since a QP's class is fixed then.
    pub fn awaits_class(&self, settings: &Settings) -> bool {
        settings.control.interleave == Interleave::Priority
            && self.class.is_none()
            && !self.is_observed(settings)
    }

    pub fn limits(&self, settings: &Settings) -> ProcessLimits {
        let (control, is_enforced) = (&settings.control, !self.is_observed(settings));
        let mut starting_grant = Grant::unlimited(control.link_rate);
        if self.has_refused_flows {
            // A refused flow never gets a grant of its own, and must run unpaced.
            starting_grant = Grant::UNLIMITED;
        } else if is_enforced {
            starting_grant.chunk = control.chunk;
            if self.cc(settings) != Name::None {
                starting_grant.window = control.chunk * STARTING_CHUNKS;
            }
        }
        let chosen = self.class.filter(|_| control.interleave == Interleave::Priority);
        let class = self.rule.class.and_then(|it| it.get()).or(chosen).or(settings.traffic_class);
        // Every other signal describes the path of the program's own QP.
        let has_lanes = is_enforced && self.cc(settings).signal() == Some(Signal::Rtt);
        let paths =
            Paths { mode: self.rule.paths.unwrap_or(settings.paths.mode), ..settings.paths };
        ProcessLimits {
            starting_grant,
            cap: if is_enforced { control.max_rate } else { Rate::UNLIMITED },
            paths: if has_lanes { paths } else { Paths::OFF },
            class: class.filter(|_| is_enforced),
            default_class: settings.default_traffic_class.filter(|_| is_enforced),
        }
    }

    /// What holds until the flow's receiver allots it something else.
    fn policy(&self, qp: &Registration, settings: &Settings) -> Policy {
        let policy = settings.rules.for_flow(&self.job, self.uid, TrafficClass(qp.traffic_class));
        Policy {
            cc: self.chosen_cc.or(self.rule.cc),
            observe_only: self.rule.observe_only,
            ..policy
        }
    }
}

impl<T: Copy> Host<T> {
    /// `cc` is an algorithm that the process has chosen for itself.
    pub fn join(&mut self, uid: u32, job: &str, cc: Option<Name>, now: Time) -> ProcessId {
        // Two users' jobs are never one job, whatever they call themselves.
        let full_name = format!("{uid}/{job}");
        if self.heartbeat_at == Time::NEVER {
            self.heartbeat_at = now;
        }
        let mut process = Process {
            job: job.into(),
            uid,
            job_id: self.controller.join(&full_name, now),
            job_key: JobKey::of(&full_name).get(),
            name_key: JobKey::of(job),
            nccl: None,
            rule: Rule::default(),
            chosen_cc: cc,
            class: None,
            has_refused_flows: false,
            offers: 0,
        };
        process.take_rules(&self.settings, &self.trials);
        self.processes.insert(process)
    }

    pub fn set_nccl_version(&mut self, id: ProcessId, version: Option<u32>) {
        self.processes[id].nccl = version;
    }

    /// Its flows must have been deregistered.
    pub fn leave(&mut self, id: ProcessId) {
        self.controller.leave(self.processes.remove(id).job_id);
        self.outputs.retain(|output| *output != Output::Limits(id));
    }

    pub(super) fn assign_class(&mut self, job: JobId, class: u8) {
        for (id, process) in self.processes.iter_mut().filter(|(_, it)| it.job_id == job) {
            process.class = Some(class);
            self.outputs.push_back(Output::Limits(id));
        }
    }

    /// Adds a connected QP, unless its user has too many. One that `is_resumed` has counts from
    /// before this host started.
    pub fn register(
        &mut self,
        (process, name): (ProcessId, T),
        (qp, traits): (Registration, Traits),
        address: Option<AddressId>,
        is_resumed: bool,
        now: Time,
    ) -> Option<FlowId> {
        let (owner, peer) = (&self.processes[process], qp.peer_address());
        if self.flows.held_by(owner.uid) >= self.settings.max_flows_per_user {
            self.refuse_flow(process);
            return None;
        }
        let policy = owner.policy(&qp, &self.settings);
        let spec = FlowSpec { job: owner.job_id, peer, mtu: qp.mtu, policy };
        let id = self.controller.add_for(owner.uid, spec, now);
        let address = address.filter(|_| is_host_of_same_family(qp.address(), peer));
        let mut flow = Flow::new((qp, traits), (process, owner.uid), address, now);
        flow.share.own_weight = policy.weight;
        self.flows.insert(id, flow, Totals::new(name, is_resumed));
        self.update_allotment(id, now);
        self.send_budgets();
        Some(id)
    }

    /// Takes up what the flow's process says of it now.
    pub fn describe(&mut self, id: FlowId, traits: Traits) {
        let flow = &mut self.flows[id];
        let before = std::mem::replace(&mut flow.traits, traits);
        let moves = u64::from(traits.moves.wrapping_sub(before.moves) % Traits::MOVES_WRAP);
        flow.moves += moves;
        self.counters.moves += moves;
        self.counters.only_places |= traits.cannot_move;
    }

    /// The process has a flow that is not taken on, and so runs unpaced.
    pub fn refuse_flow(&mut self, process: ProcessId) {
        self.counters.refused_flows += 1;
        self.processes[process].has_refused_flows = true;
        self.outputs.push_back(Output::Limits(process));
    }

    pub fn deregister(&mut self, id: FlowId) {
        self.controller.remove(id);
        self.flows.remove(id);
        self.held.set(id, Time::NEVER);
        // Its number may be given out again before the driver looks.
        self.outputs.retain(|output| output.flow() != Some(id));
        self.send_budgets();
    }

    pub(super) fn apply_rules(&mut self, id: FlowId, now: Time) {
        let flow = &mut self.flows[id];
        let mut policy = self.processes[flow.process].policy(&flow.registration, &self.settings);
        flow.share.own_weight = policy.weight;
        if let Some(allotment) = flow.share.allotment {
            let is_capped =
                policy.cap.is_some() || self.settings.control.max_rate < Rate::UNLIMITED;
            policy.weight = allotment.weight_for(policy.weight, is_capped);
            policy.ceiling = allotment.ceiling;
        }
        self.controller.set_policy(id, policy, now);
    }
}

/// A user's word must not aim the daemon's packets at a group, or at this host's own services.
fn is_host_of_same_family(own: IpAddr, peer: IpAddr) -> bool {
    let everyone = peer == IpAddr::from([255; 4]);
    own.is_ipv4() == peer.is_ipv4()
        && !(peer.is_multicast() || peer.is_loopback() || peer.is_unspecified() || everyone)
}
