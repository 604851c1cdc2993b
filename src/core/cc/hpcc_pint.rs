//! HPCC-PINT (Ben Basat et al., SIGCOMM 2020): HPCC's rate law, with the averaging moved into the
//! switches so that a packet carries one byte instead of a record per hop.

use super::hpcc::{self, RateLaw};
use super::{Algorithm, Context, Design, Feedback, Limits, Path, Signal};
use crate::units::Rate;
use serde::{Deserialize, Serialize};

/// The same keys as HPCC's.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Params(pub hpcc::Params);

impl Design for Params {
    const SIGNAL: Option<Signal> = Some(Signal::Pint);

    fn start(&self, path: &Path, rate: Rate) -> Box<dyn Algorithm> {
        Box::new(HpccPint(RateLaw::new(self.0, path, rate, 1)))
    }

    fn published(link_rate: Rate) -> Self {
        Self(hpcc::Params::published(link_rate))
    }
}

/// The most that a packet counts for, as a share of the BDP.
const MAX_BURSTINESS: f64 = 0.5;

struct HpccPint(RateLaw);

impl Algorithm for HpccPint {
    fn on_feedback(&mut self, flow: &Context, feedback: Feedback<'_>) {
        if let Feedback::Utilisation(utilisation) = feedback {
            // A probe leaves right behind a chunk, at the peak of the switch's average, and the
            // brief queues of chunks that meet are in that average too.
            let path = &flow.path;
            let burstiness = (path.chunk.min(path.mtu) / path.bdp()).min(MAX_BURSTINESS);
            self.0.update(flow, utilisation / (1.0 + burstiness / 3.0));
        }
    }

    fn limits(&self, path: &Path) -> Limits {
        self.0.limits(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cc::tests::{REFERENCE, assert_gbps, progressed};

    #[test]
    fn the_digest_is_used_with_no_second_average() {
        let link_rate = REFERENCE.link_rate;
        let mut pint = Params::published(link_rate).start(&REFERENCE, link_rate);
        // The first sample begins a round, and the third ends it.
        for (acked, digest, rate) in
            [(1, 1.9, 100.0), (2, 1.9, 50.04), (11, 1.9, 50.04), (12, 0.95, 50.08)]
        {
            pint.on_feedback(&progressed(acked + 9, acked), Feedback::Utilisation(digest));
            assert_gbps(pint.limits(&REFERENCE).rate, rate);
        }
    }
}
