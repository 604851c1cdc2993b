//! A client's part in [steering](rocecc_core::paths): it offers its flows, and takes the daemon's labels.

use std::time::Duration;

use super::Client;
use super::memory::MAX_FLOWS;
use super::protocol::{FlowId, PathState, Traits};
use rocecc_core::paths::{Label, Mode};

/// A QP waits no longer than this for its first path, and checks for it this often.
const PLACEMENT_WAIT: Duration = Duration::from_millis(200);
const PLACEMENT_CHECK: Duration = Duration::from_micros(100);

/// Waits until `order` gives a label, or says that none will come.
pub fn await_placement(mut order: impl FnMut() -> Option<Option<Label>>) -> Option<Label> {
    let give_up = crate::clock::monotonic() + PLACEMENT_WAIT;
    loop {
        match order()? {
            None if crate::clock::monotonic() < give_up => std::thread::sleep(PLACEMENT_CHECK),
            label => return label,
        }
    }
}

impl Client {
    /// How a QP that is about to connect begins, if its program `chose_label` or not.
    pub fn first_path_state(&self, chose_label: bool) -> PathState {
        let paths = self.live_memory().map(|memory| memory.paths()).unwrap_or_default();
        match paths.mode {
            _ if chose_label && !paths.replace_labels => PathState::Own,
            Mode::Off => PathState::Movable,
            _ => PathState::Placing,
        }
    }

    /// The label that the daemon wants the flow to have. `None` if no daemon can say.
    pub fn order(&self, id: FlowId) -> Option<Option<Label>> {
        self.live_memory().filter(|_| id.slot < MAX_FLOWS).map(|memory| memory.order(id))
    }

    /// True, once, if some flow may have a new [`order`](Self::order).
    #[inline]
    pub fn has_new_orders(&mut self) -> bool {
        let count = self.live_memory().map_or(0, |memory| memory.orders());
        std::mem::replace(&mut self.orders_seen, count) != count
    }

    /// The label that a connected flow is to move to.
    pub fn pending_move(&self, id: FlowId, traits: Traits) -> Option<Label> {
        self.order(id)?
            .filter(|&label| traits.path == PathState::Movable && traits.label != Some(label))
    }
}
