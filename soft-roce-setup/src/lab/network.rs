//! Several RoCE hosts in one kernel.
//!
//! Soft-RoCE works only in the initial network namespace, so all hosts share it. Routing rules
//! push each host's packets out through its own TAP device, where the switch takes them.

use super::{STATE_FOLDER, rxe};
use crate::process::{output, tool};
use crate::switch::Tap;
use anyhow::{Context, Result};
use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

pub const MAX_HOSTS: usize = 16;

/// The sender of the switches' own messages.
pub const SWITCH_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 254);
pub const SWITCH_MAC: [u8; 6] = [2, 0, 10, 77, 0, 254];

/// What the kernel allows for headers when it derives the RoCE MTU from an interface's.
const HEADER_ROOM: u32 = 104;
const RP_FILTER: &str = "/proc/sys/net/ipv4/conf/all/rp_filter";

pub fn address(host: usize) -> Ipv4Addr {
    Ipv4Addr::new(10, 77, 0, host as u8 + 1)
}

pub fn metrics_address(host: usize) -> SocketAddr {
    (address(host), 14791).into()
}

pub fn mac(host: usize) -> [u8; 6] {
    [2, 0, 10, 77, 0, host as u8 + 1]
}

pub fn host_with_mac(mac: &[u8]) -> Option<usize> {
    match mac {
        &[2, 0, 10, 77, 0, last] => usize::from(last).checked_sub(1),
        _ => None,
    }
}

pub fn device(host: usize) -> String {
    format!("rxe{host}")
}

fn interface(host: usize) -> String {
    format!("h{host}")
}

fn table(host: usize) -> usize {
    7700 + host
}

/// The hosts' devices. TAP devices end with this process; [`restore`] undoes the rest.
pub struct Network {
    taps: Vec<Tap>,
}

impl Network {
    pub fn new() -> Result<Self> {
        restore()?;
        rxe::load_module()?;
        fs::write(undo_file(), fs::read(RP_FILTER)?)?;
        fs::write(RP_FILTER, "0")?;
        // The lab's rules must come before the lookup that would deliver a packet at once.
        batch(
            "link set lo up\nrule add pref 2000 lookup local\nrule del pref 0 lookup local\n",
            Errors::Stop,
        )?;
        Ok(Self { taps: Vec::new() })
    }

    pub fn taps(&self) -> &[Tap] {
        &self.taps
    }

    /// Leaves exactly `hosts` hosts, and mends links and devices that were taken down.
    pub fn arrange(&mut self, hosts: usize, mtu: u32) -> Result<()> {
        let mut script = String::new();
        for host in hosts..self.taps.len() {
            rxe::ensure_unused(&device(host))?;
            script += &rules("del", host);
        }
        rxe::remove((hosts..self.taps.len()).map(device))?;
        self.taps.truncate(hosts);
        for host in self.taps.len()..hosts {
            self.taps.push(new_interface(&interface(host))?);
            let mac = mac(host).map(|byte| format!("{byte:02x}")).join(":");
            // A packet that does not fit in this queue would break its QP.
            script += &format!("link set {} address {mac} txqueuelen 32000\n", interface(host));
            script += &rules("add", host);
        }
        for host in 0..hosts {
            let (interface, address, table) = (interface(host), address(host), table(host));
            script += &format!(
                "link set {interface} mtu {} up\naddress replace {address}/24 dev {interface}\n\
                 route replace 10.77.0.0/24 dev {interface} table {table}\n\
                 route replace local {address} dev {interface} table {table}\n",
                mtu + HEADER_ROOM
            );
        }
        batch(&script, Errors::Stop)?;
        let missing =
            (0..hosts).filter(|&host| rxe::interface_of(&device(host)) != Some(interface(host)));
        rxe::add(missing.map(|host| (device(host), interface(host))))
    }

    pub fn ensure_unused(&self) -> Result<()> {
        (0..self.taps.len()).try_for_each(|host| rxe::ensure_unused(&device(host)))
    }

    pub fn remove(mut self) -> Result<()> {
        self.arrange(0, 0)?;
        restore()
    }
}

/// Undoes the rules and the sysctl of a lab, also of one that was killed.
pub fn restore() -> Result<()> {
    let Ok(rp_filter) = fs::read(undo_file()) else {
        return Ok(());
    };
    let hosts: String = (0..MAX_HOSTS).map(|host| rules("del", host)).collect();
    batch(
        &format!(
            "rule add pref 0 lookup local protocol kernel\nrule del pref 2000 lookup local\n{hosts}"
        ),
        Errors::Ignore,
    )?;
    fs::write(RP_FILTER, rp_filter)?;
    Ok(fs::remove_file(undo_file())?)
}

fn undo_file() -> PathBuf {
    Path::new(STATE_FOLDER).join("rp_filter")
}

fn rules(verb: &str, host: usize) -> String {
    let (interface, address, table) = (interface(host), address(host), table(host));
    format!(
        "rule {verb} pref 100 iif {interface} lookup local\nrule {verb} pref 200 from {address} lookup {table}\n"
    )
}

fn new_interface(name: &str) -> Result<Tap> {
    let tap = Tap::create(name).with_context(|| format!("cannot create the TAP device {name}"))?;
    for (key, value) in
        [("accept_local", "1"), ("rp_filter", "0"), ("arp_ignore", "1"), ("arp_announce", "2")]
    {
        fs::write(format!("/proc/sys/net/ipv4/conf/{name}/{key}"), value)?;
    }
    // Only to keep the links quiet, and absent where IPv6 is off.
    for key in ["accept_dad", "router_solicitations"] {
        let _ = fs::write(format!("/proc/sys/net/ipv6/conf/{name}/{key}"), "0");
    }
    Ok(tap)
}

enum Errors {
    Stop,
    Ignore,
}

fn batch(script: &str, errors: Errors) -> Result<()> {
    match errors {
        Errors::Stop => output(tool("ip").args(["-batch", "-"]), script.as_bytes()).map(drop),
        Errors::Ignore => {
            let _ = output(tool("ip").args(["-force", "-batch", "-"]), script.as_bytes());
            Ok(())
        }
    }
}
