//! Processes and flows that come and go.

use std::net::IpAddr;

use rocecc_client::job_rule::{JobRule, Priority};
use rocecc_client::protocol::{Answer, Join, Update};
use rocecc_client::verbs::Mtu;
use rocecc_client::{self as client, Registration, memory::MAX_FLOWS};
use rocecc_core::cc::Name;
use rocecc_core::control::Interleave;
use rocecc_core::control::interleave::JobKey;
use rocecc_core::control::shares::BACKGROUND_WEIGHT;
use rocecc_core::control::{self, Controller, Exceptions, FlowSpec};
use rocecc_core::pacer::Grant;
use rocecc_core::units::{Bytes, Rate, Span, Time};
use rocecc_core::wire::TrafficClass;
use tokio::sync::oneshot;
use tracing::debug;

use super::clients::{Client, Slot, Welcome};
use super::flows::{Flow, Tally};
use super::shares::FlowShare;
use super::{ClientId, Engine, Newcomer, Setup, Token};

/// The window, in chunks, of a flow that the loop has not seen yet.
const STARTING_CHUNKS: u64 = 2;

impl Engine {
    pub(super) fn join(&mut self, newcomer: Newcomer, answer: oneshot::Sender<Answer>) {
        let Newcomer { client: id, caller, join, memory, doorbell, socket } = newcomer;
        let (key, now) = (self.clients.vacant_key(), self.clock.now());
        let rule = self.setup.policy.for_job(&join.job, caller.uid);
        let watch = || self.waiter.watch_bell(&doorbell, Token::Doorbell(key));
        if let Err(reason) =
            self.vet(&join, &rule).and_then(|()| watch().map_err(|error| error.to_string()))
        {
            return drop(answer.send(Answer::Refused(reason)));
        }
        debug!("{}: job {:?} of user {} joined", self.device, join.job, caller.uid);
        let config = &self.setup.config;
        // Two users' jobs are never one job, whatever they call themselves.
        let full_name = format!("{}/{}", caller.uid, join.job);
        let mut client = Client {
            job: self.controller.join(&full_name, now),
            job_key: JobKey::of(&full_name).get(),
            rule,
            workload: self.workloads.enter(&join.job, config.max_workload_labels),
            caller,
            join,
            memory,
            doorbell,
            socket,
            slots: Vec::new(),
            class: None,
            welcome: None,
            awake: false,
            has_news: false,
            has_refused_flows: false,
        };
        let (cc, observe_only) = (client.cc(&self.setup), client.is_observed(&self.setup));
        client.welcome = Some(Welcome::new(Answer::Welcome { cc, observe_only }, answer));
        write_header(&client, &self.setup, self.controller.settings().chunk);
        // Its first QP connects right after the welcome, so the class must be chosen by then.
        if config.interleave != Interleave::Priority || observe_only {
            client.send_welcome();
        }
        self.clients.insert(id, client);
        if self.beat_at == Time::NEVER {
            self.beat_at = now;
        }
    }

    fn vet(&self, join: &Join, rule: &JobRule) -> Result<(), String> {
        let dilation = self.clock.dilation();
        if (join.dilation / dilation - 1.0).abs() > 1e-9 {
            return Err(format!("the daemon's dilation is {dilation}, not {}", join.dilation));
        }
        match join.cc {
            Some(name)
                if !self.setup.config.jobs_choose_cc
                    && name != rule.cc.unwrap_or(self.setup.settings.cc) =>
            {
                Err(format!("{name} was asked for, but the config has jobs_choose_cc = false"))
            }
            Some(name) => self.available().allow(name),
            None => Ok(()),
        }
    }

    pub(super) fn leave(&mut self, id: ClientId) {
        self.catch_up(id);
        let Some(client) = self.clients.remove(id) else {
            return;
        };
        // The client may keep its copy of the doorbell open, and that would keep it watched.
        let _ = self.waiter.poller.delete(&client.doorbell);
        client.flows().for_each(|flow| self.forget(flow, client.workload));
        self.controller.leave(client.job);
        self.workloads.leave(client.workload);
    }

