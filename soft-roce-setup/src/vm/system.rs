//! Makes a usable system of the host's files, which the guest sees under a throwaway overlay.

use super::Job;
use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sys::resource::{RLIM_INFINITY, Resource, setrlimit};
use nix::time::{ClockId, clock_settime};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::UNIX_EPOCH;

pub const SYSTEMD: &str = "/lib/systemd/systemd";

const HOSTNAME: &str = "rocecc-lab";
const OPEN_FILES: u64 = 65_536;

pub fn set_up(job: &Job) -> Result<()> {
    for (kind, at, options) in [
        ("proc", "/proc", ""),
        ("sysfs", "/sys", ""),
        ("configfs", "/sys/kernel/config", ""),
        ("devtmpfs", "/dev", ""),
        ("devpts", "/dev/pts", "ptmxmode=666"),
        ("tmpfs", "/dev/shm", ""),
        ("tmpfs", "/run", "mode=755"),
    ] {
        attach(kind, kind, Path::new(at), options)?;
    }
    if job.work.writes_files() {
        attach(
            "9p",
            "folder",
            &job.folder,
            "trans=virtio,version=9p2000.L,msize=512000,cache=loose",
        )?;
    }
    fs::create_dir_all(&job.folder)?;
    // Each verbs program loads every provider that is listed here, which is most of its start-up.
    attach("tmpfs", "providers", Path::new("/etc/libibverbs.d"), "mode=755")?;
    replace("/etc/libibverbs.d/rxe.driver", "driver rxe\n")?;
    symlink("/proc/self/fd", "/dev/fd")?;
    for (number, name) in ["stdin", "stdout", "stderr"].iter().enumerate() {
        symlink(format!("fd/{number}"), format!("/dev/{name}"))?;
    }
    // The snapshot's date is that of the first boot.
    clock_settime(ClockId::CLOCK_REALTIME, job.date.duration_since(UNIX_EPOCH)?.into())?;
    nix::unistd::sethostname(HOSTNAME)?;
    replace("/etc/hosts", &format!("127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n"))?;
    setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, OPEN_FILES, OPEN_FILES)?)
}

/// Hides the host's own services and identity from systemd.
pub fn prepare_systemd() -> Result<()> {
    attach("tmpfs", "units", Path::new("/etc/systemd/system"), "mode=755")?;
    // These would walk the host's folders, or wait for disks that are not there.
    for unit in [
        "systemd-tmpfiles-setup",
        "ldconfig",
        "systemd-hwdb-update",
        "systemd-journal-catalog-update",
    ] {
        symlink("/dev/null", format!("/etc/systemd/system/{unit}.service"))?;
    }
    let _ = fs::remove_file("/.dockerenv");
    replace("/etc/fstab", "")?;
    replace("/etc/hostname", HOSTNAME)
}

fn attach(kind: &str, source: &str, at: &Path, options: &str) -> Result<()> {
    fs::create_dir_all(at)
        .and_then(|()| Ok(mount(Some(source), at, Some(kind), MsFlags::empty(), Some(options))?))
        .with_context(|| format!("cannot mount {}", at.display()))
}

fn replace(file: &str, content: &str) -> Result<()> {
    let _ = fs::remove_file(file);
    fs::write(file, content).with_context(|| format!("cannot write {file}"))
}
