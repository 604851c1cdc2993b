//! The metrics of one device's control loop.

use rocecc_client::status::FlowHealth;
use rocecc_core::cc::Signal;
use rocecc_core::host::{Counters, Dropped, Kind};
use rocecc_core::units::Rate;

use super::page::Page;
use crate::device::Device;
use crate::engine::stats::Stats;
use crate::engine::{Setup, Snapshot};

/// With no snapshot, the loop did not answer.
pub fn write(page: &mut Page, device: &Device, snapshot: Option<&Snapshot>) {
    let name = device.name.as_str();
    let labels = &[("device", name)];
    let up = f64::from(snapshot.is_some());
    page.gauge("device_up", "1 if the device's control loop answered this scrape.", labels, up);
    let help = "Connections and requests that were refused.";
    page.counter("refused_requests_total", help, labels, device.refusals() as f64);
    settings(page, name, &device.setup());
    if let Some(snapshot) = snapshot {
        flows(page, name, snapshot);
        workloads(page, name, snapshot);
        timing(page, name, &snapshot.stats);
        feedback(page, name, &snapshot.stats, &snapshot.counters);
    }
}

fn settings(page: &mut Page, device: &str, Setup { settings, link_rate, overrides, .. }: &Setup) {
    let labels = &[("device", device)];
    let help = "Lasting changes by `rocecc set` that differ from the config.";
    page.gauge("overridden_settings", help, labels, overrides.len() as f64);
    let algorithm = [labels[0], ("algorithm", settings.cc.as_str())];
    page.gauge("device_info", "The device's algorithm.", &algorithm, 1.0);
    let help = "1 while the daemon decides but delays nothing.";
    page.gauge("observe_only", help, labels, settings.observe_only.into());
    let help = "The link rate from which defaults derive.";
    page.gauge("link_rate_bytes_per_second", help, labels, link_rate.bytes_per_second());
    if settings.max_rate.0 < Rate::UNLIMITED {
        let (help, cap) = ("The cap on the device's payload.", settings.max_rate.0);
        page.gauge("max_rate_bytes_per_second", help, labels, cap.bytes_per_second());
    }
}

fn flows(page: &mut Page, device: &str, snapshot: &Snapshot) {
    let labels = &[("device", device)];
    page.gauge("clients", "Connected processes.", labels, snapshot.clients as f64);
    for (name, count) in &snapshot.flows {
        let help = "Registered flows, by the algorithm that runs them now.";
        page.gauge("flows", help, &[labels[0], ("algorithm", name.as_str())], *count as f64);
    }
    let help = "Flows that run swift because their own signal has stopped.";
    page.gauge("fallback_flows", help, labels, snapshot.fallback_flows as f64);
    let help = "Flows left unpaced for a bad registration or a user's limit.";
    page.counter("refused_flows_total", help, labels, snapshot.counters.refused_flows as f64);
    let help = "Hidden QPs over which connections spread their large requests.";
    page.gauge("lanes", help, labels, snapshot.lanes.into());
    let help = "Lanes that are dead, silent or much slower than their connection's best.";
    page.gauge("avoided_lanes", help, labels, snapshot.avoided_lanes.into());
    let help = "Times that a stalled QP was moved to another path.";
    page.counter("path_moves_total", help, labels, snapshot.counters.moves as f64);
    let help = "1 if the driver has turned out unable to move a connected QP.";
    page.gauge("paths_only_placed", help, labels, snapshot.counters.only_places.into());
    for signal in Signal::ALL {
        let labels = &[labels[0], ("signal", signal.as_str())];
        let present = snapshot.signals.present.contains_key(&signal);
        page.gauge(
            "signal_available",
            "1 if the device can give the signal.",
            labels,
            present.into(),
        );
        if signal != Signal::Rtt {
            let fallbacks = snapshot.counters.fallbacks[signal as usize] as f64;
            page.counter(
                "fallbacks_total",
                "Times that a flow lost the signal.",
                labels,
                fallbacks,
            );
        }
    }
    if let Some(limit) = snapshot.port_limit {
        let help = "The port-level loop's limit, while it holds the device back.";
        page.gauge("port_limit_bytes_per_second", help, labels, limit.bytes_per_second());
    }
}

