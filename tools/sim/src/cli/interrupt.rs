//! Ctrl-C abandons the runs under way, so that those which have finished can be written.

use nix::sys::signal::{SigSet, Signal};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

/// Signals this close are one: `timeout` sends its own to the process and then to its group.
const ONE_SIGNAL: Duration = Duration::from_millis(500);

static RECEIVED: OnceLock<Interrupted> = OnceLock::new();

#[derive(Debug, Clone, Copy, thiserror::Error)]
#[error("interrupted by {0}")]
pub struct Interrupted(Signal);

impl Interrupted {
    /// As a shell reports a program that the signal ended.
    pub fn exit_status(self) -> u8 {
        128 + self.0 as u8
    }
}

/// Call it before any thread starts. A second Ctrl-C ends the process at once.
pub fn listen() -> nix::Result<()> {
    let signals = Signal::SIGINT | Signal::SIGTERM;
    SigSet::thread_block(&signals)?;
    std::thread::spawn(move || {
        let mut first = None;
        while let Ok(signal) = signals.wait() {
            RECEIVED.get_or_init(|| Interrupted(signal));
            if first.get_or_insert_with(Instant::now).elapsed() > ONE_SIGNAL {
                std::process::exit(Interrupted(signal).exit_status().into());
            }
        }
    });
    Ok(())
}

pub fn received() -> Option<Interrupted> {
    RECEIVED.get().copied()
}

/// Leaves the enclosing [`unless_interrupted`] if a signal has come. Unwinding spares the event
/// loop a check of its own, and prints nothing.
pub fn checkpoint() {
    if let Some(interrupted) = received() {
        resume_unwind(Box::new(interrupted));
    }
}

pub fn unless_interrupted<T>(work: impl FnOnce() -> T) -> Option<T> {
    let checked = || {
        checkpoint();
        work()
    };
    match catch_unwind(AssertUnwindSafe(checked)) {
        Ok(result) => Some(result),
        Err(cause) if cause.is::<Interrupted>() => None,
        Err(panic) => resume_unwind(panic),
    }
}
