//! `rocecc run`: an unmodified verbs program, paced. The program replaces this process, so signals,
//! limits and the exit status are its own.
#![allow(unsafe_code)]

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::RawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Result, bail};
use elf::{ElfStream, abi::PT_INTERP, endian::AnyEndian};
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{SigHandler, Signal, signal};

use crate::{BadInput, library};

/// Above the numbers that programs and shells count on.
const WITNESS_DESCRIPTOR: RawFd = 200;
const SETUID_OR_SETGID: u32 = 0o6000;

/// Rust ignores SIGPIPE before `main`, so what the parent left is recorded earlier than that.
static INHERITED_IGNORED_SIGPIPE: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static RECORD_SIGPIPE: extern "C" fn() = {
    extern "C" fn record() {
        // SAFETY: it installs no handler.
        let before = unsafe { signal(Signal::SIGPIPE, SigHandler::SigIgn) };
        INHERITED_IGNORED_SIGPIPE.store(matches!(before, Ok(SigHandler::SigIgn)), Relaxed);
    }
    record
};

#[derive(clap::Args)]
pub struct Args {
    /// Splits every WRITE with immediate, not only NCCL's. The receiver's byte_len is then that of
    /// the last piece
    #[arg(long)]
    split_imm: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Returns only if the program cannot be started.
pub fn run(args: &Args) -> Result<ExitCode> {
    let program = Path::new(&args.command[0]);
    let mut command = Command::new(program);
    command.args(&args.command[1..]).env("LD_PRELOAD", preloads(&library::find()?)?);
    command.envs(witness().map(|path| ("ROCECC_WITNESS", path)));
    command.envs(args.split_imm.then_some(("ROCECC_SPLIT_IMM", "1")));
    let kind = Executable::inspect(program).unwrap_or_default();
    if kind.ignores_preloads {
        let why = "it is static or setuid, so it does not load the library";
        let _ = writeln!(io::stderr(), "rocecc: not paced: {}: {why}", program.display());
    }
    if kind.has_own_asan_options {
        // They hide the library's, without which AddressSanitizer refuses to start behind it.
        let mut options = OsString::from("verify_asan_link_order=0:");
        options.extend(std::env::var_os("ASAN_OPTIONS"));
        command.env("ASAN_OPTIONS", options);
    }
    if INHERITED_IGNORED_SIGPIPE.load(Relaxed) {
        // SAFETY: nothing forks, and no handler is installed.
        unsafe { command.pre_exec(|| Ok(signal(Signal::SIGPIPE, SigHandler::SigIgn).map(drop)?)) };
    }
    let error = command.exec();
    bail!(BadInput(format!("cannot run {}: {error}", program.display())))
}

/// The library comes after the user's own, because a sanitizer insists on being first.
fn preloads(library: &Path) -> Result<OsString> {
    if library.to_string_lossy().contains([' ', ':']) {
        bail!(
            "LD_PRELOAD cannot name {}: move it to a path with no space or colon",
            library.display()
        );
    }
    let own = std::env::var_os("LD_PRELOAD").filter(|own| !own.is_empty());
    let all: Vec<OsString> = own.into_iter().chain([library.into()]).collect();
    Ok(all.join(OsStr::new(":")))
}

/// The path of a file that stays open in the program. The library writes to it when a QP connects,
/// there or in any child, and tells the user at the exit if none did.
fn witness() -> Option<String> {
    let file = memfd_create("rocecc-witness", MFdFlags::MFD_CLOEXEC).ok()?;
    let inherited = fcntl(&file, FcntlArg::F_DUPFD(WITNESS_DESCRIPTOR)).ok()?;
    Some(format!("/proc/{}/fd/{inherited}", std::process::id()))
}

#[derive(Default)]
struct Executable {
    ignores_preloads: bool,
    has_own_asan_options: bool,
}

impl Executable {
    /// `None` for a script, or a file that cannot be read.
    fn inspect(program: &Path) -> Option<Self> {
        let file = File::open(which::which(program).ok()?).ok()?;
        let is_setuid = file.metadata().ok()?.permissions().mode() & SETUID_OR_SETGID != 0;
        let mut elf = ElfStream::<AnyEndian, _>::open_stream(file).ok()?;
        let is_dynamic = elf.segments().iter().any(|segment| segment.p_type == PT_INTERP);
        let has_own_asan_options = elf.dynamic_symbol_table().ok()?.is_some_and(|(all, names)| {
            all.iter()
                .any(|it| names.get(it.st_name as usize).ok() == Some("__asan_default_options"))
        });
        Some(Self { ignores_preloads: is_setuid || !is_dynamic, has_own_asan_options })
    }
}
