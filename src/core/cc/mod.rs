//! Congestion-control algorithms: feedback and the time go in, a rate and a window come out.
//!
//! Each algorithm is one file with a `Params` type that implements [`Design`], and one line in the
//! list below. `docs/rust-api.md` walks through it.

mod ensemble;
mod feedback;
mod parameter;
mod path;
mod registry;
mod weights;

pub use feedback::{Feedback, Hop, Signal};
pub use parameter::{Fraction, Positive};
pub use path::{Context, Limits, Marking, Path, Round, Surroundings};
pub use registry::UnknownAlgorithm;
pub use weights::Weights;

use crate::units::{Rate, Span, Time};

registry::algorithms! {
    None: none = "none",
    Dcqcn: dcqcn = "dcqcn",
    Dctcp: dctcp = "dctcp",
    Timely: timely = "timely",
    Hpcc: hpcc = "hpcc",
    HpccPint: hpcc_pint = "hpcc-pint",
    Facc: facc = "facc",
    Swift: swift = "swift",
}

impl Name {
    /// The default, and what a flow runs while its own signal is missing: every NIC gives RTTs.
    pub const FALLBACK: Self = Self::Swift;
}

impl Default for Name {
    fn default() -> Self {
        Self::FALLBACK
    }
}

/// One flow's controller. The path may change between calls, as its base RTT is learnt.
pub trait Algorithm: Send {
    fn on_feedback(&mut self, flow: &Context, feedback: Feedback<'_>);

    fn limits(&self, path: &Path) -> Limits;

    /// When [`Algorithm::on_timer`] is due next.
    fn deadline(&self) -> Time {
        Time::NEVER
    }

    /// May be called late, and must then catch up.
    fn on_timer(&mut self, _flow: &Context) {}

    /// The least time that the receiver should leave between two CNPs or echoes.
    fn notification_gap(&self, path: &Path) -> Span {
        path.base_rtt / 2
    }

    /// Called when they have changed.
    fn set_surroundings(&mut self, _surroundings: Surroundings) {}

    /// Whether it now pushes against traffic that does not yield. `None` if it never does.
    fn is_competing(&self) -> Option<bool> {
        None
    }

    /// Whether the window alone may limit the flow while its rate is the link's.
    fn is_window_enough(&self) -> bool {
        false
    }

    /// Changes how many flows it runs as, if it runs as several, and says whether it did.
    fn set_members(&mut self, _members: f64) -> bool {
        false
    }
}

/// An algorithm's parameters, and what it needs from the fabric. A parameter that is not given
/// follows from the [`Path`].
pub trait Design: Default {
    /// The feedback without which the algorithm is blind.
    const SIGNAL: Option<Signal>;

    /// How closely its flows keep to their weights. Operators are warned of what it cannot do.
    const WEIGHTS: Weights = Weights::Rough;

    /// A controller for a flow that now sends at `rate`: line rate, unless it takes over from
    /// another algorithm.
    fn start(&self, path: &Path, rate: Rate) -> Box<dyn Algorithm>;

    /// The ECN thresholds that suit the algorithm, on a port of the path's link rate.
    fn marking(path: &Path) -> Marking {
        Marking::ramp(path)
    }

    /// The parameters of the HPCC authors' simulator, for replays.
    fn published(_link_rate: Rate) -> Self {
        Self::default()
    }
}

#[cfg(test)]
mod tests;
