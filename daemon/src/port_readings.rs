//! What a device's NIC itself counts, for the metrics and the status.

use std::collections::HashMap;
use std::path::PathBuf;

use rocecc_client::status::PortTotals;
use rocecc_client::verbs::{Port, Sysfs};

use crate::hardware::counters::{self, Counter, Quantity};
use crate::hardware::devices::physical_interfaces;
use crate::hardware::pauses::{self, Amount, PauseCount};

const SENT_BYTES: &str = "port_sent_bytes_total";
const RECEIVED_BYTES: &str = "port_received_bytes_total";
/// Each makes the NIC send packets again.
const RETRANSMITS: [&str; 3] =
    ["port_sequence_errors_total", "port_ack_timeouts_total", "port_retransmissions_total"];

/// One port's counts. What its driver does not count is left out.
pub struct Reading {
    pub port: Port,
    pub counts: Vec<(&'static Quantity, u64)>,
    /// Of every link of a bond.
    pub pauses: Vec<PauseCount>,
}

/// Each port's counters, by its folder. They are kept, so that they rise over resets and wraps.
#[derive(Default)]
pub struct PortCounters(HashMap<PathBuf, Vec<Counter>>);

impl PortCounters {
    /// It blocks while the driver asks its firmware.
    pub fn read(&mut self, sysfs: &Sysfs, port: &Port) -> Reading {
        let interfaces = physical_interfaces(sysfs, port);
        let fresh = || counters::all().map(Counter::new).collect();
        let read = |counter: &mut Counter| {
            let count = match (counter.quantity.metric, port.is_soft_roce()) {
                // Soft-RoCE counts no bytes, but its packets pass through the interface.
                (SENT_BYTES, true) => statistic(sysfs, &interfaces, "tx_bytes"),
                (RECEIVED_BYTES, true) => statistic(sysfs, &interfaces, "rx_bytes"),
                _ => counter.read(&port.path),
            };
            Some((counter.quantity, count?))
        };
        let counters = self.0.entry(port.path.clone()).or_insert_with(fresh);
        Reading {
            port: port.clone(),
            counts: counters.iter_mut().filter_map(read).collect(),
            pauses: interfaces.iter().flat_map(|name| pauses::counts(name)).collect(),
        }
    }
}

fn statistic(sysfs: &Sysfs, interfaces: &[String], name: &str) -> Option<u64> {
    sum(interfaces.iter().filter_map(|interface| {
        let file = sysfs.root().join(format!("class/net/{interface}/statistics/{name}"));
        std::fs::read_to_string(file).ok()?.trim().parse().ok()
    }))
}

/// `None` for no counts, since unknown is not zero.
fn sum(counts: impl Iterator<Item = u64>) -> Option<u64> {
    counts.reduce(u64::saturating_add)
}

pub fn totals(readings: &[Reading]) -> PortTotals {
    let count = |metrics: &[&str]| {
        let counts = readings.iter().flat_map(|reading| &reading.counts);
        sum(counts.filter(|(quantity, _)| metrics.contains(&quantity.metric)).map(|it| it.1))
    };
    let pauses = |received: bool| {
        let counts = readings.iter().flat_map(|reading| &reading.pauses);
        sum(counts.filter_map(|count| match count.amount {
            Amount::Frames(frames) if count.received == received => Some(frames),
            _ => None,
        }))
    };
    let mut totals = PortTotals::default();
    (totals.sent_bytes, totals.received_bytes) = (count(&[SENT_BYTES]), count(&[RECEIVED_BYTES]));
    (totals.pauses_sent, totals.pauses_received) = (pauses(false), pauses(true));
    totals.retransmits = count(&RETRANSMITS);
    totals
}
