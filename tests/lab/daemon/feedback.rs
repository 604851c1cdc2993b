//! Each algorithm is held by its own source of feedback, and by nothing else.

use std::net::UdpSocket;

use rocecc_core::cc::Name;
use rocecc_core::units::{Bytes, Rate};
use rocecc_core::wire::{CONTROL_PORT, Echo, FlowKey, Message, Notice, TrafficClass};

use super::stream::{Plan, Stream};
use super::{flow, incast, lab, pass, shares};
use crate::harness::Lab;

/// Over this, an incast's queue is not being held. The base RTT is 10 us.
fn longest_rtt_us(cc: Name) -> f64 {
    // DCQCN works with a standing queue.
    if cc == Name::Dcqcn { 65.0 } else { 35.0 }
}

/// An incast is under `cc`'s control if `cc` runs every flow, fills the link and keeps the RTT short.
fn controls(cc: Name, streams: &[Stream]) -> Result<(), String> {
    let (mut used, mut rtts) = (0.0, Vec::new());
    for _ in 0..5 {
        used += shares(streams, 50).iter().sum::<f64>() / 5.0;
        for flow in [1, 2, 3].map(flow) {
            if flow.cc != cc {
                return Err(format!("a flow runs {}", flow.cc));
            }
            rtts.extend(flow.rtt_us);
        }
    }
    match rocecc_core::bench::quantile(&rtts, 0.5) {
        _ if used < 0.7 => Err(format!("only {used:.2} of the link is used")),
        rtt if rtt > longest_rtt_us(cc) => Err(format!("the RTT is {rtt:.0} us")),
        _ => Ok(()),
    }
}

/// Starts an incast, and shows that it is under control.
fn controlled(cc: Name, flags: &str) -> (Lab, Vec<Stream>) {
    let lab = lab(&format!("--cc {cc} {flags}"));
    let streams = incast();
    pass(500);
    assert_eq!(controls(cc, &streams), Ok(()));
    (lab, streams)
}

/// Nothing tells a switch that stopped marking from an idle one, so the queue grows.
fn needs_marks(cc: Name, counter: &str, labels: &[&str]) {
    let (lab, streams) = controlled(cc, "");
    assert!(lab.metric(0, "rocecc_marked_packets_total", &[]) > 0.0);
    assert!(lab.metric(1, counter, labels) > 0.0);
    assert_eq!(lab.metric(1, "rocecc_feedback_dropped_total", &[]), 0.0);
    lab.ok("rocecc-lab faults --no-marks");
    pass(700);
    assert!(controls(cc, &streams).is_err_and(|why| why.contains("RTT")));
}

/// The flows fall back, say so, and return with the signal.
fn needs_the_switch(cc: Name, cut: &str) {
    let (lab, streams) = controlled(cc, "");
    lab.ok(&format!("rocecc-lab faults {cut}"));
    pass(if cc == Name::Facc { 900 } else { 200 });
    assert_eq!(controls(cc, &streams), Err("a flow runs swift".into()));
    let signal = format!("signal=\"{}\"", cc.signal().unwrap());
    assert_eq!(lab.metric(1, "rocecc_fallbacks_total", &[&signal]), 1.0);
    assert!(lab.log(1).contains("falls back to swift"));
    lab.ok("rocecc-lab faults");
    pass(300);
    assert_eq!(flow(1).cc, cc);
}

#[test]
fn dcqcn_needs_cnps() {
    needs_marks(Name::Dcqcn, "rocecc_cnps_received_total", &[]);
}

#[test]
fn dctcp_needs_echoes() {
    needs_marks(Name::Dctcp, "rocecc_messages_received_total", &["echo"]);
}

#[test]
fn hpcc_needs_telemetry() {
    needs_the_switch(Name::Hpcc, "--no-stamps");
}

#[test]
fn hpcc_pint_needs_digests() {
    needs_the_switch(Name::HpccPint, "--no-stamps");
}

#[test]
fn facc_needs_notices() {
    needs_the_switch(Name::Facc, "--no-notices");
}

/// It takes a lack of samples for a late host, not for a queue, so the queue grows.
#[test]
fn swift_needs_rtts() {
    let (_lab, streams) = controlled(Name::Swift, "");
    streams[..2].iter().for_each(Stream::hide_rtt);
    pass(700);
    assert!(flow(3).rtt_us.unwrap() > longest_rtt_us(Name::Swift));
}

#[test]
fn with_hardware_signals_marks_come_from_probes() {
    let (lab, _streams) = controlled(Name::Dctcp, "--set control.signals=hardware");
    assert!(flow(1).marks_from_probes);
    assert!(lab.metric(1, "rocecc_probe_cpu_seconds_total", &[]) > 0.0);
    assert!(lab.metric(1, "rocecc_marked_probes_total", &[]) > 0.0);
    assert_eq!(lab.metric(0, "rocecc_marked_packets_total", &[]), 0.0);
}