    pub(super) fn update(&mut self, id: ClientId, update: Update) {
        let Some(key) = self.clients.key_of(id) else {
            return;
        };
        match update {
            Update::Register(slot, qp) => self.register(key, slot, qp, false),
            Update::Resume(slot, qp) => self.register(key, slot, qp, true),
            Update::Deregister(slot) => {
                self.catch_up(id);
                if self.clients.get_mut(key).is_some_and(|client| client.flow(slot).is_some()) {
                    self.vacate(key, slot.slot);
                }
            }
        }
    }

    /// Counts a client's last reports before their flow goes.
    fn catch_up(&mut self, id: ClientId) {
        if let Some(key) = self.clients.key_of(id) {
            self.read_client(key, client::memory::RING_LEN as usize, self.clock.now());
        }
    }

    fn vacate(&mut self, key: usize, slot: u32) {
        if let Some(Client { slots, workload, .. }) = self.clients.get_mut(key)
            && let Some(Slot { generation: 1.., flow }) =
                slots.get_mut(slot as usize).map(std::mem::take)
        {
            while slots.pop_if(|slot| slot.generation == 0).is_some() {}
            if slots.len() < slots.capacity() / 4 {
                slots.shrink_to_fit();
            }
            let workload = *workload;
            self.forget(flow as usize, workload);
        }
    }

    fn forget(&mut self, id: control::FlowId, workload: usize) {
        let waits = self.controller.waits(id, self.clock.now());
        self.workloads.retire_flow(workload, waits.unwrap_or_default());
        self.controller.remove(id);
        self.steering.remove(id);
        self.ordered.retain(|&other| other != id);
        self.flows.remove(id);
        self.held.set(id, Time::NEVER);
    }

    fn register(&mut self, key: usize, slot: client::FlowId, qp: Registration, resumed: bool) {
        self.vacate(key, slot.slot);
        let is_accepted = is_sound(slot, &qp) && self.has_room(key, slot);
        let Some(client) = self.clients.get_mut(key) else {
            return;
        };
        let uid = client.caller.uid;
        if !is_accepted {
            // A grant in the flow's own slot would cost a page that no quota counts.
            self.stats.refused_flows += 1;
            client.has_refused_flows = true;
            write_header(client, &self.setup, self.controller.settings().chunk);
            return self.clients.note_news(key);
        }
        let (own, peer) = (qp.address(), qp.peer_address());
        let site = is_host_of_same_family(own, peer)
            .then(|| self.sites.site_of(qp.port, own, &self.waiter.poller))
            .flatten();
        let (policy, now) = (policy_for(client, &qp, &self.setup), self.clock.now());
        let spec = FlowSpec { job: client.job, peer, mtu: qp.mtu, cc: client.own_cc(), policy };
        let id = self.controller.add_for(uid, spec, now);
        let index = slot.slot as usize;
        client.slots.resize(client.slots.len().max(index + 1), Slot::default());
        client.slots[index] = Slot { generation: slot.generation, flow: id as u32 };
        let flow = Flow {
            registration: qp,
            traits: client.memory.traits(slot),
            uid,
            site,
            registered_at: now,
            moves: 0,
            sources: Default::default(),
            share: FlowShare::new(policy.weight),
        };
        if client.rule.observe_only.is_some() {
            self.controller.set_exceptions(id, client.own_cc(), exceptions_for(client, &flow), now);
        }
        let tally = Tally {
            client: key as u32,
            slot,
            resumed,
            sent: Bytes::ZERO,
            acked: Bytes::ZERO,
            throttled: Span::ZERO,
            late_samples: 0,
            reported_at: Time::ZERO,
        };
        self.flows.insert(id, flow, tally);
        self.adopt_path(id);
        self.announce_pairing(id);
    }

    /// Whether the client's user may have one more flow, in this slot. A client takes its lowest
    /// free slot, but nothing forces it to, and the slots below one in use take memory too.
    fn has_room(&self, key: usize, slot: client::FlowId) -> bool {
        let Some(client) = self.clients.get(key) else {
            return false;
        };
        let (uid, max_flows) = (client.caller.uid, self.setup.config.max_flows_per_user);
        let growth = (slot.slot as usize + 1).saturating_sub(client.slots.len());
        let slots_held = || {
            let own = self.clients.iter().filter(|other| other.caller.uid == uid);
            own.map(|other| other.slots.len()).sum::<usize>()
        };
        let max_slots = max_flows.max(MAX_FLOWS as usize).saturating_mul(2);
        self.flows.held_by(uid) < max_flows && (growth == 0 || slots_held() + growth <= max_slots)
    }

