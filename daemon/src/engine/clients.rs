//! The connected processes, and which of them the loop must poll.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use nix::sys::socket::{MsgFlags, send};
use rocecc_client as client;
use rocecc_client::memory::DaemonMemory;
use rocecc_client::protocol::Relayed;
use rocecc_client::protocol::{Answer, line};
use rocecc_core::control::FlowId;
use rocecc_core::host::{Host, ProcessId};
use rocecc_core::pacer::Grant;
use rocecc_core::units::Bytes;
use slab::Slab;
use tokio::sync::oneshot;

use super::ClientId;
use crate::tenants::Caller;

/// Heartbeats for which a welcome may wait for its job's traffic class.
const WELCOME_BEATS: u8 = 4;

/// What a slot of shared memory holds. Generation 0 is a free one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Slot {
    pub generation: u32,
    pub flow: u32,
}

/// A flow's client by its key, and the flow's place in that client's memory.
#[derive(Clone, Copy, Debug)]
pub struct FlowName {
    pub client: u32,
    pub slot: client::FlowId,
}

pub struct Client {
    pub caller: Caller,
    pub process: ProcessId,
    pub workload: usize,
    pub memory: DaemonMemory,
    pub doorbell: OwnedFd,
    pub socket: OwnedFd,
    pub slots: Vec<Slot>,
    pub welcome: Option<Welcome>,
    /// Its ring is being watched, so it rings no doorbell.
    pub awake: bool,
    pub has_news: bool,
}

/// An answer that is not sent yet.
pub struct Welcome {
    answer: Answer,
    to: oneshot::Sender<Answer>,
    beats: u8,
}

impl Welcome {
    pub fn new(answer: Answer, to: oneshot::Sender<Answer>) -> Self {
        Self { answer, to, beats: 0 }
    }
}

impl Client {
    /// Writes what holds for the whole connection. Its first QP connects right after the welcome,
    /// so that waits until the class is chosen.
    pub fn write_limits(&mut self, host: &Host<FlowName>) {
        let process = host.process(self.process);
        self.memory.set_limits(&process.limits(host.settings()));
        if !process.awaits_class(host.settings()) {
            self.send_welcome();
        }
    }

    #[inline]
    pub fn flow(&self, slot: client::FlowId) -> Option<FlowId> {
        let held = self.slots.get(slot.slot as usize)?;
        (held.generation == slot.generation && slot.generation != 0).then_some(held.flow as FlowId)
    }

    pub fn flows(&self) -> impl Iterator<Item = FlowId> {
        self.slots.iter().filter(|slot| slot.generation != 0).map(|slot| slot.flow as FlowId)
    }

    pub fn relay(&self, offer: &Relayed) {
        self.send(&line(offer));
    }

    /// A socket that is full has rung already, and a lost offer is sent again.
    fn send(&self, line: &[u8]) {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        let _ = send(self.socket.as_raw_fd(), line, flags);
    }

    fn send_welcome(&mut self) {
        if let Some(Welcome { answer, to, .. }) = self.welcome.take() {
            let _ = to.send(answer);
        }
    }
}

#[derive(Default)]
pub struct Clients {
    by_key: Slab<Client>,
    by_id: HashMap<ClientId, usize>,
    /// Only these are polled, so that idle processes cost nothing.
    pub awake: Vec<usize>,
    with_news: Vec<usize>,
    /// When doorbells were rung, by their clients' account.
    rings: Vec<Duration>,
}

impl Clients {
    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn key_of_process(&self, process: ProcessId) -> Option<usize> {
        self.by_key.iter().find(|(_, client)| client.process == process).map(|(key, _)| key)
    }

    pub fn keys(&self) -> Vec<usize> {
        self.by_key.iter().map(|(key, _)| key).collect()
    }

    /// The key that the next client will get.
    pub fn vacant_key(&self) -> usize {
        self.by_key.vacant_key()
    }

    pub fn insert(&mut self, id: ClientId, client: Client) {
        let key = self.by_key.insert(client);
        self.by_id.insert(id, key);
        self.watch(key);
    }

    pub fn remove(&mut self, id: ClientId) -> Option<Client> {
        let key = self.by_id.remove(&id)?;
        self.awake.retain(|&other| other != key);
        self.by_key.try_remove(key)
    }

