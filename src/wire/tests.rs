use super::*;

/// A CNP from a ConnectX-4 Lx, captured by the Scapy project.
const CAPTURED_CNP: &str = "e41d2dab2bc2 7cfe90643b32 0800 \
    45c2 003c 718c 4000 4011 9161 0a001101 0a001201 0000 12b7 0028 0000 \
    81 00 ffff 40 000118 00 000000 00000000 00000000 00000000 00000000 82fd002a";

fn from_hex(text: &str) -> Vec<u8> {
    let digits: Vec<u32> = text.chars().filter_map(|c| c.to_digit(16)).collect();
    digits
        .chunks(2)
        .map(|pair| (pair[0] << 4 | pair[1]) as u8)
        .collect()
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

const DATAGRAM: Datagram = Datagram {
    source_qpn: 17,
    destination_qpn: 18,
    qkey: 1,
};

#[test]
fn our_cnp_is_the_one_that_a_real_nic_sent() {
    let captured = from_hex(CAPTURED_CNP);
    let cnp = envelope("10.0.17.1", "10.0.18.1", TrafficClass::CONTROL).cnp(0x118);
    let (to, from) = (
        captured[..6].try_into().unwrap(),
        captured[6..12].try_into().unwrap(),
    );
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
    assert_eq!(
        Frame::from_ip(&packet[..64]).unwrap().roce_payload_len(),
        Some(999)
    );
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
