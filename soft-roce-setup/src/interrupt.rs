//! Ctrl-C and SIGTERM end the runs under way, so that those which have finished can be written.

use anyhow::{Result, bail};
use signal_hook::consts::{SIGINT, SIGTERM};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

/// The signal's number, or 0.
static RECEIVED: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// From now on these signals no longer end the process, and long work must call [`check`].
pub fn listen() -> std::io::Result<()> {
    [SIGINT, SIGTERM].into_iter().try_for_each(|signal| {
        signal_hook::flag::register_usize(signal, Arc::clone(&RECEIVED), signal as usize).map(drop)
    })
}

/// The status with which a shell would report the signal, if one has come.
pub fn exit_status() -> Option<u8> {
    let signal = RECEIVED.load(Ordering::Relaxed) as u8;
    (signal != 0).then_some(128 + signal)
}

pub fn check() -> Result<()> {
    if exit_status().is_some() {
        bail!("interrupted");
    }
    Ok(())
}
