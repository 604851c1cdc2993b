//! What a site can do about congestion without rocecc.

use rocecc_core::cc::{self, Marking};
use rocecc_core::units::{Bytes, Span};
use rocecc_model::fabric::{Config, Routing};
use rocecc_model::report::Alternative;
use rocecc_model::scenario::{Firmware, Scenario};

const TUNED_QPS: usize = 8;
const SHORT_TIMEOUT: Span = Span::millis(1);

/// The `stock` cluster under each tuning, and on hardware that sprays packets.
pub fn of(stock: &Scenario) -> [(Alternative, Scenario); 6] {
    let mut tuned = stock.clone();
    tuned.host.qp_timeout = Some(stock.host.qp_timeout.unwrap_or(Span::MAX).min(SHORT_TIMEOUT));
    for job in tuned.jobs.iter_mut().filter(|job| job.is_collective()) {
        job.qps = job.qps.max(TUNED_QPS);
    }
    let (mut off, mut spraying) = (tuned.clone(), stock.clone());
    off.host.adaptive_retransmission = Some(stock.host.retransmits_adaptively());
    off.host.firmware = Firmware::None;
    spraying.routing = Routing::Packet;
    [
        (Alternative::Tuning("QPs, timeout"), tuned.clone()),
        (Alternative::Tuning("+ ECN / 16"), with_thresholds(&tuned, 1.0 / 16.0)),
        (Alternative::Tuning("+ ECN / 4"), with_thresholds(&tuned, 1.0 / 4.0)),
        (Alternative::Tuning("+ ECN x 4"), with_thresholds(&tuned, 4.0)),
        (Alternative::Tuning("+ firmware off"), off),
        (Alternative::Spraying, spraying),
    ]
}

fn with_thresholds(scenario: &Scenario, factor: f64) -> Scenario {
    let path = cc::Path {
        link_rate: scenario.fabric.link_rate,
        base_rtt: Config::for_scenario(scenario, cc::Name::None, 1).base_rtt,
        mtu: Bytes::new(scenario.fabric.mtu.into()),
        chunk: Bytes::ZERO,
    };
    let Marking { kmin, kmax, .. } = scenario.fabric.ecn.over(cc::Name::Dcqcn.marking(&path));
    let mut scaled = scenario.clone();
    scaled.fabric.ecn.kmin = Some(kmin.scale(factor));
    scaled.fabric.ecn.kmax = Some(kmax.scale(factor));
    scaled
}
