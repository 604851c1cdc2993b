//! The guest's kernel and initramfs, made once per user from the distribution's packages.

use crate::process::{output, tool};
use anyhow::{Context, Result, bail};
use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// Names a kernel metapackage, or a folder that holds an unpacked kernel and a static busybox.
pub const KERNEL_VARIABLE: &str = "ROCECC_LAB_KERNEL";

/// In order of preference. The cloud flavours lack Soft-RoCE and 9p.
const METAPACKAGES: [&str; 3] =
    ["linux-image-6.12-amd64", "linux-image-amd64", "linux-image-generic"];

pub const INIT: &str = include_str!("../../guest/init.sh");

/// What the guest loads, unless it is built in. Dependencies are found from the modules themselves.
pub const MODULES: [&str; 11] = [
    "virtio_pci",
    "virtio_console",
    "9pnet_virtio",
    "9p",
    "overlay",
    "crc32_generic",
    "rdma_rxe",
    "rdma_ucm",
    "tun",
    "veth",
    "8021q",
];

/// Puts `vmlinuz` and `initrd` in `cache`, unless they are there.
pub fn prepare(cache: &Path) -> Result<()> {
    if cache.join("initrd").exists() {
        return Ok(());
    }
    // A fixed name, so that the next attempt clears what an interrupted one left.
    let scratch = cache.join("scratch");
    let _ = fs::remove_dir_all(&scratch);
    fs::create_dir_all(&scratch)?;
    let root = match std::env::var(KERNEL_VARIABLE) {
        Ok(folder) if folder.contains('/') => PathBuf::from(folder),
        Ok(name) => download(&[&name], &scratch)?,
        Err(_) => download(&METAPACKAGES, &scratch)?,
    };
    let files = index(&root)?;
    let kernel =
        files.get("vmlinuz").with_context(|| format!("no vmlinuz in {}", root.display()))?;
    fs::copy(kernel, cache.join("vmlinuz"))?;
    fs::write(scratch.join("initrd"), initramfs(&files, &scratch.join("initramfs"))?)?;
    fs::rename(scratch.join("initrd"), cache.join("initrd"))?;
    Ok(fs::remove_dir_all(&scratch)?)
}

/// Unpacks the first of `metapackages` that apt knows. Nothing is installed.
fn download(metapackages: &[&str], scratch: &Path) -> Result<PathBuf> {
    let found = metapackages.iter().map(|name| kernel_packages(name)).find(|list| !list.is_empty());
    let Some(packages) = found else {
        bail!(
            "apt knows none of {}: run `apt-get update`, or set {KERNEL_VARIABLE} (see docs/lab.md)",
            metapackages.join(", ")
        );
    };
    eprintln!("rocecc-lab: downloading {} for the guest (once; nothing is installed)", packages[0]);
    let mut apt = tool("apt-get");
    output(
        apt.args(["-qq", "download", "busybox-static"]).args(&packages).current_dir(scratch),
        b"",
    )?;
    let root = scratch.join("root");
    for entry in fs::read_dir(scratch)?.collect::<Result<Vec<_>, _>>()? {
        output(tool("dpkg-deb").arg("-x").arg(entry.path()).arg(&root), b"")?;
    }
    Ok(root)
}

/// The packages of kernel and modules that `name` depends on, directly or not.
fn kernel_packages(name: &str) -> Vec<String> {
    let listing = output(tool("apt-cache").args(["depends", name]), b"").unwrap_or_default();
    let is_kernel = |name: &&str| {
        ["linux-image-", "linux-modules-", "linux-binary-"]
            .iter()
            .any(|start| name.starts_with(start))
    };
    let mut packages = Vec::new();
    for line in String::from_utf8_lossy(&listing).lines() {
        for package in line.trim().strip_prefix("Depends: ").filter(is_kernel).iter() {
            packages.push(package.to_string());
            packages.extend(kernel_packages(package));
        }
    }
    packages
}

