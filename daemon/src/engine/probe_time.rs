//! Holds probing to its share of a core, by measuring what a probe costs on this host.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use rocecc_core::host::{ASSUMED_PROBE_COST, Kind};

use super::Engine;
use crate::spinning::thread_cpu_time;

/// The cost is the mean over so many probes, sent or answered.
const SAMPLE: u64 = 32;

/// The daemon's devices, which divide its share equally.
static DEVICES: AtomicUsize = AtomicUsize::new(0);

pub struct ProbeCost {
    each: Duration,
    /// The totals when the sample began.
    time: Duration,
    probes: u64,
}

impl ProbeCost {
    pub fn new() -> Self {
        DEVICES.fetch_add(1, Relaxed);
        Self { each: ASSUMED_PROBE_COST, time: Duration::ZERO, probes: 0 }
    }
}

impl Drop for ProbeCost {
    fn drop(&mut self) {
        DEVICES.fetch_sub(1, Relaxed);
    }
}

impl Engine {
    /// Does `work` that sends or receives probes, and counts the CPU time that it takes.
    pub(super) fn probing(&mut self, work: impl FnOnce(&mut Self)) {
        let before = thread_cpu_time();
        work(self);
        self.stats.probe_time += thread_cpu_time().saturating_sub(before);
        let (cost, time) = (&mut self.probe_cost, self.stats.probe_time);
        let sent = &self.host.counters().sent;
        let probes = [Kind::Probe, Kind::Reply, Kind::PathProbe, Kind::PathAnswer]
            .map(|it| sent[it as usize]);
        let probes =
            probes.iter().sum::<u64>() + self.host.counters().received[Kind::PathProbe as usize];
        if probes >= cost.probes + SAMPLE {
            // Time also goes to probes that never leave, and to strangers' packets.
            let mean = (time - cost.time).div_f64((probes - cost.probes) as f64);
            cost.each = mean.min(cost.each * 4);
            (cost.time, cost.probes) = (time, probes);
            self.space_probes();
        }
    }

    pub(super) fn space_probes(&mut self) {
        self.host.set_probe_cost(self.probe_cost.each * DEVICES.load(Relaxed) as u32);
    }
}