    pub fn key_of(&self, id: ClientId) -> Option<usize> {
        self.by_id.get(&id).copied()
    }

    pub fn get(&self, key: usize) -> Option<&Client> {
        self.by_key.get(key)
    }

    #[inline]
    pub fn get_mut(&mut self, key: usize) -> Option<&mut Client> {
        self.by_key.get_mut(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Client> {
        self.by_key.iter().map(|(_, client)| client)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Client> {
        self.by_key.iter_mut().map(|(_, client)| client)
    }

    /// The client rang its doorbell.
    pub fn wake(&mut self, key: usize) {
        if let Some(client) = self.by_key.get(key)
            && !client.awake
        {
            self.rings.push(client.memory.rung_at());
            self.watch(key);
        }
    }

    #[inline]
    pub fn have_reports(&self) -> bool {
        let awake = self.awake.iter().filter_map(|&key| self.by_key.get(key));
        awake.fold(false, |any, client| any | client.memory.has_reports())
    }

    pub fn watch(&mut self, key: usize) {
        if let Some(client) = self.by_key.get_mut(key)
            && !std::mem::replace(&mut client.awake, true)
        {
            self.awake.push(key);
        }
    }

    pub fn pop_ring(&mut self) -> Option<Duration> {
        self.rings.pop()
    }

    /// Asks each watched client for its doorbell. False if one has reports waiting.
    pub fn prepare_to_sleep(&mut self) -> bool {
        self.awake.retain(|&key| {
            self.by_key.get_mut(key).is_some_and(|client| {
                client.awake = client.memory.has_reports() || !client.memory.prepare_to_sleep();
                client.awake
            })
        });
        self.awake.is_empty()
    }

    /// `in_flight` is as of the flow's last report.
    #[inline]
    pub fn grant(&mut self, key: usize, slot: client::FlowId, grant: Grant, in_flight: Bytes) {
        if let Some(client) = self.get_mut(key) {
            let is_news = !client.has_news
                && client.memory.grant(slot).is_none_or(|before| {
                    // A report that waits may have emptied the window.
                    let in_flight =
                        if client.memory.has_reports() { Bytes::ZERO } else { in_flight };
                    lets_more_go(&before, &grant, in_flight)
                });
            client.memory.set_grant(slot, grant);
            if is_news {
                self.note_news(key);
            }
        }
    }

    #[inline]
    pub fn note_news(&mut self, key: usize) {
        if let Some(client) = self.by_key.get_mut(key)
            && !std::mem::replace(&mut client.has_news, true)
        {
            self.with_news.push(key);
        }
    }

    /// Ends a batch of grants, and wakes the clients that sleep waiting for one. Returns how many.
    #[inline]
    pub fn ring_doorbells(&mut self) -> u64 {
        let mut rung = 0;
        while let Some(key) = self.with_news.pop() {
            let Some(client) = self.by_key.get_mut(key) else {
                continue;
            };
            client.has_news = false;
            if client.memory.announce_changes() {
                client.send(b"\n");
                rung += 1;
            }
        }
        rung
    }

    pub fn beat(&mut self, count: u64) {
        for client in self.iter_mut() {
            client.memory.beat(count);
            match &mut client.welcome {
                Some(welcome) if welcome.beats < WELCOME_BEATS => welcome.beats += 1,
                _ => client.send_welcome(),
            }
        }
    }
}

/// Whether a flow that `before` held back could send sooner under `after`, by enough to be worth a
/// wake-up. Its process reads its limits anyway at each completion and each timer. Limits are
/// compared on a fixed scale of steps, so that many small gains add up to one that counts.
#[inline]
fn lets_more_go(before: &Grant, after: &Grant, in_flight: Bytes) -> bool {
    // The exponent and four bits more: steps of 3 to 6%.
    let step = |value: f64| value.to_bits() >> (f64::MANTISSA_DIGITS - 5);
    let gains = step(after.rate.as_bps()) > step(before.rate.as_bps())
        || step(after.window.as_f64()) > step(before.window.as_f64());
    after.not_before < before.not_before || gains && in_flight < after.window
}
