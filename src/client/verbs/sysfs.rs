//! What sysfs says about RDMA ports. Reading it needs no privilege and opens no device.

use super::Gid;
use rocecc_core::units::Rate;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

/// Moves sysfs, for a container that mounts the host's elsewhere.
pub const SYSFS_VARIABLE: &str = "ROCECC_SYSFS";

/// The root of sysfs.
#[derive(Debug, Clone)]
pub struct Sysfs(PathBuf);

/// One port of an RDMA device, as it was when read.
#[derive(Debug, Clone, PartialEq)]
pub struct Port {
    pub device: String,
    pub number: u8,
    /// `ACTIVE`, `DOWN` and so on.
    pub state: String,
    /// The name of the technology, when it is not RoCE.
    pub other_kind: Option<&'static str>,
    pub rate: Option<Rate>,
    /// The used slots of the GID table.
    pub gids: Vec<GidEntry>,
    pub numa_node: Option<u32>,
    /// The port's folder, which holds its counters.
    pub path: PathBuf,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GidEntry {
    pub index: u8,
    pub gid: Gid,
    pub is_v2: bool,
    pub interface: Option<String>,
}

impl Sysfs {
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self(root.into())
    }

    /// `/sys`, unless [`SYSFS_VARIABLE`] names another folder.
    pub fn from_env() -> Self {
        Self::at(std::env::var_os(SYSFS_VARIABLE).unwrap_or_else(|| "/sys".into()))
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    /// Every port of every device, with `rxe2` before `rxe10`.
    pub fn ports(&self) -> Vec<Port> {
        self.ports_where(|_, _| true)
    }

    /// Reads only the ports that are wanted, as each has hundreds of files.
    pub(super) fn ports_where(&self, is_wanted: impl Fn(&str, u8) -> bool) -> Vec<Port> {
        let mut ports = Vec::new();
        for device in names(&self.0.join("class/infiniband")) {
            let mut numbers = numbered(&self.device_path(&device).join("ports"));
            numbers.retain(|&number| is_wanted(&device, number));
            ports.extend(numbers.into_iter().filter_map(|number| self.port(&device, number)));
        }
        ports.sort_by_cached_key(|port| (port.device.len(), port.device.clone(), port.number));
        ports
    }

    pub fn port(&self, device: &str, number: u8) -> Option<Port> {
        let folder = self.device_path(device);
        let path = folder.join(format!("ports/{number}"));
        let state = read(&path.join("state"))?;
        let is_iwarp = read(&folder.join("node_type")).is_some_and(|kind| kind.contains("RNIC"));
        let is_ethernet = read(&path.join("link_layer")).is_some_and(|layer| layer == "Ethernet");
        Some(Port {
            device: device.to_owned(),
            number,
            state: state.rsplit(' ').next().unwrap_or_default().to_owned(),
            other_kind: match (is_iwarp, is_ethernet) {
                (true, _) => Some("iWARP"),
                (_, false) => Some("InfiniBand"),
                _ => None,
            },
            rate: read(&path.join("rate")).and_then(|text| parse_rate(&text)),
            gids: (numbered(&path.join("gids")).into_iter())
                .filter_map(|index| gid_entry(&path, index))
                .collect(),
            numa_node: read(&folder.join("device/numa_node")).and_then(|node| node.parse().ok()),
            path,
        })
    }

    /// The MTU of a network interface, headers included.
    pub fn interface_mtu(&self, interface: &str) -> Option<u32> {
        read(&self.0.join("class/net").join(interface).join("mtu"))?.parse().ok()
    }

    /// The CPUs of a NUMA node, as the kernel lists them: `0-15,32-47`.
    pub fn node_cpus(&self, node: u32) -> Option<String> {
        read(&self.0.join(format!("devices/system/node/node{node}/cpulist")))
    }

    fn device_path(&self, device: &str) -> PathBuf {
        self.0.join("class/infiniband").join(device)
    }
}

impl Port {
    pub fn is_active(&self) -> bool {
        self.state == "ACTIVE"
    }

    pub fn is_roce(&self) -> bool {
        self.other_kind.is_none()
    }

    /// Whether the port is Soft-RoCE, whose counters no other driver has, whatever its name.
    pub fn is_soft_roce(&self) -> bool {
        self.path.join("hw_counters/completer_retry_err").exists()
    }

    /// The name of its device's file in `/dev/infiniband`, which outlives a renaming.
    pub(super) fn verbs_file(&self) -> Option<String> {
        let folder = self.path.ancestors().nth(4)?.join("infiniband_verbs");
        names(&folder)
            .find(|file| read(&folder.join(file).join("ibdev")).as_ref() == Some(&self.device))
    }

    /// Why this process cannot open that file. A container sees every device of its host in sysfs,
    /// but may have been given only one.
    pub fn access_error(&self) -> Option<io::Error> {
        let file = Path::new("/dev/infiniband").join(self.verbs_file()?);
        fs::File::options().read(true).write(true).open(file).err()
    }

    /// How often its link has gone down since the driver was loaded.
    pub fn link_downs(&self) -> Option<u64> {
        read(&self.path.join("counters/link_downed"))
            .and_then(|count| count.parse().ok())
            .or_else(|| self.counter("link_downed"))
    }

    /// One of the port's `hw_counters`; `None` when it is absent or unreadable.
    pub fn counter(&self, name: &str) -> Option<u64> {
        read(&self.path.join("hw_counters").join(name))?.parse().ok()
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.device, self.number)
    }
}

impl fmt::Display for GidEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let version = if self.is_v2 { 2 } else { 1 };
        write!(f, "{} ({}, RoCE v{version}", self.index, self.gid)?;
        if let Some(interface) = &self.interface {
            write!(f, ", {interface}")?;
        }
        f.write_str(")")
    }
}

/// An empty slot reads as zeros, or fails, as do its attributes.
fn gid_entry(port: &Path, index: u8) -> Option<GidEntry> {
    let gid = Gid(read(&port.join(format!("gids/{index}")))?.parse().ok()?);
    if gid.0.is_unspecified() {
        return None;
    }
    Some(GidEntry {
        index,
        gid,
        is_v2: read(&port.join(format!("gid_attrs/types/{index}")))? == "RoCE v2",
        interface: read(&port.join(format!("gid_attrs/ndevs/{index}"))),
    })
}

/// From `100 Gb/sec (4X EDR)`.
fn parse_rate(text: &str) -> Option<Rate> {
    let gbps: f64 = text.split(' ').next()?.parse().ok()?;
    (gbps > 0.0 && gbps.is_finite()).then(|| Rate::gbps(gbps))
}

fn read(file: &Path) -> Option<String> {
    fs::read_to_string(file).ok().map(|text| text.trim().to_owned())
}

fn names(folder: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

/// Verbs name ports and GID slots with one byte, so larger numbers are of no use.
fn numbered(folder: &Path) -> Vec<u8> {
    let mut numbers: Vec<u8> = names(folder).filter_map(|name| name.parse().ok()).collect();
    numbers.sort_unstable();
    numbers
}
