//! The metrics that the NIC itself counts. A counter that it lacks has no series.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use rocecc::verbs::Port;

use super::page::Page;
use crate::device::Device;
use crate::hardware::counters::{Counter, QUANTITIES};
use crate::hardware::devices::physical_interfaces;
use crate::hardware::pauses;

/// Each port's counters, by its folder.
#[derive(Default)]
pub struct PortCounters(HashMap<PathBuf, Vec<Counter>>);

impl PortCounters {
    /// It blocks while drivers ask their firmware.
    pub fn write(&mut self, page: &mut Page, devices: &[Arc<Device>]) {
        let mut earlier = std::mem::take(&mut self.0);
        for device in devices {
            for port in &device.setup().ports {
                let fresh = || QUANTITIES.map(Counter::new).into();
                let mut counters = earlier.remove(&port.path).unwrap_or_else(fresh);
                write_port(page, device, port, &mut counters);
                self.0.insert(port.path.clone(), counters);
            }
        }
    }
}

fn write_port(page: &mut Page, device: &Device, port: &Port, counters: &mut [Counter]) {
    let number = port.number.to_string();
    let labels = [("device", device.name.as_str()), ("port", &number)];
    page.gauge("port_active", "1 if the port is active.", &labels, port.is_active().into());
    for counter in counters {
        if let Some(count) = counter.read(&port.path) {
            page.counter(counter.quantity.metric, counter.quantity.help, &labels, count as f64);
        }
    }
    // A bond's links are summed.
    let mut frames: BTreeMap<(bool, u8), f64> = BTreeMap::new();
    for count in physical_interfaces(&device.sysfs, port).iter().flat_map(|name| pauses::read(name))
    {
        *frames.entry((count.received, count.priority)).or_default() += count.frames as f64;
    }
    for ((received, priority), count) in frames {
        let (name, help) = match received {
            true => (
                "port_pause_frames_received_total",
                "PFC frames received (rx_prioN_pause, rx_pfc_ena_frames_priN, rx_priority_N_xoff.nic).",
            ),
            false => (
                "port_pause_frames_sent_total",
                "PFC frames sent (tx_prioN_pause, tx_pfc_ena_frames_priN, tx_priority_N_xoff.nic).",
            ),
        };
        page.counter(
            name,
            help,
            &[labels[0], labels[1], ("priority", &priority.to_string())],
            count,
        );
    }
}
