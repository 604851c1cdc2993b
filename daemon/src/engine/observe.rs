//! What an engine tells the status command and the metrics.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use rocecc_client::HEARTBEAT_INTERVAL;
use rocecc_client::status::{CapStatus, FlowHealth, FlowStatus, JobStatus, TrialStatus};
use rocecc_client::topic::Topic;
use rocecc_core::cc::{Name, Signal};
use rocecc_core::control::interleave::Rhythm;
use rocecc_core::control::{BindingCap, Condition, FlowId};
use rocecc_core::host::Counters;
use rocecc_core::links::Survey;
use rocecc_core::trial::Trial;
use rocecc_core::units::{Bytes, Rate, Span, Time};

use super::Engine;
use super::clients::Client;
use super::stats::Stats;
use super::workloads::Workload;
use crate::history::JobSummary;

/// A flow that has reported within this time is active.
const ACTIVE_FOR: Duration = Duration::from_secs(1);
/// A verdict on a flow comes with its reports, and lapses this long after the last.
const VERDICT_LASTS: Duration = Duration::from_secs(10);

/// The most jobs that the history records at one tick.
pub(super) const MAX_JOBS: usize = 128;

/// The flows of one user or of all, up to a number.
#[derive(Clone, Copy, Debug)]
pub struct Selection {
    pub only: Option<u32>,
    pub most_flows: usize,
}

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

/// What one caller may see of the jobs.
#[derive(Debug)]
pub struct Jobs {
    pub jobs: Vec<JobStatus>,
    pub hidden_flows: usize,
    /// By QP number.
    pub health: BTreeMap<u32, FlowHealth>,
    pub only_places: bool,
    pub trials: Vec<TrialStatus>,
    pub survey: Survey,
    pub mtu: Option<u16>,
    pub taken_at: Time,
}

/// The sums over a workload's active flows.
#[derive(Debug, Default)]
pub struct Activity {
    pub flows: usize,
    pub rate: Rate,
    /// `None` if no flow has a window.
    pub window: Option<Bytes>,
    pub rhythm: Option<Rhythm>,
    /// The condition of each flow whose condition is not normal.
    pub harms: Vec<Condition>,
}

