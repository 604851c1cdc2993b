//! A client's own record of its flows, which outlives any one daemon.

use super::protocol::{FlowId, Registration};
use crate::pacer::Grant;

pub(super) struct Flow {
    pub id: FlowId,
    pub registration: Registration,
    /// The last grant that a daemon gave.
    pub grant: Option<Grant>,
}

#[derive(Default)]
pub(super) struct Flows {
    slots: Vec<Option<Flow>>,
    /// The last user of each free slot.
    free: Vec<FlowId>,
}

impl Flows {
    pub fn insert(&mut self, registration: Registration) -> FlowId {
        let last = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            FlowId { slot: self.slots.len() as u32 - 1, generation: 0 }
        });
        let id = FlowId { generation: last.generation.checked_add(1).unwrap_or(1), ..last };
        self.slots[id.slot as usize] = Some(Flow { id, registration, grant: None });
        id
    }

    /// False if there is no such flow.
    pub fn remove(&mut self, id: FlowId) -> bool {
        let found = self.get_mut(id).is_some();
        if found {
            self.slots[id.slot as usize] = None;
            self.free.push(id);
        }
        found
    }

    #[inline]
    pub fn get_mut(&mut self, id: FlowId) -> Option<&mut Flow> {
        self.slots.get_mut(id.slot as usize)?.as_mut().filter(|flow| flow.id == id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Flow> {
        self.slots.iter().flatten()
    }
}
