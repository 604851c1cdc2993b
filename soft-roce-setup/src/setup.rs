//! One arrangement of the lab, in a form that can be sent to the guest.

use crate::failure::bad_input;
use crate::lab::network::MAX_HOSTS;
use anyhow::Result;
use rocecc_core::cc;
use rocecc_core::units::{Bytes, Rate, wire_bytes};
use rocecc_model::scenario::{Invalid, Kind, Override, Scenario};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

pub const DEFAULT_FABRIC: &str = include_str!("../guest/default.toml");
pub const DEMO: &str = include_str!("../../scenarios/demo.toml");

/// The packets per second that all hosts together may receive once slowed. The guest can move about
/// 5,000; the rest is room for bursts. Slower still would only add timer ticks.
const PACKETS_PER_SECOND: f64 = 1_500.0;
/// With fewer, the guest's own delay would no longer be small beside a round trip.
const MIN_RECEIVERS: usize = 4;
pub const MAX_DILATION: f64 = 1e6;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Setup {
    pub source: Source,
    pub cc: cc::Name,
    pub seed: u64,
    pub dilation: f64,
    /// Whether each host starts with a daemon.
    pub daemons: bool,
    /// Whether switches serve every algorithm, since `rocecc set` may change it, or only `cc`.
    pub every_signal: bool,
}

/// A scenario's text, with its overrides.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Source {
    /// Absolute if it is a file, so that files beside it are found from any folder.
    pub name: String,
    pub text: String,
    pub overrides: Vec<String>,
}

impl Source {
    /// Refuses a scenario that is beyond the lab.
    pub fn of(scenario: &Scenario) -> Result<Self> {
        let hosts = scenario.fabric.hosts;
        if hosts > MAX_HOSTS {
            let message = format!(
                "{hosts} hosts are too many for the lab; allowed: 2 to {MAX_HOSTS} (rocecc-sim takes more)"
            );
            return Err(bad_input(scenario.explain(Invalid::new("fabric.hosts", message))));
        }
        if scenario.routing == rocecc_model::fabric::Routing::Packet {
            let message =
                "Soft-RoCE takes a reordered packet for a loss; use rocecc-sim, or `flowlet`";
            return Err(bad_input(scenario.explain(Invalid::new("fabric.routing", message))));
        }
        let document = scenario.document();
        Ok(Self {
            name: std::path::absolute(document.name())?.to_string_lossy().into(),
            text: document.text().into(),
            overrides: document.overrides().iter().map(Override::to_string).collect(),
        })
    }

    pub fn load(&self) -> Result<Scenario> {
        let overrides: Result<Vec<Override>, _> =
            self.overrides.iter().map(|text| text.parse()).collect();
        Scenario::from_text(&self.name, &self.text, &overrides.map_err(bad_input)?)
            .map_err(bad_input)
    }
}

/// The least slowing, from the series 1, 2, 5, 10, ..., at which the guest keeps up with every link.
pub fn dilation_for(scenario: &Scenario) -> Result<f64> {
    let fabric = &scenario.fabric;
    let needed =
        needed_dilation(receivers(scenario), fabric.link_rate, Bytes::new(fabric.mtu.into()));
    round_up(needed).ok_or_else(|| {
        let message =
            format!("{} would need a dilation above {MAX_DILATION}; lower it", fabric.link_rate);
        bad_input(scenario.explain(Invalid::new("fabric.link_rate", message)))
    })
}

/// The hosts that the jobs send to: every host, if there are no jobs to tell.
fn receivers(scenario: &Scenario) -> usize {
    let mut hosts = BTreeSet::<usize>::new();
    for job in &scenario.jobs {
        match job.kind {
            Kind::Incast => hosts.extend(job.hosts.last()),
            _ => hosts.extend(&job.hosts),
        }
    }
    if hosts.is_empty() { scenario.fabric.hosts } else { hosts.len() }
}

fn needed_dilation(receivers: usize, rate: Rate, mtu: Bytes) -> f64 {
    receivers.max(MIN_RECEIVERS) as f64 * rate.bytes_per_second()
        / wire_bytes(mtu, mtu).as_f64()
        / PACKETS_PER_SECOND
}

fn round_up(needed: f64) -> Option<f64> {
    let series = (0..).flat_map(|power| [1.0, 2.0, 5.0].map(|step| step * 10f64.powi(power)));
    series.take_while(|&step| step <= MAX_DILATION).find(|&step| step >= needed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dilation_follows_the_packet_rate_of_all_receivers() {
        let pick =
            |hosts, gbps, mtu| round_up(needed_dilation(hosts, Rate::gbps(gbps), Bytes::new(mtu)));
        assert_eq!(pick(2, 0.01, 4096), Some(1.0));
        assert_eq!(pick(1, 25.0, 4096), Some(2_000.0));
        assert_eq!(pick(16, 100.0, 1024), Some(200_000.0));
        assert_eq!(pick(16, 12_800.0, 256), None);
    }

    #[test]
    fn the_embedded_scenarios_load() {
        assert!(Scenario::from_text("default", DEFAULT_FABRIC, &[]).unwrap().jobs.is_empty());
        assert_eq!(Scenario::from_text("demo", DEMO, &[]).unwrap().jobs.len(), 1);
    }
}
