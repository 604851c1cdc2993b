//! Checks of one port: its state, its GID, whether verbs can open it, and its MTU.

use std::io::ErrorKind;

use rocecc_client::verbs::{Device, Error, GidPreference, Mtu, Port, Sysfs};

use super::{Finding, failure};

const LEAST_FLAPS: u64 = 3;

pub fn none_found(sysfs: &Sysfs) -> Finding {
    if sysfs.root().join("class/infiniband").exists() {
        return failure("device", &Error::NoDevice);
    }
    Finding::fail(
        "device",
        "this host has no RDMA device, and its kernel's RDMA core is not loaded",
        "Load the NIC's RDMA driver, such as `modprobe mlx5_ib`. Without RDMA hardware, try \
         `rocecc-lab shell`",
    )
}

pub fn state(port: &Port, must_work: bool) -> Finding {
    let interface = port.gids.iter().find_map(|entry| entry.interface.as_deref());
    let cure = format!(
        "Check its cable and the switch's port, and run `ip link set {} up`",
        interface.unwrap_or("INTERFACE")
    );
    let down = format!("{}, and must be ACTIVE", port.state);
    match port.other_kind {
        Some(kind) if must_work => Finding::fail(
            "port",
            format!("{kind}, and rocecc needs RoCE"),
            "Choose a port whose link layer is Ethernet, or switch this one to it",
        ),
        Some(kind) => Finding::note("port", format!("{kind}, which rocecc leaves alone")),
        None if !port.is_active() && must_work => Finding::fail("port", down, cure),
        None if !port.is_active() => Finding::warn("port", down, cure),
        None => match port.rate.filter(|_| !port.is_soft_roce()) {
            Some(rate) => Finding::ok("port", format!("ACTIVE, RoCE, {rate}")),
            None if port.is_soft_roce() => Finding::ok("port", "ACTIVE, Soft-RoCE"),
            None => Finding::ok("port", "ACTIVE, RoCE"),
        },
    }
}

/// A link goes down now and then for maintenance, so this looks for more than once a day.
pub fn flapping(port: &Port) -> Option<Finding> {
    let days_up = rocecc_client::clock::monotonic().as_secs() / (24 * 60 * 60);
    let downs = port.link_downs().filter(|&downs| downs >= LEAST_FLAPS.max(days_up))?;
    Some(Finding::warn(
        "link",
        format!("it flaps: it has gone down {downs} times since the host started"),
        "Reseat or replace its cable and transceivers; `dmesg` has the times",
    ))
}

/// Opens an active RoCE port as a job would.
pub fn open(sysfs: &Sysfs, port: &Port, wish: &GidPreference) -> (Vec<Finding>, Option<Device>) {
    let mut found = vec![gid(port, wish)];
    let device = match Device::open(port, wish) {
        Ok(device) => device,
        Err(Error::Gid { .. }) => return (found, None),
        Err(Error::NoAccess { cause, .. }) if cause.kind() == ErrorKind::NotFound => {
            found.push(Finding::fail(
                "verbs",
                "the kernel has the device, but /dev/infiniband has no file for it",
                "In a container, pass /dev/infiniband in; in a unit, turn PrivateDevices= off",
            ));
            return (found, None);
        }
        Err(error) => {
            found.push(failure("verbs", &error));
            return (found, None);
        }
    };
    found.push(Finding::ok("verbs", "this user can open the device"));
    found.push(mtu(sysfs, &device));
    (found, Some(device))
}

fn gid(port: &Port, wish: &GidPreference) -> Finding {
    let entry = match port.choose_gid(wish) {
        Ok(entry) => entry,
        Err(error) => {
            let Error::Gid { problem, .. } = &error else {
                return failure("gid", &error);
            };
            let (seen, fix) = problem.rsplit_once(": ").unwrap_or((problem, ""));
            let table: Vec<_> = port.gids.iter().map(ToString::to_string).collect();
            let seen = format!("{seen}; the table has [{}]", table.join(", "));
            return Finding::fail("gid", seen, fix);
        }
    };
    if !entry.gid.is_link_local() {
        return Finding::ok("gid", format!("index {entry}"));
    }
    let seen = format!("index {entry} is link-local, so it reaches no host beyond a router");
    match port.choose_gid(&GidPreference::default()) {
        Ok(best) if !best.gid.is_link_local() => Finding::warn(
            "gid",
            seen,
            format!("Use index {best}, or leave NCCL_IB_GID_INDEX unset"),
        ),
        _ => Finding::warn("gid", seen, "Give the interface a routable IP address"),
    }
}

fn mtu(sysfs: &Sysfs, device: &Device) -> Finding {
    let (mtu, interface) = (device.mtu(), device.gid_entry().interface.as_deref());
    let cause = interface.and_then(|name| Some((name, sysfs.interface_mtu(name)?)));
    match cause {
        Some((name, bytes)) if mtu < Mtu::MAX => Finding::note(
            "mtu",
            format!(
                "{mtu}, since {name} has an MTU of {bytes}; {} needs at least {} on every host and switch",
                Mtu::MAX,
                u32::from(Mtu::MAX) + Mtu::HEADERS
            ),
        ),
        _ => Finding::ok("mtu", mtu),
    }
}
