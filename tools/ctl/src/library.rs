//! Where `rocecc run` gets the library that it preloads. `cargo install` installs only programs,
//! so this one carries a copy.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result};

const LIBRARY: &str = "librocecc_verbs.so";
const PACKAGED: &str = "/usr/lib/rocecc";

pub fn find() -> Result<PathBuf> {
    let binary = std::env::current_exe().context("cannot tell where rocecc is installed")?;
    let beside = binary.parent().unwrap_or(&binary);
    let within = |folder: &Path| folder.join(LIBRARY).canonicalize().ok();
    if let Some(path) = within(beside).or_else(|| within(&beside.join("../lib/rocecc"))) {
        return Ok(path);
    }
    unpack().or_else(|error| within(Path::new(PACKAGED)).ok_or(error)).with_context(|| {
        format!("{LIBRARY} is not in {0}, {0}/../lib/rocecc or {PACKAGED}", beside.display())
    })
}

/// Into a folder that is named after the content, so that a file which jobs have mapped never changes.
fn unpack() -> Result<PathBuf> {
    let content = carried().context("build it with `cargo build --release -p rocecc-verbs`")?;
    let chosen = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let usual = std::env::home_dir().map(|home| home.join(".cache"));
    let cache = (chosen.into_iter().chain(usual))
        .find(|folder| folder.is_absolute())
        .context("set HOME or XDG_CACHE_HOME, where rocecc can unpack it")?;
    let folder = cache.join(format!("rocecc/{}-{:08x}", content.len(), crc32fast::hash(content)));
    let library = folder.join(LIBRARY);
    if !library.exists() {
        // Many ranks may be at it, on hosts that share the folder. The first rename wins.
        let nanos = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let draft = folder.with_extension(format!("{}.{nanos}", std::process::id()));
        let written = write(&draft, content).and_then(|()| fs::rename(&draft, &folder));
        let _ = fs::remove_dir_all(&draft);
        written.or_else(|error| if library.exists() { Ok(()) } else { Err(error) }).with_context(
            || format!("cannot unpack it into {}; set XDG_CACHE_HOME", folder.display()),
        )?;
    }
    Ok(library)
}

fn write(folder: &Path, content: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut file = File::create_new(folder.join(LIBRARY))?;
    file.write_all(content)?;
    file.sync_all()
}

// Not `include_bytes!`, which would need the file under `cargo check` too, where none is built.
#[cfg(carries_library)]
std::arch::global_asm!(
    ".pushsection .rodata.rocecc_library, \"a\"",
    ".globl rocecc_library_start, rocecc_library_end",
    "rocecc_library_start:",
    concat!(".incbin \"", env!("LIBRARY_IN_ASSEMBLY"), "\""),
    "rocecc_library_end:",
    ".popsection",
);

#[cfg(carries_library)]
fn carried() -> Option<&'static [u8]> {
    unsafe extern "C" {
        static rocecc_library_start: [u8; 0];
        static rocecc_library_end: [u8; 0];
    }
    let (start, end) = (&raw const rocecc_library_start, &raw const rocecc_library_end);
    // SAFETY: the two labels enclose bytes of one read-only section of this program.
    Some(unsafe { std::slice::from_raw_parts(start.cast(), end.addr() - start.addr()) })
}

#[cfg(not(carries_library))]
fn carried() -> Option<&'static [u8]> {
    None
}
