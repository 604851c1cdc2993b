//! The daemons' status, with its running totals turned into rates.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use rocecc_client::clock::Clock;
use rocecc_client::status::{DeviceStatus, FlowHealth, FlowStatus, PortTotals};
use rocecc_client::topic::Topic;
use rocecc_core::units::{Bytes, Rate, Span};

use crate::fleet::{Answer, Fleet, Unanswered};

#[derive(Default)]
pub struct Sample {
    pub devices: Vec<Device>,
    /// Those of one device, and of one process, are neighbours.
    pub flows: Vec<Flow>,
    pub unanswered: Vec<Unanswered>,
}

pub struct Device {
    /// With its host's name, if it is not on this one.
    pub name: String,
    /// Its jobs are in the sample's `flows`.
    pub status: DeviceStatus,
    pub port: PortRates,
    pub answered_at: Instant,
}

/// Of all traffic, paced or not. Each is `None` where the driver does not count it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PortRates {
    pub sent: Option<Rate>,
    pub received: Option<Rate>,
    pub pauses_sent_per_second: Option<f64>,
    pub pauses_received_per_second: Option<f64>,
    pub retransmits_per_second: Option<f64>,
}

pub struct Flow {
    /// Its index among the sample's devices.
    pub device: usize,
    /// Its process's index on that device.
    pub process: usize,
    pub job: String,
    pub pid: Option<i32>,
    pub period_us: Option<f64>,
    pub status: FlowStatus,
    pub health: FlowHealth,
    /// `None` until the flow has been seen twice.
    pub rates: Option<Rates>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rates {
    /// The fabric time that these cover.
    pub elapsed: Span,
    pub goodput: Rate,
    /// Of payload handed to the NIC. It exceeds the goodput while a queue builds.
    pub posted: Rate,
    /// The shares of the time that the flow had work, and that it waited on its limits.
    pub busy: f64,
    pub throttled: f64,
    pub bursts: u64,
    /// The length of its long idle gaps. Short ones, as between a ring's steps, hardly count.
    pub idle_gap: Span,
    /// The mean RTT beyond the base, if there was a sample.
    pub queue: Option<Span>,
    pub was_gated: bool,
    pub signals_per_second: f64,
    pub marks_per_second: f64,
}

type Totals = (FlowStatus, FlowHealth);

impl Rates {
    /// `None` if a total fell: the QP's number has passed to another flow.
    fn between((was, fared): &Totals, (is, fares): &Totals, elapsed: Span) -> Option<Self> {
        let per_second = |total: fn(&FlowStatus) -> u64| {
            Some(total(is).checked_sub(total(was))? as f64 / elapsed.as_secs_f64())
        };
        let share = |micros: f64| (micros / elapsed.as_micros_f64()).clamp(0.0, 1.0);
        let busy = share(fares.busy_us - fared.busy_us);
        // Only whole gaps count, so it does not matter where the interval cuts them.
        let idle_squares = fares.idle_squares_us2 - fared.idle_squares_us2;
        let samples = fares.rtt_samples.checked_sub(fared.rtt_samples)?;
        Some(Self {
            elapsed,
            goodput: Bytes::new(is.acked_bytes.checked_sub(was.acked_bytes)?) / elapsed,
            posted: Bytes::new(is.sent_bytes.checked_sub(was.sent_bytes)?) / elapsed,
            busy,
            throttled: share(is.throttled_us - was.throttled_us),
            bursts: fares.bursts.checked_sub(fared.bursts)?,
            idle_gap: micros((fares.idle_cubes_us3 - fared.idle_cubes_us3) / idle_squares.max(1.0)),
            queue: (samples > 0)
                .then(|| micros((fares.queued_us - fared.queued_us) / samples as f64)),
            was_gated: fares.gate_us != fared.gate_us,
            signals_per_second: per_second(|flow| flow.congestion_signals)?,
            marks_per_second: per_second(|flow| flow.marks_received)?,
        })
    }
}

impl PortRates {
    fn between(before: &PortTotals, now: &PortTotals, elapsed: Span) -> Self {
        let growth =
            |total: fn(&PortTotals) -> Option<u64>| total(now)?.checked_sub(total(before)?);
        let rate = |total| growth(total).map(|bytes| Bytes::new(bytes) / elapsed);
        let per_second = |total| growth(total).map(|count| count as f64 / elapsed.as_secs_f64());
        Self {
            sent: rate(|port| port.sent_bytes),
            received: rate(|port| port.received_bytes),
            pauses_sent_per_second: per_second(|port| port.pauses_sent),
            pauses_received_per_second: per_second(|port| port.pauses_received),
            retransmits_per_second: per_second(|port| port.retransmits),
        }
    }
}

pub fn micros(count: f64) -> Span {
    Span::from_secs_f64(count / 1e6)
}

/// One device's totals at a time on its daemon's clock.
struct Earlier {
    daemon_pid: u32,
    clock_us: f64,
    port: PortTotals,
    /// By QP number.
    flows: HashMap<u32, Totals>,
}

pub struct Sampler {
    pub fleet: Fleet,
    /// For a daemon that is too old to tell its own time.
    clock: Clock,
    /// By the device's name.
    earlier: HashMap<String, Earlier>,
}

impl Sampler {
    pub fn new(fleet: Fleet) -> anyhow::Result<Self> {
        let clock = Clock::from_env().map_err(|error| crate::BadInput(error.to_string()))?;
        Ok(Self { fleet, clock, earlier: HashMap::new() })
    }

