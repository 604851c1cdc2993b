//! Rails on one subnet. By default Linux answers ARP for any of its addresses on any interface, so
//! peers may learn another rail's MAC address, and that NIC drops the RoCE packets.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use nix::ifaddrs::getifaddrs;
use rocecc_client::verbs::Port;

use super::Finding;

pub fn check(ports: &[Port]) -> Vec<Finding> {
    let rails: BTreeSet<&str> =
        ports.iter().flat_map(|port| &port.gids).filter_map(|it| it.interface.as_deref()).collect();
    let mut by_subnet = BTreeMap::<(Ipv4Addr, u32), BTreeSet<String>>::new();
    for entry in getifaddrs().into_iter().flatten() {
        let [address, mask] =
            [entry.address, entry.netmask].map(|it| Some(it?.as_sockaddr_in()?.ip()));
        if let (Some(address), Some(mask)) = (address, mask)
            && rails.contains(entry.interface_name.as_str())
        {
            let subnet = (address & mask, mask.to_bits().count_ones());
            by_subnet.entry(subnet).or_default().insert(entry.interface_name);
        }
    }
    let finding = |((base, prefix), rails): ((Ipv4Addr, u32), BTreeSet<String>)| {
        let answering: Vec<_> = rails.iter().filter(|it| answers_for_others(it)).cloned().collect();
        (rails.len() > 1 && !answering.is_empty()).then(|| {
            Finding::warn(
                "arp",
                format!(
                    "{} rails share the subnet {base}/{prefix}, and these answer ARP for the others: {}",
                    rails.len(),
                    answering.join(", ")
                ),
                "Run `sysctl net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2`, and \
                 keep both in /etc/sysctl.d",
            )
        })
    };
    by_subnet.into_iter().filter_map(finding).collect()
}

/// The kernel takes the larger of the interface's setting and that for `all`. An interface in a VRF
/// answers only for that VRF's addresses.
fn answers_for_others(interface: &str) -> bool {
    let setting = |name: &str| {
        let read =
            |scope| std::fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{scope}/{name}"));
        ["all", interface]
            .into_iter()
            .filter_map(|it| read(it).ok()?.trim().parse::<u8>().ok())
            .max()
    };
    let master = std::fs::read_to_string(format!("/sys/class/net/{interface}/master/uevent"));
    matches!(setting("arp_ignore"), Some(0 | 3))
        && setting("arp_filter") == Some(0)
        && !master.is_ok_and(|it| it.contains("DEVTYPE=vrf"))
}
