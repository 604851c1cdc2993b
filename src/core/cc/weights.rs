//! What a flow's weight does under each algorithm.

use super::ensemble::Ensemble;
use super::{Algorithm, Name, Params, Path};
use crate::units::Rate;

/// How an algorithm's flows share a bottleneck when their weights differ.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Weights {
    /// A heavier flow may get more, but in no fixed proportion.
    Rough,
    /// Equal flows get equal shares, so the daemon runs a flow of weight `n` above 1 as `n` flows.
    AsSeveralFlows,
    /// They settle in proportion to their weights.
    Proportional,
}

impl Name {
    /// What to tell an operator who asks for a weight that this algorithm does not keep to.
    pub fn warning_for_weight(self, weight: f64) -> Option<String> {
        let which = match self.weights() {
            Weights::Rough if weight != 1.0 => "a weight",
            Weights::AsSeveralFlows if weight < 1.0 => "a weight below 1",
            _ => return None,
        };
        let other = Self::FALLBACK;
        Some(format!(
            "{self} does not keep to {which}, a share or the priority background; {other} does"
        ))
    }

    /// How many flows one of this weight runs as.
    pub(crate) fn members(self, weight: f64) -> f64 {
        if self.weights() == Weights::AsSeveralFlows { weight.max(1.0) } else { 1.0 }
    }
}

impl Params {
    /// [`Params::start`] for a flow of this `weight`.
    pub(crate) fn start_weighted(
        &self,
        name: Name,
        path: &Path,
        rate: Rate,
        weight: f64,
    ) -> Box<dyn Algorithm> {
        match name.members(weight) {
            1.0 => self.start(name, path, rate),
            members => Box::new(Ensemble::new(self.start(name, path, rate / members), members)),
        }
    }
}
