//! Ways in which one flow departs from its device's settings.

use super::{Controller, FlowId};
use crate::cc::Name;
use crate::units::{Rate, Time};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Exceptions {
    pub observe_only: Option<bool>,
    /// A limit on its own payload, which it shares with no other flow.
    pub ceiling: Rate,
}

impl Default for Exceptions {
    fn default() -> Self {
        Self { observe_only: None, ceiling: Rate::UNLIMITED }
    }
}

impl Controller {
    /// `cc` replaces the one in the flow's spec, and takes it over at its current rate.
    pub fn set_exceptions(
        &mut self,
        id: FlowId,
        cc: Option<Name>,
        exceptions: Exceptions,
        now: Time,
    ) {
        if let Some(Some(flow)) = self.flows.get_mut(id) {
            (flow.spec.cc, flow.exceptions) = (cc, exceptions);
            flow.reconfigure(&self.settings, false);
            self.publish(id, now);
        }
    }
}