    /// Applies a new setup to the clients that are there.
    pub(super) fn refresh_clients(&mut self) {
        let now = self.clock.now();
        for client in self.clients.iter_mut() {
            client.rule = self.setup.policy.for_job(&client.join.job, client.caller.uid);
            write_header(client, &self.setup, self.controller.settings().chunk);
            for id in client.flows() {
                apply_rules(
                    &mut self.controller,
                    client,
                    (id, &mut self.flows[id]),
                    &self.setup,
                    now,
                );
            }
        }
        let flows: Vec<_> = self.clients.iter().flat_map(Client::flows).collect();
        flows.into_iter().for_each(|id| self.read_traits(id));
        self.clients.note_news_for_all();
    }
}

/// Writes what holds for the whole connection. When only observing, that is nothing at all.
pub(super) fn write_header(client: &Client, setup: &Setup, chunk: Bytes) {
    let Setup { config, settings, link_rate, .. } = setup;
    let (mut starting, mut cap, mut class) = (Grant::unlimited(*link_rate), Rate::UNLIMITED, None);
    let is_enforcing = !client.is_observed(setup);
    if is_enforcing {
        starting.chunk = chunk;
        if client.cc(setup) != Name::None {
            starting.window = chunk * STARTING_CHUNKS;
        }
        cap = settings.max_rate.0;
        let chosen = client.class.filter(|_| config.interleave == Interleave::Priority);
        class = client.rule.class.and_then(|class| class.get()).or(chosen).or(config.traffic_class);
    }
    // A refused flow never gets a grant of its own, and must run unpaced.
    client.memory.set_starting_grant(if client.has_refused_flows {
        Grant::UNLIMITED
    } else {
        starting
    });
    client.memory.set_cap(cap);
    client.memory.set_paths(if is_enforcing { setup.paths } else { Default::default() });
    client.memory.set_traffic_class(class);
    let default_class = setup.default_traffic_class.get().filter(|_| is_enforcing);
    client.memory.set_default_traffic_class(default_class);
}

pub(super) fn apply_rules(
    controller: &mut Controller,
    client: &Client,
    (id, flow): (control::FlowId, &mut Flow),
    setup: &Setup,
    now: Time,
) {
    let mut policy = policy_for(client, &flow.registration, setup);
    flow.share.own_weight = policy.weight;
    if let Some(allotment) = flow.share.allotment {
        let is_capped = policy.cap.is_some() || setup.settings.max_rate.0 < Rate::UNLIMITED;
        policy.weight = allotment.weight_for(policy.weight, is_capped);
    }
    controller.set_policy(id, policy, now);
    controller.set_exceptions(id, client.own_cc(), exceptions_for(client, flow), now);
}

/// What holds until the flow's receiver allots it something else.
fn policy_for(client: &Client, qp: &Registration, setup: &Setup) -> control::Policy {
    let mut policy =
        setup.policy.judge(&client.join.job, client.caller.uid, TrafficClass(qp.traffic_class));
    if client.rule.priority == Some(Priority::Background) {
        policy.weight *= BACKGROUND_WEIGHT;
    }
    policy
}

fn exceptions_for(client: &Client, flow: &Flow) -> Exceptions {
    let ceiling = flow.share.allotment.map_or(Rate::UNLIMITED, |allotment| allotment.ceiling);
    Exceptions { observe_only: client.rule.observe_only, ceiling }
}

fn is_sound(slot: client::FlowId, qp: &Registration) -> bool {
    let mtu = u32::try_from(qp.mtu.get()).is_ok_and(|mtu| Mtu::try_from(mtu).is_ok());
    mtu && slot.slot < MAX_FLOWS && slot.generation != 0 && (qp.qpn | qp.peer_qpn) >> 24 == 0
}

/// A user's word must not aim the daemon's packets at a group, or at this host's own services.
fn is_host_of_same_family(own: IpAddr, peer: IpAddr) -> bool {
    let everyone = peer == IpAddr::from([255; 4]);
    own.is_ipv4() == peer.is_ipv4()
        && !(peer.is_multicast() || peer.is_loopback() || peer.is_unspecified() || everyone)
}
