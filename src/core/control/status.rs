use crate::cc::{Name, Signal};
use crate::pacer::Grant;
use crate::units::Span;

/// What the controller knows of a flow.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct FlowStatus {
    /// The algorithm that runs now.
    pub cc: Name,
    /// Why that is the fallback, if it is.
    pub missing_signal: Option<Signal>,
    /// One of the two NICs hides its packets, so marks are sampled by probes.
    pub marks_from_probes: bool,
    /// The grant in force, or under `observe_only` the flow's share of a cap.
    pub decided: Grant,
    pub rtt: Option<Span>,
    pub base_rtt: Option<Span>,
    pub weight: f64,
}