#[test]
fn a_class_whose_low_bits_say_congested_runs_at_full_speed() {
    for cc in [Name::Dcqcn, Name::Dctcp] {
        let lab = lab(&format!("--cc {cc}"));
        let streams = [Plan { class: TrafficClass(107), ..Plan::new(1, 0) }.start()];
        pass(200);
        let share = shares(&streams, 200)[0];
        assert!(share > 0.9 && flow(1).cc == cc, "{cc} gets {share}");
        assert!(lab.sh("rocecc doctor --device rxe1").stdout.contains("WARN  job-class"));
    }
}

/// Only the way from host 0 to host 1 is congested.
#[test]
fn the_probes_of_a_flow_that_reads_sample_the_way_back() {
    let lab = lab("--cc dctcp --set control.signals=hardware");
    lab.ok("rocecc set --device rxe2 --cc none; rocecc set --device rxe3 --cc none");
    let _floods = [2, 3].map(|from| Plan::new(from, 1).start());
    pass(200);
    let marked_probes = |claims_to_read| {
        let stream = Plan { claims_to_read, ..Plan::new(1, 0) }.start();
        while stream.acked() < 256 << 10 && flow(1).congestion_signals == 0 {
            pass(100);
        }
        lab.metric(1, "rocecc_marked_probes_total", &[])
    };
    assert_eq!(marked_probes(false), 0.0);
    assert!(marked_probes(true) > 0.0);
}

#[test]
fn a_flow_falls_back_while_its_peer_has_no_daemon() {
    let lab = lab("--cc dcqcn");
    let _stream = Plan::new(1, 0).start();
    pass(100);
    lab.daemon(0, "kill");
    pass(400);
    assert_eq!((flow(1).cc, flow(1).fallback_from), (Name::Swift, Some(Name::Dcqcn)));
    assert_eq!(lab.metric(1, "rocecc_fallback_flows", &[]), 1.0);
    lab.daemon(0, "start");
    pass(500);
    assert_eq!((flow(1).cc, flow(1).marks_from_probes), (Name::Dcqcn, false));
}

/// Two flows between the same two hosts take different spines, and an unpaced flow floods one.
#[test]
fn probes_follow_their_flows_path() {
    let clos = "--set fabric.topology=clos --set fabric.tors=2 --set fabric.spines=2";
    let lab = lab(&format!("--cc hpcc {clos}"));
    let uplinks = || ["/ports/4/sent_bytes", "/ports/6/sent_bytes"].map(|port| lab.counter(port));
    let over_spine = |from, to, spine: usize| {
        let mut plans = (1..64).map(|flow_label| Plan { flow_label, ..Plan::new(from, to) });
        plans.find(|plan| {
            let before = uplinks();
            let stream = plan.start();
            while stream.acked() < 64 << 10 {
                pass(5);
            }
            drop(stream);
            let after = uplinks();
            after[spine] - before[spine] > after[1 - spine] - before[1 - spine]
        })
    };
    let plans = [(0, 2, 0), (0, 2, 1), (1, 3, 0)]
        .map(|(from, to, spine)| over_spine(from, to, spine).unwrap());
    lab.ok("rocecc set --device rxe1 --cc none; rocecc set --device rxe1 --max-rate 22G");
    let streams = plans.each_ref().map(Plan::start);
    pass(600);
    let [crowded, free, _] = shares(&streams, 300)[..] else { unreachable!() };
    assert!(crowded < 0.15 && free > 0.6, "{crowded} and {free} of the link");
}

#[test]
fn feedback_from_a_stranger_is_counted_and_dropped() {
    let lab = lab("--cc facc");
    let _stream = Plan::new(1, 0).start();
    pass(100);
    // The test takes these two daemons' places.
    lab.daemon(0, "kill");
    lab.daemon(2, "kill");
    let before = flow(1);
    let key = FlowKey { sender_qpn: before.qpn, receiver_qpn: before.peer_qpn };
    let echo = |marked| Message::Echo(Echo { flow: key, marked: Bytes::kib(marked) }).to_bytes();
    let (receiver, receiver_qpn) = (before.peer, before.peer_qpn);
    let notice =
        Message::Notice(Notice { receiver, receiver_qpn, flows: 99, port_rate: Rate::gbps(1.0) });
    let send = |from: &str, bytes: &[u8]| {
        UdpSocket::bind((from, if bytes == notice.to_bytes() { CONTROL_PORT } else { 1023 }))
            .unwrap()
            .send_to(bytes, ("10.77.0.2", CONTROL_PORT))
            .unwrap();
    };
    send("10.77.0.3", &echo(8));
    send("10.77.0.1", &notice.to_bytes());
    send("10.77.0.1", &echo(8)[..10]);
    pass(50);
    assert_eq!(flow(1).congestion_signals, before.congestion_signals);
    send("10.77.0.1", &echo(8));
    send("10.77.0.1", &echo(4));
    pass(50);
    let dropped = |reason| lab.metric(1, "rocecc_feedback_dropped_total", &[reason]);
    assert_eq!(["stranger", "malformed", "late"].map(dropped), [2.0, 1.0, 1.0]);
}
