//! No congestion control: PFC alone. The baseline of every comparison.

use super::{Algorithm, Context, Design, Feedback, Limits, Path, Signal};
use crate::units::Rate;
use serde::{Deserialize, Serialize};

/// There is nothing to set.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Params {}

impl Design for Params {
    const SIGNAL: Option<Signal> = None;

    fn start(&self, _: &Path, _: Rate) -> Box<dyn Algorithm> {
        Box::new(LineRate)
    }
}

struct LineRate;

impl Algorithm for LineRate {
    fn on_feedback(&mut self, _: &Context, _: Feedback<'_>) {}

    fn limits(&self, path: &Path) -> Limits {
        Limits::paced(path.link_rate)
    }
}