    pub fn take(&mut self) -> Sample {
        self.take_about(None)
    }

    /// An answer that brings an earlier status is compared with that.
    pub fn take_about(&mut self, topic: Option<Topic>) -> Sample {
        let (answers, unanswered) = self.fleet.ask_about(topic);
        let mut sample = Sample { unanswered, ..Sample::default() };
        let mut earlier = std::mem::take(&mut self.earlier);
        for mut answer in answers {
            let name = answer.name();
            let brought = answer.status.earlier.take().map(|status| {
                self.add(
                    Answer { host: None, status: *status, ..answer },
                    None,
                    &mut Sample::default(),
                )
            });
            let before = if topic.is_some() { brought } else { earlier.remove(&name) };
            let totals = self.add(answer, before, &mut sample);
            self.earlier.insert(name, totals);
        }
        sample
    }

    fn add(&self, answer: Answer, earlier: Option<Earlier>, sample: &mut Sample) -> Earlier {
        let (name, Answer { mut status, came_at, .. }) = (answer.name(), answer);
        let own_clock_us = || self.clock.now().since_zero().as_micros_f64();
        let mut now = Earlier {
            daemon_pid: status.daemon_pid,
            clock_us: status.clock_us.unwrap_or_else(own_clock_us),
            port: status.port,
            flows: HashMap::new(),
        };
        let earlier = (earlier.filter(|it| it.daemon_pid == now.daemon_pid))
            .map(|it| (micros(now.clock_us - it.clock_us), it))
            .filter(|(elapsed, _)| !elapsed.is_zero());
        for (process, job) in std::mem::take(&mut status.jobs).into_iter().enumerate() {
            for flow in job.flows {
                let totals = (flow.clone(), status.health_of(&flow));
                let (rates, was) = (earlier.as_ref())
                    .and_then(|(elapsed, earlier)| {
                        let before = earlier.flows.get(&flow.qpn)?;
                        Some((Rates::between(before, &totals, *elapsed)?, &before.1))
                    })
                    .unzip();
                let mut health = totals.1.clone();
                // The rates also cover the time before a cap was lifted.
                health.cap = health.cap.or_else(|| was?.cap.clone());
                now.flows.insert(flow.qpn, totals);
                sample.flows.push(Flow {
                    device: sample.devices.len(),
                    process,
                    job: job.job.clone(),
                    pid: job.pid,
                    period_us: job.period_us,
                    status: flow,
                    health,
                    rates,
                });
            }
        }
        let port = earlier.map(|(elapsed, it)| PortRates::between(&it.port, &now.port, elapsed));
        let port = port.unwrap_or_default();
        sample.devices.push(Device { name, status, port, answered_at: came_at });
        now
    }
}

/// The second of two samples, which has rates.
pub fn watch(fleet: Fleet, interval: Duration) -> anyhow::Result<Sample> {
    let mut sampler = Sampler::new(fleet)?;
    let mut first = sampler.take();
    sampler.fleet.give_up_on(&first.unanswered);
    // The time spent waiting for silent hosts counts towards the interval.
    if let Some(last_answer) = first.devices.iter().map(|device| device.answered_at).max() {
        std::thread::sleep(interval.saturating_sub(last_answer.elapsed()));
    }
    let mut second = sampler.take();
    second.unanswered.append(&mut first.unanswered);
    second.unanswered.sort_by(|a, b| a.name.cmp(&b.name));
    second.unanswered.dedup_by(|a, b| a.name == b.name);
    Ok(second)
}
