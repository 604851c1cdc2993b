use super::*;
use proptest::prelude::*;
use std::fs;

/// A sysfs with ports as `(device, state, link layer)`, each with a container's GID table: holes
/// first, then an address as v1 and v2, and a link-local one.
fn sysfs(ports: &[(&str, &str, &str)]) -> (tempfile::TempDir, Sysfs) {
    let root = tempfile::tempdir().unwrap();
    for (device, state, layer) in ports {
        let write = |name: &str, text: &str| {
            let file = root.path().join(format!("class/infiniband/{device}/ports/1/{name}"));
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, format!("{text}\n")).unwrap();
        };
        write("state", state);
        write("link_layer", layer);
        write("rate", "100 Gb/sec (4X EDR)");
        write("gids/0", "0000:0000:0000:0000:0000:0000:0000:0000");
        for (index, gid, kind) in [
            (5, "fe80:0000:0000:0000:e4ea:71ff:feb9:4970", "RoCE v2"),
            (6, "0000:0000:0000:0000:0000:ffff:c000:0201", "IB/RoCE v1"),
            (7, "0000:0000:0000:0000:0000:ffff:c000:0201", "RoCE v2"),
            (10, "2001:0db8:0000:0000:0000:0000:0000:0001", "RoCE v2"),
            (11, "0000:0000:0000:0000:0000:ffff:c633:6401", "RoCE v2"),
        ] {
            write(&format!("gids/{index}"), gid);
            write(&format!("gid_attrs/types/{index}"), kind);
        }
    }
    let sysfs = Sysfs::at(root.path());
    (root, sysfs)
}

const UP: &str = "4: ACTIVE";

#[test]
fn a_routable_v2_gid_is_chosen() {
    let (_root, sysfs) = sysfs(&[("mlx5_0", UP, "Ethernet")]);
    let port = &sysfs.ports()[0];
    let choose = |wish| port.choose_gid(&wish).map(|it| it.index).map_err(|it| it.to_string());
    let any = GidPreference::default();
    assert_eq!(choose(any), Ok(7));
    assert_eq!(choose(GidPreference { prefers_ipv6: true, ..any }), Ok(10));
    assert_eq!(choose(GidPreference { range: "198.51.100.0/24".parse().ok(), ..any }), Ok(11));
    for (index, problem) in [(6, "is RoCE v1"), (0, "is empty")] {
        let message = choose(GidPreference { index: Some(index), ..any }).unwrap_err();
        assert!(message.contains(problem) && message.contains("7 (192.0.2.1, RoCE v2)"));
    }
}

#[test]
fn ports_are_filtered_as_nccl_does_and_refused_with_the_cause() {
    let (_root, sysfs) = sysfs(&[
        ("mlx5_10", UP, "Ethernet"),
        ("mlx5_1", UP, "Ethernet"),
        ("mlx5_2", "1: DOWN", "Ethernet"),
        ("mlx5_3", UP, "InfiniBand"),
    ]);
    let usable = |filter: &str| match sysfs.usable_ports(&filter.parse().unwrap()) {
        Ok(ports) => ports.iter().map(|it| it.device.as_str()).collect::<Vec<_>>().join(" "),
        Err(error) => error.to_string(),
    };
    assert_eq!(usable(""), "mlx5_1 mlx5_10");
    assert_eq!(usable("mlx5_1"), "mlx5_1 mlx5_10");
    assert_eq!(usable("=mlx5_1:1:0"), "mlx5_1");
    assert_eq!(usable("^=mlx5_1, mlx5_2"), "mlx5_10");
    assert!(
        usable("mlx5_2").contains("mlx5_2:1 is DOWN") && usable("mlx5_2").contains("mlx5_10:1")
    );
    assert!(usable("mlx5_3").contains("is InfiniBand"));
    assert!(usable("mlx5_1:2").contains("no RDMA port matches"));
    let empty = tempfile::tempdir().unwrap();
    let nothing = Sysfs::at(empty.path()).usable_ports(&DeviceFilter::default());
    assert!(matches!(nothing, Err(Error::NoDevice)));
}

#[test]
fn a_datagram_shows_its_source_and_mark() {
    let (local, peer) = (Gid("::ffff:192.0.2.1".parse().unwrap()), [192, 0, 2, 9]);
    let mut header = [0x6f; 40];
    header[20..22].copy_from_slice(&[0x45, 107]);
    header[32..].copy_from_slice(&[peer, [192, 0, 2, 1]].concat());
    let (from, class) = datagram::read_header(&header, local);
    assert_eq!((from.ip(), class.dscp(), class.is_marked()), (peer.into(), 26, true));

    let peer = Gid("2001:db8::9".parse().unwrap());
    header[..2].copy_from_slice(&[0x66, 0xa0]);
    header[8..24].copy_from_slice(&peer.0.octets());
    assert_eq!(datagram::read_header(&header, peer), (peer, TrafficClass::DATA));
}

#[test]
fn timeouts_follow_the_dilation() {
    assert_eq!(Retry::default().dilated(1.0), Retry::default());
    assert_eq!(Retry::default().dilated(1000.0).timeout, 24);
    assert_eq!(Retry { timeout: 0, ..Retry::default() }.dilated(1000.0).timeout, 0);
}

proptest! {
    #![proptest_config(rocecc_core::testing::seeded(512))]

    #[test]
    fn filters_and_ranges_never_panic(text in "[\\^=a-c0-9:,./ é]{0,16}") {
        if let Ok(range) = text.parse::<AddressRange>() {
            prop_assert!(text.contains('/'), "{range:?}");
        }
        if let Err(problem) = text.parse::<DeviceFilter>() {
            prop_assert!(problem.contains("NAME:PORT"));
        }
    }
}
