//! A client's own record of its flows, which outlives any one daemon.

use slab::Slab;

use super::protocol::{FlowId, Registration, Traits};
use rocecc_core::pacer::Grant;

pub(super) struct Flow {
    pub id: FlowId,
    pub registration: Registration,
    pub traits: Traits,
    /// The last grant that a daemon gave.
    pub grant: Option<Grant>,
}

#[derive(Default)]
pub(super) struct Flows {
    /// By slot.
    slots: Slab<Flow>,
    last_generation: u32,
}

impl Flows {
    pub fn insert(&mut self, registration: Registration) -> FlowId {
        self.last_generation = self.last_generation.checked_add(1).unwrap_or(1);
        let id = FlowId { slot: self.slots.vacant_key() as u32, generation: self.last_generation };
        self.slots.insert(Flow { id, registration, traits: Traits::default(), grant: None });
        id
    }

    /// False if there is no such flow.
    pub fn remove(&mut self, id: FlowId) -> bool {
        self.get_mut(id).is_some() && self.slots.try_remove(id.slot as usize).is_some()
    }

    #[inline]
    pub fn get_mut(&mut self, id: FlowId) -> Option<&mut Flow> {
        self.slots.get_mut(id.slot as usize).filter(|flow| flow.id == id)
    }

    pub fn forget_grants(&mut self) {
        self.slots.iter_mut().for_each(|(_, flow)| flow.grant = None);
    }

    pub fn iter(&self) -> impl Iterator<Item = &Flow> {
        self.slots.iter().map(|(_, flow)| flow)
    }
}