/// The modules under `root` by name, with `vmlinuz` and `busybox`.
fn index(root: &Path) -> Result<HashMap<String, PathBuf>> {
    let mut files = HashMap::new();
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(&folder).with_context(|| folder.display().to_string())? {
            let entry = entry?;
            let (name, kind) =
                (entry.file_name().to_string_lossy().into_owned(), entry.file_type()?);
            if kind.is_dir() {
                folders.push(entry.path());
            } else if let Some((module, _)) = name.split_once(".ko") {
                files.insert(module.replace('-', "_"), entry.path());
            } else if kind.is_file() && name.starts_with("vmlinuz") {
                files.insert("vmlinuz".into(), entry.path());
            } else if name == "busybox" && folder.ends_with("bin") {
                files.insert(name, entry.path());
            }
        }
    }
    Ok(files)
}

fn initramfs(files: &HashMap<String, PathBuf>, tree: &Path) -> Result<Vec<u8>> {
    let busybox = files.get("busybox").context("no bin/busybox beside the kernel")?;
    if !files.contains_key("rdma_rxe") {
        bail!("this kernel has no rdma_rxe module: set {KERNEL_VARIABLE} to a generic one");
    }
    let mut listing = String::new();
    for folder in ["bin", "modules", "lower", "rw", "new"] {
        fs::create_dir_all(tree.join(folder))?;
        listing += &format!("{folder}\n");
    }
    let mut contents =
        vec![("init".into(), INIT.into()), ("bin/busybox".into(), fs::read(busybox)?)];
    let mut modules = Vec::new();
    for name in MODULES {
        add_module(name, files, &mut modules)?;
    }
    let numbered = modules.into_iter().enumerate();
    contents.extend(
        numbered.map(|(order, (name, code))| (format!("modules/{order:02}-{name}.ko"), code)),
    );
    for (name, content) in contents {
        fs::write(tree.join(&name), content)?;
        fs::set_permissions(tree.join(&name), fs::Permissions::from_mode(0o755))?;
        listing += &format!("{name}\n");
    }
    let mut cpio = std::process::Command::new(fs::canonicalize(busybox)?);
    output(cpio.args(["cpio", "-o", "-H", "newc"]).current_dir(tree), listing.as_bytes())
}

/// Appends `name` to `modules`, after those that it needs.
fn add_module(
    name: &str,
    files: &HashMap<String, PathBuf>,
    modules: &mut Vec<(String, Vec<u8>)>,
) -> Result<()> {
    let Some(file) = files.get(name).filter(|_| modules.iter().all(|(known, _)| known != name))
    else {
        return Ok(());
    };
    let code = match file.extension().and_then(|extension| extension.to_str()) {
        Some("xz") => output(tool("xz").arg("-dc").arg(file), b"")?,
        Some("zst") => output(tool("zstd").arg("-dc").arg(file), b"")?,
        _ => fs::read(file)?,
    };
    for dependency in dependencies(&code) {
        add_module(&dependency, files, modules)?;
    }
    modules.push((name.to_owned(), code));
    Ok(())
}

/// The `depends` entry of a module's information section.
fn dependencies(module: &[u8]) -> Vec<String> {
    let list = module.split(|&byte| byte == 0).find_map(|entry| entry.strip_prefix(b"depends="));
    let list = String::from_utf8_lossy(list.unwrap_or_default());
    list.split_terminator(',').map(|name| name.replace('-', "_")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modules_follow_their_dependencies_once() {
        let folder = tempfile::tempdir().unwrap();
        for (name, needs) in [("top", "ib-core,low"), ("ib-core", "low"), ("low", "")] {
            let content = format!("\0license=GPL\0depends={needs}\0");
            fs::write(folder.path().join(format!("{name}.ko")), content).unwrap();
        }
        let (files, mut modules) = (index(folder.path()).unwrap(), Vec::new());
        for name in ["top", "built_in", "low"] {
            add_module(name, &files, &mut modules).unwrap();
        }
        let order: Vec<_> = modules.iter().map(|(name, _)| name).collect();
        assert_eq!(order, ["low", "ib_core", "top"]);
    }
}
