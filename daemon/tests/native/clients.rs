//! Clients that outlive the daemon, speak another version, or send nonsense.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixListener, UnixStream};

use nix::sys::signal::Signal;
use rand::{Rng, SeedableRng};
use rocecc_client::clock::Clock;
use rocecc_client::memory::MAX_FLOWS;
use rocecc_client::protocol::{Answer, FlowId, Greeting, Join, Request, Update, line, socket_path};
use rocecc_client::{Client, Options, State};
use rocecc_core::pacer::{Grant, Progress, Sample};
use rocecc_core::units::{Bytes, Rate, Span};

use crate::rig::{DEVICE, Rig, eventually, qp};

fn done(bytes: u64) -> Progress {
    Progress { sent: Bytes::new(bytes), acked: Bytes::new(bytes), ..Progress::default() }
}

#[test]
fn limits_lapse_gradually_after_a_kill_and_return_with_the_daemon() {
    let mut rig = Rig::start("cc = 'none'\nmax_rate = '1G'");
    let mut client = rig.client("train");
    let flow = client.register(qp(1));
    client.report(flow, done(5000));
    eventually("the cap applies", || client.grant(flow).rate < Rate::gbps(1.1));
    let capped = client.grant(flow).rate;
    rig.daemon.kill().and_then(|()| rig.daemon.wait()).unwrap();

    // The client is told the time, so none has to pass.
    let killed_at = Clock::REAL.now();
    client.wake(killed_at, true);
    let mut growth_after = |millis| {
        client.wake(killed_at + Span::millis(millis), true);
        client.grant(flow).rate / capped
    };
    assert_eq!(growth_after(0), 1.0);
    assert!((3.9..100.0).contains(&growth_after(1400)));
    assert_eq!(growth_after(3100), f64::INFINITY);
    assert!(matches!(client.state(), State::Unpaced(_)) && client.cap() == Rate::UNLIMITED);

    rig.daemon = rig.command().spawn().unwrap();
    rig.await_daemon();
    eventually("the flow is registered again", || {
        client.wake(killed_at + Span::secs(10), true);
        rig.metric("rocecc_flows{") == Some(1.0)
    });
    assert_eq!(client.grant(flow).rate, capped);
    client.report(flow, done(9000));
    client.report(flow, done(9700));
    eventually("only new bytes count", || rig.metric("rocecc_sent_bytes_total") == Some(700.0));
}

#[test]
fn a_stopped_daemon_blocks_no_call_and_loses_no_bytes() {
    let rig = Rig::start("");
    let mut client = rig.client("train");
    let flow = client.register(qp(0));
    rig.await_flows(&mut client, 1);
    rig.signal(Signal::SIGSTOP);
    (1..=5000).for_each(|bytes| client.report(flow, done(bytes)));
    let others: Vec<_> = (1..5000).map(|qpn| client.register(qp(qpn))).collect();
    rig.signal(Signal::SIGCONT);
    rig.await_flows(&mut client, 1 + others.len());
    eventually("every byte is counted", || {
        client.service(Clock::REAL.now());
        rig.metric("rocecc_sent_bytes_total") == Some(5000.0)
    });
}

#[test]
fn what_a_client_overwrites_in_its_memory_is_put_right() {
    let rig = Rig::start("cc = 'none'");
    let mut client = rig.client("train");
    let flows: Vec<_> = (0..40).map(|qpn| client.register(qp(qpn))).collect();
    rig.await_flows(&mut client, flows.len());
    let limits = |client: &mut Client| (client.grant(flows[39]), client.cap());
    let right = limits(&mut client);
    rig.signal(Signal::SIGSTOP);
    client.report(flows[0], done(100));
    client.report(flows[0], done(200));

    let maps = std::fs::read_to_string(format!("/proc/{}/maps", rig.daemon.id())).unwrap();
    let mapping = maps.lines().find(|line| line.contains("memfd:rocecc")).unwrap();
    let start = u64::from_str_radix(mapping.split('-').next().unwrap(), 16).unwrap();
    let memory = File::options().write(true).open(format!("/proc/{}/mem", rig.daemon.id()));
    // The cap, the first report's label, and the last flow's window and gate.
    for (line, word) in [(0, 2), (8, 0), (1032 + 39, 2), (1032 + 39, 5)] {
        memory.as_ref().unwrap().write_all_at(&[0x42; 8], start + line * 64 + word * 8).unwrap();
    }
    let wrong = limits(&mut client);
    assert!(wrong.0.window != right.0.window && wrong.1 != right.1);
    assert_eq!(wrong.0.not_before, right.0.not_before, "a gate years ahead is void");
    rig.signal(Signal::SIGCONT);
    eventually("the limits are right again", || limits(&mut client) == right);
    eventually("the next report counts", || rig.metric("rocecc_sent_bytes_total") == Some(200.0));
}

