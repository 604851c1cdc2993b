//! The metrics that the NIC itself counts. A counter that it lacks has no series.

use std::collections::BTreeMap;

use super::page::Page;
use crate::hardware::pauses::Amount;
use crate::port_readings::Reading;

/// Each is a metric's name and its help.
const FRAMES_RECEIVED: (&str, &str) = (
    "port_pause_frames_received_total",
    "PFC frames received (rx_prioN_pause, rx_pfc_ena_frames_priN, rx_priority_N_xoff.nic, frames_rx_pripause).",
);
const FRAMES_SENT: (&str, &str) = (
    "port_pause_frames_sent_total",
    "PFC frames sent (tx_prioN_pause, tx_pfc_ena_frames_priN, tx_priority_N_xoff.nic, frames_tx_pripause).",
);
const PAUSED: (&str, &str) = (
    "port_paused_seconds_total",
    "Time that the switch stopped the port (rx_prioN_pause_duration).",
);
const PAUSING: (&str, &str) = (
    "port_pausing_seconds_total",
    "Time that the port stopped the switch (tx_prioN_pause_duration).",
);

pub fn write(page: &mut Page, device: &str, Reading { port, counts, pauses }: &Reading) {
    let number = port.number.to_string();
    let labels = [("device", device), ("port", &number)];
    page.gauge("port_active", "1 if the port is active.", &labels, port.is_active().into());
    for &(quantity, count) in counts {
        page.counter(quantity.metric, quantity.help, &labels, count as f64);
    }
    // A bond's links are summed.
    let mut sums: BTreeMap<_, f64> = BTreeMap::new();
    for count in pauses {
        let (metric, value) = match (count.amount, count.received) {
            (Amount::Frames(frames), true) => (FRAMES_RECEIVED, frames as f64),
            (Amount::Frames(frames), false) => (FRAMES_SENT, frames as f64),
            (Amount::Time(time), true) => (PAUSED, time.as_secs_f64()),
            (Amount::Time(time), false) => (PAUSING, time.as_secs_f64()),
        };
        *sums.entry((metric, count.priority)).or_default() += value;
    }
    for (((name, help), priority), sum) in sums {
        let priority = priority.map_or("all".into(), |priority| priority.to_string());
        page.counter(name, help, &[labels[0], labels[1], ("priority", &priority)], sum);
    }
}
