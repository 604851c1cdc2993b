use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use rocecc_client::verbs::Sysfs;
use tempfile::TempDir;

use super::counters::{self, CNPS_RECEIVED, Counter};
use super::{devices, firmware, pauses};

fn put(root: &Path, file: &str, content: impl ToString) {
    let path = root.join(file);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content.to_string() + "\n").unwrap();
}

/// A sysfs made of `/sys/path: content` lines.
fn sysfs(listing: &str) -> (TempDir, Sysfs) {
    let root = tempfile::tempdir().unwrap();
    for (path, content) in listing.lines().filter_map(|line| line.split_once(": ")) {
        put(root.path(), path.trim().trim_start_matches("/sys/"), content);
    }
    let sysfs = Sysfs::at(root.path());
    (root, sysfs)
}

fn readings(port: &Path) -> BTreeMap<&'static str, u64> {
    let read = |quantity| Counter::new(quantity).read(port);
    counters::all().filter_map(|quantity| Some((quantity.metric, read(quantity)?))).collect()
}

#[test]
fn a_recorded_mlx5_gives_what_it_has_and_no_zero_for_the_rest() {
    let (_root, sysfs) = sysfs(include_str!("../../tests/samples/mlx5-counters.txt"));
    let port = sysfs.port("mlx5_0", 1).unwrap();
    let expected = [
        ("port_ack_timeouts_total", 131),
        ("port_link_downs_total", 0),
        ("port_out_of_buffer_total", 0),
        ("port_out_of_sequence_total", 1),
        ("port_retransmissions_total", 99),
        ("port_received_bytes_total", 18_126_345_378 * 4),
        ("port_sent_bytes_total", 2_880_761_508_848 * 4),
        ("port_sequence_errors_total", 1),
    ];
    assert_eq!(readings(&port.path), expected.into());
    assert!(firmware::describe(&sysfs, &port).starts_with("unknown"));
    assert!(devices::roce_ports(&sysfs, "mlx5_0").is_empty(), "its link layer is InfiniBand");
}

#[test]
fn counters_that_are_not_available_give_nothing() {
    let (_root, sysfs) = sysfs(include_str!("../../tests/samples/i40iw-no-pma.txt"));
    assert!(readings(&sysfs.port("i40iw0", 1).unwrap().path).is_empty());
}

#[test]
fn each_vendors_cnp_counters_are_found_by_name() {
    for names in [
        &["rp_cnp_handled", "rp_cnp_ignored"][..],
        &["rp_cnp_handled"],
        &["cnpHandled", "cnpIgnored"],
        &["rx_cnp_pkts"],
        &["rx_rdma_cnp_pkts"],
        &["rx_cnp_pkt"],
    ] {
        let port = tempfile::tempdir().unwrap();
        names.iter().for_each(|name| put(port.path(), &format!("hw_counters/{name}"), 21));
        assert_eq!(Counter::new(&CNPS_RECEIVED).read(port.path()), Some(21 * names.len() as u64));
    }
}

#[test]
fn drivers_with_no_standard_counters_give_bytes_under_their_own_names() {
    for names in [&["tx_bytes"][..], &["ip4OutOctets", "ip6OutOctets"], &["tx_rdma_ucast_bytes"]] {
        let port = tempfile::tempdir().unwrap();
        put(port.path(), "counters/port_xmit_data", "N/A (no PMA)");
        names.iter().for_each(|name| put(port.path(), &format!("hw_counters/{name}"), 21));
        let expected = [("port_sent_bytes_total", 21 * names.len() as u64)];
        assert_eq!(readings(port.path()), expected.into());
    }
}

#[test]
fn a_count_only_rises_over_a_wrap_a_gap_and_a_reset() {
    let port = tempfile::tempdir().unwrap();
    let mut counter = Counter::new(&CNPS_RECEIVED);
    let start = u64::from(u32::MAX) - 9;
    for (reading, risen) in [
        (start.to_string(), Some(0)),
        ("5".into(), Some(15)),
        ("N/A".into(), None),
        ("1005".into(), Some(1015)),
        ("7".into(), Some(1015)),
        ("9".into(), Some(1017)),
    ] {
        put(port.path(), "hw_counters/rp_cnp_handled", reading);
        assert_eq!(counter.read(port.path()).map(|count| count - start), risen);
    }
}

#[test]
fn the_firmwares_state_is_read_through_a_vlan_on_a_bond() {
    let (root, sysfs) = sysfs(
        "class/infiniband/mlx5_bond_0/ports/1/state: 4: ACTIVE
         class/infiniband/mlx5_bond_0/ports/1/link_layer: Ethernet
         class/infiniband/mlx5_bond_0/ports/1/gids/3: 0000:0000:0000:0000:0000:ffff:c000:0201
         class/infiniband/mlx5_bond_0/ports/1/gid_attrs/types/3: RoCE v2
         class/infiniband/mlx5_bond_0/ports/1/gid_attrs/ndevs/3: bond0.7
         class/infiniband/mlx5_bond_0/ports/1/hw_counters/rp_cnp_handled: 0
         class/infiniband/mlx5_bond_0/ports/1/hw_counters/rp_cnp_ignored: 12
         class/net/bond0.7/speed: 400000
         class/net/bond0.7/lower_bond0: link
         class/net/bond0/lower_eth0: link
         class/net/bond0/lower_eth1: link",
    );
    let port = &devices::roce_ports(&sysfs, "mlx5_bond_0")[0];
    assert_eq!(port.rate, Some(rocecc_core::units::Rate::gbps(400.0)));
    assert_eq!(devices::physical_interfaces(&sysfs, port), ["eth0", "eth1"]);
    assert!(firmware::describe(&sysfs, port).contains("seems off"));
    for priority in 0..8 {
        put(
            root.path(),
            &format!("class/net/eth0/ecn/roce_rp/enable/{priority}"),
            u8::from(priority == 3),
        );
    }
    assert!(firmware::describe(&sysfs, port).contains("on for priorities 3;"));
}

#[test]
fn pause_counters_are_known_by_name() {
    use pauses::Amount::{Frames, Time};
    let known = |name| pauses::recognise(name, 7).map(|it| (it.received, it.priority, it.amount));
    assert_eq!(known("rx_prio3_pause"), Some((true, Some(3), Frames(7))));
    assert_eq!(known("tx_pfc_ena_frames_pri5"), Some((false, Some(5), Frames(7))));
    assert_eq!(known("rx_priority_0_xoff.nic"), Some((true, Some(0), Frames(7))));
    assert_eq!(known("frames_tx_pripause"), Some((false, None, Frames(7))));
    let time = Time(std::time::Duration::from_micros(7));
    assert_eq!(known("rx_prio3_pause_duration"), Some((true, Some(3), time)));
    let others = ["rx_global_pause_duration", "rx_prio3_bytes", "rx_pause", "frames_rx_pause"];
    assert_eq!(others.map(known), [None; 4]);
}
