//! The files that keep a device's [`Overrides`] across restarts.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rocecc_client::settings::Change;
use tracing::warn;

use crate::history;
use crate::overrides::Overrides;
use crate::trials::TRIALS;

#[derive(Clone, Debug)]
pub struct SavedSettings {
    file: PathBuf,
    /// Holds what could not be written to `file`. The run folder is in memory, so this outlives a
    /// restart of the daemon, but not of the host.
    fallback: PathBuf,
}

impl SavedSettings {
    pub fn new(state_dir: &Path, run_dir: &Path, device: &str) -> Self {
        Self {
            file: state_dir.join(format!("{device}.json")),
            fallback: run_dir.join(format!("{device}.unsaved.json")),
        }
    }

    /// A damaged file must not keep the daemon down, so it counts as no change.
    pub fn load(&self) -> Overrides {
        let file = if self.is_behind() { &self.fallback } else { &self.file };
        // The first release saved one flat change.
        let flat = |text| serde_json::from_slice::<Change>(text).map(Overrides::from);
        let read = fs::read(file);
        let parsed = read.as_ref().map(|text| serde_json::from_slice(text).or_else(|_| flat(text)));
        let mut loaded = match parsed {
            Ok(Ok(overrides)) => overrides,
            Err(error) if error.kind() == io::ErrorKind::NotFound => Overrides::default(),
            Ok(Err(error)) => ignore(file, &error),
            Err(error) => ignore(file, &error),
        };
        loaded.expire(SystemTime::now());
        loaded
    }

    /// Another of the device's lasting files.
    pub fn beside(&self, extension: &str) -> PathBuf {
        self.file.with_extension(extension)
    }

    /// Whether the lasting file lacks the latest change.
    pub fn is_behind(&self) -> bool {
        self.fallback.exists()
    }

    pub fn store(&self, overrides: &Overrides) -> Result<(), String> {
        let stored = replace(&self.file, overrides).and_then(|()| match self.is_behind() {
            true => fs::remove_file(&self.fallback),
            false => Ok(()),
        });
        stored.map_err(|error| format!("cannot save to {}: {error}", self.file.display()))
    }

    /// For a change that is in force although [`store`](Self::store) failed.
    pub fn store_until_reboot(&self, overrides: &Overrides) {
        if let Err(error) = replace(&self.fallback, overrides) {
            warn!("cannot save to {}: {error}", self.fallback.display());
        }
    }

    /// Makes the settings those of a device that has been renamed.
    pub fn move_to(&self, renamed: &Self) {
        let files = |it: &Self| {
            [
                it.file.clone(),
                it.fallback.clone(),
                it.beside(TRIALS),
                it.beside(history::FILES[0]),
                it.beside(history::FILES[1]),
            ]
        };
        for (from, to) in files(self).iter().zip(&files(renamed)) {
            if from.exists()
                && let Err(error) = fs::rename(from, to)
            {
                warn!("cannot move {} to {}: {error}", from.display(), to.display());
            }
        }
    }
}

fn ignore(file: &Path, error: &dyn std::fmt::Display) -> Overrides {
    warn!("ignoring the saved settings in {}: {error}", file.display());
    Overrides::default()
}

/// A crash leaves either the old file or the new one.
pub fn replace(file: &Path, content: &impl serde::Serialize) -> io::Result<()> {
    let draft_name = file.with_extension("json.new");
    file.parent().map_or(Ok(()), fs::create_dir_all)?;
    let mut draft = fs::File::create(&draft_name)?;
    draft.write_all(&serde_json::to_vec_pretty(content)?)?;
    draft.sync_all()?;
    fs::rename(draft_name, file)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn change(json: &str) -> Overrides {
        serde_json::from_str::<Change>(json).unwrap().into()
    }

    #[test]
    fn an_unsaved_change_outlives_a_restart_until_a_later_one_is_saved() {
        let folder = tempfile::tempdir().unwrap();
        let saved = SavedSettings::new(&folder.path().join("state"), folder.path(), "nic0");
        let [first, second, third] =
            [r#"{"max_rate": "1G"}"#, r#"{"observe_only": true}"#, r#"{"cc": "none"}"#].map(change);
        saved.store(&first).unwrap();
        saved.store_until_reboot(&second);
        assert_eq!((saved.load(), saved.is_behind()), (second, true));
        saved.store(&third).unwrap();
        assert_eq!((saved.load(), saved.is_behind()), (third, false));
    }
}
