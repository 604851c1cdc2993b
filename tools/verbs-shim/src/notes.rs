//! What the library tells the user, and `rocecc run`.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::Write;
use std::path::PathBuf;
use std::sync::{Mutex, Once};

/// Set, to anything but 0, by `rocecc run --split-imm`.
const SPLIT_VARIABLE: &str = "ROCECC_SPLIT_IMM";
/// `/proc/PID/fd/N`, a file that `rocecc run` leaves open in the process that it becomes. The file
/// stays empty if neither that process nor any of its children connects a QP through the library.
const WITNESS_VARIABLE: &str = "ROCECC_WITNESS";
/// Set to 0 to leave a program's CQs without the NIC's timestamps.
const TIMESTAMPS_VARIABLE: &str = "ROCECC_TIMESTAMPS";

/// The reason that is given after a panic.
pub const BUG: &str = "the library has met a bug of its own, which we would like to hear of";

pub fn uses_timestamps() -> bool {
    std::env::var_os(TIMESTAMPS_VARIABLE).is_none_or(|value| value != "0")
}

pub fn splits_immediate() -> bool {
    std::env::var_os(SPLIT_VARIABLE).is_some_and(|value| !value.is_empty() && value != "0")
}

/// Says once, on standard error, which traffic escapes and why.
pub fn unpaced(what: impl Display, why: impl Display) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let line = format!("rocecc: not paced: {what}: {why}\n");
    // Never waits: after a fork, nobody may be left to unlock it.
    if (SAID.try_lock()).map_or(true, |mut said| said.insert(line.clone())) {
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
}

/// On another host, or after the first process has closed it or gone, the path may be another file.
fn witness_file() -> Option<PathBuf> {
    let is_ours = |file: PathBuf| file.to_string_lossy().contains("memfd:rocecc-witness");
    let path = PathBuf::from(std::env::var_os(WITNESS_VARIABLE)?);
    std::fs::read_link(&path).is_ok_and(is_ours).then_some(path)
}

/// The program has connected an RC QP through the library.
pub fn witness() {
    static WRITTEN: Once = Once::new();
    WRITTEN.call_once(|| {
        let _ = witness_file().map(|path| std::fs::write(path, "."));
    });
}

/// Call it as a process exits. Only the one that `rocecc run` started has anything to say.
pub fn say_if_nothing_connected() {
    let is_own = |path: &PathBuf| path.starts_with(format!("/proc/{}", std::process::id()));
    let size = witness_file().filter(is_own).and_then(|path| Some(path.metadata().ok()?.len()));
    if size == Some(0) {
        let program = std::env::args_os().next().unwrap_or_default();
        unpaced(program.display(), "it connected no RC QP through libibverbs on this host");
    }
}
