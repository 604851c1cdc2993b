use super::*;
use crate::cc::{Hop, Signal};
use crate::testing::damaged;
use crate::units::{Bytes, Rate, Span, Time};

/// A CNP from a ConnectX-4 Lx, captured by the Scapy project.
const CAPTURED_CNP: &str = "e41d2dab2bc2 7cfe90643b32 0800 \
    45c2 003c 718c 4000 4011 9161 0a001101 0a001201 0000 12b7 0028 0000 \
    81 00 ffff 40 000118 00 000000 00000000 00000000 00000000 00000000 82fd002a";

fn from_hex(text: &str) -> Vec<u8> {
    let digits: Vec<u32> = text.chars().filter_map(|c| c.to_digit(16)).collect();
    digits.chunks(2).map(|pair| (pair[0] << 4 | pair[1]) as u8).collect()
}

fn envelope(source: &str, destination: &str, traffic_class: TrafficClass) -> Envelope {
    Envelope {
        source: source.parse().unwrap(),
        destination: destination.parse().unwrap(),
        traffic_class,
        source_port: 0,
        id: 0x718c,
    }
}

const DATAGRAM: Datagram = Datagram { source_qpn: 17, destination_qpn: 18, qkey: 1 };

#[test]
fn our_cnp_is_the_one_that_a_real_nic_sent() {
    let captured = from_hex(CAPTURED_CNP);
    let cnp = envelope("10.0.17.1", "10.0.18.1", TrafficClass::CONTROL).cnp(0x118);
    let (to, from) = (captured[..6].try_into().unwrap(), captured[6..12].try_into().unwrap());
    assert_eq!(ethernet(from, to, &cnp), captured);

    let frame = Frame::from_ethernet(&captured).unwrap();
    let bth = frame.bth().unwrap();
    assert_eq!((bth.opcode, bth.destination_qpn), (Opcode::CNP, 0x118));
    assert!(frame.icrc_is_valid());
}

#[test]
fn a_mark_keeps_both_checksums_valid_under_a_vlan_tag_and_over_ipv6() {
    for (from, to) in [("10.77.0.1", "10.77.0.2"), ("fd00::1", "fd00::2")] {
        let build = |class| envelope(from, to, TrafficClass(class)).ud_send(DATAGRAM, b"hello");
        let tagged = |packet: &[u8]| {
            let mut frame = ethernet([2; 6], [4; 6], packet);
            frame.splice(12..12, [0x81, 0, 0x60, 7]);
            frame
        };
        let mut frame = Frame::from_ethernet(tagged(&build(106))).unwrap();
        assert!(frame.mark_ce() && frame.icrc_is_valid());
        assert_eq!(frame.roce_payload(), Some(&b"hello"[..]));
        assert_eq!(frame.as_bytes(), tagged(&build(107)));
        assert!(!Frame::from_ip(build(104)).unwrap().mark_ce());
    }
}

#[test]
fn a_changed_payload_breaks_the_icrc_and_a_cut_one_keeps_its_length() {
    let mut packet =
        envelope("10.77.0.1", "10.77.0.2", TrafficClass::DATA).ud_send(DATAGRAM, &[7; 999]);
    assert_eq!(Frame::from_ip(&packet[..64]).unwrap().roce_payload_len(), Some(999));
    packet[500] ^= 1;
    assert!(!Frame::from_ip(&packet).unwrap().icrc_is_valid());
}

#[test]
fn a_pause_frame_has_the_standard_layout() {
    let pause = Pfc::for_priority(3, true);
    let frame = pause.emit([2, 0, 0, 0, 0, 1]);
    let expected = from_hex("0180c2000001 020000000001 8808 0101 0008 0000 0000 0000 ffff");
    assert_eq!(frame[..expected.len()], expected);
    assert_eq!(Pfc::parse(&frame), Some(pause));
    assert_eq!(Pfc::parse(&from_hex(CAPTURED_CNP)), None);
}

fn probe(wants: Signal, room: usize) -> Probe {
    Probe {
        flow: FlowKey { sender_qpn: 17, receiver_qpn: 0xff_ffff },
        wants,
        gap: Span::micros(20),
        sent_at: Time::from_ticks(u64::MAX - 1),
        baseline: false,
        marked: true,
        telemetry: Telemetry::with_room(room),
        ..Probe::default()
    }
}

fn hop(nanos: u64, sent: u64) -> Hop {
    Hop {
        rate: Rate::gbps(400.0),
        at: Time::ZERO + Span::nanos(nanos),
        sent: Bytes::new(sent),
        queue: Bytes::kib(300),
    }
}

fn messages() -> [Message; 12] {
    let (flow, receiver) = (FlowKey { sender_qpn: 1, receiver_qpn: 2 }, [10, 77, 0, 1].into());
    let check = Check { number: 7, class: TrafficClass::DATA, mtu: 4096 };
    [
        Message::Hello(Hello { qpn: 17, wants_answer: true, budget: Some(Rate::gbps(12.5)) }),
        Message::Probe(Probe { leg: Leg::Return, ..probe(Signal::Int, 3) }),
        Message::Reply(Probe { turnaround: Span::micros(40), ..probe(Signal::Echo, 0) }),
        Message::Echo(Echo { flow, marked: Bytes::mib(5000) }),
        Message::Notice(Notice {
            receiver,
            receiver_qpn: 2,
            flows: 4,
            port_rate: Rate::gbps(25.0),
        }),
        Message::Announcement(b"news".into()),
        Message::Check(check),
        Message::Checked(check),
        Message::Pairing(Pairing { flow, uid: 1000, offer: vec![1, 2, 3] }),
        Message::PathProbe(PathProbe { exam: 9, hop: 2, wants_answer: true, ..Default::default() }),
        Message::PathAnswer(PathProbe { exam: 9, number: 200, gaps: 4, ..Default::default() }),
        Message::Trial(TrialNews {
            job: 7,
            calendar: std::time::Duration::from_secs(1_800_000_000),
            verdict: Some((crate::trial::Verdict::Harm, std::time::Duration::from_millis(3))),
            own: crate::trial::Arms { enforced: 1e9, observed: 2e9 },
            nearby: Default::default(),
        }),
    ]
}

