//! Clients and flows that come and go.

use rocecc_client::memory::{MAX_FLOWS, RING_LEN};
use rocecc_client::protocol::{Answer, Join, Relayed, Update};
use rocecc_client::verbs::Mtu;
use rocecc_client::{self as client, Registration};
use rocecc_core::control::FlowId;
use tokio::sync::oneshot;
use tracing::debug;

use super::clients::{Client, FlowName, Slot, Welcome};
use super::observe::MAX_JOBS;
use super::{ClientId, Engine, Newcomer, Token, calendar};
use crate::history::JobSummary;

impl Engine {
    pub(super) fn join(&mut self, newcomer: Newcomer, answer: oneshot::Sender<Answer>) {
        let Newcomer { client: id, caller, join, memory, doorbell, socket } = newcomer;
        let key = self.clients.vacant_key();
        let watch = || self.waiter.watch_bell(&doorbell, Token::Doorbell(key));
        let vetted = self.vet(&join, caller.uid);
        if let Err(reason) = vetted.and_then(|()| watch().map_err(|error| error.to_string())) {
            return drop(answer.send(Answer::Refused(reason)));
        }
        debug!("{}: job {:?} of user {} joined", self.device, join.job, caller.uid);
        let process = self.host.join(caller.uid, &join.job, join.cc, self.clock.now());
        self.host.set_nccl_version(process, join.nccl);
        let (joined, settings) = (self.host.process(process), self.host.settings());
        let (cc, observe_only) = (joined.cc(settings), joined.is_observed(settings));
        let mut client = Client {
            process,
            workload: self.workloads.enter(&join.job, self.setup.config.max_workload_labels),
            caller,
            memory,
            doorbell,
            socket,
            slots: Vec::new(),
            welcome: Some(Welcome::new(Answer::Welcome { cc, observe_only }, answer)),
            awake: false,
            has_news: false,
        };
        client.write_limits(&self.host);
        self.clients.insert(id, client);
        self.signs.joined.notify_one();
    }

    fn vet(&self, join: &Join, uid: u32) -> Result<(), String> {
        let dilation = self.clock.dilation();
        if (join.dilation / dilation - 1.0).abs() > 1e-9 {
            return Err(format!("the daemon's dilation is {dilation}, not {}", join.dilation));
        }
        let given = self.setup.rules.for_job(&join.job, uid).cc.unwrap_or(self.setup.settings.cc);
        match join.cc {
            Some(name) if !self.setup.config.jobs_choose_cc && name != given => {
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
        if self.departures.len() < MAX_JOBS {
            let summary = JobSummary { ended: Some(calendar()), ..self.summary(&client) };
            self.departures.insert(summary.job, summary);
        }
        client.flows().for_each(|flow| self.forget(flow, client.workload));
        self.host.leave(client.process);
        self.workloads.leave(client.workload);
    }

    pub(super) fn update(&mut self, id: ClientId, update: Update) {
        let Some(key) = self.clients.key_of(id) else {
            return;
        };
        match update {
            Update::Register(slot, qp) => self.register(key, slot, qp, false),
            Update::Resume(slot, qp) => self.register(key, slot, qp, true),
            Update::Offer(Relayed(slot, offer)) => {
                if let Some(flow) = self.clients.get(key).and_then(|client| client.flow(slot)) {
                    self.host.send_offer(flow, offer);
                }
            }
            Update::Paths(slot, report) => {
                if let Some(flow) = self.clients.get(key).and_then(|client| client.flow(slot)) {
                    self.host.on_path_report(flow, report, self.clock.now());
                }
            }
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
            self.read_client(key, RING_LEN as usize, self.clock.now());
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

    fn forget(&mut self, id: FlowId, workload: usize) {
        let waits = self.host.controller().waits(id, self.clock.now());
        self.workloads.retire_flow(workload, waits.unwrap_or_default());
        self.host.deregister(id);
    }

    fn register(&mut self, key: usize, slot: client::FlowId, qp: Registration, is_resumed: bool) {
        self.vacate(key, slot.slot);
        let Some(client) = self.clients.get(key) else {
            return;
        };
        if !is_sound(slot, &qp) || !self.has_room(client, slot) {
            return self.host.refuse_flow(client.process);
        }
        let (owner, traits) =
            ((client.process, FlowName { client: key as u32, slot }), client.memory.traits(slot));
        let address = self.addresses.id_of(qp.port, qp.address(), &self.waiter.poller);
        self.addresses.tell(&mut self.host);
        if let Some(id) =
            self.host.register(owner, (qp, traits), address, is_resumed, self.clock.now())
            && let Some(Client { slots, .. }) = self.clients.get_mut(key)
        {
            let index = slot.slot as usize;
            slots.resize(slots.len().max(index + 1), Slot::default());
            slots[index] = Slot { generation: slot.generation, flow: id as u32 };
        }
    }

    /// A client takes its lowest free slot, but nothing forces it to, and the slots below one in use
    /// take memory too.
    fn has_room(&self, client: &Client, slot: client::FlowId) -> bool {
        let growth = (slot.slot as usize + 1).saturating_sub(client.slots.len());
        let own = self.clients.iter().filter(|other| other.caller.uid == client.caller.uid);
        let max_slots = 2 * self.setup.config.max_flows_per_user.max(MAX_FLOWS as usize);
        growth == 0 || own.map(|other| other.slots.len()).sum::<usize>() + growth <= max_slots
    }

    /// Takes up what the flow's client says of it now.
    pub(super) fn read_traits(&mut self, id: FlowId) {
        let FlowName { client, slot } = self.host.totals(id).name;
        if let Some(client) = self.clients.get(client as usize) {
            self.host.describe(id, client.memory.traits(slot));
        }
    }
}

fn is_sound(slot: client::FlowId, qp: &Registration) -> bool {
    let mtu = u32::try_from(qp.mtu.get()).is_ok_and(|mtu| Mtu::try_from(mtu).is_ok());
    mtu && slot.slot < MAX_FLOWS && slot.generation != 0 && (qp.qpn | qp.peer_qpn) >> 24 == 0
}