fn workloads(page: &mut Page, device: &str, snapshot: &Snapshot) {
    for (totals, activity) in &snapshot.workloads {
        let labels = &[("device", device), ("workload", totals.label.as_str())];
        page.counter("sent_bytes_total", "Payload posted.", labels, totals.sent.as_f64());
        page.counter("acked_bytes_total", "Payload completed.", labels, totals.acked.as_f64());
        let help = "Time that flows waited on their limits, summed over flows.";
        page.counter("throttled_seconds_total", help, labels, totals.throttled.as_secs_f64());
        let help = "What RTT samples took beyond their base RTTs. Divide by rtt_samples_total.";
        page.counter("queueing_delay_seconds_total", help, labels, totals.queued_seconds);
        page.counter("rtt_samples_total", "RTT samples taken.", labels, totals.rtt_samples as f64);
        let help = "Flows that reported in the last second.";
        page.gauge("active_flows", help, labels, activity.flows as f64);
        let help = "The active flows' rates, summed. When only observing, the link rate or a cap.";
        page.gauge("rate_bytes_per_second", help, labels, activity.rate.bytes_per_second());
        for harm in FlowHealth::HARMS {
            let (name, count) = (harm.to_string(), activity.harms.iter().filter(|it| *it == harm));
            let help = "Flows that are stalled, starved, competing, or slowed by their own host.";
            let labels = &[labels[0], labels[1], ("condition", &name)];
            page.gauge("harmed_flows", help, labels, count.count() as f64);
        }
        if let Some(trial) = snapshot.trials.iter().find(|trial| trial.job == totals.label) {
            let state = trial.verdict.map_or("running".into(), |verdict| verdict.to_string());
            let help = "1 for the state of the job's trial: running, gain or harm.";
            page.gauge("trial", help, &[labels[0], labels[1], ("state", &state)], 1.0);
        }
        if let Some(rhythm) = activity.rhythm {
            let help = "The length of a periodic job's iterations.";
            page.gauge("period_seconds", help, labels, rhythm.period.as_secs_f64());
            let help = "How much of an iteration the job communicates for.";
            page.gauge("phase_seconds", help, labels, rhythm.communication.as_secs_f64());
        }
        if let Some(window) = activity.window {
            page.gauge(
                "window_bytes",
                "The active flows' windows, summed.",
                labels,
                window.as_f64(),
            );
        }
    }
}

fn timing(page: &mut Page, device: &str, stats: &Stats) {
    let labels = &[("device", device)];
    page.counter("reports_total", "Reports read from shared memory.", labels, stats.reports as f64);
    page.histogram("rtt_seconds", "Round-trip times, from completions.", labels, &stats.rtt);
    let help = "RTT samples dropped because the application polled late.";
    page.counter("late_rtt_samples_total", help, labels, stats.late_samples as f64);
    let help = "How long reports and timers waited for the control loop.";
    page.histogram("loop_delay_seconds", help, labels, &stats.loop_delay);
    let help = "The moving mean of the reports' wait, for which the algorithms allow.";
    page.gauge("typical_loop_delay_seconds", help, labels, stats.typical_delay.as_secs_f64());
    let help = "Time for which a spinning thread served the device.";
    page.counter("spin_seconds_total", help, labels, stats.spun.as_secs_f64());
    let help = "Times that a sleeping process was woken for new limits.";
    page.counter("client_wakeups_total", help, labels, stats.client_wakeups as f64);
}

fn feedback(page: &mut Page, device: &str, stats: &Stats, counters: &Counters) {
    let labels = &[("device", device)];
    let help = "CPU time spent on sending and answering probes.";
    page.counter("probe_cpu_seconds_total", help, labels, stats.probe_time.as_secs_f64());
    let cnp = Kind::Cnp as usize;
    for (name, help, count) in [
        (
            "marked_packets_total",
            "Data packets seen arriving with a CE mark.",
            counters.marked_packets,
        ),
        ("marked_probes_total", "This device's probes that got a CE mark.", counters.marked_probes),
        ("cnps_sent_total", "CNPs that the daemon sent.", counters.sent[cnp]),
        ("cnps_received_total", "CNPs that the daemon acted on.", counters.received[cnp]),
        ("send_errors_total", "CNPs and messages that could not be sent.", stats.send_errors),
    ] {
        page.counter(name, help, labels, count as f64);
    }
    for (index, kind) in Kind::LABELS.into_iter().enumerate().filter(|(index, _)| *index != cnp) {
        let labels = &[labels[0], ("kind", kind)];
        let (sent, received) = (counters.sent[index] as f64, counters.received[index] as f64);
        page.counter("messages_sent_total", "Messages sent to other daemons.", labels, sent);
        let help = "Messages accepted from other daemons and from switches.";
        page.counter("messages_received_total", help, labels, received);
    }
    for (reason, count) in Dropped::LABELS.into_iter().zip(counters.dropped) {
        let labels = &[labels[0], ("reason", reason)];
        page.counter("feedback_dropped_total", "CNPs and messages not used.", labels, count as f64);
    }
}
