//! The loop's hot path: reports go to the host, and its decisions go out.

use std::time::Duration;

use rocecc_client::clock::monotonic;
use rocecc_client::protocol::Relayed;
use rocecc_core::cc::Name;
use rocecc_core::control::{FlowId, STALL};
use rocecc_core::host::{Output, Transmit};
use rocecc_core::units::Time;
use tracing::{debug, info, warn};

use super::Engine;
use super::clients::FlowName;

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
        let (process, settings) = (self.host.process(client.process), self.host.settings());
        if process.is_observed(settings) || process.cc(settings) == Name::None {
            self.batch_polling.count(self.reports.len());
        } else if !self.reports.is_empty() {
            self.demand.count(self.reports.len());
            self.batch_polling.interrupt();
        }
        for (index, &(id, ref report)) in self.reports.iter().enumerate() {
            if let Some((later, _)) = self.reports.get(index + 2 * PREFETCH_DISTANCE) {
                self.host.controller().expect(self.reports[index + PREFETCH_DISTANCE].0, *later);
            }
            let growth = self.host.on_report(id, report, now);
            self.workloads.count(client.workload, &growth);
            self.stats.count_report(report, &growth);
        }
        self.host.settle(now);
    }

    /// Carries out all that the host has decided.
    #[inline]
    pub(super) fn publish(&mut self) {
        self.write_outputs(self.clock.now());
        self.stats.client_wakeups += self.clients.ring_doorbells();
    }

    /// The same, but a client that sleeps is not woken yet.
    #[inline]
    pub(super) fn write_outputs(&mut self, mut now: Time) {
        while let Some(output) = self.host.pop_output(now) {
            if let Output::Grant(id, grant) = output {
                let totals = self.host.totals(id);
                let FlowName { client, slot } = totals.name;
                self.clients.grant(client as usize, slot, grant, totals.sent - totals.acked);
            } else {
                self.carry_out(output);
                // Sending takes microseconds, and the next probe carries the time.
                now = self.clock.now();
            }
        }
    }

    #[cold]
    fn carry_out(&mut self, output: Output) {
        match output {
            Output::Grant(..) => {}
            Output::Transmit(at, transmit) => {
                let send = |engine: &mut Self| {
                    if let Some(Err(error)) = engine.addresses.get(at).map(|it| it.send(&transmit))
                    {
                        engine.stats.send_errors += 1;
                        debug!("{}: cannot send {transmit:?}: {error}", engine.device);
                    }
                };
                if matches!(transmit, Transmit::Datagram { .. }) {
                    self.probing(send)
                } else {
                    send(self)
                }
            }
            Output::Limits(process) => {
                if let Some(key) = self.clients.key_of_process(process) {
                    self.clients
                        .get_mut(key)
                        .into_iter()
                        .for_each(|it| it.write_limits(&self.host));
                    self.clients.note_news(key);
                }
            }
            Output::Offer(id, offer) => {
                let FlowName { client, slot } = self.host.totals(id).name;
                self.clients.get(client as usize).inspect(|it| it.relay(&Relayed(slot, offer)));
            }
            Output::ReadCnps => self.signs.wants_cnps.notify_one(),
            Output::Trial(job, verdict) => self.on_trial_change(job, verdict),
            Output::FellBack(id, signal) => {
                if let Some(flow) = self.worth_logging(0, id) {
                    let (fallback, source) = (Name::FALLBACK, signal.source());
                    warn!(
                        "{flow} falls back to {fallback}: its signal `{signal}` has \
                             stopped; it needs {source}"
                    );
                }
            }
            Output::Stalled(id, is_stalled) => {
                let job = self.host.process(self.host.flow(id).process).job.clone();
                match self.worth_logging(2 + usize::from(is_stalled), id) {
                    Some(flow) if is_stalled => warn!(
                        "{flow} of job {job:?} is stalled: nothing has been acknowledged \
                             for {STALL:?}"
                    ),
                    Some(flow) => info!("{flow} of job {job:?} is no longer stalled"),
                    None => {}
                }
            }
            Output::Recovered(id) => {
                if let Some(flow) = self.worth_logging(1, id) {
                    info!("{flow} has its signal again, and leaves {}", Name::FALLBACK);
                }
            }
        }
    }

    /// The flow's name for the log, unless a line of this kind has just been written.
    fn worth_logging(&mut self, kind: usize, id: FlowId) -> Option<String> {
        let (qp, now) = (&self.host.flow(id).registration, monotonic());
        (now >= self.quiet_until[kind]).then(|| {
            self.quiet_until[kind] = now + LOG_GAP;
            format!("{}: QP {} to {}", self.device, qp.qpn, qp.peer_address())
        })
    }
}
