//! Shared memory is written only when something changes, so a stray write in a client would stand
//! for good, and could stall its job. Each heartbeat puts some of it right.

use super::Engine;
use rocecc_client as client;
use rocecc_core::control::FlowId;
use rocecc_core::units::Bytes;

/// Of each client. More would show in an idle daemon's CPU.
const SLOTS_PER_BEAT: usize = 16;

impl Engine {
    pub(super) fn mend_memories(&mut self) {
        for key in self.clients.keys() {
            let Some(client) = self.clients.get_mut(key) else {
                continue;
            };
            client.write_limits(&self.host);
            client.memory.mend_ring();
            let count = client.slots.len();
            if client.memory.has_reports() {
                self.clients.watch(key);
            }
            let first = (self.heartbeats as usize).wrapping_mul(SLOTS_PER_BEAT);
            for step in 0..count.min(SLOTS_PER_BEAT) {
                self.mend_slot(key, first.wrapping_add(step) % count);
            }
        }
    }

    fn mend_slot(&mut self, key: usize, index: usize) -> Option<()> {
        let held = self.clients.get_mut(key)?.slots[index];
        let slot = client::FlowId { slot: index as u32, generation: held.generation };
        let grant =
            self.host.controller().granted(held.flow as FlowId).filter(|_| held.generation != 0)?;
        self.clients.grant(key, slot, grant, Bytes::ZERO);
        // A flow that only answers probes has no other occasion for this.
        self.read_traits(held.flow as FlowId);
        Some(())
    }
}