#[test]
fn another_protocol_version_is_refused_by_name_and_its_client_runs_unpaced() {
    let rig = Rig::start("");
    let mut stream = UnixStream::connect(socket_path(&rig.path("run"), DEVICE)).unwrap();
    stream.write_all(b"{\"version\": 2, \"request\": {\"something\": \"new\"}}\n").unwrap();
    let refusal: Answer = serde_json::from_reader(stream).unwrap();
    assert!(matches!(&refusal, Answer::Refused(why) if why.contains("version 1, not 2")));

    let other_daemon = UnixListener::bind(socket_path(&rig.path("run"), "other")).unwrap();
    let mut client =
        Client::connect(Options { run_dir: rig.path("run"), ..Options::new("other", Clock::REAL) });
    let (mut stream, _) = other_daemon.accept().unwrap();
    BufReader::new(&stream).read_line(&mut String::new()).unwrap();
    stream.write_all(&line(&refusal)).unwrap();
    client.wake(Clock::REAL.now(), true);
    let flow = client.register(qp(1));
    assert!(client.state().to_string().contains("protocol version"));
    assert_eq!((client.grant(flow), client.traffic_class(7)), (Grant::UNLIMITED, 7));
}

#[test]
fn nonsense_from_one_client_leaves_another_served() {
    let rig = Rig::start("max_rate = '10G'\ninterleave = 'schedule'");
    let (mut honest, mut broken) = (rig.client("honest"), rig.client("broken"));
    let flows = [0, 1, 2].map(|qpn| broken.register(qp(qpn)));
    broken.register(rocecc_client::Registration { mtu: Bytes::ZERO, ..qp(3) });
    rig.await_flows(&mut broken, 3);
    let mut random = rand_pcg::Pcg32::seed_from_u64(1);
    for flow in flows.into_iter().cycle().take(100_000) {
        let [a, b, c, d, e, f] =
            [(); 6].map(|()| random.random::<u64>() >> random.random_range(0..64));
        let [sent, acked, backlog, size] = [a, b, c, d].map(Bytes::new);
        let sample = Some(Sample { rtt: Span::from_ticks(e), size });
        broken.report(
            flow,
            Progress {
                sent,
                acked,
                backlog,
                throttled: Span::from_ticks(f),
                late_samples: f,
                nic_wait: Span::from_ticks(f >> 32),
                sample,
            },
        );
    }
    for bytes in [&[b'x'; 5000][..], b"\xff\x00\n", b"{\"version\": 1, \"request\": 5}\n"] {
        let mut stream = UnixStream::connect(socket_path(&rig.path("run"), DEVICE)).unwrap();
        stream.write_all(bytes).unwrap();
        // It ends, with an answer or a reset.
        let _ = stream.read_to_end(&mut Vec::new());
    }
    drop(broken);
    let flow = honest.register(qp(9));
    rig.await_flows(&mut honest, 1);
    honest.report(flow, done(1000));
    eventually("the report is read", || rig.status().jobs[0].flows[0].acked_bytes == 1000);
    assert_eq!(rig.metric("rocecc_refused_flows_total"), Some(1.0));
}

/// Registers and drops 10,000 flows again and again, on new connections and with new QP numbers.
fn memory_stays_flat(rounds: u32) {
    let rig = Rig::start("");
    let descriptors =
        || std::fs::read_dir(format!("/proc/{}/fd", rig.daemon.id())).unwrap().count();
    let mut resident = Vec::new();
    let at_rest = descriptors();
    for round in 0..rounds {
        let mut client = rig.client(&format!("job{round}"));
        let flows: Vec<_> =
            (0..10_000).map(|qpn| client.register(qp(round * 10_000 + qpn))).collect();
        rig.await_flows(&mut client, flows.len());
        resident.push(rig.resident_mib());
        if round % 2 == 0 {
            flows.into_iter().for_each(|flow| client.deregister(flow));
            rig.await_flows(&mut client, 0);
        }
        drop(client);
        eventually("the client is gone", || rig.metric("rocecc_clients") == Some(0.0));
    }
    let (early, last) = (resident[resident.len() / 8], resident[resident.len() - 1]);
    println!("{early:.1} MiB after an eighth of the rounds, {last:.1} MiB at the end");
    // The table of QPs grows once by 3 MiB, when its deleted entries have piled up.
    assert!(last < early + 4.0, "{resident:?}");
    eventually("no descriptor is left", || descriptors() <= at_rest);
}

#[test]
fn flows_that_come_and_go_leave_memory_flat() {
    memory_stays_flat(12);
}

#[test]
#[ignore = "slow"]
fn a_million_flows_that_come_and_go_leave_memory_flat() {
    memory_stays_flat(100);
}

#[test]
fn flows_in_the_last_slot_of_many_connections_take_little_memory() {
    let rig = Rig::start("");
    let before = rig.resident_mib();
    let join = Request::Join(Join { job: "j".into(), cc: None, dilation: 1.0, nccl: None });
    let connect = |qpn| {
        let mut socket = UnixStream::connect(socket_path(&rig.path("run"), DEVICE)).unwrap();
        socket.write_all(&line(&Greeting::new(join.clone()))).unwrap();
        BufReader::new(&socket).read_line(&mut String::new()).unwrap();
        let last = FlowId { slot: MAX_FLOWS - 1, generation: 1 };
        socket.write_all(&line(&Update::Register(last, qp(qpn)))).unwrap();
        socket
    };
    let _sockets: Vec<_> = (1..=200).map(connect).collect();
    let count = |name| rig.metric(name).unwrap();
    eventually("all are taken or refused", || {
        count("rocecc_flows{") + count("rocecc_refused_flows_total") == 200.0
    });
    let growth = rig.resident_mib() - before;
    assert!(growth < 16.0, "{growth} MiB");
}
