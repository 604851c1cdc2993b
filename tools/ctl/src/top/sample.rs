//! The daemons' status, with its running totals turned into rates.

use std::collections::HashMap;

use rocecc::client::status::{DeviceStatus, FlowStatus};
use rocecc::client::{admin, run_dir};
use rocecc::clock::Clock;
use rocecc::units::{Bytes, Rate, Span, Time};

use crate::daemons::Devices;

#[derive(Default)]
pub struct Sample {
    /// Their jobs are in `flows`.
    pub devices: Vec<DeviceStatus>,
    pub flows: Vec<Flow>,
    /// Why a device is missing.
    pub errors: Vec<String>,
}

pub struct Flow {
    pub device: String,
    pub job: String,
    pub pid: Option<i32>,
    pub period_us: Option<f64>,
    pub status: FlowStatus,
    /// `None` until the flow has been seen twice.
    pub rates: Option<Rates>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rates {
    pub goodput: Rate,
    /// The share of the time that the flow waited on its limits.
    pub throttled: f64,
    pub signals_per_second: f64,
    pub marks_per_second: f64,
}

impl Rates {
    /// `None` if a total fell: the QP's number has passed to another flow, or the daemon restarted.
    fn between(before: &FlowStatus, now: &FlowStatus, elapsed: Span) -> Option<Self> {
        let per_second = |total: fn(&FlowStatus) -> u64| {
            Some(total(now).checked_sub(total(before))? as f64 / elapsed.as_secs_f64())
        };
        let throttled = (now.throttled_us - before.throttled_us) / elapsed.as_micros_f64();
        Some(Self {
            goodput: Bytes::new(now.acked_bytes.checked_sub(before.acked_bytes)?) / elapsed,
            throttled: throttled.clamp(0.0, 1.0),
            signals_per_second: per_second(|flow| flow.congestion_signals)?,
            marks_per_second: per_second(|flow| flow.marks_received)?,
        })
    }
}

/// The device, its daemon's process and the QP.
type FlowKey = (String, u32, u32);

pub struct Sampler {
    devices: Devices,
    job: Option<String>,
    clock: Clock,
    earlier: HashMap<FlowKey, (Time, FlowStatus)>,
}

impl Sampler {
    pub fn new(devices: Devices, job: Option<String>, clock: Clock) -> Self {
        Self { devices, job, clock, earlier: HashMap::new() }
    }

    pub fn take(&mut self) -> Sample {
        let (mut sample, earlier) = (Sample::default(), std::mem::take(&mut self.earlier));
        let names = self.devices.names().unwrap_or_else(|error| {
            sample.errors.push(error.to_string());
            Vec::new()
        });
        for name in names {
            match admin::status(&run_dir(), &name) {
                Ok(device) => self.add(device, &earlier, &mut sample),
                Err(error) => sample.errors.push(format!("{name}: {error}")),
            }
        }
        sample
    }

    fn add(
        &mut self,
        mut device: DeviceStatus,
        earlier: &HashMap<FlowKey, (Time, FlowStatus)>,
        sample: &mut Sample,
    ) {
        let now = self.clock.now();
        let mut jobs = std::mem::take(&mut device.jobs);
        jobs.retain(|job| self.job.as_ref().is_none_or(|wanted| *wanted == job.job));
        for job in jobs {
            for status in job.flows {
                let key = (device.device.clone(), device.daemon_pid, status.qpn);
                let rates = (earlier.get(&key))
                    .and_then(|(then, before)| Rates::between(before, &status, now - *then));
                self.earlier.insert(key, (now, status.clone()));
                sample.flows.push(Flow {
                    device: device.device.clone(),
                    job: job.job.clone(),
                    pid: job.pid,
                    period_us: job.period_us,
                    status,
                    rates,
                });
            }
        }
        sample.devices.push(device);
    }
}
