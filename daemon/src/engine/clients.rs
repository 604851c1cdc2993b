//! The connected processes, and which of them the loop must look at.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use nix::sys::socket::{MsgFlags, send};
use rocecc::client;
use rocecc::client::memory::DaemonMemory;
use rocecc::client::protocol::{Answer, Join};
use rocecc::control::FlowId;
use rocecc::control::interleave::JobId;
use rocecc::pacer::Grant;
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

pub struct Client {
    pub caller: Caller,
    pub join: Join,
    pub job: JobId,
    pub workload: usize,
    pub memory: DaemonMemory,
    pub doorbell: OwnedFd,
    pub socket: OwnedFd,
    pub slots: Vec<Slot>,
    /// The class that interleaving chose for its job.
    pub class: Option<u8>,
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
    #[inline]
    pub fn flow(&self, slot: client::FlowId) -> Option<FlowId> {
        let held = self.slots.get(slot.slot as usize)?;
        (held.generation == slot.generation && slot.generation != 0).then_some(held.flow as FlowId)
    }

    pub fn flows(&self) -> impl Iterator<Item = FlowId> {
        self.slots.iter().filter(|slot| slot.generation != 0).map(|slot| slot.flow as FlowId)
    }

    pub fn send_welcome(&mut self) {
        if let Some(Welcome { answer, to, .. }) = self.welcome.take() {
            let _ = to.send(answer);
        }
    }
}

#[derive(Default)]
pub struct Clients {
    places: Vec<Option<Client>>,
    by_id: HashMap<ClientId, usize>,
    /// Only these are looked at, so that idle processes cost nothing.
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

    /// One more than the highest place that has been used.
    pub fn places(&self) -> usize {
        self.places.len()
    }

    pub fn free_place(&self) -> usize {
        self.places.iter().position(Option::is_none).unwrap_or(self.places.len())
    }

    pub fn insert(&mut self, id: ClientId, place: usize, client: Client) {
        if place == self.places.len() {
            self.places.push(None);
        }
        self.places[place] = Some(client);
        self.by_id.insert(id, place);
        self.watch(place);
    }

    pub fn remove(&mut self, id: ClientId) -> Option<Client> {
        let place = self.by_id.remove(&id)?;
        self.awake.retain(|&other| other != place);
        self.places[place].take()
    }

    pub fn place_of(&self, id: ClientId) -> Option<usize> {
        self.by_id.get(&id).copied()
    }

    #[inline]
    pub fn get_mut(&mut self, place: usize) -> Option<&mut Client> {
        self.places.get_mut(place)?.as_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Client> {
        self.places.iter().flatten()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Client> {
        self.places.iter_mut().flatten()
    }

    /// The client rang its doorbell.
    pub fn wake(&mut self, place: usize) {
        if let Some(Some(client)) = self.places.get(place)
            && !client.awake
        {
            self.rings.push(client.memory.rung_at());
            self.watch(place);
        }
    }

    pub fn wake_all(&mut self) {
        self.rings.clear();
        if self.awake.len() < self.len() {
            (0..self.places.len()).for_each(|place| self.watch(place));
        }
    }

    /// Returns once a ring has a report, or after looking at rings so many times.
    #[inline]
    pub fn await_reports(&self, looks: usize) {
        let awake = self.awake.iter().filter_map(|&place| self.places[place].as_ref());
        awake.cycle().take(looks).find(|client| client.memory.has_reports());
    }

    pub fn watch(&mut self, place: usize) {
        if let Some(client) = &mut self.places[place]
            && !std::mem::replace(&mut client.awake, true)
        {
            self.awake.push(place);
        }
    }

    pub fn take_rings(&mut self) -> impl Iterator<Item = Duration> {
        self.rings.drain(..)
    }

    /// Asks each watched client for its doorbell. False if one has reports waiting.
    pub fn prepare_to_sleep(&mut self) -> bool {
        self.awake.retain(|&place| {
            self.places[place].as_mut().is_some_and(|client| {
                client.awake = client.memory.has_reports() || !client.memory.prepare_to_sleep();
                client.awake
            })
        });
        self.awake.is_empty()
    }

    #[inline]
    pub fn grant(&mut self, place: usize, slot: client::FlowId, grant: Grant) {
        if let Some(client) = self.get_mut(place) {
            let is_news = !client.has_news
                && client.memory.grant(slot).is_none_or(|before| grant.loosens(&before));
            client.memory.set_grant(slot, grant);
            if is_news {
                self.note_news(place);
            }
        }
    }

    #[inline]
    fn note_news(&mut self, place: usize) {
        if let Some(client) = &mut self.places[place]
            && !std::mem::replace(&mut client.has_news, true)
        {
            self.with_news.push(place);
        }
    }

    pub fn note_news_for_all(&mut self) {
        (0..self.places.len()).for_each(|place| self.note_news(place));
    }

    /// Ends a batch of grants, and wakes the clients that sleep waiting for one.
    #[inline]
    pub fn ring_doorbells(&mut self) {
        while let Some(place) = self.with_news.pop() {
            let Some(client) = &mut self.places[place] else {
                continue;
            };
            client.has_news = false;
            if client.memory.announce_changes() {
                // A socket that is full has rung already.
                let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
                let _ = send(client.socket.as_raw_fd(), b"\n", flags);
            }
        }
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
