//! INT records and PINT digests, which switches stamp on a flow's probes.

use rocecc_core::cc::{Feedback, Hop, Signal};
use rocecc_core::wire::Telemetry;
use rocecc_core::wire::{PINT_BASE, pint_load};

/// The switches of a path across a three-level Clos: room enough until the path is known.
const USUAL_HOPS: usize = 5;

/// The path's last records, from which the wrapped fields of the next ones are restored.
#[derive(Debug, Default)]
pub(super) struct History(Vec<Hop>);

impl History {
    /// What a new probe carries: no more room than its path needs.
    pub fn blank(&self, wants: Signal) -> Telemetry {
        Telemetry::with_room(match (wants, self.0.len()) {
            (Signal::Int, 0) => USUAL_HOPS,
            (Signal::Int, hops) => hops,
            _ => 0,
        })
    }

    /// Whether the switches did their part for the signal, and what they wrote.
    pub fn read(&mut self, wants: Signal, stamps: &Telemetry) -> (bool, Option<Feedback<'_>>) {
        match wants {
            Signal::Int if stamps.hops > 0 => {
                self.0.resize(stamps.hops.into(), Hop::default());
                for (hop, record) in self.0.iter_mut().zip(stamps.records()) {
                    *hop = record.after(*hop);
                }
                (true, Some(Feedback::Telemetry(&self.0[..stamps.records().len()])))
            }
            Signal::Int => (false, None),
            Signal::Pint => {
                let load = stamps.pint.map(|code| pint_load(code.into(), PINT_BASE));
                (load.is_some(), load.map(Feedback::Utilisation))
            }
            Signal::Notice => (stamps.notifies, None),
            Signal::Rtt | Signal::Cnp | Signal::Echo => (true, None),
        }
    }
}
