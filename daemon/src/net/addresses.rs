//! The local addresses that a device's flows use, each with an endpoint that is kept open.

use std::net::IpAddr;
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use rocecc_client::clock::monotonic;
use rocecc_client::verbs::{GidPreference, Port, Sysfs};
use rocecc_core::host::{AddressId, Host};
use tracing::{info, warn};

use super::Endpoint;
use crate::engine::Token;

/// Reading a GID table takes milliseconds, and any user can name an address that is not in it.
const REREAD_GAP: Duration = Duration::from_secs(1);

/// Opening a device holds the control loop up too, so one that refuses is seldom asked again.
const RETRY_GAP: Duration = Duration::from_secs(10);

struct Entry {
    port: u8,
    address: IpAddr,
    /// Or why there is none.
    open: Result<Endpoint, String>,
    retry_at: Duration,
}

/// An [`AddressId`] is a place in the list, which only grows.
pub struct Addresses {
    device: String,
    sysfs: Sysfs,
    /// Whether to capture packets, where the device allows it.
    tap: bool,
    ports: Vec<Port>,
    reread_at: Duration,
    entries: Vec<Entry>,
}

impl Addresses {
    pub fn new(device: &str, sysfs: Sysfs, tap: bool) -> Self {
        let (ports, entries) = (Vec::new(), Vec::new());
        Self { device: device.into(), sysfs, tap, ports, reread_at: Duration::ZERO, entries }
    }

    /// Opens each port's preferred address, so that peers get answers before any flow exists.
    pub fn set_ports(&mut self, ports: &[Port], poller: &Epoll) {
        self.ports = ports.to_vec();
        self.entries.iter_mut().for_each(|entry| entry.retry_at = Duration::ZERO);
        for port in ports {
            if let Ok(gid) = port.choose_gid(&GidPreference::default()) {
                self.id_of(port.number, gid.gid.ip(), poller);
            }
        }
        self.reopen(poller);
    }

    /// Call it after anything that may have opened or closed an endpoint.
    pub fn tell(&self, host: &mut Host<impl Copy>) {
        for (id, entry) in self.entries.iter().enumerate() {
            host.set_address(id, entry.open.as_ref().ok().map(Endpoint::describe));
        }
    }

    /// `None` if the port has no such RoCE v2 address.
    pub fn id_of(&mut self, port: u8, address: IpAddr, poller: &Epoll) -> Option<AddressId> {
        let known =
            self.entries.iter().position(|entry| (entry.port, entry.address) == (port, address));
        if known.is_some() {
            return known;
        }
        if self.lookup(port, address).is_none() {
            self.reread();
            self.lookup(port, address)?;
        }
        self.entries.push(Entry {
            port,
            address,
            open: Err(String::new()),
            retry_at: Duration::ZERO,
        });
        self.open(self.entries.len() - 1, poller);
        Some(self.entries.len() - 1)
    }

    pub fn get(&mut self, id: AddressId) -> Option<&mut Endpoint> {
        self.entries.get_mut(id)?.open.as_mut().ok()
    }

    /// Gives an endpoint up until the next [`reopen`](Self::reopen).
    pub fn close(&mut self, id: AddressId, reason: String) {
        let entry = &mut self.entries[id];
        if entry.open.as_ref().err() != Some(&reason) {
            warn!("{}: no probes or marks at {}: {reason}", self.device, entry.address);
        }
        entry.open = Err(reason);
    }

    /// Opens anew each endpoint that failed, or whose address has moved.
    pub fn reopen(&mut self, poller: &Epoll) {
        for id in 0..self.entries.len() {
            let is_due = match &self.entries[id].open {
                Ok(endpoint) => !endpoint.is_current(),
                Err(_) => monotonic() >= self.entries[id].retry_at,
            };
            if is_due {
                self.open(id, poller);
            }
        }
    }

    /// A working endpoint, one that sees packets if there is one; or why there is none.
    pub fn best(&self) -> Result<&Endpoint, &str> {
        let open = self.entries.iter().filter_map(|entry| entry.open.as_ref().ok());
        open.max_by_key(|endpoint| endpoint.sees_packets().is_ok()).ok_or_else(|| {
            let failure = self.entries.iter().find_map(|entry| entry.open.as_ref().err());
            failure.map_or("the device has no RoCE v2 address", String::as_str)
        })
    }

    fn lookup(
        &self,
        port: u8,
        address: IpAddr,
    ) -> Option<(&Port, &rocecc_client::verbs::GidEntry)> {
        let port = self.ports.iter().find(|known| known.number == port)?;
        Some((port, port.gids.iter().find(|entry| entry.is_v2 && entry.gid.ip() == address)?))
    }

    fn reread(&mut self) {
        if monotonic() >= self.reread_at {
            self.reread_at = monotonic() + REREAD_GAP;
            self.ports = crate::hardware::devices::roce_ports(&self.sysfs, &self.device);
        }
    }

    fn open(&mut self, id: AddressId, poller: &Epoll) {
        let Entry { port, address, .. } = self.entries[id];
        // The old one must let go of its UDP port first.
        if self.entries[id].open.is_ok() {
            self.entries[id].open = Err(String::new());
        }
        let opened =
            self.lookup(port, address).ok_or_else(|| anyhow::anyhow!("the address is gone"));
        let watched = opened.and_then(|(port, gid)| {
            let endpoint = Endpoint::open(&self.sysfs, port, gid, self.tap)?;
            anyhow::ensure!(endpoint.is_current(), "the address is gone or has moved");
            for (source, descriptor) in endpoint.descriptors() {
                let token = Token::Address(id, source).into();
                poller.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, token))?;
            }
            Ok(endpoint)
        });
        match watched {
            Ok(endpoint) => {
                match endpoint.sees_packets() {
                    Ok(()) => info!("{}: at {address}, marks come from packets", self.device),
                    Err(why) => {
                        info!("{}: at {address}, marks come from probes: {why}", self.device)
                    }
                }
                if !endpoint.describe().is_privileged {
                    warn!(
                        "{}: without CAP_NET_BIND_SERVICE, peers that have it ignore this daemon, \
                         and any user of a host with no daemon can pose as one",
                        self.device
                    );
                }
                self.entries[id].open = Ok(endpoint);
            }
            Err(error) => {
                self.entries[id].retry_at = monotonic() + RETRY_GAP;
                self.close(id, format!("{error:#}"));
            }
        }
    }
}
