//! What an ordinary user may do, and what only an operator may.

use std::net::UdpSocket;
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use nix::unistd::{Gid, Uid, setegid, seteuid, setgroups};
use rocecc_client::settings::Change;
use rocecc_client::verbs::Gid as Address;
use rocecc_client::{Client, Options, Registration, State, admin, run_dir};
use rocecc_core::cc::Name;
use rocecc_core::pacer::Grant;
use rocecc_core::units::Bytes;
use rocecc_core::wire::shares::{Claim, Entries, Priority, SharesMessage};
use rocecc_core::wire::{CONTROL_PORT, Message, TrafficClass};

use super::stream::Plan;
use super::{clock, flow, lab, pass, shares, status};
use crate::harness::{Lab, eventually};

const ALICE: u32 = 5001;
const BOB: u32 = 5002;
/// `adm`, which every Debian has.
const OPERATORS: Gid = Gid::from_raw(4);

/// The daemon knows a caller by its effective ids at the time of connecting.
fn as_user<T>(uid: u32, groups: &[Gid], act: impl FnOnce() -> T) -> T {
    setgroups(groups).and(setegid(uid.into())).and(seteuid(uid.into())).unwrap();
    let outcome = act();
    seteuid(Uid::from_raw(0)).and(setegid(0.into())).and(setgroups(&[])).unwrap();
    outcome
}

fn client_of(uid: u32, device: &str) -> Client {
    as_user(uid, &[], || Client::connect(Options::new(device, clock())))
}

/// Restarts host 1's daemon with `edit`, a sed script, applied to its config.
fn reconfigure(lab: &Lab, edit: &str) {
    lab.ok(&format!("sed -i '{edit}' /run/rocecc-lab/roceccd.toml && rocecc-lab daemon 1 restart"));
}

fn from_host_1_to_0(qpn: u32, peer_qpn: u32) -> Registration {
    let gid = |host| Address::from(std::net::IpAddr::from([10, 77, 0, host])).0.octets();
    let mtu = Bytes::kib(4);
    Registration {
        port: 1,
        gid: gid(2),
        peer_gid: gid(1),
        qpn,
        peer_qpn,
        mtu,
        traffic_class: 106,
        flow_label: 0,
    }
}

#[test]
#[ignore = "slow"]
fn a_user_has_limits_sees_only_their_own_flows_and_changes_nothing() {
    let lab = lab("--cc swift");
    reconfigure(
        &lab,
        r#"1i admin_group = "adm"\nmax_flows_per_user = 2\nmax_connections_per_user = 2"#,
    );
    let (mut alice, mut bob) = (client_of(ALICE, "rxe1"), client_of(BOB, "rxe1"));
    let flows = [1, 2, 3].map(|qpn| alice.register(from_host_1_to_0(qpn, qpn)));
    bob.register(from_host_1_to_0(4, 4));
    eventually("the third is let go", Duration::from_secs(1), || {
        alice.grant(flows[2]) == Grant::UNLIMITED
    });
    assert_ne!(alice.grant(flows[1]), Grant::UNLIMITED);
    pass(20);

    let seen = as_user(BOB, &[], || admin::status(&run_dir(), "rxe1")).unwrap();
    assert_eq!((seen.jobs.len(), seen.jobs[0].uid, seen.hidden_flows), (1, BOB, 2));
    assert_eq!((status(1).jobs.len(), status(1).hidden_flows), (2, 0));

    let change = Change { cc: Some(Name::None), ..Change::default() };
    let set = |groups| as_user(BOB, groups, || admin::set(&run_dir(), "rxe1", &change));
    assert!(set(&[]).unwrap_err().to_string().contains("only root and the group adm"));
    assert_eq!(status(1).settings.cc, Name::Swift);
    assert_eq!(set(&[OPERATORS]).unwrap().settings.cc, Name::None);

    let (_second, third) = (client_of(ALICE, "rxe1"), client_of(ALICE, "rxe1"));
    assert!(matches!(third.state(), State::Unpaced(why) if why.contains("2 connections")));
}

#[test]
#[ignore = "slow"]
fn a_user_who_names_anothers_qp_gets_none_of_its_feedback() {
    let lab = lab("--cc dcqcn");
    // Changing user interrupts every thread, so it comes before the streams.
    let options = Options { cc: Some(Name::Dctcp), ..Options::new("rxe1", clock()) };
    let mut alice = as_user(ALICE, &[], || Client::connect(options));
    let _streams = [1, 2].map(|from| Plan::new(from, 0).start());
    pass(100);
    let owned = flow(1);
    alice.register(from_host_1_to_0(owned.qpn, owned.peer_qpn));
    pass(400);
    let claimed = status(1).jobs.into_iter().find(|job| job.uid == ALICE).unwrap();
    assert_eq!(claimed.flows[0].congestion_signals, 0);
    assert!(flow(1).congestion_signals > owned.congestion_signals);
    assert_eq!(lab.metric(0, "rocecc_messages_sent_total", &["echo"]), 0.0);
}

#[test]
#[ignore = "slow"]
fn an_algorithm_without_its_signal_is_refused_by_name() {
    let lab = lab("--cc swift");
    reconfigure(&lab, "/^switches/d");
    let refused = lab.sh("rocecc set --device rxe1 --cc hpcc");
    assert_eq!(refused.status, 2);
    assert!(refused.stderr.contains("hpcc needs the signal `int`"), "{}", refused.stderr);
    assert!(!status(1).algorithms.contains(&Name::Hpcc) && status(1).settings.cc == Name::Swift);
}

#[test]
fn a_user_cannot_pose_as_the_daemon_of_a_host_that_has_none() {
    let lab = lab("--cc swift");
    let _connection = Plan::new(3, 1).idle();
    lab.daemon(3, "stop");
    let streams = [Plan::new(0, 1).start()];
    let claim = |job| Claim {
        is_backlogged: true,
        ..Claim::new(job, Some(100.0), if job == 0 { Priority::Latency } else { Priority::Normal })
    };
    let entries = Entries::Claims((0..48).map(claim).collect());
    let forged =
        Message::Shares(SharesMessage { lifetime: Duration::from_secs(600), entries }).to_bytes();
    let share_after_claims_from = |port: u16| {
        let socket = UdpSocket::bind(("10.77.0.4", port)).unwrap();
        // In a lower class it would wait for ever behind the stream.
        setsockopt(&socket, sockopt::Ipv4Tos, &TrafficClass::CONTROL.0.into()).unwrap();
        socket.send_to(&forged, ("10.77.0.2", CONTROL_PORT)).unwrap();
        pass(1000);
        shares(&streams, 500)[0]
    };
    assert!(share_after_claims_from(CONTROL_PORT) > 0.75);
    // Only root can do this, and it shows that the message is a harmful one.
    let share = share_after_claims_from(1023);
    assert!(share < 0.1, "{share}");
}
