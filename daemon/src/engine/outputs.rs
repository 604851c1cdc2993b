//! The loop's hot path: reports go to the controller, and its decisions go out.

use std::time::Duration;

use rocecc_client::clock::monotonic;
use rocecc_core::cc::Name;
use rocecc_core::control::{FlowId, Output};
use rocecc_core::units::Time;
use tracing::{info, warn};

use super::Engine;
use super::membership::write_header;

/// Reports of one client at a time, so that none can keep the loop to itself.
const REPORT_BATCH: usize = 128;
/// So many reports take as long as a cache miss.
const PREFETCH_DISTANCE: usize = 2;
/// When a peer's daemon stops, all flows to it fall back at once. One line says enough.
const LOG_GAP: Duration = Duration::from_secs(1);

impl Engine {
    #[inline]
    pub(super) fn read_reports(&mut self, now: Time) {
        for index in 0..self.clients.awake.len() {
            self.read_client(self.clients.awake[index], REPORT_BATCH, now);
        }
    }

    #[inline]
    pub(super) fn read_client(&mut self, key: usize, most: usize, now: Time) {
        let Some(client) = self.clients.get_mut(key) else {
            return;
        };
        self.reports.clear();
        for _ in 0..most {
            let Some((slot, report)) = client.memory.next_report() else {
                break;
            };
            if let Some(id) = client.flow(slot) {
                self.reports.push((id, report));
            }
        }
        if client.is_observed(&self.setup) || client.cc(&self.setup) == Name::None {
            self.leisure.count(self.reports.len());
        } else if !self.reports.is_empty() {
            self.demand.count(self.reports.len());
            self.leisure.interrupt();
        }
        for (index, &(id, ref report)) in self.reports.iter().enumerate() {
            if let Some((later, _)) = self.reports.get(index + 2 * PREFETCH_DISTANCE) {
                self.controller.expect(self.reports[index + PREFETCH_DISTANCE].0, *later);
            }
            self.controller.take_progress(id, report, now);
            self.steering.on_progress(id, report, || self.controller.status(id)?.base_rtt, now);
            let growth = self.flows.tallies[id].advance(report, now);
            self.workloads.count(client.workload, &growth);
            self.stats.count_report(report, &growth);
        }
        self.controller.settle(now);
    }

    /// Carries out all that the controller has decided.
    #[inline]
    pub(super) fn publish(&mut self) {
        self.write_outputs();
        self.steer();
        self.stats.client_wakeups += self.clients.ring_doorbells();
    }

    /// The same, but a client that sleeps is not woken yet.
    #[inline]
    pub(super) fn write_outputs(&mut self) {
        while let Some(output) = self.controller.pop_output() {
            if let Output::Grant(id, grant) = output {
                let tally = &self.flows.tallies[id];
                let in_flight = tally.sent - tally.acked;
                self.clients.grant(tally.client as usize, tally.slot, grant, in_flight);
            } else {
                self.carry_out(output);
            }
        }
    }

    #[cold]
    fn carry_out(&mut self, output: Output) {
        match output {
            Output::Grant(..) => {}
            Output::Probe(id, probe) if self.flows[id].site.is_some() => self.probing(|engine| {
                engine.read_traits(id);
                if let Some(mut sources) = engine.sources(engine.flows[id].site) {
                    sources.send_probe(id, probe);
                }
            }),
            Output::Probe(..) => {}
            Output::FellBack(id, signal) => {
                self.stats.fallbacks[signal as usize] += 1;
                if let Some(flow) = self.worth_logging(0, id) {
                    let (fallback, source) = (Name::FALLBACK, signal.source());
                    warn!(
                        "{flow} falls back to {fallback}: its signal `{signal}` has stopped; it needs {source}"
                    );
                }
            }
            Output::Recovered(id) => {
                if let Some(flow) = self.worth_logging(1, id) {
                    info!("{flow} has its signal again, and leaves {}", Name::FALLBACK);
                }
            }
            Output::Announce(news) => {
                if let Some(mut sources) = self.sources(self.sites.main()) {
                    sources.announce(&news);
                }
            }
            Output::Class(job, class) => {
                for client in self.clients.iter_mut().filter(|client| client.job == job) {
                    client.class = Some(class);
                    write_header(client, &self.setup, self.controller.settings().chunk);
                    client.send_welcome();
                }
            }
        }
    }

    /// Tells peers how fast they may start, where flows that came or went have changed that.
    pub(super) fn send_budgets(&mut self) {
        while let Some((peer, budget)) = self.controller.pop_budget() {
            if let Some(mut sources) = self.sources(self.flows.site_toward(peer)) {
                sources.send_budget(peer, budget);
            }
        }
    }

    /// The flow's name for the log, unless a line of this kind has just been written.
    fn worth_logging(&mut self, kind: usize, id: FlowId) -> Option<String> {
        let (qp, now) = (&self.flows[id].registration, monotonic());
        (now >= self.quiet_until[kind]).then(|| {
            self.quiet_until[kind] = now + LOG_GAP;
            format!("{}: QP {} to {}", self.device, qp.qpn, qp.peer_address())
        })
    }
}