#[test]
fn every_message_reads_back_and_another_version_is_named() {
    for message in messages() {
        let mut bytes = message.to_bytes();
        assert_eq!(Message::parse(&bytes), Ok(message));
        bytes[2] += 1;
        assert_eq!(Message::parse(&bytes), Err(Malformed::Version(VERSION + 1)));
    }
    let documented = from_hex("5243 01 04 00000001 00000002 0000000138800000");
    assert_eq!(messages()[3].to_bytes(), documented);
}

#[test]
fn switches_stamp_a_probe_as_far_as_it_has_room() {
    let payload = Message::Probe(probe(Signal::Int, 2)).to_bytes();
    let packet = envelope("10.77.0.1", "10.77.0.2", TrafficClass::DATA).ud_send(DATAGRAM, &payload);
    let mut frame = Frame::from_ip(packet).unwrap();
    for (nanos, code) in [(1, 9), (2, 140), (3, 30)] {
        frame.stamp_hop(hop(nanos, 5000));
        frame.stamp_pint(code);
    }
    frame.stamp_notifies();
    let stamps = frame.probe().unwrap().telemetry;
    let hops: Vec<Hop> =
        stamps.records().iter().map(|record| record.after(Hop::default())).collect();
    assert_eq!(hops, [hop(1, 5000), hop(2, 5000)]);
    assert_eq!((stamps.hops, stamps.pint, stamps.notifies), (3, Some(140), true));
    assert!(frame.icrc_is_valid());
}

#[test]
fn a_record_is_restored_across_the_wrap_of_its_fields() {
    let (before, after) =
        (hop((7 << 32) - 10, (3 << 32) - 100), hop((7 << 32) + 10, (3 << 32) + 900));
    assert_eq!(Record::new(after).after(before), after);
}

#[test]
fn a_notice_goes_to_the_sender_and_names_its_flow() {
    let packet = envelope("10.77.0.2", "10.77.0.1", TrafficClass::DATA).ud_send(DATAGRAM, &[]);
    let data = Frame::from_ethernet(ethernet([2; 6], [4; 6], &packet)).unwrap();
    let notice =
        notice_frame(&data, ([6; 6], [10, 77, 0, 254].into()), 4, Rate::gbps(25.0)).unwrap();
    let frame = Frame::from_ethernet(&notice).unwrap();
    assert_eq!((&notice[..6], frame.destination()), (&[2; 6][..], data.source()));
    let Ok(Message::Notice(notice)) = Message::parse(frame.udp_payload().unwrap()) else {
        panic!()
    };
    assert_eq!(
        (notice.receiver, notice.receiver_qpn),
        (data.destination(), DATAGRAM.destination_qpn)
    );
}

#[test]
fn a_million_damaged_messages_are_refused_or_read_back() {
    let mut accepted = 0;
    for bytes in damaged(messages().iter().map(Message::to_bytes).collect(), 1_000_000) {
        if let Ok(message) = Message::parse(&bytes) {
            assert_eq!(Message::parse(&message.to_bytes()), Ok(message));
            accepted += 1;
        }
    }
    assert!((100_000..900_000).contains(&accepted), "{accepted}");
}

#[test]
fn a_million_damaged_frames_survive_all_that_a_switch_does() {
    let payload = Message::Probe(probe(Signal::Int, 2)).to_bytes();
    let mut samples = vec![from_hex(CAPTURED_CNP), Pfc::for_priority(3, true).emit([2; 6]).into()];
    for (from, to) in [("10.77.0.1", "10.77.0.2"), ("fd00::1", "fd00::2")] {
        let packet = envelope(from, to, TrafficClass::DATA).ud_send(DATAGRAM, &payload);
        samples.push(ethernet([2; 6], [4; 6], &packet));
    }
    let mut probes = 0;
    for bytes in damaged(samples, 1_000_000) {
        let pause = Pfc::parse(&bytes);
        let Ok(mut frame) = Frame::from_ethernet(bytes) else {
            continue;
        };
        let (len, was_valid) = (frame.as_bytes().len(), frame.icrc_is_valid());
        frame.mark_ce();
        frame.stamp_hop(hop(1, 1));
        notice_frame(&frame, ([6; 6], [10, 77, 0, 254].into()), 1, Rate::gbps(1.0));
        assert!(
            pause.is_none() && frame.as_bytes().len() == len && frame.icrc_is_valid() >= was_valid
        );
        probes += usize::from(frame.probe().is_some());
    }
    assert!(probes > 100_000, "{probes}");
}

#[test]
fn a_flow_label_can_be_found_for_every_port() {
    for port in 0xc000..=0xffff {
        assert_eq!(flow_source_port(flow_label_for(port), 17, 18), port);
    }
}
