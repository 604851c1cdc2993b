//! The port's CNP counter, as the signal of the slow port-level loop.
//!
//! A read is a firmware command that blocks, so it stays off the control loop's thread.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::{MissedTickBehavior, interval};

use crate::device::Device;
use crate::engine::Command;
use crate::hardware::counters::{CNPS_RECEIVED, Counter};

/// Twice the time for which sysfs caches counters, so that each reading is new.
const PERIOD: Duration = Duration::from_millis(20);

/// Feeds the loop whenever the config asks for it.
pub async fn follow(device: Arc<Device>) {
    let mut setups = device.setup.subscribe();
    while setups.wait_for(|setup| setup.config.port_loop).await.is_ok() {
        feed(&device).await;
    }
}

async fn feed(device: &Device) {
    let (mut counter, mut before) = (Counter::new(&CNPS_RECEIVED), None);
    let mut ticks = interval(PERIOD);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let setup = device.setup();
        let mut cnps = 0;
        if setup.config.port_loop {
            let read =
                move || (setup.main_port().and_then(|port| counter.read(&port.path)), counter);
            let Ok((count, returned)) = spawn_blocking(read).await else {
                return;
            };
            cnps = count.zip(before).map_or(0, |(now, before): (u64, u64)| now - before);
            (counter, before) = (returned, count);
        }
        // Once switched off, quiet periods follow until the loop has let go.
        let limiting = device.engine.ask(|answer| Command::PortCnps(cnps, answer)).await;
        if limiting == Ok(false) && !device.config().port_loop {
            return;
        }
    }
}
