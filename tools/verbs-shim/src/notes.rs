//! What the library tells the user, and `rocecc run`.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::Write;
use std::sync::{Mutex, Once};

/// Set, to anything but 0, by `rocecc run --split-imm`.
const SPLIT_VARIABLE: &str = "ROCECC_SPLIT_IMM";
/// A file of `rocecc run`, which stays empty if no QP is ever connected through the library.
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

/// The program has connected an RC QP through the library.
pub fn witness() {
    static WRITTEN: Once = Once::new();
    WRITTEN.call_once(|| {
        if let Some(path) = std::env::var_os(WITNESS_VARIABLE)
            // On another host, or after `rocecc run` has gone, the path may be another's file.
            && std::fs::read_link(&path).is_ok_and(|file| file.to_string_lossy().contains("memfd:rocecc-witness"))
            && let Ok(mut file) = std::fs::OpenOptions::new().append(true).open(path)
        {
            let _ = file.write_all(b".");
        }
    });
}
