//! What `rocecc set` changed, kept across restarts.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rocecc::client::settings::Change;
use tracing::warn;

#[derive(Clone, Debug)]
pub struct SavedChange(PathBuf);

impl SavedChange {
    pub fn new(state_dir: &Path, device: &str) -> Self {
        Self(state_dir.join(format!("{device}.json")))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// A damaged file must not keep the daemon down, so it counts as no change.
    pub fn load(&self) -> Change {
        let read = fs::read(&self.0).and_then(|text| Ok(serde_json::from_slice(&text)?));
        read.unwrap_or_else(|error| {
            if error.kind() != io::ErrorKind::NotFound {
                warn!("ignoring the saved settings in {}: {error}", self.0.display());
            }
            Change::default()
        })
    }

    /// A crash leaves either the old file or the new one.
    pub fn store(&self, change: &Change) -> io::Result<()> {
        let draft = self.0.with_extension("json.new");
        self.0.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut file = fs::File::create(&draft)?;
        file.write_all(&serde_json::to_vec_pretty(change)?)?;
        file.sync_all()?;
        fs::rename(draft, &self.0)
    }
}
