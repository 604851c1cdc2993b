//! Reads the port's CNP counter whenever the engine asks for it.
//!
//! A read is a firmware command that blocks, so it stays off the control loop's thread.

use std::sync::Arc;

use tokio::task::spawn_blocking;

use crate::device::Device;
use crate::engine::Command;
use crate::hardware::counters::{CNPS_RECEIVED, Counter};

pub async fn follow(device: Arc<Device>) {
    let (mut counter, mut before) = (Counter::new(&CNPS_RECEIVED), None);
    loop {
        device.engine.signs.wants_cnps.notified().await;
        let setup = device.setup();
        let read = move || (setup.main_port().and_then(|port| counter.read(&port.path)), counter);
        let Ok((count, returned)) = spawn_blocking(read).await else { return };
        let cnps = count.zip(before).map_or(0, |(now, before): (u64, u64)| now - before);
        (counter, before) = (returned, count);
        device.engine.tell(Command::PortCnps(cnps)).await;
    }
}
