//! What an engine tells the status command and the metrics.

use std::collections::BTreeMap;
use std::time::Duration;

use rocecc::cc::{Name, Signal};
use rocecc::client::status::{FlowStatus, JobStatus};
use rocecc::control::FlowId;
use rocecc::control::interleave::Rhythm;
use rocecc::units::{Bytes, Rate, Span, Time};

use super::Engine;
use super::clients::Client;
use super::stats::Stats;
use super::workloads::Workload;

/// A flow that has reported within this time is active.
const ACTIVE_FOR: Duration = Duration::from_secs(1);

/// Where each signal of a device comes from, or why it does not.
#[derive(Debug, Default)]
pub struct Available {
    pub present: BTreeMap<Signal, String>,
    pub missing: BTreeMap<Signal, String>,
}

impl Available {
    /// Refuses an algorithm that would run blind.
    pub fn allow(&self, name: Name) -> Result<(), String> {
        match name.signal().and_then(|signal| self.missing.get_key_value(&signal)) {
            Some((signal, reason)) => {
                Err(format!("{name} needs the signal `{signal}`, but {reason}"))
            }
            None => Ok(()),
        }
    }
}

/// The sums over a workload's active flows.
#[derive(Debug, Default)]
pub struct Activity {
    pub flows: usize,
    pub rate: Rate,
    /// `None` if no flow has a window.
    pub window: Option<Bytes>,
    pub rhythm: Option<Rhythm>,
}

#[derive(Debug)]
pub struct Snapshot {
    pub stats: Stats,
    pub signals: Available,
    pub clients: usize,
    /// By the algorithm that runs them.
    pub flows: BTreeMap<Name, usize>,
    pub fallback_flows: usize,
    pub workloads: Vec<(Workload, Activity)>,
    pub port_limit: Option<Rate>,
}

impl Engine {
    pub(super) fn available(&self) -> Available {
        let mut available = Available::default();
        for signal in Signal::ALL {
            match self.source_of(signal) {
                Ok(source) => available.present.insert(signal, source),
                Err(reason) => available.missing.insert(signal, reason),
            };
        }
        available
    }

    fn source_of(&self, signal: Signal) -> Result<String, String> {
        if signal == Signal::Rtt {
            return Ok(signal.source().into());
        }
        if let Some(reason) = self.setup.config.rules_out(signal) {
            return Err(reason.into());
        }
        let endpoint =
            self.sites.best().map_err(|reason| format!("probes cannot be sent: {reason}"))?;
        Ok(match (signal, endpoint.sees_packets()) {
            (Signal::Cnp | Signal::Echo, Ok(())) => "CE marks on data packets".into(),
            (Signal::Cnp | Signal::Echo, Err(why)) => format!("CE marks on probes, since {why}"),
            (Signal::Notice, _) => "the configured switches".into(),
            _ => "probes that the switches stamp".into(),
        })
    }

    pub(super) fn jobs(&self, only: Option<u32>) -> (Vec<JobStatus>, usize) {
        let shown = |client: &&Client| only.is_none_or(|uid| uid == client.caller.uid);
        let rhythm = |client: &Client| self.controller.rhythm(client.job);
        let hidden = self.clients.iter().filter(|client| !shown(client));
        let jobs = self.clients.iter().filter(shown).map(|client| JobStatus {
            job: client.join.job.clone(),
            uid: client.caller.uid,
            pid: client.caller.pid,
            period_us: rhythm(client).map(|rhythm| rhythm.period.as_micros_f64()),
            phase_us: rhythm(client).map(|rhythm| rhythm.communication.as_micros_f64()),
            flows: client.flows().filter_map(|id| self.flow_status(client, id)).collect(),
        });
        (jobs.collect(), hidden.map(|client| client.flows().count()).sum())
    }

    fn flow_status(&self, client: &Client, id: FlowId) -> Option<FlowStatus> {
        let (control, flow, tally) =
            (self.controller.status(id)?, &self.flows[id], &self.flows.tallies[id]);
        let (qp, grant) = (&flow.registration, control.decided);
        Some(FlowStatus {
            qpn: qp.qpn,
            peer: qp.peer_address(),
            peer_qpn: qp.peer_qpn,
            traffic_class: qp.traffic_class,
            cc: control.cc,
            fallback_from: control
                .missing_signal
                .map(|_| client.join.cc.unwrap_or(self.setup.settings.cc)),
            marks_from_probes: control.marks_from_probes,
            weight: control.weight,
            rate_bps: (grant.rate < Rate::UNLIMITED).then_some(grant.rate.as_bps()),
            window_bytes: (grant.window < Bytes::MAX).then_some(grant.window.get()),
            rtt_us: control.rtt.map(Span::as_micros_f64),
            base_rtt_us: control.base_rtt.map(Span::as_micros_f64),
            sent_bytes: tally.sent.get(),
            acked_bytes: tally.acked.get(),
            throttled_us: tally.throttled.as_micros_f64(),
            congestion_signals: flow.sources.congestion_signals,
            marks_received: flow.sources.marks_received,
        })
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        let active_since = self.clock.now() - self.clock.to_fabric(ACTIVE_FOR);
        let mut activity: BTreeMap<usize, Activity> = BTreeMap::new();
        let (mut flows, mut fallback_flows) = (BTreeMap::from([(self.setup.settings.cc, 0)]), 0);
        for client in self.clients.iter() {
            if let Some(rhythm) = self.controller.rhythm(client.job) {
                activity.entry(client.workload).or_default().rhythm = Some(rhythm);
            }
            for (id, status) in
                client.flows().filter_map(|id| Some((id, self.controller.status(id)?)))
            {
                *flows.entry(status.cc).or_default() += 1;
                fallback_flows += usize::from(status.missing_signal.is_some());
                if self.flows.tallies[id].reported_at > active_since.max(Time::ZERO) {
                    let (sums, grant) =
                        (activity.entry(client.workload).or_default(), status.decided);
                    sums.flows += 1;
                    sums.rate = sums.rate + grant.rate.min(grant.link_rate);
                    if grant.window < Bytes::MAX {
                        sums.window = Some(sums.window.unwrap_or_default() + grant.window);
                    }
                }
            }
        }
        let workloads = self.workloads.recent();
        Snapshot {
            stats: self.stats.clone(),
            signals: self.available(),
            clients: self.clients.len(),
            flows,
            fallback_flows,
            workloads: workloads
                .map(|(place, totals)| {
                    (totals.clone(), activity.remove(&place).unwrap_or_default())
                })
                .collect(),
            port_limit: self.controller.port_limit(),
        }
    }
}
