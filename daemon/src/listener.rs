//! A device's socket in the run folder, which only one daemon can hold.

use std::fs::{self, File, OpenOptions, Permissions, TryLockError};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use rocecc_client::protocol::socket_path;
use tokio::net::UnixListener;

/// Removes the socket when dropped.
pub struct Claim {
    socket: PathBuf,
    _lock: File,
}

impl Claim {
    pub fn take(run_dir: &Path, device: &str) -> anyhow::Result<Self> {
        let socket = socket_path(run_dir, device);
        let path = socket.with_extension("lock");
        // Whoever can open the file can lock it, and so keep the daemon from starting.
        let lock = fs::create_dir_all(run_dir)
            .and_then(|()| OpenOptions::new().create(true).append(true).mode(0o600).open(&path))
            .with_context(|| format!("cannot create {}", path.display()))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { socket, _lock: lock }),
            Err(TryLockError::WouldBlock) => bail!("another roceccd holds {}", socket.display()),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }

    /// The socket appears under its name only when it listens and any user may connect.
    pub fn listen(&self) -> anyhow::Result<UnixListener> {
        let draft = self.socket.with_extension("new");
        let _ = fs::remove_file(&draft);
        let publish = || {
            let listener = UnixListener::bind(&draft)?;
            fs::set_permissions(&draft, Permissions::from_mode(0o666))?;
            fs::rename(&draft, &self.socket).map(|()| listener)
        };
        publish().with_context(|| format!("cannot listen at {}", self.socket.display()))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.socket);
    }
}
