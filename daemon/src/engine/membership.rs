//! Processes and flows that come and go.

use std::net::IpAddr;

use rocecc::cc::Name;
use rocecc::client::protocol::{Answer, Join, Update};
use rocecc::client::{self, Registration, memory::MAX_FLOWS};
use rocecc::control::{self, FlowSpec};
use rocecc::pacer::Grant;
use rocecc::scenario::Interleave;
use rocecc::units::{Bytes, Rate, Span, Time};
use rocecc::verbs::Mtu;
use rocecc::wire::TrafficClass;
use tokio::sync::oneshot;
use tracing::debug;

use super::clients::{Client, Slot, Welcome};
use super::flows::{Flow, Tally};
use super::{ClientId, Engine, Newcomer, Setup, Token};

/// The window, in chunks, of a flow that the loop has not seen yet.
const STARTING_CHUNKS: u64 = 2;

impl Engine {
    pub(super) fn join(&mut self, newcomer: Newcomer, answer: oneshot::Sender<Answer>) {
        let Newcomer { client: id, caller, join, memory, doorbell, socket } = newcomer;
        let (place, now) = (self.clients.free_place(), self.clock.now());
        let watch = || self.waiter.watch_bell(&doorbell, Token::Doorbell(place));
        if let Err(reason) =
            self.vet(&join).and_then(|()| watch().map_err(|error| error.to_string()))
        {
            return drop(answer.send(Answer::Refused(reason)));
        }
        debug!("{}: job {:?} of user {} joined", self.device, join.job, caller.uid);
        let Setup { config, settings, .. } = &*self.setup;
        let welcome = Answer::Welcome {
            cc: join.cc.unwrap_or(settings.cc),
            observe_only: settings.observe_only,
        };
        let mut client = Client {
            // Two users' jobs are never one job, whatever they call themselves.
            job: self.controller.join(&format!("{}/{}", caller.uid, join.job), now),
            workload: self.workloads.enter(&join.job, config.max_workload_labels),
            caller,
            join,
            memory,
            doorbell,
            socket,
            slots: Vec::new(),
            class: None,
            welcome: Some(Welcome::new(welcome, answer)),
            awake: false,
            has_news: false,
        };
        write_header(&client, &self.setup, self.controller.settings().chunk);
        // Its first QP connects right after the welcome, so the class must be chosen by then.
        if config.interleave != Interleave::Priority || settings.observe_only {
            client.send_welcome();
        }
        self.clients.insert(id, place, client);
        if self.beat_at == Time::NEVER {
            self.beat_at = now;
        }
    }

    fn vet(&self, join: &Join) -> Result<(), String> {
        let dilation = self.clock.dilation();
        if (join.dilation / dilation - 1.0).abs() > 1e-9 {
            return Err(format!("the daemon's dilation is {dilation}, not {}", join.dilation));
        }
        match join.cc {
            Some(name) if !self.setup.config.jobs_choose_cc && name != self.setup.settings.cc => {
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
        client.flows().for_each(|flow| self.forget(flow));
        self.controller.leave(client.job);
        self.workloads.leave(client.workload);
    }

    pub(super) fn update(&mut self, id: ClientId, update: Update) {
        let Some(place) = self.clients.place_of(id) else {
            return;
        };
        match update {
            Update::Register(slot, qp) => self.register(place, slot, qp, false),
            Update::Resume(slot, qp) => self.register(place, slot, qp, true),
            Update::Deregister(slot) => {
                self.catch_up(id);
                if self.clients.get_mut(place).is_some_and(|client| client.flow(slot).is_some()) {
                    self.vacate(place, slot.slot);
                }
            }
        }
    }

    /// Counts a client's last reports before their flow goes.
    fn catch_up(&mut self, id: ClientId) {
        if let Some(place) = self.clients.place_of(id) {
            self.read_client(place, client::memory::RING_LEN as usize, self.clock.now());
        }
    }

    fn vacate(&mut self, place: usize, slot: u32) {
        let held =
            self.clients.get_mut(place).and_then(|client| client.slots.get_mut(slot as usize));
        if let Some(Slot { generation: 1.., flow }) = held.map(std::mem::take) {
            self.forget(flow as usize);
        }
    }

    fn forget(&mut self, id: control::FlowId) {
        self.controller.remove(id);
        self.flows.remove(id);
        self.held.set(id, Time::NEVER);
    }

    fn register(&mut self, place: usize, slot: client::FlowId, qp: Registration, resumed: bool) {
        self.vacate(place, slot.slot);
        let Some(client) = self.clients.get_mut(place) else {
            return;
        };
        let uid = client.caller.uid;
        if !is_sound(slot, &qp) || self.flows.held_by(uid) >= self.setup.config.max_flows_per_user {
            self.stats.refused_flows += 1;
            return self.clients.grant(place, slot, Grant::UNLIMITED);
        }
        let (own, peer) = (qp.address(), qp.peer_address());
        let site = is_host_of_same_family(own, peer)
            .then(|| self.sites.site_of(qp.port, own, &self.waiter.poller))
            .flatten();
        let (policy, now) = (policy_for(client, &qp, &self.setup), self.clock.now());
        let spec = FlowSpec { job: client.job, peer, mtu: qp.mtu, cc: client.join.cc, policy };
        let id = self.controller.add_for(uid, spec, now);
        let index = slot.slot as usize;
        client.slots.resize(client.slots.len().max(index + 1), Slot::default());
        client.slots[index] = Slot { generation: slot.generation, flow: id as u32 };
        let flow =
            Flow { registration: qp, uid, site, registered_at: now, sources: Default::default() };
        let tally = Tally {
            client: place as u32,
            slot,
            resumed,
            sent: Bytes::ZERO,
            acked: Bytes::ZERO,
            throttled: Span::ZERO,
            late_samples: 0,
            reported_at: Time::ZERO,
        };
        self.flows.insert(id, flow, tally);
    }

    /// Applies a new setup to the clients that are there.
    pub(super) fn refresh_clients(&mut self) {
        let now = self.clock.now();
        for client in self.clients.iter() {
            write_header(client, &self.setup, self.controller.settings().chunk);
            for id in client.flows() {
                let policy = policy_for(client, &self.flows[id].registration, &self.setup);
                self.controller.set_policy(id, policy, now);
            }
        }
        self.clients.note_news_for_all();
    }
}

/// Writes what holds for the whole connection. When only observing, that is nothing at all.
pub(super) fn write_header(client: &Client, setup: &Setup, chunk: Bytes) {
    let Setup { config, settings, link_rate, .. } = setup;
    let (mut starting, mut cap, mut class) = (Grant::unlimited(*link_rate), Rate::UNLIMITED, None);
    if !settings.observe_only {
        starting.chunk = chunk;
        if client.join.cc.unwrap_or(settings.cc) != Name::None {
            starting.window = chunk * STARTING_CHUNKS;
        }
        cap = settings.max_rate.0;
        let chosen = client.class.filter(|_| config.interleave == Interleave::Priority);
        class = chosen.or(config.traffic_class);
    }
    client.memory.set_starting_grant(starting);
    client.memory.set_cap(cap);
    client.memory.set_traffic_class(class);
}

fn policy_for(client: &Client, qp: &Registration, setup: &Setup) -> control::Policy {
    setup.policy.judge(&client.join.job, client.caller.uid, TrafficClass(qp.traffic_class))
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
