//! Soft-RoCE devices.

use crate::failure::bad_input;
use crate::process::{output, tool};
use anyhow::{Context, Result, bail};
use std::fs;
use std::path::{Path, PathBuf};

const DEVICES: &str = "/sys/class/infiniband";

pub fn load_module() -> Result<()> {
    if Path::new("/sys/module/rdma_rxe").exists() {
        return Ok(());
    }
    let loaded = output(tool("modprobe").arg("rdma_rxe"), b"");
    loaded
        .map(drop)
        .context("this kernel offers no Soft-RoCE; `rocecc-lab shell` has one that does")
}

/// Puts a device on `interface`, unless it has one, and returns the device's name.
pub fn attach(interface: &str) -> Result<String> {
    let interfaces = names_in("/sys/class/net");
    if !interfaces.iter().any(|name| name == interface) {
        return Err(bad_input(format!(
            "there is no interface {interface:?}; there are: {}",
            interfaces.join(", ")
        )));
    }
    if let Some(device) = device_on(interface) {
        return Ok(device);
    }
    super::ensure_root("attach")?;
    load_module()?;
    let device = format!("rxe_{interface}");
    add([(device.clone(), interface.to_owned())])?;
    Ok(device)
}

/// Removes the Soft-RoCE device of `interface`, and returns its name.
pub fn detach(interface: &str) -> Result<String> {
    let device = device_on(interface)
        .filter(|device| Path::new(DEVICES).join(device).join("parent").exists());
    let device =
        device.ok_or_else(|| bad_input(format!("{interface:?} has no Soft-RoCE device")))?;
    super::ensure_root("detach")?;
    ensure_unused(&device)?;
    remove([device.clone()])?;
    Ok(device)
}

/// Adds each device on its interface.
pub fn add(pairs: impl IntoIterator<Item = (String, String)>) -> Result<()> {
    batch(
        pairs
            .into_iter()
            .map(|(device, interface)| format!("link add {device} type rxe netdev {interface}\n")),
    )
}

pub fn remove(devices: impl IntoIterator<Item = String>) -> Result<()> {
    let present = devices.into_iter().filter(|device| Path::new(DEVICES).join(device).exists());
    batch(present.map(|device| format!("link delete {device}\n")))
}

/// The kernel would wait, unkillably, for a device's last user before it removed the device.
pub fn ensure_unused(device: &str) -> Result<()> {
    let is_ours = |name: &String| {
        fs::read_to_string(format!("/sys/class/infiniband_verbs/{name}/ibdev"))
            .is_ok_and(|owner| owner.trim() == device)
    };
    let Some(node) = names_in("/sys/class/infiniband_verbs").into_iter().find(is_ours) else {
        return Ok(());
    };
    let node = PathBuf::from(format!("/dev/infiniband/{node}"));
    for pid in names_in("/proc").iter().filter(|name| name.parse::<u32>().is_ok()) {
        let files = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        if files.filter_map(|file| fs::read_link(file.path()).ok()).any(|target| target == node) {
            let name = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
            bail!("{device} is in use by {} (process {pid}): end that first", name.trim());
        }
    }
    Ok(())
}

pub fn interface_of(device: &str) -> Option<String> {
    let name = fs::read_to_string(format!("{DEVICES}/{device}/ports/1/gid_attrs/ndevs/0")).ok()?;
    Some(name.trim().to_owned())
}

fn device_on(interface: &str) -> Option<String> {
    names_in(DEVICES).into_iter().find(|device| interface_of(device).as_deref() == Some(interface))
}

fn names_in(folder: &str) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

fn batch(lines: impl Iterator<Item = String>) -> Result<()> {
    let script: String = lines.collect();
    if !script.is_empty() {
        output(tool("rdma").args(["-b", "-"]), script.as_bytes())?;
    }
    Ok(())
}
