//! The local addresses that a device's flows use, each with an endpoint that is kept open.

use std::net::IpAddr;
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use rocecc_client::clock::monotonic;
use rocecc_client::verbs::{GidPreference, Port, Sysfs};
use tracing::{info, warn};

use super::Endpoint;
use crate::engine::Token;
use crate::feedback::Peers;

/// Reading a GID table takes milliseconds, and any user can name an address that is not in it.
const REREAD_GAP: Duration = Duration::from_secs(1);

/// Opening a device holds the control loop up too, so one that refuses is seldom asked again.
const RETRY_GAP: Duration = Duration::from_secs(10);

/// A site's place in the list, which only grows.
pub type SiteId = usize;

struct Site {
    port: u8,
    address: IpAddr,
    /// Or why there is none.
    open: Result<(Endpoint, Peers), String>,
    retry_at: Duration,
}

pub struct Sites {
    device: String,
    sysfs: Sysfs,
    /// Whether to capture packets, where the device allows it.
    tap: bool,
    ports: Vec<Port>,
    reread_at: Duration,
    sites: Vec<Site>,
    /// Where announcements leave from.
    main: Option<SiteId>,
}

impl Sites {
    pub fn new(device: &str, sysfs: Sysfs, tap: bool) -> Self {
        let (ports, sites) = (Vec::new(), Vec::new());
        Self {
            device: device.into(),
            sysfs,
            tap,
            ports,
            reread_at: Duration::ZERO,
            sites,
            main: None,
        }
    }

    /// Opens each port's preferred address, so that peers get answers before any flow exists.
    pub fn set_ports(&mut self, ports: &[Port], poller: &Epoll) {
        self.ports = ports.to_vec();
        self.main = None;
        self.sites.iter_mut().for_each(|site| site.retry_at = Duration::ZERO);
        for port in ports {
            if let Ok(gid) = port.choose_gid(&GidPreference::default()) {
                let site = self.site_of(port.number, gid.gid.ip(), poller);
                self.main = self.main.or(site);
            }
        }
        self.mend(poller);
    }

    pub fn main(&self) -> Option<SiteId> {
        self.main
    }

    /// `None` if the port has no such RoCE v2 address.
    pub fn site_of(&mut self, port: u8, address: IpAddr, poller: &Epoll) -> Option<SiteId> {
        let known = self.sites.iter().position(|site| (site.port, site.address) == (port, address));
        if known.is_some() {
            return known;
        }
        if self.lookup(port, address).is_none() {
            self.reread();
            self.lookup(port, address)?;
        }
        self.sites.push(Site { port, address, open: Err(String::new()), retry_at: Duration::ZERO });
        self.open(self.sites.len() - 1, poller);
        Some(self.sites.len() - 1)
    }

    pub fn get(&mut self, id: SiteId) -> Option<(&mut Endpoint, &mut Peers)> {
        let (endpoint, peers) = self.sites.get_mut(id)?.open.as_mut().ok()?;
        Some((endpoint, peers))
    }

    /// Gives an endpoint up until the next [`mend`](Self::mend).
    pub fn close(&mut self, id: SiteId, reason: String) {
        let site = &mut self.sites[id];
        if site.open.as_ref().err() != Some(&reason) {
            warn!("{}: no probes or marks at {}: {reason}", self.device, site.address);
        }
        site.open = Err(reason);
    }

    /// Opens anew each endpoint that failed, or whose address has moved.
    pub fn mend(&mut self, poller: &Epoll) {
        for id in 0..self.sites.len() {
            let is_due = match &self.sites[id].open {
                Ok((endpoint, _)) => !endpoint.is_current(),
                Err(_) => monotonic() >= self.sites[id].retry_at,
            };
            if is_due {
                self.open(id, poller);
            }
        }
    }

    /// A working endpoint, one that sees packets if there is one; or why there is none.
    pub fn best(&self) -> Result<&Endpoint, &str> {
        let open = self.sites.iter().filter_map(|site| Some(&site.open.as_ref().ok()?.0));
        open.max_by_key(|endpoint| endpoint.sees_packets().is_ok()).ok_or_else(|| {
            let failure = self.sites.iter().find_map(|site| site.open.as_ref().err());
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

    fn open(&mut self, id: SiteId, poller: &Epoll) {
        let Site { port, address, .. } = self.sites[id];
        // The old one must let go of its UDP port first.
        if self.sites[id].open.is_ok() {
            self.sites[id].open = Err(String::new());
        }
        let opened =
            self.lookup(port, address).ok_or_else(|| anyhow::anyhow!("the address is gone"));
        let watched = opened.and_then(|(port, gid)| {
            let endpoint = Endpoint::open(&self.sysfs, port, gid, self.tap)?;
            anyhow::ensure!(endpoint.is_current(), "the address is gone or has moved");
            for (source, descriptor) in endpoint.descriptors() {
                let token = Token::Site(id, source).into();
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
                if !endpoint.is_privileged() {
                    warn!(
                        "{}: without CAP_NET_BIND_SERVICE, peers that have it ignore this daemon, \
                         and any user of a host with no daemon can pose as one",
                        self.device
                    );
                }
                self.sites[id].open = Ok((endpoint, Peers::default()));
            }
            Err(error) => {
                self.sites[id].retry_at = monotonic() + RETRY_GAP;
                self.close(id, format!("{error:#}"));
            }
        }
    }
}
