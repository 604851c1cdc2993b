//! Keeps a device's trials across restarts, and passes verdicts between the machine's devices,
//! whose jobs may have no connection in common.

use std::io::ErrorKind;
use std::sync::{Arc, LazyLock};

use rocecc_core::trial::{MAX_TRIALS, Trial, Verdict};
use tokio::sync::broadcast;
use tokio::task::spawn_blocking;
use tracing::warn;

use crate::device::Device;
use crate::engine::Command;
use crate::saved_settings::{SavedSettings, replace};

pub static VERDICTS: LazyLock<broadcast::Sender<(String, Verdict)>> =
    LazyLock::new(|| broadcast::Sender::new(MAX_TRIALS));

/// A damaged file must not keep the daemon down, so it counts as no trial.
pub fn load(saved: &SavedSettings) -> Vec<Trial> {
    let file = saved.beside(TRIALS);
    let read = || Ok(serde_json::from_slice(&std::fs::read(&file)?)?);
    read().unwrap_or_else(|error: std::io::Error| {
        if error.kind() != ErrorKind::NotFound {
            warn!("ignoring the saved trials in {}: {error}", file.display());
        }
        Vec::new()
    })
}

pub const TRIALS: &str = "trials.json";

pub async fn save(device: &Device) {
    let _one_at_a_time = device.saving_trials.lock().await;
    let Ok(trials) = device.engine.ask(Command::Trials).await else { return };
    let file = device.saved.beside(TRIALS);
    let store = move || {
        if let Err(error) = replace(&file, &trials) {
            warn!("a restart would lose the trials: cannot save to {}: {error}", file.display());
        }
    };
    let _ = spawn_blocking(store).await;
}

pub async fn follow(device: Arc<Device>) {
    let mut verdicts = VERDICTS.subscribe();
    loop {
        tokio::select! {
            () = device.engine.signs.trials_changed.notified() => save(&device).await,
            Ok((job, verdict)) = verdicts.recv() => {
                device.engine.tell(Command::ShareVerdict(job, verdict)).await;
            }
        }
    }
}