#[derive(Debug)]
pub struct Snapshot {
    pub stats: Stats,
    pub counters: Counters,
    pub signals: Available,
    pub clients: usize,
    /// By the algorithm that runs them.
    pub flows: BTreeMap<Name, usize>,
    pub fallback_flows: usize,
    pub lanes: u32,
    pub avoided_lanes: u32,
    pub workloads: Vec<(Workload, Activity)>,
    pub port_limit: Option<Rate>,
    pub trials: Vec<TrialStatus>,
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
            self.addresses.best().map_err(|reason| format!("probes cannot be sent: {reason}"))?;
        Ok(match (signal, endpoint.sees_packets()) {
            (Signal::Cnp | Signal::Echo, Ok(())) => "CE marks on data packets".into(),
            (Signal::Cnp | Signal::Echo, Err(why)) => format!("CE marks on probes, since {why}"),
            (Signal::Notice, _) => "the configured switches".into(),
            _ => "probes that the switches stamp".into(),
        })
    }

    pub(super) fn summary(&self, client: &Client) -> JobSummary {
        let job = Topic::key_of(&self.host.process(client.process).job);
        let acked = client.flows().map(|id| self.host.totals(id).acked).sum::<Bytes>().get();
        JobSummary { job, uid: client.caller.uid, acked, ..JobSummary::default() }
    }

    pub(super) fn totals(&mut self) -> Vec<JobSummary> {
        let mut running = BTreeMap::<u64, JobSummary>::new();
        for summary in self.clients.iter().map(|client| self.summary(client)) {
            let add = |sum: &mut JobSummary| sum.acked = sum.acked.saturating_add(summary.acked);
            running.entry(summary.job).and_modify(add).or_insert(summary.clone());
        }
        let mut all = std::mem::take(&mut self.departures);
        all.append(&mut running);
        all.into_values().take(MAX_JOBS).collect()
    }

    pub(super) fn jobs(&self, Selection { only, most_flows }: Selection) -> Jobs {
        let shown = |client: &&Client| only.is_none_or(|uid| uid == client.caller.uid);
        let rhythm = |client: &Client| {
            self.host.controller().rhythm(self.host.process(client.process).job_id)
        };
        let rank = |id| Reverse((self.host.flow(id).is_stalled(), self.host.totals(id).acked, id));
        let mut ranks =
            Vec::from_iter(self.clients.iter().filter(shown).flat_map(Client::flows).map(rank));
        let first_left_out =
            (ranks.len() > most_flows).then(|| *ranks.select_nth_unstable(most_flows).1);
        let is_listed = |id: &FlowId| first_left_out.is_none_or(|it| rank(*id) < it);
        let hidden = self.clients.iter().filter(|client| !shown(client));
        let jobs = self.clients.iter().filter(shown).take(most_flows).map(|client| JobStatus {
            job: self.host.process(client.process).job.clone(),
            uid: client.caller.uid,
            pid: client.caller.pid,
            period_us: rhythm(client).map(|rhythm| rhythm.period.as_micros_f64()),
            phase_us: rhythm(client).map(|rhythm| rhythm.communication.as_micros_f64()),
            flows: client
                .flows()
                .filter(is_listed)
                .filter_map(|id| self.flow_status(client, id))
                .collect(),
        });
        let now = self.clock.now();
        let health = self.clients.iter().filter(shown).flat_map(|client| {
            let flows = client.flows().filter(is_listed);
            flows.map(move |id| (self.host.flow(id).registration.qpn, self.health(client, id, now)))
        });
        Jobs {
            jobs: jobs.collect(),
            hidden_flows: hidden.map(|client| client.flows().count()).sum::<usize>()
                + ranks.len().saturating_sub(most_flows),
            health: health.collect(),
            only_places: self.host.counters().only_places,
            trials: self.trials(only),
            survey: self.host.survey(now),
            mtu: self.addresses.best().ok().map(|endpoint| endpoint.describe().mtu),
            taken_at: now,
        }
    }

    /// Those that decide their job's mode.
    fn trials(&self, only: Option<u32>) -> Vec<TrialStatus> {
        let shown = self.host.trials().filter(|trial| {
            (trial.results.is_running() || trial.results.leaves_observed().is_some())
                && (only.is_none() || only == trial.uid)
        });
        let verdict = |trial: &Trial| trial.results.outcome.map(|outcome| outcome.verdict);
        shown.map(|trial| TrialStatus { job: trial.job.clone(), verdict: verdict(trial) }).collect()
    }

    fn condition(&self, id: FlowId, now: Time) -> Condition {
        if self.host.flow(id).is_stalled() {
            return Condition::Stalled;
        }
        let lapses_at = self.host.totals(id).reported_at + self.clock.to_fabric(VERDICT_LASTS);
        let harm = self.host.controller().condition(id).filter(|&it| it != Condition::Normal);
        harm.filter(|_| now < lapses_at).unwrap_or_default()
    }

    fn health(&self, client: &Client, id: FlowId, now: Time) -> FlowHealth {
        let waits = self.host.controller().waits(id, now).unwrap_or_default();
        let gate = self.host.controller().granted(id).map_or(Time::ZERO, |grant| grant.not_before);
        let missed_beats =
            client.memory.echoed_beat().map(|echo| self.heartbeats.saturating_sub(echo));
        let (flow, traits) =
            (self.host.flow(id), client.memory.traits(self.host.totals(id).name.slot));
        FlowHealth {
            condition: self.condition(id, now),
            notices: flow.notices,
            observe_only: self.host.process(client.process).is_observed(self.host.settings()),
            reads: traits.reads,
            lanes: traits.lanes,
            avoided_lanes: (1..=traits.lanes)
                .filter(|it| traits.avoided >> (it - 1) & 1 == 1)
                .collect(),
            source_port: Some(flow.data_route().source_port),
            moves: flow.moves,
            busy_us: waits.busy.as_micros_f64(),
            bursts: waits.bursts,
            idle_squares_us2: waits.idle_squares * 1e12,
            idle_cubes_us3: waits.idle_cubes * 1e18,
            idle_us: waits.idle * 1e6,
            quiet_us: (now - self.host.totals(id).reported_at).as_micros_f64(),
            is_small: !waits.is_bulk,
            queued_us: waits.queued * 1e6,
            rtt_samples: waits.samples,
            cap: self.binding_cap(id),
            gate_us: gate.since_zero().as_micros_f64(),
            silent_s: missed_beats.map(|beats| beats as f64 * HEARTBEAT_INTERVAL.as_secs_f64()),
        }
    }

    fn binding_cap(&self, id: FlowId) -> Option<CapStatus> {
        Some(match self.host.controller().binding_cap(id)? {
            BindingCap::Device => CapStatus::Device(self.setup.settings.max_rate),
            BindingCap::PortLoop => CapStatus::PortLoop,
            BindingCap::Ceiling => CapStatus::LatencyJob,
            BindingCap::Group(group) => CapStatus::Rule(self.setup.rules.0.get(group)?.0.clone()),
        })
    }

    fn flow_status(&self, client: &Client, id: FlowId) -> Option<FlowStatus> {
        let (control, flow, totals) =
            (self.host.controller().status(id)?, self.host.flow(id), self.host.totals(id));
        let (qp, grant) = (&flow.registration, control.decided);
        Some(FlowStatus {
            qpn: qp.qpn,
            peer: qp.peer_address(),
            peer_qpn: qp.peer_qpn,
            traffic_class: qp.traffic_class,
            cc: control.cc,
            fallback_from: control
                .missing_signal
                .map(|_| self.host.process(client.process).cc(self.host.settings())),
            marks_from_probes: control.marks_from_probes,
            weight: control.weight,
            rate_bps: (grant.rate < Rate::UNLIMITED).then_some(grant.rate.as_bps()),
            window_bytes: (grant.window < Bytes::MAX).then_some(grant.window.get()),
            rtt_us: control.rtt.map(Span::as_micros_f64),
            base_rtt_us: control.base_rtt.map(Span::as_micros_f64),
            sent_bytes: totals.sent.get(),
            acked_bytes: totals.acked.get(),
            throttled_us: totals.throttled.as_micros_f64(),
            congestion_signals: flow.congestion_signals,
            marks_received: flow.marks_received,
        })
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        let now = self.clock.now();
        let mut totals: BTreeMap<usize, Workload> =
            self.workloads.recent().map(|(place, totals)| (place, totals.clone())).collect();
        let active_since = now - self.clock.to_fabric(ACTIVE_FOR);
        let mut activity: BTreeMap<usize, Activity> = BTreeMap::new();
        let (mut flows, mut fallback_flows) = (BTreeMap::from([(self.setup.settings.cc, 0)]), 0);
        let (mut lanes, mut avoided_lanes) = (0, 0);
        for client in self.clients.iter() {
            if let Some(rhythm) =
                self.host.controller().rhythm(self.host.process(client.process).job_id)
            {
                activity.entry(client.workload).or_default().rhythm = Some(rhythm);
            }
            for (id, status) in
                client.flows().filter_map(|id| Some((id, self.host.controller().status(id)?)))
            {
                *flows.entry(status.cc).or_default() += 1;
                lanes += u32::from(self.host.flow(id).traits.lanes);
                avoided_lanes += self.host.flow(id).traits.avoided.count_ones();
                let waits = self.host.controller().waits(id, now).unwrap_or_default();
                totals.entry(client.workload).and_modify(|totals| totals.add_waits(waits));
                fallback_flows += usize::from(status.missing_signal.is_some());
                match self.condition(id, now) {
                    Condition::Normal => {}
                    harm => activity.entry(client.workload).or_default().harms.push(harm),
                }
                if self.host.totals(id).reported_at > active_since.max(Time::ZERO) {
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
        Snapshot {
            stats: self.stats.clone(),
            counters: self.host.counters().clone(),
            signals: self.available(),
            clients: self.clients.len(),
            flows,
            fallback_flows,
            lanes,
            avoided_lanes,
            workloads: (totals.into_iter())
                .map(|(place, totals)| (totals, activity.remove(&place).unwrap_or_default()))
                .collect(),
            port_limit: self.host.controller().port_limit(),
            trials: self.trials(None),
        }
    }
}
