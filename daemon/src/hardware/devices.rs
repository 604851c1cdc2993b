//! Which RoCE devices are there now, cheaply enough to ask every few seconds.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::sys::socket::{
    self, AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType,
};
use rocecc_client::verbs::{Port, Sysfs};
use rocecc_core::units::Rate;

/// Changes when a device is replaced, or a port changes state or speed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fingerprint {
    /// A device that is removed and added again under its name gets a new folder.
    pub instance: u64,
    ports: Vec<[Option<String>; 2]>,
}

/// Every device that can be opened. It reads no GID table, which has hundreds of files.
///
/// The list is that of the verbs files: a driver that is being removed withdraws its file first,
/// and then waits for every process to close the device, this one included.
pub fn scan(sysfs: &Sysfs) -> BTreeMap<String, Fingerprint> {
    let fingerprint = |verbs: PathBuf| {
        let name = read(&verbs.join("ibdev"))?;
        let folder = device_folder(sysfs, &name);
        let ports = children(&folder.join("ports"))
            .map(|port| ["state", "rate"].map(|file| read(&port.join(file))))
            .collect();
        Some((name, Fingerprint { instance: fs::metadata(folder).ok()?.ino(), ports }))
    };
    children(&sysfs.root().join("class/infiniband_verbs")).filter_map(fingerprint).collect()
}

/// Says when the GID tables are worth reading again: after any change of the host's addresses
/// or interfaces.
pub struct AddressWatch {
    socket: OwnedFd,
    changed_before: bool,
}

impl AddressWatch {
    pub fn new() -> nix::Result<Self> {
        let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
        let socket = socket::socket(
            AddressFamily::Netlink,
            SockType::Raw,
            flags,
            SockProtocol::NetlinkRoute,
        )?;
        let groups =
            (libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR) as u32;
        socket::bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups))?;
        Ok(Self { socket, changed_before: false })
    }

    /// True twice for each change, because the kernel updates a GID table a little later.
    pub fn has_changed(&mut self) -> bool {
        let mut changed = false;
        let socket = self.socket.as_raw_fd();
        while let Ok(_) | Err(Errno::ENOBUFS) = socket::recv(socket, &mut [0], MsgFlags::empty()) {
            changed = true;
        }
        std::mem::replace(&mut self.changed_before, changed) || changed
    }
}

/// A device's RoCE ports, in order. An InfiniBand or iWARP device has none.
pub fn roce_ports(sysfs: &Sysfs, device: &str) -> Vec<Port> {
    let mut ports: Vec<Port> = children(&device_folder(sysfs, device).join("ports"))
        .filter_map(|port| sysfs.port(device, port.file_name()?.to_str()?.parse().ok()?))
        .filter(Port::is_roce)
        .map(|port| Port { rate: bonded_rate(sysfs, &port).or(port.rate), ..port })
        .collect();
    ports.sort_by_key(|port| port.number);
    ports
}

/// A bond's RDMA port may report the rate of one link. Its interface has that of all that send.
fn bonded_rate(sysfs: &Sysfs, port: &Port) -> Option<Rate> {
    let interface = port.gids.iter().find_map(|gid| gid.interface.as_ref())?;
    let speed = read(&sysfs.root().join("class/net").join(interface).join("speed"))?;
    let rate = Rate::bps(f64::from(speed.parse::<u32>().ok()?) * 1e6);
    (physical_interfaces(sysfs, port).len() > 1 && port.rate < Some(rate)).then_some(rate)
}

/// The physical interfaces that carry a port: those below any VLAN or bond that its GIDs name.
pub fn physical_interfaces(sysfs: &Sysfs, port: &Port) -> Vec<String> {
    let mut pending: Vec<String> =
        port.gids.iter().filter_map(|gid| gid.interface.clone()).collect();
    let (mut seen, mut physical) = (Vec::new(), Vec::new());
    while let Some(interface) = pending.pop() {
        if seen.contains(&interface) {
            continue;
        }
        let lower: Vec<String> = children(&sysfs.root().join("class/net").join(&interface))
            .filter_map(|link| Some(link.file_name()?.to_str()?.strip_prefix("lower_")?.into()))
            .collect();
        if lower.is_empty() {
            physical.push(interface.clone());
        }
        pending.extend(lower);
        seen.push(interface);
    }
    physical.sort();
    physical
}

pub(super) fn device_folder(sysfs: &Sysfs, device: &str) -> PathBuf {
    sysfs.root().join("class/infiniband").join(device)
}

pub(super) fn read(file: &Path) -> Option<String> {
    fs::read_to_string(file).ok().map(|text| text.trim().to_owned())
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
