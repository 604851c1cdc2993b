//! `roceccd` and `rocecc`, under real paced traffic.

mod budget;
mod devices;
mod feedback;
mod harm;
mod settings;
mod shares;
mod stream;
mod tenants;

use std::thread::sleep;
use std::time::Duration;

use rocecc_client::clock::Clock;
use rocecc_client::status::{DeviceStatus, FlowStatus};
use rocecc_client::{admin, run_dir};

use crate::harness::Lab;
use stream::{Plan, Stream};

/// 25 Gb/s links, slowed to 25 Mb/s.
const FABRIC: &str = "--set fabric.link_rate=25Gbps --set fabric.link_delay=2us --dilation 1000";
const LINK_BPS: f64 = 25e9;

fn clock() -> Clock {
    Clock::dilated(1000.0).unwrap()
}

fn lab(flags: &str) -> Lab {
    Lab::up(&format!("{FABRIC} {flags}"))
}

/// Lets so many microseconds of fabric time pass.
fn pass(micros: u64) {
    sleep(Duration::from_millis(micros));
}

fn status(host: usize) -> DeviceStatus {
    admin::status(&run_dir(), &format!("rxe{host}")).unwrap()
}

/// The host's flow that has sent the most.
fn flow(host: usize) -> FlowStatus {
    let flows = status(host).jobs.into_iter().flat_map(|job| job.flows);
    flows.max_by_key(|flow| flow.sent_bytes).unwrap()
}

/// Hosts 1 to 3 write to host 0 without end.
fn incast() -> Vec<Stream> {
    (1..=3).map(|from| Plan::new(from, 0).start()).collect()
}

/// Each stream's payload rate over the next `micros`, as a share of the link.
fn shares(streams: &[Stream], micros: u64) -> Vec<f64> {
    let before: Vec<u64> = streams.iter().map(Stream::acked).collect();
    pass(micros);
    let share = |(stream, before): (&Stream, u64)| {
        (stream.acked() - before) as f64 * 8.0 / (micros as f64 * 1e-6) / LINK_BPS
    };
    streams.iter().zip(before).map(share).collect()
}
